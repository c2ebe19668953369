"""Per-variable means over the updates since the last chart."""

from typing import NamedTuple

import numpy as np

from keras_adamtype.records.updates import Updates


class Tally:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._sums: np.ndarray | int = 0
        self._weight = np.zeros(0)

    @property
    def is_empty(self) -> bool:
        return isinstance(self._sums, int)

    @np.errstate(all="ignore")
    def add(self, updates: Updates) -> None:
        is_present, has_step = updates.gradient != -1, ~np.isnan(updates.step)
        self._sums = self._sums + np.array(
            [
                is_present.sum(0),
                np.square(updates.gradient, dtype="float64").sum(0, where=is_present),
                updates.nonzero.mean(1),
                has_step.sum(0),
                np.square(updates.step, dtype="float64").sum(0, where=has_step),
            ]
        )
        self._weight = np.mean(np.square(updates.weight, dtype="float64"), 1)

    @np.errstate(all="ignore")
    def means(self, sizes: np.ndarray) -> "Means":
        count, gradient_sq, nonzero, step_count, step_sq = np.asarray(self._sums)
        step_sq, has_any = step_sq / step_count, count > 0
        total = step_sq[has_any] @ sizes[has_any]
        return Means(
            has_any,
            np.sqrt(gradient_sq / count),
            np.sqrt(step_sq / self._weight),
            1 - nonzero / count,
            float(np.sqrt(gradient_sq.sum() / count.max())),
            float(np.sqrt(total / (self._weight[has_any] @ sizes[has_any]))),
        )


class Means(NamedTuple):
    has_gradient: np.ndarray
    gradient_norm: np.ndarray
    update_to_weight: np.ndarray
    zero_share: np.ndarray
    total_gradient_norm: float
    total_update_to_weight: float
