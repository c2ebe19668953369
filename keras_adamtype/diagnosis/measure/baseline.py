"""Formulas for the lowest loss, and for the baseline: that of the best constant."""

import math
from collections.abc import Callable

import keras
import numpy as np

from keras_adamtype.diagnosis.backend.model_private import options_of

# An outlier is this many times as far from the median as 99% of the targets are.
_OUTLIER_FACTOR = 20
_BISECTIONS = 40
CROSS_ENTROPIES = (
    "sparse_categorical_crossentropy",
    "categorical_crossentropy",
    "binary_crossentropy",
)
LOSSES_WITH_A_FORMULA = (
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
# The lowest loss, and the baseline.
LossRange = tuple[float, float]


def keras_loss_name(loss: keras.Loss) -> str | None:
    """Return the function name of a built-in loss over the last axis, or else None."""
    function = getattr(loss, "fn", None)
    is_built_in = getattr(function, "__module__", "").startswith("keras.")
    is_usual = is_built_in and options_of(loss).get("axis", -1) == -1
    return getattr(function, "__name__", None) if is_usual else None


def is_mean_over_all_targets(loss: keras.Loss) -> bool:
    """Whether a loss averages and ignores no class, as the formulas assume."""
    is_mean = loss.reduction in ("sum_over_batch_size", "mean")
    return is_mean and options_of(loss).get("ignore_class") is None


def range_for_equal_classes(name: str, classes: int, loss: keras.Loss) -> LossRange:
    """Return a cross-entropy's range if all classes are equally frequent."""
    classes = 2 if name.startswith("binary") else classes
    one_hot = np.arange(classes) == 0
    lowest = _entropy_terms(_smooth_labels(one_hot, classes, loss)).sum()
    return lowest, math.log(classes)


def range_by_formula(name: str, y: np.ndarray, loss: keras.Loss) -> LossRange | None:
    """Return the range of the Keras loss `name` on `y`, or None if no formula holds."""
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
            error = np.abs(y - _best_constant(y, lambda x: x.clip(-delta, delta)))
            clipped = error.clip(max=delta)
            return 0, np.mean(clipped * (error - clipped / 2))
        case "log_cosh":
            error = y - _best_constant(y, np.tanh)
            return 0, np.mean(np.logaddexp(error, -error) - math.log(2))
        case "hinge" | "squared_hinge" if set(np.unique(y)) in ({0, 1}, {-1, 1}):
            p = np.mean(y > 0, 0)
            losses = 2 * np.minimum(p, 1 - p) if name == "hinge" else 4 * p * (1 - p)
            return 0, losses.mean()
        case "poisson" if y.min() >= 0:
            mean = y.mean(0)
            return np.mean(y + _entropy_terms(y)), np.mean(mean + _entropy_terms(mean))
        case "cosine_similarity" if y.ndim > 1:
            norms = np.linalg.norm(y, axis=-1, keepdims=True)
            centre = np.mean(y / norms.clip(1e-30), 0)
            return -np.mean(norms > 0), -np.linalg.norm(centre, axis=-1).mean()
        case "sparse_categorical_crossentropy" if y.min() >= 0:
            shares = np.unique(y, return_counts=True)[1] / y.size
            return 0, _entropy_terms(shares).sum()
        case "categorical_crossentropy" if y.min() >= 0:
            rows = _smooth_labels(y.reshape(-1, y.shape[-1]), y.shape[-1], loss)
            return _categorical_entropy(rows), _categorical_entropy(rows.mean(0))
        case "binary_crossentropy" if 0 <= y.min() <= y.max() <= 1:
            y = _smooth_labels(y, 2, loss)
            return _binary_entropy(y), _binary_entropy(y.mean(0))
    return None


def without_outliers(y: np.ndarray) -> np.ndarray:
    """Drop non-finite rows and outliers, beside which any loss would look good."""
    finite = y[np.isfinite(y).reshape(len(y), -1).all(1)]
    if not len(finite):
        return y
    distances, limit = _distances_and_outlier_limit(finite)
    return finite[distances <= limit] if limit else finite


def batches_with_outliers(y: np.ndarray, batch_size: int) -> int:
    """Count the consecutive batches of `y` that hold an outlier."""
    distances, limit = _distances_and_outlier_limit(y)
    return len(np.unique(np.flatnonzero(distances > limit) // batch_size))


def _distances_and_outlier_limit(y: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each row's distance from the median, and the distance of an outlier."""
    distances = np.abs(y - np.median(y, 0)).reshape(len(y), -1).max(1)
    return distances, _OUTLIER_FACTOR * np.quantile(distances, 0.99)


def _entropy_terms(p: np.ndarray) -> np.ndarray:
    """Return `-p log p` for each value."""
    return -p * np.log(p.clip(1e-30))


def _categorical_entropy(y: np.ndarray) -> float:
    """Return the lowest mean cross-entropy for these rows, which need not sum to 1."""
    return float(np.mean(_entropy_terms(y).sum(-1) - _entropy_terms(y.sum(-1))))


def _binary_entropy(y: np.ndarray) -> float:
    return float(np.mean(_entropy_terms(y) + _entropy_terms(1 - y)))


def _smooth_labels(y: np.ndarray, classes: int, loss: keras.Loss) -> np.ndarray:
    """Apply the loss's `label_smoothing`, if it has any."""
    smoothing: float = getattr(loss, "label_smoothing", 0.0)
    return y * (1 - smoothing) + smoothing / classes


def _best_constant(
    y: np.ndarray, derivative: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Find by bisection the constant that minimizes a convex loss, for each column.

    `derivative` maps an error to the slope of the loss at that error.
    """
    low, high = y.min(0), y.max(0)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_above = derivative(middle - y).mean(0) > 0
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return np.asarray(low)
