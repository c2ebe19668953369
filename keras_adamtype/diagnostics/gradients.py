"""Measures smoothness and gradient noise at a model's weights, and changes nothing."""

import math
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.diagnostics.assumptions import Measurement

# The probe set is evaluated in this many parts, whose scatter gives the variance.
PARTS = 8
# ‖d‖ as a share of ‖w‖: shorter drowns in rounding, and longer is not local.
_SHORTEST, _LONGEST = 1e-3, 1e-2


def flat_weights(model: keras.Model) -> np.ndarray:
    return _flatten(model.trainable_variables)


def _flatten(tensors: list[Any]) -> np.ndarray:
    arrays = [keras.ops.convert_to_numpy(x).ravel() for x in tensors]
    return np.concatenate(arrays, dtype="float64", casting="unsafe")


def _norm_sq(x: np.ndarray) -> float:
    # Not BLAS, whose threads would go on spinning against the training's.
    return float(np.square(x).sum())


class ProbeSet:
    """A fixed sample of the data, on which a model's gradients are taken."""

    def __init__(self, data: Any, samples: int, size: int, batch_size: int) -> None:
        self._random = np.random.default_rng(0)
        self._parts = min(PARTS, size, samples)
        self._size = min(size, samples) // self._parts * self._parts
        chosen = self._random.choice(samples, self._size, replace=False)
        self._data = keras.tree.map_structure(lambda array: array[chosen], data)
        self._unseen_share = 1 - self._size / samples
        self._batch_size = batch_size
        self._gradient: Any = None

    def attach(self, model: keras.Model) -> None:
        def loss(weights: list[Any], inputs: Any) -> Any:
            others, batch = inputs
            variables = model.trainable_variables + model.non_trainable_variables
            values = list(zip(variables, [*weights, *others], strict=True))
            # The scope swallows every write: statistics, seeds and metrics.
            with keras.StatelessScope(values, collect_losses=True):
                x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
                return model.compute_loss(x=x, y=y, y_pred=model(x, training=True))

        self._gradient = ops.gradient_function(loss)

    def measure(self, model: keras.Model, before: np.ndarray, step: int) -> Any:
        """Return a `Measurement` along the way from `before`, if there is one."""
        here = flat_weights(model)
        update = math.sqrt(_norm_sq(here - before))
        if not 0 < update < math.inf:
            return None
        scale = max(math.sqrt(_norm_sq(here)), 1)
        length = np.clip(update, _SHORTEST * scale, _LONGEST * scale)
        weights = self._as_weights(model, here)
        shifted = self._as_weights(model, here + (here - before) * (length / update))
        distance = math.sqrt(_norm_sq(_flatten(shifted) - here))
        others = [keras.ops.convert_to_tensor(v) for v in model.non_trainable_variables]

        mean, change, scatter = np.zeros_like(here), np.zeros_like(here), 0.0
        # A new split each time, so that the errors of the variance average out.
        parts = self._random.permutation(self._size).reshape(self._parts, -1)
        for count, rows in enumerate(parts, 1):
            inputs = others, self._batch(rows)
            gradient = _flatten(self._gradient(weights, inputs))
            change += _flatten(self._gradient(shifted, inputs)) - gradient
            scatter += _norm_sq(gradient - mean) * (count - 1) / count
            mean += (gradient - mean) / count
        if not (distance and math.isfinite(scatter + _norm_sq(change))):
            return None
        part_variance, norm_sq = scatter / (self._parts - 1), _norm_sq(mean)
        return Measurement(
            step=step,
            grad_norm=math.sqrt(norm_sq),
            smoothness=math.sqrt(_norm_sq(change)) / self._parts / distance,
            variance=part_variance * parts.shape[1] / self._batch_size,
            signal=max(norm_sq - part_variance / self._parts * self._unseen_share, 0),
            batch_size=self._batch_size,
        )

    def _batch(self, rows: np.ndarray) -> Any:
        def convert(array: np.ndarray) -> Any:
            # As `fit` does.
            dtype = keras.config.floatx() if array.dtype.kind == "f" else None
            return keras.ops.convert_to_tensor(array[rows], dtype)

        return keras.tree.map_structure(convert, self._data)

    @staticmethod
    def _as_weights(model: keras.Model, flat: np.ndarray) -> list[Any]:
        variables = model.trainable_variables
        ends = np.cumsum([math.prod(v.shape) for v in variables])
        return [
            keras.ops.convert_to_tensor(piece.reshape(v.shape), v.dtype)
            for v, piece in zip(variables, np.split(flat, ends[:-1]), strict=True)
        ]
