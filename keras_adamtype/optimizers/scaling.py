"""Multiplies learning rates of any form."""

import functools
from collections.abc import Callable
from typing import Any

from keras.optimizers import schedules

from keras_adamtype.backend import keras_private, train_function
from keras_adamtype.optimizers.scaled_schedule import ScaledSchedule

# The arguments of Keras' own schedules that are rates.
_RATES = ("initial_learning_rate", "end_learning_rate", "warmup_target")


def scale_rates(model: Any, optimizers: list[Any], factor: float) -> None:
    for each in optimizers:
        source = keras_private.learning_rate_source(each)
        if keras_private.has_fixed_learning_rate(each):
            each.learning_rate = factor * float(source.numpy())
        elif isinstance(source, schedules.LearningRateSchedule):
            each.learning_rate = _scaled(source, factor)
        else:
            each.learning_rate = functools.partial(_times, source, factor)
    is_compiled_in = not all(map(keras_private.has_fixed_learning_rate, optimizers))
    if is_compiled_in and not train_function.retrace(model):
        raise ValueError(
            "`model.train_function` has been replaced, and may keep the old schedule."
        )


def _times(rate: Callable[[], Any], factor: float) -> Any:
    return factor * rate()


def _scaled(schedule: Any, factor: float) -> Any:
    """Return one of Keras' own where it can, so that the file loads without us."""
    if not type(schedule).__module__.startswith("keras."):
        return ScaledSchedule(schedule, factor)
    config = schedule.get_config()
    for name in _RATES:
        if config.get(name) is not None:
            config[name] = factor * float(config[name])
    if "values" in config:
        config["values"] = [factor * float(x) for x in config["values"]]
    return type(schedule).from_config(config)
