"""Times the optimizers beside their peers. `docs/performance.md` has the method."""
