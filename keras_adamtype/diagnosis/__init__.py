"""Says why a run fails: `ConvergenceMonitor`, `preflight`, `investigate`, the finder.

The optimizers and `TermsLogger` import nothing from here.

- `monitor.py` is the callback. Its `observer.py` follows each of the logger's runs.
- `model/` makes copies of the user's model and reads its batches, through `backend/`.
- `measure/` calls those copies, and turns what it sees into `facts/`: plain data.
- `checks/` turns facts into findings, which `summary.py` words for the user.
- `trials/` trains copies for a few updates, to test a suspicion.
- `recovery/` takes a run that has blown up back to a sound state.
"""
