"""`keras-adamtype selftest`: checks that the optimizers are right on this device.

`installation.py` picks a back end before Keras is imported. `command.py` then runs each
optimizer beside its float64 counterpart in `reference.py`, times an update with
`timing.py`, and prints a table. The tests use the reference too, and the benchmarks
use the timing.
"""
