"""Spoilt moving statistics, which show in no loss and no gradient."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Variable
from keras_adamtype.model.state import Snapshot
from keras_adamtype.recovery.troubles import Blame, Trouble

_JUMP = 300.0
_GROWN = 2.0


def layers_with_statistics(model: Any) -> list[Any]:
    kind = keras.layers.BatchNormalization
    layers = keras_private.all_layers(model)
    return [x for x in layers if isinstance(x, kind) and x.built and x.trainable]


def have_grown(kernels: list[Variable], earlier: Snapshot) -> bool:
    """Whether some kernel is far larger than it was, and than most were."""
    now, then = (
        np.array([np.abs(x).mean(dtype=float) for x in values])
        for values in (map(ops.to_host, kernels), earlier.values_of(kernels))
    )
    return bool(kernels and (now > _GROWN * np.maximum(then, np.median(then))).any())


@dataclass(frozen=True)
class Statistics:
    """By layer: the mean moving variance, and that of the batches that last fed it."""

    step: int
    moving: np.ndarray
    fed: np.ndarray = field(default_factory=lambda: np.array(np.nan))
    readings: int = 0

    @classmethod
    def of(cls, layers: list[Any], step: int) -> "Statistics":
        each = [ops.to_host(x.moving_variance).mean(dtype=float) for x in layers]
        return cls(step, np.array(each))

    @np.errstate(all="ignore")
    def next(
        self, layers: list[Any], step: int, batches: int, is_growing: Callable[[], bool]
    ) -> "Statistics | Trouble":
        """Read them again, after so many more batches."""
        moving = self.of(layers, step).moving
        if not batches or moving.shape != self.moving.shape:
            return self
        kept = np.array([x.momentum for x in layers]) ** batches
        fed = np.maximum((moving - kept * self.moving) / (1 - kept), 0)
        has_jumped = fed > _JUMP * np.maximum(self.fed, self.moving)
        # Statistics that follow growing weights are right.
        if has_jumped.any() and is_growing():
            has_jumped[:] = False
        is_spoilt = has_jumped | ~np.isfinite(moving)
        onset = self.step + 1
        if self.readings == 1 and not is_spoilt.any():
            # The first batch has nothing before it, so the second must tell.
            is_spoilt, onset = (self.fed > _JUMP * np.maximum(fed, 1)), 0
        if is_spoilt.any():
            sign = f"a batch spoilt the statistics of {layers[is_spoilt.argmax()].name}"
            return Trouble("spoilt_statistics", onset, Blame.DATA, sign, is_fatal=True)
        return Statistics(step, moving, fed, self.readings + 1)
