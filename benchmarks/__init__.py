"""Times the optimizers beside their peers. `docs/evidence.md` has the method."""
