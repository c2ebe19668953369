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

# On a resume, a schedule is taken for the same one if its peak is within this share.
_SAME_PEAK = 0.2


def rate_variables(optimizer: Any) -> list[Any]:
    """Return the variables that set the learning rate. A rollback skips them."""
    auto = auto_rate_of(optimizer)
    return auto.settings if auto else [keras_private.learning_rate_source(optimizer)]


class Rates:
    """Lowers the learning rates of a model's optimizers during one `fit`.

    Args:
        callbacks: Those of the `fit`. A `LearningRateScheduler` among them is scaled
            too.
    """

    def __init__(self, callbacks: list[Any]) -> None:
        self._schedulers = [
            callback
            for callback in callbacks
            if isinstance(callback, keras.callbacks.LearningRateScheduler)
        ]
        self._factor = 1.0  # the product of all cuts
        self._ceiling = math.inf  # the peak rate after the last cut
        self._undo = contextlib.ExitStack()
        # The rate that `fit` began with, and a scheduler's latest call.
        self._last_schedule_call: tuple[float, Callable[[], float]] | None = None

    @contextlib.contextmanager
    def kept_lowered(self) -> Iterator[None]:
        """While entered, keep schedulers and other callbacks from undoing a cut."""
        with (
            self._undo,
            patches.around_schedule(self._schedulers, self._scaled_schedule),
        ):
            yield

    def _scaled_schedule(self, _: Any, schedule: Any, epoch: int, *rate: float) -> Any:
        """Call a scheduler's function on the uncut rate, and cut its result."""

        def call() -> Any:
            return self._factor * schedule(epoch, *(x / self._factor for x in rate))

        # Keras offers the rate, and calls again without it if that is refused.
        first_rate = (
            self._last_schedule_call[0] if self._last_schedule_call else rate[0]
        )
        self._last_schedule_call = first_rate, call
        return call()

    def was_raised_again(self, rate: float) -> bool:
        """Whether `rate` is far above the last cut, so that something has undone it."""
        return not self._schedulers and rate > 2 * self._ceiling

    def lower(
        self, model: Any, optimizers: list[Any], updates: range, old: float, new: float
    ) -> tuple[float, float]:
        """Scale the learning rates down. Return their new peak, and the factor.

        Args:
            model: The model in training.
            optimizers: Its optimizers, without their wrappers.
            updates: The update counts that remain after the rollback.
            old: The rate that did harm.
            new: The highest rate to allow over those updates.
        """
        factor = new / max(old, peak_of(optimizers, len(updates), updates.start))
        if self._ceiling == math.inf and not self._schedulers:
            fixed = filter(keras_private.has_fixed_learning_rate, optimizers)
            rates = [*map(keras_private.learning_rate_source, fixed)]
            self._undo.enter_context(patches.around_assign(rates, self._capped_assign))
        self._ceiling = factor * max(old, peak_of(optimizers, updates.stop, 0))
        self._scale(model, optimizers, factor)
        for auto in filter(None, map(auto_rate_of, optimizers)):
            auto.hold_below(self._ceiling)
        return self._ceiling, factor

    def _capped_assign(self, rate: Any, assign: Any, value: Any) -> Any:
        """Assign a rate, up to the ceiling: a callback may set it at every batch."""
        rate = keras.ops.cast(value, rate.dtype)
        return assign(keras.ops.minimum(rate, self._ceiling))

    def _scale(self, model: Any, optimizers: list[Any], factor: float) -> None:
        """Multiply the rates by `factor`, except "auto", which gets a ceiling."""
        self._factor *= factor
        scale_rates(model, [x for x in optimizers if not auto_rate_of(x)], factor)

    def resume(
        self, model: Any, optimizers: list[Any], earlier: list[Recovery], length: int
    ) -> None:
        """Apply the cuts of `earlier` recoveries to a schedule again, after a resume.

        A checkpoint holds a constant rate, or the ceiling of "auto", but no schedule. A
        schedule that the user has changed since is left alone.
        """
        peaks = [
            recovery.learning_rate for recovery in earlier if recovery.learning_rate
        ]
        factor = math.prod(recovery.rate_factor for recovery in earlier) / self._factor
        if not peaks:
            return
        if not all(map(keras_private.has_fixed_learning_rate, optimizers)):
            peak = factor * peak_of(optimizers, length, 0)
            if math.isclose(peak, peaks[-1], rel_tol=_SAME_PEAK):
                self._scale(model, optimizers, factor)
        elif self._last_schedule_call and len(optimizers) == 1:
            first_rate, call = self._last_schedule_call
            # Is the scheduler's rate nearer to that before the cuts than after them?
            if call() * math.sqrt(factor) > first_rate:
                self._factor *= factor
                optimizers[0].learning_rate = call()
