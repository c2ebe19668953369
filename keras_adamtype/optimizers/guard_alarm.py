"""Tells the user when the guard is skipping every update, with no monitor."""

import contextlib
from collections.abc import Iterator

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Tensor, Variable
from keras_adamtype.failsafe import warn
from keras_adamtype.records.format_1 import GUARD_COUNTS

FROZEN_AFTER = 20  # skips in a row
_MESSAGE = (
    "The guard is skipping every update, as the gradients are NaN or infinite, so "
    "nothing is being learnt. Check the data, the loss and the weights for NaN."
)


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
    def heard_by_a_callback(self) -> Iterator[None]:
        self._is_in_fit, self._has_sounded = True, False
        try:
            yield
        finally:
            self._is_in_fit = False
