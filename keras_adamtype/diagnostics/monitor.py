# ruff: noqa: F401
from keras_adamtype.monitor.callback import ConvergenceMonitor
