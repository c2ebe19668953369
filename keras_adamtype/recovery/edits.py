"""What callbacks set between two updates is the user's, and survives going back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import patches
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.train_function import is_between_steps
from keras_adamtype.failsafe import Failsafe


class Edits:
    """The latest of each weight, with the count of batches at which it was made."""

    def __init__(
        self, model: Any, clock: Callable[[], int], failsafe: Failsafe
    ) -> None:
        self._model, self._clock, self._failsafe = model, clock, failsafe
        self._made: dict[int, tuple[int, Any, Any]] = {}

    def noting(self) -> patches.Context:
        return patches.around_assign(self._model.weights, self._assign)

    def _assign(self, variable: Any, assign: Any, value: Any) -> Any:
        result = assign(value)
        if is_between_steps(self._model) and not ops.is_traced(variable.value):
            # On the device, so that a callback which edits at each batch never waits.
            with self._failsafe("keep what a callback has set"):
                copy = keras.ops.copy(keras.ops.stop_gradient(variable.value))
                self._made[id(variable)] = self._clock(), variable, copy
        return result

    @contextlib.contextmanager
    def unnoted(self) -> Iterator[None]:
        made = dict(self._made)
        try:
            yield
        finally:
            self._made = made

    def forget_the_spoilt(self, onset: int) -> None:
        """Trainable weights that were set after the onset may derive from the wreck."""
        edits = self._made.items()
        self._made = {k: x for k, x in edits if x[0] <= onset or not x[1].trainable}

    def since(self, batches: int) -> dict[int, np.ndarray]:
        made = {k: ops.to_host(x[2]) for k, x in self._made.items() if x[0] > batches}
        return {k: x for k, x in made.items() if np.isfinite(x).all()}
