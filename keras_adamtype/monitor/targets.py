"""What the checks need to know of the loss and the targets."""

import math
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.diagnosis.evidence import Task

_SAMPLED_TARGETS = 200_000
_OUTLIER = 20  # times the distance from the median that 99% of targets are within
_CROSS_ENTROPIES = (
    "sparse_categorical_crossentropy",
    "categorical_crossentropy",
    "binary_crossentropy",
)


def describe_task(model: Any, arguments: dict[str, Any]) -> Task:
    """Describe the loss of `model.fit(**arguments)`, if it is one of Keras' own."""
    layers = keras_private.all_layers(model)
    has_penalty = any(v.regularizer for v in model.trainable_variables) or any(
        layer.activity_regularizer for layer in layers
    )
    name = _plain_loss(model)
    if not name or any(
        arguments.get(k) is not None for k in ("sample_weight", "class_weight")
    ):
        return Task(has_penalty=has_penalty)
    y, span = _sample(arguments.get("y")), None
    loss = keras.losses.get(keras.tree.flatten(model.loss)[0])
    is_masked = any(
        getattr(layer, "mask_zero", False) or isinstance(layer, keras.layers.Masking)
        for layer in layers
    )
    if y is not None and not (is_masked and y[0].size > 1):
        span = _span(name, y, loss)
    elif name in _CROSS_ENTROPIES and getattr(model, "outputs", None):
        classes = 2 if name.startswith("binary") else model.outputs[0].shape[-1]
        if classes:
            lowest = _entropy(_smoothed(np.arange(classes) == 0, classes, loss)).sum()
            span = lowest, math.log(classes)
    # With targets in range, only an added loss can make it negative.
    is_suspect = name in _CROSS_ENTROPIES and (y is None or span is None)
    # Targets that are all alike leave nothing to measure progress by.
    if not (span and 1e-9 * abs(span[1]) < span[1] - span[0] < math.inf):
        return Task(None, None, is_suspect, has_penalty)
    return Task(None, float(span[1]), is_suspect, has_penalty, float(span[0]))


def _plain_loss(model: Any) -> str | None:
    """Return the name of the model's loss, if it is a single one, plainly averaged."""
    loss = getattr(model, "loss", None)
    if isinstance(loss, list | tuple) and len(loss) == 1:
        (loss,) = loss
    is_default = type(model).compute_loss is keras.Model.compute_loss
    if not is_default or not (isinstance(loss, str) or callable(loss)):
        return None
    if (model.get_compile_config() or {}).get("loss_weights") or len(
        getattr(model, "outputs", None) or ()
    ) > 1:
        return None
    loss = keras.losses.get(loss)
    if isinstance(loss, keras.Loss):
        config = loss.get_config() if type(loss).__module__.startswith("keras.") else {}
        is_plain = (
            config.get("reduction") in ("sum_over_batch_size", "mean")
            and config.get("ignore_class") is None
            and config.get("axis", -1) == -1
        )
        loss = getattr(loss, "fn", None) if is_plain else None
    is_built_in = getattr(loss, "__module__", "").startswith("keras.")
    return getattr(loss, "__name__", None) if is_built_in else None


def _sample(y: Any) -> np.ndarray | None:
    if not getattr(y, "shape", None):
        return None
    count = max(_SAMPLED_TARGETS // max(math.prod(y.shape[1:]), 1), 256)
    if y.shape[0] > count:
        rows = np.sort(
            np.random.default_rng(0).choice(y.shape[0], count, replace=False)
        )
        is_tensor = keras.ops.is_tensor(y)
        y = keras.ops.take(y, rows, 0) if is_tensor else getattr(y, "iloc", y)[rows]
    y = keras.ops.convert_to_numpy(y) if keras.ops.is_tensor(y) else y
    return np.asarray(y, "float64")


def _without_outliers(y: np.ndarray) -> np.ndarray:
    """Drop rows, such as a sentinel's, beside which any loss would look good."""
    finite = y[np.isfinite(y).reshape(len(y), -1).all(1)]
    if not len(finite):
        return y
    distances = np.abs(finite - np.median(finite, 0)).reshape(len(finite), -1).max(1)
    limit = _OUTLIER * np.quantile(distances, 0.99)
    return finite[distances <= limit] if limit else finite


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


def _span(name: str, y: np.ndarray, loss: Any) -> tuple[float, float] | None:
    """Return the lowest loss, and that of the best guess that ignores the inputs."""
    if name not in _CROSS_ENTROPIES:
        y = _without_outliers(y)
        if not np.ptp(y, 0).any():
            return None
    match name:
        case "mean_squared_error":
            return 0, y.var(0).mean()
        case "mean_absolute_error":
            return 0, np.abs(y - np.median(y, 0)).mean()
        case "huber" | "log_cosh" | "mean_squared_logarithmic_error":
            guesses = (np.broadcast_to(f(y, 0), y.shape) for f in (np.mean, np.median))
            return 0, min(float(keras.ops.mean(loss(y, x.copy()))) for x in guesses)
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
