"""Measures smoothness and gradient noise at a model's weights, and changes nothing.

Weights and gradients stay on their devices and in their shards. Only scalars leave.
"""

import functools
import math
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import arithmetic_type
from keras_adamtype.backend.types import Tensor
from keras_adamtype.model import arrays
from keras_adamtype.model.arrays import Batch
from keras_adamtype.model.batches import Batches
from keras_adamtype.model.look import Look, loss_of
from keras_adamtype.theory.assumptions import Measurement

# The probe set is evaluated in this many parts, whose scatter gives the variance.
PARTS = 8
# ‖d‖ as a share of ‖w‖: shorter drowns in rounding, and longer is not local.
_SHORTEST, _LONGEST = 1e-3, 1e-2

Weights = list[Tensor]


class ProbeSet:
    """A fixed sample of the data, on which a model's gradients are taken."""

    def __init__(self, data: Any, samples: int, size: int, batch_size: int) -> None:
        self._random = np.random.default_rng(0)
        self.parts = min(PARTS, size, samples)
        self._size = min(size, samples) // self.parts * self.parts
        chosen = self._random.choice(samples, self._size, replace=False)
        self._given = self._data = Batch(*arrays.rows_of(data, chosen))
        self._unseen_share = 1 - self._size / samples
        self._batch_size = batch_size

    def prepare_for(self, model: Any) -> None:
        """Let a `fit` that preprocesses its data do so."""
        given = {"x": self._given.x, "y": self._given.y, "batch_size": self._size}
        if not (data := Batches.for_a_call(model, given)).arrays:
            self._data = Batch.of(data.read(1, 0)[0])

    def measure(self, at: "Gradients", before: Weights, step: int) -> Any:
        """Return a `Measurement` along the way from `before`, if there is one."""
        # Under a strategy's scope, its arithmetic would be distributed.
        return ops.run_once(lambda: self._measure(at, before, step))

    def _measure(self, at: "Gradients", before: Weights, step: int) -> Any:
        here = at.weights()
        update, size = np.sqrt(_floats(at.distance_and_size(here, before)))
        if not 0 < update < math.inf:
            return None
        length = np.clip(update, _SHORTEST * max(size, 1), _LONGEST * max(size, 1))
        shifted = at.shift(here, before, _scalar(length / update))
        distance = math.sqrt(_floats(at.distance_and_size(here, shifted))[0])

        mean = change = at.zeros(here)
        scatter = 0.0
        # A new split each time, so that the errors of the variance average out.
        parts = self._random.permutation(self._size).reshape(self.parts, -1)
        for count, rows in enumerate(parts, 1):
            inputs = Batch(*arrays.rows_of(tuple(self._data), rows))
            pair = at.gradient(here, inputs), at.gradient(shifted, inputs)
            mean, change, squares = at.add(mean, change, *pair, _scalar(1 / count))
            deviation_sq, norm_sq, change_sq = _floats(squares)
            scatter += deviation_sq * (count - 1) / count
        if not (distance and math.isfinite(scatter + change_sq)):
            return None
        part_variance = scatter / (self.parts - 1)
        return Measurement(
            step=step,
            grad_norm=math.sqrt(norm_sq),
            smoothness=math.sqrt(change_sq) / self.parts / distance,
            variance=part_variance * parts.shape[1] / self._batch_size,
            signal=max(norm_sq - part_variance / self.parts * self._unseen_share, 0),
            batch_size=self._batch_size,
        )


class Gradients:
    """A model's gradient, and arithmetic on lists of its weights, compiled once."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._look = functools.cache(lambda: Look(model, loss_of))
        self._copy = ops.compiled(lambda weights: [w * 1 for w in weights])
        self.zeros = ops.compiled(lambda weights: [_wide(w) * 0 for w in weights])
        self.distance_and_size = ops.compiled(_distance_and_size)
        self.shift = ops.compiled(_shift)
        self.add = ops.compiled(_add)

    def gradient(self, weights: Weights, batch: Batch) -> Weights:
        return self._look().gradient(weights, batch)

    def weights(self) -> Weights:
        """Return a copy, which the next update leaves alone."""
        return self._copy(_values(self._model.trainable_variables))


def _values(variables: list[Any]) -> list[Tensor]:
    return [keras.ops.convert_to_tensor(v.value) for v in variables]


def _scalar(x: float) -> Tensor:
    return keras.ops.convert_to_tensor(float(x), "float32")


def _floats(x: Tensor) -> list[float]:
    return list(keras.ops.convert_to_numpy(x).astype("float64").tolist())


def _wide(x: Tensor) -> Tensor:
    return ops.cast(x, arithmetic_type(x))


def _norm_sq(weights: Weights) -> Tensor:
    dtype = max(map(arithmetic_type, weights))
    return sum(ops.cast(ops.squared_norm(_wide(w)), dtype) for w in weights)


def _minus(a: Weights, b: Weights) -> Weights:
    return [_wide(x) - _wide(y) for x, y in zip(a, b, strict=True)]


def _plus(a: Weights, b: Weights, factor: Tensor) -> Weights:
    pairs = zip(a, b, strict=True)
    return [
        ops.cast(_wide(x) + y * ops.cast(factor, y.dtype), x.dtype) for x, y in pairs
    ]


def _distance_and_size(a: Weights, b: Weights) -> Tensor:
    return ops.stack([_norm_sq(_minus(a, b)), _norm_sq(a)])


def _shift(here: Weights, before: Weights, factor: Tensor) -> Weights:
    return _plus(here, _minus(here, before), factor)


def _add(
    mean: Weights, change: Weights, gradient: Weights, shifted: Weights, share: Tensor
) -> tuple[Weights, Weights, Tensor]:
    """Take one more part's gradients into their running mean and summed change."""
    deviation = _minus(gradient, mean)
    mean = _plus(mean, deviation, share)
    change = _minus(change, _minus(gradient, shifted))
    return mean, change, ops.stack([*map(_norm_sq, (deviation, mean, change))])
