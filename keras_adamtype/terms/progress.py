"""How a run's loss and learning rate have gone so far, in a few numbers."""

import collections
import copy
import math

import numpy as np

from keras_adamtype.records.updates import LONG_WINDOW, MOST_EPOCHS, Updates, level


class Progress:
    """Sums up the updates of a run as they are read.

    Attributes:
        count: The updates that it has been given.
        first_loss: The first finite loss, or NaN.
        peak_rate: The highest learning rate.
        last_rate: The learning rate of the latest update.
        epochs: The logs of each epoch, with its `epoch` (from 1) and its last `step`.
    """

    def __init__(self) -> None:
        self.count = 0
        self.first_loss = self.peak_rate = self.last_rate = math.nan
        self.epochs = collections.deque[dict[str, float]](maxlen=MOST_EPOCHS)
        self._recent_losses = np.zeros(0)
        self._rate_direction, self._rate_turns = 0.0, 0

    def add(self, updates: Updates) -> None:
        self.count += len(updates)
        finite = updates.loss[np.isfinite(updates.loss)]
        if math.isnan(self.first_loss) and finite.size:
            self.first_loss = float(finite[0])
        self._recent_losses = np.r_[self._recent_losses, updates.loss][-LONG_WINDOW:]
        self._add_rates(updates.rate)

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

    def copy(self) -> "Progress":
        other = copy.copy(self)
        other.epochs = self.epochs.copy()
        return other
