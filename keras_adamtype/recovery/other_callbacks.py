"""Keeps a wreck from the other callbacks of a `fit`."""

import math
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.records.point import is_score


def check_company(callbacks: list[Any]) -> None:
    if any(isinstance(each, keras.callbacks.TerminateOnNaN) for each in callbacks):
        raise ValueError(
            "`TerminateOnNaN` would end `fit` before `recover=True` could go back. "
            "Leave it out: the monitor stops a run that it cannot cure."
        )
    if sum(getattr(each, "recover", False) is True for each in callbacks) > 1:
        raise ValueError("Only one monitor in a `fit` can have `recover=True`.")


def saves_between_batches(model: Any, callbacks: list[Any]) -> bool:
    """Whether all processes do. One that looked at the run alone would hang."""
    saves = any(isinstance(getattr(each, "save_freq", None), int) for each in callbacks)
    strategy = keras_private.strategy(model.optimizer)
    return not ops.highest(np.array([not saves], "float32"), strategy)[0]


def mend(logs: dict[str, Any], sound: dict[str, float]) -> None:
    """Replace the training metrics. NaN would pass for a best that nothing can beat."""
    for name in logs:
        if not name.startswith("val_"):
            logs[name] = sound.get(name, 0.0 if is_score(name) else math.inf)
