"""The lowest loss and the baseline where no formula applies: by descent on the loss."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from keras_adamtype.backend.active import ops as backend
from keras_adamtype.backend.isolation import private_generators
from keras_adamtype.failsafe import may_not_apply
from keras_adamtype.inspection.ranges import Range
from keras_adamtype.model.arrays import as_tensors

_STEPS, _GROWTH, _SHRINKAGE = 40, 1.5, 0.4
_SETTLED = 0.03  # of the span, over the second half of the steps


@dataclass(frozen=True)
class Found:
    """The loss of the best predictions. NaN where the descent found no bottom."""

    constant: float
    by_row: float
    unbounded: float  # by row, if the output had no activation


def search(
    loss: Any, y: np.ndarray, weights: Any, start: np.ndarray, bounds: Range
) -> Found:
    """`start` is a prediction for one row."""

    def predictions(raw: list[Any]) -> list[Any]:
        return [
            ops.broadcast_to(_bounded(raw[0], bounds), raw[1].shape),
            _bounded(raw[1], bounds),
            raw[2],
        ]

    def losses(raw: list[Any], data: Any) -> Any:
        return ops.stack([loss(data[0], each, data[1]) for each in predictions(raw)])

    @private_generators()
    def descend() -> list[np.ndarray]:
        data = as_tensors((y, weights))
        total = backend.gradient_function(lambda *a: ops.sum(losses(*a)))
        gradient = may_not_apply()(backend.compiled(total))
        evaluate, seen = backend.compiled(losses), []
        rows = np.broadcast_to(start, (len(y), *start.shape)).astype("float32")
        raw = [0 * rows[:1], 0 * rows, rows]
        sizes = [np.full_like(each, 0.1) for each in raw]
        signs = [0 * each for each in raw]
        # By the gradient's sign alone (Rprop), which suits a loss of any scale.
        for step in range(1, 2 * _STEPS + 1):
            for i, each in enumerate(gradient(as_tensors(raw), data)):
                sign = np.sign(np.nan_to_num(ops.convert_to_numpy(each)))
                sizes[i] *= np.where(sign * signs[i] < 0, _SHRINKAGE, 1)
                sizes[i] *= np.where(sign * signs[i] > 0, _GROWTH, 1)
                signs[i] = np.where(sign * signs[i] < 0, 0, sign)
                raw[i] = raw[i] - signs[i] * sizes[i]
            if step % _STEPS == 0:
                seen.append(ops.convert_to_numpy(evaluate(as_tensors(raw), data)))
        return seen

    half_way, last = np.array(backend.run_once(descend), "float64")
    scale = max(abs(last[0] - last[1]), 1e-3 * abs(last[0]))
    is_settled = np.abs(half_way - last) <= _SETTLED * scale
    return Found(*np.where(is_settled, np.fmin(half_way, last), math.nan).tolist())


def _bounded(raw: Any, bounds: Range) -> Any:
    low, high = bounds.low, bounds.high
    if bounds.is_distribution:
        return ops.softmax(raw)
    if math.isfinite(low) and math.isfinite(high):
        return low + (high - low) * ops.sigmoid(raw)
    if math.isfinite(low):
        return low + ops.softplus(raw)
    return high - ops.softplus(raw) if math.isfinite(high) else raw
