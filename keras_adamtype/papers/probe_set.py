"""Measures the gradient's norm, smoothness and variance on a fixed sample of data."""

import functools
import math
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import arithmetic_type
from keras_adamtype.backend.protocol import Tensor
from keras_adamtype.diagnosis.backend import own_fit
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.passes import ForwardPass, loss_of
from keras_adamtype.diagnosis.model.stand_in import standing_in
from keras_adamtype.papers.assumptions import Measurement

# The probe set is evaluated in this many parts, whose scatter gives the variance.
_PARTS = 8
# Smoothness is measured over a shift of the weights, whose length is between these
# shares of their norm. A shorter one drowns in rounding, and a longer one is not local.
_SHORTEST_SHIFT = 1e-3
_LONGEST_SHIFT = 1e-2

# One tensor for each trainable variable: the weights, or a gradient.
Weights = list[Tensor]


class Gradients:
    """A model's gradient, and arithmetic on lists of its weights, compiled once."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        # Made on first use, as the model may not be built yet.
        self._forward_pass = functools.cache(lambda: ForwardPass(model, loss_of))
        self._copy = ops.compiled(lambda weights: [w * 1 for w in weights])
        self.zeros_like = ops.compiled(
            lambda weights: [_upcast(w) * 0 for w in weights]
        )
        self.squared_distance_and_norm = ops.compiled(_squared_distance_and_norm)
        self.extrapolate = ops.compiled(_extrapolate)
        self.accumulate = ops.compiled(_accumulate)

    def gradient(self, weights: Weights, batch: Batch) -> Weights:
        """Return the gradient of the loss on `batch`, if the model had `weights`."""
        return self._forward_pass().gradient(weights, batch)

    def weights(self) -> Weights:
        """Return a copy of the trainable weights, which an update leaves alone."""
        variables = self._model.trainable_variables
        return self._copy([keras.ops.convert_to_tensor(v.value) for v in variables])


class ProbeSet:
    """A fixed sample of the data, on which a model's gradients are taken.

    Args:
        data: The inputs and the targets.
        samples: The number of samples in `data`.
        size: The most samples to keep. It is rounded down to make equal parts.
        batch_size: The batch size that the variance is for.
    """

    def __init__(self, data: Any, samples: int, size: int, batch_size: int) -> None:
        self._random = np.random.default_rng(0)
        self._parts = min(_PARTS, size, samples)
        self._size = min(size, samples) // self._parts * self._parts
        chosen = self._random.choice(samples, self._size, replace=False)
        self._raw_data = self._data = Batch(*arrays.rows_of(data, chosen))
        self._unseen_share = 1 - self._size / samples
        self._batch_size = batch_size

    def prepare_for(self, model: keras.Model) -> None:
        """Preprocess the sample as the model's own `fit` would, if it overrides it."""
        if not own_fit.has_own_fit(model):
            return
        raw = self._raw_data
        arguments = {"x": raw.x, "y": raw.y, "batch_size": self._size}
        with standing_in(model, arguments) as stand_in:
            data = stand_in.data
            if data.arrays:
                self._data = data.of_rows(slice(data.rows))
            else:
                self._data = Batch.of(data.read(1, 0)[0])

    def measure(
        self, gradients: Gradients, before: Weights, step: int
    ) -> Measurement | None:
        """Measure at the model's weights, in the direction of the last update.

        Return None if the weights did not move, or if something is not finite.

        Args:
            gradients: The model's `Gradients`.
            before: The weights before that update.
            step: The optimizer's count of updates.
        """
        # Under a strategy's scope, the arithmetic would otherwise be distributed.
        measurement: Measurement | None = ops.run_once(
            lambda: self._measure(gradients, before, step)
        )
        return measurement

    def _measure(
        self, gradients: Gradients, before: Weights, step: int
    ) -> Measurement | None:
        weights = gradients.weights()
        squares = gradients.squared_distance_and_norm(weights, before)
        update_norm, weights_norm = np.sqrt(_to_floats(squares))
        if not 0 < update_norm < math.inf:
            return None
        scale = max(weights_norm, 1)
        length = np.clip(update_norm, _SHORTEST_SHIFT * scale, _LONGEST_SHIFT * scale)
        shifted = gradients.extrapolate(weights, before, _scalar(length / update_norm))
        # Rounding makes the real shift differ from `length`.
        squares = gradients.squared_distance_and_norm(weights, shifted)
        distance = math.sqrt(_to_floats(squares)[0])

        mean = change = gradients.zeros_like(weights)
        # The parts' squared deviations from their mean, summed by Welford's method.
        scatter = 0.0
        # A new split each time, so that the errors of the variance average out.
        parts = self._random.permutation(self._size).reshape(self._parts, -1)
        for count, indices in enumerate(parts, 1):
            batch = Batch(*arrays.rows_of(tuple(self._data), indices))
            mean, change, squares = gradients.accumulate(
                mean,
                change,
                gradients.gradient(weights, batch),
                gradients.gradient(shifted, batch),
                _scalar(1 / count),
            )
            deviation_sq, norm_sq, change_sq = _to_floats(squares)
            scatter += deviation_sq * (count - 1) / count
        if distance == 0 or not math.isfinite(scatter + change_sq):
            return None
        part_variance = scatter / (self._parts - 1)
        sampling_bias = part_variance / self._parts * self._unseen_share
        return Measurement(
            step=step,
            grad_norm=math.sqrt(norm_sq),
            smoothness=math.sqrt(change_sq) / self._parts / distance,
            variance=part_variance * parts.shape[1] / self._batch_size,
            signal=max(norm_sq - sampling_bias, 0),
            batch_size=self._batch_size,
        )


