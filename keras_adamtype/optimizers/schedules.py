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

# The share of a squeezed schedule that its warm-up may be stretched to.
_LONGEST_WARM_UP = 1 / 3
# A schedule is sampled this often at even distances, and as often at growing ones.
_SCHEDULE_SAMPLES = 64
# The arguments of Keras' own schedules that are learning rates.
_RATE_ARGUMENTS = ("initial_learning_rate", "end_learning_rate", "warmup_target")


@dataclass(frozen=True)
class Shape:
    """The course of a learning rate over a run, as samples to interpolate between.

    Attributes:
        updates: The sampled updates, counted from 0, in ascending order.
        rates: The learning rate at each of them.
    """

    updates: np.ndarray
    rates: np.ndarray

    @classmethod
    def of(cls, rate_at: Callable[[int], float], length: int) -> "Shape":
        """Sample the function `rate_at` over the updates from 0 to `length` − 1."""
        even = np.linspace(0, length - 1, _SCHEDULE_SAMPLES)
        # Dense at the start, since a warm-up may be a tiny share of the run.
        early = np.geomspace(1, length, _SCHEDULE_SAMPLES) - 1
        updates = np.unique(np.concatenate([even, early]).astype(int))
        return cls(updates, np.array([rate_at(int(t)) for t in updates]))

    @property
    def peak(self) -> float:
        return float(self.rates.max())

    @property
    def decay(self) -> float:
        """The share of its peak that the learning rate has lost by the end."""
        return float(1 - self.rates[-1] / self.peak) if self.peak else 0.0

    def cut_to(self, updates: int) -> "Shape":
        """Return the course of the learning rate over only the first `updates`."""
        return Shape.of(
            lambda t: float(np.interp(t, self.updates, self.rates)), updates
        )

    def squeezed(self, updates: int) -> np.ndarray:
        """Compress the course into a run of `updates`, such as a short trial.

        Returns each update's learning rate as a share of the peak. The warm-up keeps
        its own length as far as there is room, since a shorter one may not do its job.
        """
        if not self.peak:
            return np.ones(updates)
        peak_at = self.updates[self.rates.argmax()]
        end = max(self.updates[-1], 1)
        warm_up = max(peak_at * updates / end, min(peak_at, _LONGEST_WARM_UP * updates))
        in_full_run = np.interp(
            np.arange(updates) + 0.5, [0, warm_up, updates], [0, peak_at, end]
        )
        return np.asarray(np.interp(in_full_run, self.updates, self.rates) / self.peak)


def shape_of(optimizer: Any, updates: int, start: int | None = None) -> Shape:
    """Return the course of an optimizer's learning rate over the next `updates`.

    Args:
        start: The count of updates to begin at, if not the optimizer's present one.
    """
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
    """Return the highest learning rate of any optimizer, over `shape_of`'s updates."""
    updates = max(updates, 1)
    return max(shape_of(optimizer, updates, start).peak for optimizer in optimizers)


@keras.saving.register_keras_serializable(package="keras_adamtype")
class ScaledSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Another learning-rate schedule, times a constant factor."""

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
    """Multiply the learning rate of each of a model's `optimizers` by `factor`.

    A schedule is compiled into the training step, which is then traced again.
    """
    for optimizer in optimizers:
        source = keras_private.learning_rate_source(optimizer)
        if keras_private.has_fixed_learning_rate(optimizer):
            optimizer.learning_rate = factor * float(source.numpy())
        elif isinstance(source, schedules.LearningRateSchedule):
            optimizer.learning_rate = _scaled_schedule(source, factor)
        else:
            optimizer.learning_rate = functools.partial(_scaled_call, source, factor)
    is_compiled_in = not all(map(keras_private.has_fixed_learning_rate, optimizers))
    if is_compiled_in and not train_function.retrace(model):
        raise ValueError(
            "`model.train_function` has been replaced, and may keep the old schedule."
        )


def _scaled_call(rate: Callable[[], Any], factor: float) -> Any:
    """Return `factor` times the value of a learning rate that is a plain callable."""
    return factor * rate()


def _scaled_schedule(schedule: Any, factor: float) -> Any:
    """Return `schedule` times `factor`.

    One of Keras' own keeps its class, so that a saved model loads without this package.
    """
    if not type(schedule).__module__.startswith("keras."):
        return ScaledSchedule(schedule, factor)
    config = schedule.get_config()
    for name in _RATE_ARGUMENTS:
        if config.get(name) is not None:
            config[name] = factor * float(config[name])
    if "values" in config:
        config["values"] = [factor * float(x) for x in config["values"]]
    return type(schedule).from_config(config)
