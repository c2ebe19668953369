# ruff: noqa: F401
from keras_adamtype.probe.callback import AssumptionProbe
