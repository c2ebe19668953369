"""Tells when the count of updates has crossed a multiple, without reading it often."""

import math


class Pacer:
    """Says when the update count has crossed a multiple of `period`.

    One batch hook can stand for no update (accumulation, a skipped overflow) or for
    several. Reading the count makes the host wait for the device, so it is read
    only when it could have crossed.
    """

    def __init__(self, period: int | str, updates_per_call: int = 1) -> None:
        self._period = period
        self._updates_per_call = float(updates_per_call)
        self.restart(None)

    def restart(self, count: int | None) -> None:
        """Go on from `count`, or from one call before the next that is read."""
        self._count, self._calls, self._calls_to_wait = count, 0, 1

    def set_period(self, period: int) -> None:
        self._period = period

    def may_be_due(self) -> bool:
        """Count a batch hook. If this is true, call `is_due` next."""
        self._calls += 1
        return self._period != "epoch" and self._calls >= self._calls_to_wait

    def is_due(self, count: int) -> bool:
        """Return whether a multiple lies between the last count read and `count`."""
        period, before = int(self._period), self._count
        if before is None:
            before = max(count - round(self._updates_per_call), 0)
        rate = (count - before) / self._calls
        self._updates_per_call = max(self._updates_per_call, rate)
        self.restart(count)
        remaining = period - count % period
        self._calls_to_wait = math.ceil(remaining / self._updates_per_call)
        return count // period != before // period
