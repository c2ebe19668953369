"""Averages the traced updates between one logged point and the next."""

from typing import NamedTuple

import numpy as np

from keras_adamtype.records.updates import Updates


class Means(NamedTuple):
    has_gradient: np.ndarray
    gradient_norm: np.ndarray
    update_to_weight: np.ndarray
    zero_share: np.ndarray
    dead_share: np.ndarray
    total_gradient_norm: float
    total_update_to_weight: float
    loss: float
    last_rate: float


class RunningMeans:
    """Serves several readers, each of which gets the means since its own last call."""

    def __init__(self) -> None:
        self._sums: dict[str, list[np.ndarray]] = {}

    @np.errstate(all="ignore")
    def add(self, updates: Updates, sizes: np.ndarray) -> None:
        is_present, has_step = updates.gradient != -1, ~np.isnan(updates.step)
        by_variable = [
            is_present.sum(0),
            np.square(updates.gradient, dtype="float64").sum(0, where=is_present),
            has_step.sum(0),
            np.square(updates.step, dtype="float64").sum(0, where=has_step),
        ]
        losses = updates.loss[np.isfinite(updates.loss)]
        of_losses = np.array([losses.sum(dtype=float), losses.size])
        new = [np.array(by_variable), updates.nonzero, of_losses]
        for reader in "point", "layers", "epoch":
            self._sums[reader] = [*map(np.add, self._sums.get(reader, (0, 0, 0)), new)]
        self._weight_sq = np.mean(np.square(updates.weight, dtype="float64"), 1)
        self._sizes, self._rate = sizes, float(updates.rate[-1])

    @np.errstate(all="ignore")
    def take(self, reader: str) -> Means | None:
        if reader not in self._sums:
            return None
        by_variable, nonzero, (loss, losses) = self._sums.pop(reader)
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
        )
