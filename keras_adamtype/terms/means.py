"""Averages the traced updates between one logged point and the next."""

from typing import NamedTuple

import numpy as np

from keras_adamtype.records.updates import Updates

# Two sums of the same squares may differ by this factor.
_ROUNDING = 1.001


class Means(NamedTuple):
    """Means per update over an interval. Each array has a value for each variable."""

    has_gradient: np.ndarray
    gradient_norm: np.ndarray
    update_to_weight: np.ndarray
    zero_share: np.ndarray
    dead_share: np.ndarray
    total_gradient_norm: float
    total_update_to_weight: float
    loss: float
    last_rate: float
    raw_gradient_norm: float  # before clipping; NaN if there is none
    clipped_share: float  # of the updates; NaN if there is no clipping


class RunningMeans:
    """Averages updates for three readers: `point`, `layers` and `epoch`."""

    def __init__(self) -> None:
        self._sums: dict[str, list[np.ndarray]] = {}

    @np.errstate(all="ignore")
    def add(self, updates: Updates, sizes: np.ndarray) -> None:
        """Add updates. `sizes` are the variables' counts of coordinates."""
        is_present, has_step = updates.gradient != -1, ~np.isnan(updates.step)
        by_variable = [
            is_present.sum(0),
            np.square(updates.gradient, dtype="float64").sum(0, where=is_present),
            has_step.sum(0),
            np.square(updates.step, dtype="float64").sum(0, where=has_step),
        ]
        losses = updates.loss[np.isfinite(updates.loss)]
        of_losses = np.array([losses.sum(dtype=float), losses.size])
        new = [np.array(by_variable), updates.nonzero, of_losses, _of_clipping(updates)]
        for reader in "point", "layers", "epoch":
            self._sums[reader] = [
                *map(np.add, self._sums.get(reader, [0] * len(new)), new)
            ]
        self._weight_sq = np.mean(np.square(updates.weight, dtype="float64"), 1)
        self._sizes, self._rate = sizes, float(updates.rate[-1])

    @np.errstate(all="ignore")
    def take(self, reader: str) -> Means | None:
        """Return the means since this reader's last call, if there were updates."""
        if reader not in self._sums:
            return None
        by_variable, nonzero, (loss, losses), clipping = self._sums.pop(reader)
        raw_norm, clipped, finite = clipping
        count, gradient_sq, step_count, step_sq = by_variable
        step_sq, used = step_sq / step_count, count > 0
        total, whole = (x[used] @ self._sizes[used] for x in (step_sq, self._weight_sq))
        return Means(
            used,
            np.sqrt(gradient_sq / count),
            np.sqrt(step_sq / self._weight_sq),
            1 - nonzero.mean(1) / count,
            np.mean(nonzero == 0, 1),
            float(np.sqrt(gradient_sq.sum() / count.max())),
            float(np.sqrt(total / whole)),
            float(loss / losses),
            self._rate,
            float(raw_norm / finite),
            float(clipped / finite),
        )


def _of_clipping(updates: Updates) -> np.ndarray:
    """Return the sum of the norms before clipping, and two counts of updates.

    Those are of the updates that were clipped, and of all whose norm is finite.
    """
    if updates.raw_gradient is None:
        return np.zeros(3)
    raw = updates.raw_gradient.astype("float64")
    norms = np.linalg.norm(raw, axis=1)
    is_finite = np.isfinite(norms)
    is_clipped = (raw > _ROUNDING * np.maximum(updates.gradient, 0)).any(1)
    return np.array(
        [norms[is_finite].sum(), (is_clipped & is_finite).sum(), is_finite.sum()]
    )
