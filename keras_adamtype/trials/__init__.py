"""Experiments on a model that leave it as it was: `preflight` and the rate finder."""
