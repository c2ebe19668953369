"""`AssumptionProbe`: the constants of Faw et al., measured along a run."""
