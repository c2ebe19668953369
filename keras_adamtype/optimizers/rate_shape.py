"""The course of an optimizer's learning rate over a run, whatever its form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops

_LONGEST_WARM_UP = 1 / 3  # of a trial
_SAMPLES = 64


@dataclass(frozen=True)
class Shape:
    """A learning rate over the real run."""

    updates: np.ndarray
    rates: np.ndarray

    @classmethod
    def of(cls, rate_at: Callable[[int], float], length: int) -> "Shape":
        # A warm-up may be a tiny share of the run.
        spread = (
            np.linspace(0, length - 1, _SAMPLES),
            np.geomspace(1, length, _SAMPLES) - 1,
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
