"""The latest updates of one optimizer, a few numbers each."""

from dataclasses import dataclass, field

import numpy as np

from keras_adamtype.facts.optimizer import Optimizer
from keras_adamtype.facts.updates import Updates

_KEPT = 600


@dataclass(frozen=True, eq=False)
class Series:
    """A value, so that a state that is kept can hold the series as it then was.

    Attributes:
        end: The count of updates after the last of these.
        seen: How many there have been in this `fit`, with those no longer kept.
        first_loss: That of the first of them.
        columns: By update: the loss, the gradient's norm, the learning rate, and the
            share by which the update before changed the kernels. NaN is unknown.
        earlier_peaks: The largest loss and gradient that are no longer kept.
    """

    end: int
    seen: int = 0
    first_loss: float = np.nan
    columns: np.ndarray = field(default_factory=lambda: np.zeros((4, 0)))
    earlier_peaks: np.ndarray = field(default_factory=lambda: np.zeros(2))

    def __len__(self) -> int:
        return int(self.columns.shape[1])

    def step_at(self, position: int) -> int:
        return self.end - len(self) + position + 1

    @np.errstate(all="ignore")
    def followed_by(self, updates: Updates, optimizer: Optimizer) -> "Series":
        gradient = np.linalg.norm(np.maximum(updates.gradient, 0, dtype=float), axis=1)
        loss = updates.loss.astype(float)
        if optimizer.is_loss_scaled or optimizer.is_guarded:
            # The loss of a batch that was skipped.
            loss[np.isinf(loss) & np.isfinite(gradient)] = np.nan
        size = updates.first_weight.std(1)
        is_kernel = optimizer.is_kernel & (size > 0)
        shares = np.nan_to_num(updates.step[:, is_kernel] / size[is_kernel])
        step = np.median(shares, 1) if shares.size else np.zeros(len(loss))
        columns = np.hstack([self.columns, [loss, gradient, updates.rate, step]])
        dropped = np.abs(np.nan_to_num(columns[:2, :-_KEPT]))
        return Series(
            updates.end,
            self.seen + len(updates),
            loss[0] if np.isnan(self.first_loss) else self.first_loss,
            columns[:, -_KEPT:],
            np.maximum(self.earlier_peaks, dropped.max(1, initial=0)),
        )
