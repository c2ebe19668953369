"""Reads and scales a learning rate of any form: a number, a schedule or a callable."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras.optimizers import schedules

from keras_adamtype.backend import keras_private, train_function
from keras_adamtype.backend.active import ops

_LONGEST_WARM_UP = 1 / 3  # of a trial
_SCHEDULE_SAMPLES = 64
# The arguments of Keras' own schedules that are rates.
_RATES = ("initial_learning_rate", "end_learning_rate", "warmup_target")


@dataclass(frozen=True)
class Shape:
    """A learning rate over the real run."""

    updates: np.ndarray
    rates: np.ndarray

    @classmethod
    def of(cls, rate_at: Callable[[int], float], length: int) -> "Shape":
        # A warm-up may be a tiny share of the run.
        spread = (
            np.linspace(0, length - 1, _SCHEDULE_SAMPLES),
            np.geomspace(1, length, _SCHEDULE_SAMPLES) - 1,
        )
        rates = {
            int(t): rate_at(int(t))
            for t in np.unique(np.concatenate(spread).astype(int))
        }
        return cls(np.array([*rates]), np.array([*rates.values()]))

    @property
    def peak(self) -> float:
        return float(self.rates.max())

    @property
    def decay(self) -> float:
        """From 0 for a rate that ends at its peak, to 1 for one that ends at zero."""
        return float(1 - self.rates[-1] / self.peak) if self.peak else 0.0

    def cut_to(self, updates: int) -> "Shape":
        """Return the learning rate over the first so many updates."""
        return Shape.of(
            lambda t: float(np.interp(t, self.updates, self.rates)), updates
        )

    def squeezed(self, updates: int) -> np.ndarray:
        """Return the shares of the peak in so many updates, sparing the warm-up."""
        if not self.peak:
            return np.ones(updates)
        top, end = self.updates[self.rates.argmax()], max(self.updates[-1], 1)
        rise = max(top * updates / end, min(top, _LONGEST_WARM_UP * updates))
        real = np.interp(np.arange(updates) + 0.5, [0, rise, updates], [0, top, end])
        return np.asarray(np.interp(real, self.updates, self.rates) / self.peak)


def shape_of(optimizer: Any, updates: int, start: int | None = None) -> Shape:
    """Return that of so many updates, from now or from the count `start`."""
    source = keras_private.learning_rate_source(optimizer)
    if not isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
        rate = float(ops.to_host(optimizer.learning_rate))
        return Shape.of(lambda _: rate, updates)
    # A schedule counts batches.
    period = optimizer.gradient_accumulation_steps or 1
    first = int(ops.to_host(optimizer.iterations)) if start is None else start

    def rate_at(t: int) -> float:
        return float(
            ops.to_host(source(keras.ops.convert_to_tensor((first + t) * period)))
        )

    return Shape.of(rate_at, updates)


def peak_of(optimizers: list[Any], updates: int, start: int | None = None) -> float:
    return max(shape_of(each, max(updates, 1), start).peak for each in optimizers)


@keras.saving.register_keras_serializable(package="keras_adamtype")
class ScaledSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, schedule: Any, factor: float) -> None:
        if isinstance(schedule, ScaledSchedule):
            schedule, factor = schedule.schedule, schedule.factor * factor
        self.schedule: Any = schedule
        self.factor: float = factor

    def __call__(self, step: Any) -> Any:
        return self.schedule(step) * self.factor

    def get_config(self) -> dict[str, Any]:
        schedule = keras.optimizers.schedules.serialize(self.schedule)
        return {"schedule": schedule, "factor": self.factor}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScaledSchedule":
        schedule = keras.optimizers.schedules.deserialize(config["schedule"])
        return cls(schedule, config["factor"])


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
