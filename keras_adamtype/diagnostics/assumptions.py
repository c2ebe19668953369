# ruff: noqa: F401
from keras_adamtype.diagnosis.assumptions import Estimate, Measurement, estimate
