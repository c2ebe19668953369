"""How a run's loss and learning rate have gone so far, in a few numbers."""

import collections
import copy
import math
from typing import NamedTuple

import numpy as np

from keras_adamtype.records.point import Point
from keras_adamtype.records.updates import (
    LONG_WINDOW,
    MOST_EPOCHS,
    SHORT_WINDOW,
    Thinned,
    Updates,
    level,
)

# A rate that ends below this share of its value half-way has been lowered.
_LOWERED = 0.75


class _Totals(NamedTuple):
    """Running totals up to one update, whose differences give any stretch's mean."""

    step: float
    loss_sum: float
    loss_count: float
    rate: float  # of that update


class Progress:
    """Sums up the updates of a run as they are read.

    Attributes:
        count: The updates that it has been given.
        first_loss: The first finite loss, or NaN.
        has_negative_loss: Whether any was below 0, which is then no lower bound.
        peak_rate: The highest learning rate.
        last_rate: The learning rate of the latest update.
        epochs: The logs of each epoch, with its `epoch` (from 1) and its last `step`.
    """

    def __init__(self) -> None:
        self.count = 0
        self.first_loss = self.peak_rate = self.last_rate = math.nan
        self.has_negative_loss = False
        self.epochs = collections.deque[dict[str, float]](maxlen=MOST_EPOCHS)
        self._recent_losses = np.zeros(0)
        self._rate_direction, self._rate_turns = 0.0, 0
        self._earlier = Thinned[_Totals](1.02)
        self._now: _Totals | None = None

    def add(self, updates: Updates) -> None:
        self.count += len(updates)
        finite = updates.loss[np.isfinite(updates.loss)]
        if math.isnan(self.first_loss) and finite.size:
            self.first_loss = float(finite[0])
        self.has_negative_loss |= bool((finite < 0).any())
        self._recent_losses = np.r_[self._recent_losses, updates.loss][-LONG_WINDOW:]
        self._add_rates(updates.rate)
        for rows in updates.slices(SHORT_WINDOW):
            losses = updates.loss[rows][np.isfinite(updates.loss[rows])]
            steps = updates.start + rows.start, updates.start + rows.stop
            rate = float(updates.rate[rows.stop - 1])
            self._add_totals(*steps, float(losses.sum(dtype=float)), losses.size, rate)

    def add_logged(self, points: list[Point]) -> None:
        """Take in the losses that another process has logged of this run."""
        start = 0
        for point in points:
            if point.step > start and math.isfinite(point.loss):
                count = point.step - start
                rate = point.last_learning_rate
                self._add_totals(start, point.step, count * point.loss, count, rate)
                self.has_negative_loss |= point.loss < 0
                start = point.step

    def _add_totals(
        self, start: int, end: int, loss_sum: float, loss_count: int, rate: float
    ) -> None:
        """Add the losses of the updates between two counts."""
        before = self._now or _Totals(start, 0.0, 0, rate)
        # At fixed counts, so that the result does not depend on when they were read.
        if self._now is None or start % SHORT_WINDOW == 0 or end - start > SHORT_WINDOW:
            self._earlier.add(before.step, before)
        self._now = _Totals(
            end, before.loss_sum + loss_sum, before.loss_count + loss_count, rate
        )

    def _add_rates(self, rates: np.ndarray) -> None:
        moves = np.sign(np.diff(rates, prepend=self.last_rate))
        directions = np.r_[self._rate_direction, np.nan_to_num(moves)]
        directions = directions[directions != 0]
        self._rate_turns += int(np.count_nonzero(np.diff(directions)))
        self._rate_direction = directions[-1] if directions.size else 0.0
        self.peak_rate = float(np.fmax(self.peak_rate, rates.max()))
        self.last_rate = float(rates[-1])

    @property
    def recent_loss(self) -> float:
        """The mean loss of the latest hundred updates, or NaN."""
        return level(self._recent_losses)

    @property
    def rate_swings(self) -> bool:
        """Whether the rate has turned more often than the once that ends a warm-up."""
        return self._rate_turns > 1

    def gain_in_second_half(self) -> float:
        """Return the mean loss half-way through, less that at the end; or NaN.

        Each mean is over a tenth of the updates that have been seen.
        """
        return self._mean_loss(0.45, 0.55) - self._mean_loss(0.9, 1.0)

    def rate_fell_in_second_half(self) -> bool:
        return bool(self.last_rate < _LOWERED * self._totals_at(0.5).rate)

    def _mean_loss(self, first: float, last: float) -> float:
        """Return the mean loss between two fractions of the run, or NaN."""
        start, end = self._totals_at(first), self._totals_at(last)
        count = end.loss_count - start.loss_count
        return (end.loss_sum - start.loss_sum) / count if count else math.nan

    def _totals_at(self, fraction: float) -> _Totals:
        """Return the totals at a fraction of the run, between those that are kept."""
        if self._now is None:
            return _Totals(0, 0.0, 0, math.nan)
        kept = np.array([*self._earlier.items.values(), self._now])
        steps = kept[:, 0]
        step = steps[0] + fraction * (steps[-1] - steps[0])
        return _Totals(*(np.interp(step, steps, column) for column in kept.T))

    def copy(self) -> "Progress":
        other = copy.copy(self)
        other.epochs, other._earlier = self.epochs.copy(), copy.copy(self._earlier)
        return other
