"""The studies of the guard (`study.py`) and of recovery (`blow_ups.py`).

`training.py` has the guard's rivals, and trains them. The other modules hold problems.
`docs/evidence.md` has the method and the results.
"""
