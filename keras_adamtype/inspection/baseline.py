"""Formulas for the lowest loss, and for the baseline: that of the best constant."""

import math
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.keras_private import options_of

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
