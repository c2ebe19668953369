"""Experiments that leave a model as it was: `preflight`, the finder, `investigate`."""
