"""Spoilt moving statistics, which show in no loss and no gradient."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.checks.blow_ups import Blame, BlowUp

_JUMP = 300.0


@dataclass(frozen=True)
class Statistics:
    """By layer: the mean moving variance, and that of the batches since `before`."""

    step: int
    moving: np.ndarray
    fed: np.ndarray
    has_jumped: np.ndarray
    before: int

    @classmethod
    def of(cls, layers: list[Any], step: int) -> "Statistics":
        each = [ops.to_host(x.moving_variance).mean(dtype=float) for x in layers]
        nothing = np.zeros(len(each))
        return cls(step, np.array(each), nothing, nothing > 0, step)

    @np.errstate(all="ignore")
    def next(
        self, layers: list[Any], step: int, batches: int, can_wait: bool
    ) -> tuple["Statistics", BlowUp | None]:
        """Read them again. A jump that lasts follows the weights or the data."""
        moving = self.of(layers, step).moving
        kept = np.array([x.momentum for x in layers]) ** batches
        fed = np.maximum((moving - kept * self.moving) / (1 - kept), 0)
        has_jumped = fed > _JUMP * np.maximum(self.fed, self.moving)
        now = Statistics(step, moving, fed, has_jumped, self.step) if batches else self
        has_passed = self.has_jumped & (self.fed > _JUMP * now.fed) & (now is not self)
        is_urgent = now.has_jumped & (not can_wait and now.before > 0)
        is_broken = ~np.isfinite(moving)
        if not (is_spoilt := has_passed | is_urgent | is_broken).any():
            return now, None
        onset = (self if has_passed.any() else now).before + 1
        sign = f"a batch spoilt the statistics of {layers[is_spoilt.argmax()].name}"
        is_sure = bool((has_passed | is_broken).any())
        return now, BlowUp("spoilt_statistics", onset, Blame.DATA, sign, is_sure)
