# ruff: noqa: F401
from keras_adamtype.diagnosis.status import STATUSES, Diagnosis, diagnose
