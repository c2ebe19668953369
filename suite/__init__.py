"""The studies behind `docs/evidence.md`. `python -m suite --help` lists them.

The seeded study (`seeded.py`) puts faults into healthy runs, and scores the findings:

1. `families.py` pairs the networks of `models.py` with the data of `data.py`, and
   `scenarios.py` lists the faults.
2. `generating.py` trains each scenario beside a healthy twin, through `training.py`.
3. `recording.py` stores what the checks were given, as part of a `Run` (`runs.py`).
4. `labels.py` says what each run really was, and `scoring.py` replays the checks and
   compares. `frozen.py` replays the recordings that the tests keep.

Each folder is a further study. `compiled_loop.py` is the fast training loop that those
of the guard, recovery, the rate finder and `small_state.py` share.
"""
