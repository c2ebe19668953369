"""Tells the user when the guard is skipping every update, with no monitor."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Tensor, Variable
from keras_adamtype.records.failsafe import warn
from keras_adamtype.records.format_1 import GUARD_COUNTS

FROZEN_AFTER = 20  # skips in a row
_MESSAGE = (
    "The guard is skipping every update, as the gradients are NaN or infinite, so "
    "nothing is being learnt. Check the data, the loss and the weights for NaN."
)
# Reading the counts waits for the device.
_BATCHES_PER_LOOK = 100


class Alarm:
    """Sounds once for each stretch of skips."""

    def __init__(self) -> None:
        self._has_sounded = self._is_in_fit = False
        self._calls = 0

    def hear(self, streak: int, enough: int = FROZEN_AFTER) -> None:
        if streak >= enough and not self._has_sounded:
            warn(_MESSAGE)
        self._has_sounded = streak >= enough or (self._has_sounded and streak > 0)

    def after_update(self, counts: Variable, gradient: Tensor) -> None:
        """Listen in a custom loop."""
        if self._is_in_fit:
            return
        position = GUARD_COUNTS.index("skipped_in_a_row")
        if ops.is_traced(gradient):
            ops.print_if(counts.value[position] == FROZEN_AFTER, _MESSAGE)
            return
        self._calls += 1
        if self._calls % FROZEN_AFTER == 0:
            self.hear(int(counts.numpy()[position]))

    @contextlib.contextmanager
    def in_fit(self, optimizer: Any, arguments: dict[str, Any]) -> Iterator[None]:
        listener = _Listener(self, optimizer)
        others: Any = arguments.get("callbacks")
        is_listed = isinstance(others, keras.callbacks.CallbackList)
        if is_listed:
            listener.set_model(others.model)
            others.append(listener)
        else:
            arguments["callbacks"] = [*keras.tree.flatten(others or []), listener]
        self._is_in_fit, self._has_sounded = True, False
        try:
            yield
        finally:
            self._is_in_fit = False
            if is_listed:
                others.callbacks.remove(listener)


class _Listener(keras.callbacks.Callback):
    def __init__(self, alarm: Alarm, optimizer: Any) -> None:
        super().__init__()
        self._alarm, self._optimizer, self._batches = alarm, optimizer, 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._batches % _BATCHES_PER_LOOK == _BATCHES_PER_LOOK - 1:
            self._listen(FROZEN_AFTER)
        self._batches += 1

    def on_train_end(self, logs: Any = None) -> None:
        period = self._optimizer.gradient_accumulation_steps or 1
        self._listen(min(FROZEN_AFTER, max(self._batches // period, 1)))

    def _listen(self, enough: int) -> None:
        keras_private.sync_state(self._model)
        counts = self._optimizer.guard_counts()
        self._alarm.hear(counts["skipped_in_a_row"], enough)
