"""Lowers learning rates of any form, and keeps them lowered."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_adamtype.backend import keras_private, patches
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from keras_adamtype.optimizers.schedules import peak_of, scale_rates
from keras_adamtype.records.point import Recovery

_SAME_PEAK = 0.2


def rate_variables(optimizer: Any) -> list[Any]:
    """Return what callbacks set a rate by. Going back leaves these as they are."""
    auto = auto_rate_of(optimizer)
    return auto.settings if auto else [keras_private.learning_rate_source(optimizer)]


class Rates:
    """Those of a model's optimizers, for one `fit`."""

    def __init__(self, callbacks: list[Any]) -> None:
        kind = keras.callbacks.LearningRateScheduler
        self._schedulers = [each for each in callbacks if isinstance(each, kind)]
        self._factor, self._ceiling = 1.0, math.inf
        self._undo = contextlib.ExitStack()
        # The rate that `fit` began with, and a scheduler's latest call.
        self._call: tuple[float, Callable[[], float]] | None = None

    @contextlib.contextmanager
    def kept_lowered(self) -> Iterator[None]:
        """Have each `LearningRateScheduler` work on the rate as it would have been."""
        with self._undo, patches.around_schedule(self._schedulers, self._scaled):
            yield

    def _scaled(self, _: Any, schedule: Any, epoch: int, *rate: float) -> Any:
        def call() -> Any:
            return self._factor * schedule(epoch, *(x / self._factor for x in rate))

        # Keras offers the rate, and calls again without it if that is refused.
        held = self._call[0] if self._call else rate[0]
        self._call = held, call
        return call()

    def is_uncut(self, rate: float) -> bool:
        return not self._schedulers and rate > 2 * self._ceiling

    def lower(
        self, model: Any, optimizers: list[Any], span: range, old: float, new: float
    ) -> tuple[float, float]:
        """Hold the updates in `span` to `new`. Return the peak and the factor."""
        factor = new / max(old, peak_of(optimizers, len(span), span.start))
        if self._ceiling == math.inf and not self._schedulers:
            fixed = filter(keras_private.has_fixed_learning_rate, optimizers)
            rates = [*map(keras_private.learning_rate_source, fixed)]
            self._undo.enter_context(patches.around_assign(rates, self._capped))
        self._ceiling = factor * max(old, peak_of(optimizers, span.stop, 0))
        self._scale(model, optimizers, factor)
        for auto in filter(None, map(auto_rate_of, optimizers)):
            auto.hold_below(self._ceiling)
        return self._ceiling, factor

    def _capped(self, rate: Any, assign: Any, value: Any) -> Any:
        """A callback of the user's may set the rate anew at every batch."""
        rate = keras.ops.cast(value, rate.dtype)
        return assign(keras.ops.minimum(rate, self._ceiling))

    def _scale(self, model: Any, optimizers: list[Any], factor: float) -> None:
        self._factor *= factor
        scale_rates(model, [x for x in optimizers if not auto_rate_of(x)], factor)

    def resume(
        self, model: Any, optimizers: list[Any], earlier: list[Recovery], length: int
    ) -> None:
        """Lower a schedule again, unless the user has chosen another since.

        A checkpoint holds a number, or the ceiling of "auto", but no schedule.
        """
        peaks = [each.learning_rate for each in earlier if each.learning_rate]
        factor = math.prod(each.rate_factor for each in earlier) / self._factor
        if not peaks:
            return
        if not all(map(keras_private.has_fixed_learning_rate, optimizers)):
            peak = factor * peak_of(optimizers, length, 0)
            if math.isclose(peak, peaks[-1], rel_tol=_SAME_PEAK):
                self._scale(model, optimizers, factor)
        elif self._call and len(optimizers) == 1:
            held, call = self._call
            # Nearer to the rate before the cuts than to the one after.
            if call() * math.sqrt(factor) > held:
                self._factor *= factor
                optimizers[0].learning_rate = call()
