"""Points in, verdicts out: pure functions that load no back end."""
