"""Lowers learning rates of any form, and keeps them lowered."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.patches import patched
from keras_adamtype.facts.optimizer import Optimizer
from keras_adamtype.optimizers.rate_shape import peak_of
from keras_adamtype.optimizers.scaling import scale_rates
from keras_adamtype.records.recovery import Recovery
from keras_adamtype.recovery.series import Series
from keras_adamtype.recovery.troubles import Trouble

_LEAST_CUT, _BLIND_CUT = 3, 10
_SAFE_STEP = 0.02  # of the kernels' size
_SAME_PEAK = 0.2


def lower_rate(trouble: Trouble, series: Series, optimizer: Optimizer) -> float:
    """Return the highest rate that the run should use from now on."""
    _, _, rates, steps = series.columns
    at = int(np.clip(trouble.step - series.step_at(0), 0, len(series) - 1))
    rate = rates[at : at + 10].max() or rates.max()
    if trouble.suggested_rate:
        return float(min(trouble.suggested_rate, rates.max() / _LEAST_CUT))
    if rates.max() > 2 * rates[0] and trouble.kind != "runaway_stepsize":
        # It bore the warm-up until here.
        return float(rate / _LEAST_CUT)
    if optimizer.is_adaptive:
        cut = steps[at : at + 2].max() / _SAFE_STEP
    else:
        # Only the first step is in proportion to the rate. Then the gradient grows.
        first = steps[:2].max() if series.seen == len(series) else 0
        cut = optimizer.gain * first / _SAFE_STEP
    return float(rate / max(_BLIND_CUT, cut if math.isfinite(cut) else 0))


class Rates:
    """Those of a model's optimizers, for one `fit`."""

    def __init__(self, callbacks: list[Any]) -> None:
        kind = keras.callbacks.LearningRateScheduler
        self._schedulers = [each for each in callbacks if isinstance(each, kind)]
        self._factor = 1.0
        self._last_call: Callable[[], float] | None = None

    @contextlib.contextmanager
    def around_schedulers(self) -> Iterator[None]:
        """Have each `LearningRateScheduler` work on the rate as it would have been."""
        with contextlib.ExitStack() as undo:
            for each in self._schedulers:
                undo.enter_context(patched(each, schedule=self._scaled(each.schedule)))
            yield

    def _scaled(self, schedule: Callable[..., Any]) -> Callable[..., Any]:
        def scaled(epoch: int, *rate: float) -> Any:
            def call() -> Any:
                return self._factor * schedule(epoch, *(x / self._factor for x in rate))

            self._last_call = call
            return call()

        return scaled

    def scale(self, model: Any, optimizers: list[Any], factor: float) -> None:
        self._factor *= factor
        scale_rates(model, optimizers, factor)

    def resume(
        self, model: Any, optimizers: list[Any], earlier: list[Recovery], length: int
    ) -> None:
        """A checkpoint holds a rate that is a number, but nothing of a schedule."""
        if not (
            peaks := [each.learning_rate for each in earlier if each.learning_rate]
        ):
            return
        factor = math.prod(each.rate_factor for each in earlier)
        if all(map(keras_private.has_fixed_learning_rate, optimizers)):
            self._factor = factor
            if self._last_call and len(optimizers) == 1:
                optimizers[0].learning_rate = self._last_call()
        # Otherwise it has been lowered already, or the user has chosen another.
        elif math.isclose(
            factor * peak_of(optimizers, length, 0), peaks[-1], rel_tol=_SAME_PEAK
        ):
            self.scale(model, optimizers, factor)