def _scalar(x: float) -> Tensor:
    return keras.ops.convert_to_tensor(float(x), "float32")


def _to_floats(x: Tensor) -> list[float]:
    return list(keras.ops.convert_to_numpy(x).astype("float64").tolist())


def _upcast(x: Tensor) -> Tensor:
    """Cast a 16-bit tensor to float32, and leave a wider one as it is."""
    return ops.cast(x, arithmetic_type(x))


def _squared_norm(weights: Weights) -> Tensor:
    dtype = max(map(arithmetic_type, weights))
    return sum(ops.cast(ops.squared_norm(_upcast(w)), dtype) for w in weights)


def _subtract(a: Weights, b: Weights) -> Weights:
    return [_upcast(x) - _upcast(y) for x, y in zip(a, b, strict=True)]


def _add_scaled(a: Weights, b: Weights, factor: Tensor) -> Weights:
    """Return a + factor·b, in the dtypes of `a`."""
    pairs = zip(a, b, strict=True)
    return [
        ops.cast(_upcast(x) + y * ops.cast(factor, y.dtype), x.dtype) for x, y in pairs
    ]


def _squared_distance_and_norm(a: Weights, b: Weights) -> Tensor:
    """Return ‖a − b‖² and ‖a‖², in one tensor."""
    return ops.stack([_squared_norm(_subtract(a, b)), _squared_norm(a)])


def _extrapolate(weights: Weights, before: Weights, factor: Tensor) -> Weights:
    """Return `weights`, moved on by `factor` times the update that led to them."""
    return _add_scaled(weights, _subtract(weights, before), factor)


def _accumulate(
    mean: Weights, change: Weights, gradient: Weights, shifted: Weights, share: Tensor
) -> tuple[Weights, Weights, Tensor]:
    """Take the gradients of one more part of the probe set into the running results.

    Args:
        mean: The mean gradient of the parts so far.
        change: The sum over those parts of how the shift changed the gradient.
        gradient: The new part's gradient at the weights.
        shifted: Its gradient at the shifted weights.
        share: 1 over the number of parts, the new one included.

    Returns:
        The new `mean` and `change`, and three squared norms: of the gradient's
        deviation from the old mean, of the new mean, and of the new change.
    """
    deviation = _subtract(gradient, mean)
    mean = _add_scaled(mean, deviation, share)
    change = _subtract(change, _subtract(gradient, shifted))
    squares = ops.stack([_squared_norm(x) for x in (deviation, mean, change)])
    return mean, change, squares
