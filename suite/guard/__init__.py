"""The guard beside its rivals. `docs/evidence.md` has the method and the results."""
