"""What the checks need to know of the optimizer, the model and the targets."""

import math
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.whole_update import HALF_PRECISION
from keras_adamtype.diagnosis.evidence import Setup, Task
from keras_adamtype.monitor.watches import OurWatch, Watch
from keras_adamtype.optimizers.conversion import is_convertible

_SAMPLED_TARGETS = 200_000
_OUTLIER = 20  # times the distance from the median that 99% of targets are within
_CROSS_ENTROPIES = (
    "sparse_categorical_crossentropy",
    "categorical_crossentropy",
    "binary_crossentropy",
)


def describe_setup(watch: Watch, is_loss_scaled: bool) -> Setup:
    rule, variables = watch.rule, watch.variables
    root_epsilon = getattr(rule, "root_epsilon", 0.0)
    # Momentum that is a sum, and not an average.
    summed = (
        rule.beta_1
        if getattr(rule, "sum_gradients", False)
        else getattr(rule, "momentum", 0)
    )
    types = [keras.backend.standardize_dtype(v.dtype) for v in variables]
    return Setup(
        names=watch.names(),
        sizes=np.array(
            [math.prod(g["weight"].shape) if g else 0 for g in watch.store[1:]],
            "float64",
        ),
        is_kernel=np.array([len(v.shape) > 1 for v in variables]),
        is_half=np.isin(types, HALF_PRECISION),
        is_ours=isinstance(watch, OurWatch),
        is_adaptive=bool(rule.coordinate_state) or not watch.has_stepsize,
        forgets=rule.forgets and bool(rule.coordinate_state),
        gain=1 / (1 - summed or 1),
        epsilon=root_epsilon or rule.epsilon,
        is_epsilon_squared=bool(root_epsilon),
        weight_decay=watch.optimizer.weight_decay or 0.0,
        is_loss_scaled=is_loss_scaled,
        is_guarded=rule.guard,
        is_convertible=is_convertible(watch.optimizer),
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
    y, constant = _sample(arguments.get("y")), None
    is_masked = any(
        getattr(layer, "mask_zero", False) or isinstance(layer, keras.layers.Masking)
        for layer in layers
    )
    if y is not None and not (is_masked and y[0].size > 1):
        constant = _constant_loss(name, y, model.loss)
    elif name in _CROSS_ENTROPIES and getattr(model, "outputs", None):
        classes = 2 if name.startswith("binary") else model.outputs[0].shape[-1]
        constant = math.log(classes) if classes else None
    # With targets in range, only an added loss can make it negative.
    is_suspect = name in _CROSS_ENTROPIES and (y is None or constant is None)
    if constant and not math.isfinite(constant):
        constant = None
    return Task(None, constant, is_suspect, has_penalty)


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
            and not config.get("label_smoothing")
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


def _constant_loss(name: str, y: np.ndarray, loss: Any) -> float | None:
    """Return the loss of the best guess that ignores the inputs."""

    def entropy(p: np.ndarray) -> np.ndarray:
        return -p * np.log(p.clip(1e-30))

    if name not in _CROSS_ENTROPIES:
        y = _without_outliers(y)
    match name:
        case "mean_squared_error":
            return float(y.var(0).mean())
        case "mean_absolute_error":
            return float(np.abs(y - np.median(y, 0)).mean())
        case "huber" | "log_cosh" | "mean_squared_logarithmic_error":
            function = keras.losses.get(keras.tree.flatten(loss)[0])
            guesses = (np.broadcast_to(f(y, 0), y.shape) for f in (np.mean, np.median))
            return min(float(keras.ops.mean(function(y, x.copy()))) for x in guesses)
        case "sparse_categorical_crossentropy" if y.min() >= 0:
            return float(entropy(np.unique(y, return_counts=True)[1] / y.size).sum())
        case "categorical_crossentropy" if y.min() >= 0:
            shares = y.reshape(-1, y.shape[-1]).mean(0)
            return float(entropy(shares / shares.sum()).sum() * shares.sum())
        case "binary_crossentropy" if 0 <= y.min() <= y.max() <= 1:
            return float((entropy(y.mean(0)) + entropy(1 - y.mean(0))).mean())
    return None
