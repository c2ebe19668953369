"""The lowest loss, and that of the best constant: by formula, or else by descent."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adamtype.backend.active import ops as backend
from keras_adamtype.diagnosis.backend.active import model_ops
from keras_adamtype.diagnosis.backend.model_private import options_of
from keras_adamtype.diagnosis.measure.layers import Range
from keras_adamtype.diagnosis.model.arrays import as_tensors
from keras_adamtype.diagnosis.model.copies import harmless
from keras_adamtype.failsafe import may_not_apply

_OUTLIER = 20  # times the distance from the median that 99% of targets are within
_BISECTIONS = 40
CROSS_ENTROPIES = (
    "sparse_categorical_crossentropy",
    "categorical_crossentropy",
    "binary_crossentropy",
)
FORMULAS = (
    *CROSS_ENTROPIES,
    "mean_squared_error",
    "mean_absolute_error",
    "mean_squared_logarithmic_error",
    "huber",
    "log_cosh",
    "hinge",
    "squared_hinge",
    "poisson",
    "cosine_similarity",
)
LossRange = tuple[float, float]
_STEPS, _GROWTH, _SHRINKAGE = 40, 1.5, 0.4
_SETTLED = 0.03  # of the span, over the second half of the steps


def name_of(loss: Any) -> str | None:
    """Return the name of a loss of Keras' own, over the last axis."""
    function = getattr(loss, "fn", None)
    is_built_in = getattr(function, "__module__", "").startswith("keras.")
    is_usual = is_built_in and options_of(loss).get("axis", -1) == -1
    return getattr(function, "__name__", None) if is_usual else None


def is_plain(loss: Any) -> bool:
    """Whether it is the mean over all targets, as the formulas take it to be."""
    is_mean = loss.reduction in ("sum_over_batch_size", "mean")
    return is_mean and options_of(loss).get("ignore_class") is None


def of_equal_classes(name: str, classes: int, loss: Any) -> LossRange:
    classes = 2 if name.startswith("binary") else classes
    lowest = _entropy(_smoothed(np.arange(classes) == 0, classes, loss)).sum()
    return lowest, math.log(classes)


def without_outliers(y: np.ndarray) -> np.ndarray:
    """Drop rows, such as a sentinel's, beside which any loss would look good."""
    finite = y[np.isfinite(y).reshape(len(y), -1).all(1)]
    if not len(finite):
        return y
    distances, limit = _distances(finite)
    return finite[distances <= limit] if limit else finite


def batches_with_outliers(values: np.ndarray, batch_size: int) -> int:
    distances, limit = _distances(values)
    return len(np.unique(np.flatnonzero(distances > limit) // batch_size))


def _distances(y: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each row's from the median, and the least that makes it an outlier."""
    distances = np.abs(y - np.median(y, 0)).reshape(len(y), -1).max(1)
    return distances, _OUTLIER * np.quantile(distances, 0.99)


def _entropy(p: np.ndarray) -> np.ndarray:
    return -p * np.log(p.clip(1e-30))


def _class_entropy(y: np.ndarray) -> float:
    """Rows need not sum to 1."""
    return float(np.mean(_entropy(y).sum(-1) - _entropy(y.sum(-1))))


def _bit_entropy(y: np.ndarray) -> float:
    return float(np.mean(_entropy(y) + _entropy(1 - y)))


def _smoothed(y: np.ndarray, classes: int, loss: Any) -> np.ndarray:
    share: float = getattr(loss, "label_smoothing", 0.0)
    return y * (1 - share) + share / classes


def of_targets(name: str, y: np.ndarray, loss: Any) -> LossRange | None:
    """Return the lowest loss and the baseline, where they have a formula."""
    if name not in CROSS_ENTROPIES:
        y = without_outliers(y)
        if not np.ptp(y, 0).any():
            return None
    match name:
        case "mean_squared_error":
            return 0, y.var(0).mean()
        case "mean_absolute_error":
            return 0, np.abs(y - np.median(y, 0)).mean()
        case "mean_squared_logarithmic_error":
            return 0, np.log1p(y.clip(keras.config.epsilon())).var(0).mean()
        case "huber":
            delta = options_of(loss).get("delta", 1.0)
            miss = np.abs(y - _root(y, lambda miss: miss.clip(-delta, delta)))
            return 0, np.mean(miss.clip(max=delta) * (miss - miss.clip(max=delta) / 2))
        case "log_cosh":
            miss = y - _root(y, np.tanh)
            return 0, np.mean(np.logaddexp(miss, -miss) - math.log(2))
        case "hinge" | "squared_hinge" if set(np.unique(y)) in ({0, 1}, {-1, 1}):
            p = np.mean(y > 0, 0)
            each = 2 * np.minimum(p, 1 - p) if name == "hinge" else 4 * p * (1 - p)
            return 0, each.mean()
        case "poisson" if y.min() >= 0:
            return np.mean(y + _entropy(y)), np.mean(y.mean(0) + _entropy(y.mean(0)))
        case "cosine_similarity" if y.ndim > 1:
            norms = np.linalg.norm(y, axis=-1, keepdims=True)
            centre = np.mean(y / norms.clip(1e-30), 0)
            return -np.mean(norms > 0), -np.linalg.norm(centre, axis=-1).mean()
        case "sparse_categorical_crossentropy" if y.min() >= 0:
            return 0, _entropy(np.unique(y, return_counts=True)[1] / y.size).sum()
        case "categorical_crossentropy" if y.min() >= 0:
            rows = _smoothed(y.reshape(-1, y.shape[-1]), y.shape[-1], loss)
            return _class_entropy(rows), _class_entropy(rows.mean(0))
        case "binary_crossentropy" if 0 <= y.min() <= y.max() <= 1:
            y = _smoothed(y, 2, loss)
            return _bit_entropy(y), _bit_entropy(y.mean(0))
    return None


def _root(y: np.ndarray, slope: Any) -> np.ndarray:
    """Return each column's constant at which the loss's mean `slope` is 0."""
    low, high = y.min(0), y.max(0)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_above = slope(middle - y).mean(0) > 0
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return np.asarray(low)


@dataclass(frozen=True)
class Found:
    """The loss of the best predictions. NaN where the descent found no bottom."""

    constant: float
    by_row: float
    unbounded: float  # by row, if the output had no activation


def find_range(
    loss: Any, y: np.ndarray, weights: Any, start: np.ndarray, bounds: Range
) -> Found:
    """`start` is a prediction for one row."""
    loss = harmless(loss)

    def predictions(raw: list[Any]) -> list[Any]:
        return [
            ops.broadcast_to(_bounded(raw[0], bounds), raw[1].shape),
            _bounded(raw[1], bounds),
            raw[2],
        ]

    def losses(raw: list[Any], data: Any) -> Any:
        return ops.stack([loss(data[0], each, data[1]) for each in predictions(raw)])

    def descend() -> list[np.ndarray]:
        data = as_tensors((y, weights))
        total = model_ops.gradient_function(lambda *a: ops.sum(losses(*a)))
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
