"""Rolls a `fit` back after a blow-up, for `ConvergenceMonitor(recover=True)`.

`callback` drives it. At the times that `snapshots` sets, it looks for signs of a
blow-up in the monitor's record and in the model (`damage`), and keeps a snapshot if
there are none. Given a sign, `policy` decides whether to go on, roll back, lower the
learning rate (`rates`) or stop. `messages` then tells the user what happened.
"""
