"""The guard beside its rivals. `docs/guard.md` has the method and the results."""
