"""Decides when a callback logs, by the optimizer's count of updates."""

import math
from collections.abc import Callable

from keras_adamtype import checks


def check_frequency(update_freq: int | str) -> int | str:
    if update_freq == "epoch":
        return "epoch"
    try:
        return checks.integer("update_freq", update_freq)
    except ValueError:
        raise ValueError(
            '`update_freq` must be an integer >= 1 or "epoch". '
            f"Received: update_freq={update_freq!r}"
        ) from None


class Pacer:
    """Says when the update count has crossed a multiple of `period`.

    One batch hook can stand for no update (accumulation, a skipped overflow) or for
    several. Reading the count makes the host wait for the device, so it is read
    only when it could have crossed.
    """

    def __init__(
        self,
        period: int | str,
        read_count: Callable[[], int],
        updates_per_call: int = 1,
    ) -> None:
        self._period = period
        self._read_count = read_count
        self._count = read_count()
        self._updates_per_call = float(updates_per_call)
        self._calls = 0
        self._calls_to_wait = 1

    def is_due(self) -> bool:
        if isinstance(self._period, str):
            return False
        self._calls += 1
        if self._calls < self._calls_to_wait:
            return False
        before, self._count = self._count, self._read_count()
        rate = (self._count - before) / self._calls
        self._updates_per_call = max(self._updates_per_call, rate)
        remaining = self._period - self._count % self._period
        self._calls, self._calls_to_wait = (
            0,
            math.ceil(remaining / self._updates_per_call),
        )
        return self._count // self._period != before // self._period
