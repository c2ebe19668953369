"""A forward pass that summarizes the outputs, and what the first layers receive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_adamtype.backend.protocol import Tensor
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.facts.setup import FEWEST_ROWS
from keras_adamtype.diagnosis.measure.data import TARGET_VALUES
from keras_adamtype.diagnosis.measure.layers import (
    is_dense_float,
    is_small,
    layers_with_weights,
    weights_of,
)
from keras_adamtype.diagnosis.model.arrays import Batch, are_dense, leaves, mapped
from keras_adamtype.diagnosis.model.copies import ModelCopy
from keras_adamtype.diagnosis.model.passes import ForwardPass, predict
from keras_adamtype.failsafe import NotApplicable

# The inputs of this many layers are summarized, and of two more for each model input.
_FIRST_LAYERS = 4
# The rows of each array in `PassSummary.layer_inputs`.
MEAN, VARIANCE, LOW, HIGH, NONZERO_SHARE = range(5)


class OutputStatistics(NamedTuple):
    """Summarizes one output. The mean is not finite if any value is not."""

    low: float
    high: float
    mean: float
    variance: float
    sum_error: float  # the most by which a sum over the last axis differs from 1


@dataclass(frozen=True)
class PassSummary:
    """What one pass brings to the host, where a whole output might not fit.

    Attributes:
        statistics: One entry for each output.
        mean_rows: Each output's mean over the batch, or None where that is large.
        masks: Each output's Keras mask, or None.
        layer_inputs: For each of `ModelSurvey.first_layers`, the statistics of its
            input: the rows `MEAN` to `NONZERO_SHARE`, with a column for each feature.
    """

    statistics: list[OutputStatistics]
    mean_rows: list[np.ndarray | None]
    masks: list[Any]
    layer_inputs: list[np.ndarray]


class ModelSurvey:
    """A forward pass that also records the layers that it calls.

    Attributes:
        called: The layers with weights, in the order of their first calls.
        shared: The ids of the layers that are called more than once.
        first_layers: The layers whose inputs a `PassSummary` describes.
        keeps_logits: For each output, whether a loss can see through its activation.
        outputs: The model's outputs, as symbolic tensors.
    """

    def __init__(self, model: keras.Model) -> None:
        self.called: list[keras.Layer] = []
        self.shared: set[int] = set()
        self.first_layers: list[keras.Layer] = []
        self.keeps_logits: list[bool] = []
        self.outputs: Any = None
        self._outputs_by_shapes: dict[str, Any] = {}
        self._model = model
        self._large_layers = [
            layer
            for layer in layers_with_weights(model)
            if not all(map(is_small, weights_of(layer)))
        ]
        self._forward_pass = ForwardPass(model, self._summarize_on_device)

    def __call__(
        self,
        batch: Batch,
        replaced: dict[int, Any] | None = None,
        scaled: Sequence[keras.Layer] = (),
        gain: float = 1.0,
    ) -> PassSummary:
        """Run the model on a batch in inference mode, and summarize the pass.

        Args:
            batch: Only its inputs are used.
            replaced: Other values for some variables, by their ids.
            scaled: Layers that, if their weights are too large to replace, have their
                input (or else their output) multiplied instead.
            gain: The factor for those layers.
        """
        gains = [np.float32(gain if x in scaled else 1) for x in self._large_layers]
        statistics, *others = self._forward_pass(Batch(batch.x, gains), replaced)
        # A compiled pass sets `outputs` only the first time that it meets a shape.
        shapes = str([x.shape for x in leaves(batch.x)])
        self.outputs = self._outputs_by_shapes.setdefault(shapes, self.outputs)
        return PassSummary([OutputStatistics(*x.tolist()) for x in statistics], *others)

    def _summarize_on_device(self, copy: ModelCopy, batch: Batch) -> tuple[Any, ...]:
        """Compute the fields of a `PassSummary`. `batch.y` carries the gains."""
        called: dict[int, keras.Layer] = {}
        gains = dict(zip(map(id, self._large_layers), batch.y, strict=True))
        first_layers, layer_inputs = [], []
        layer_limit = _FIRST_LAYERS + 2 * len(leaves(batch.x))

        def observe(layer: Any, call: Any, *arguments: Any, **options: Any) -> Any:
            x = next(filter(ops.is_tensor, leaves([arguments, options])), None)
            is_early = id(layer) not in called and len(called) < layer_limit
            if id(layer) in called:
                self.shared.add(id(layer))
            called.setdefault(id(layer), layer)
            if is_early and x is not None and is_dense_float(x):
                layer_inputs.append(_column_statistics(x))
                first_layers.append(layer)
            if (gain := gains.get(id(layer))) is None:
                return call(*arguments, **options)
            if arguments and arguments[0] is x and is_dense_float(x):
                return call(_scale_if_float(x, gain), *arguments[1:], **options)
            result = call(*arguments, **options)
            return mapped(lambda y: _scale_if_float(y, gain), result)

        copy.tap_calls(layers_with_weights(self._model), observe)
        structure = predict(copy, batch)
        outputs = keras.tree.flatten(structure)
        if not are_dense(outputs):
            raise NotApplicable("an output is ragged or sparse.")
        self.called = list(called.values())
        self.first_layers = first_layers
        self.keeps_logits = [model_private.keeps_logits(x) for x in outputs]
        self.outputs = keras.tree.map_structure(
            lambda x: keras.KerasTensor(x.shape, x.dtype), structure
        )
        masks = [model_private.mask_of(x) for x in outputs]
        statistics = [_output_statistics(x) for x in outputs]
        return statistics, [_mean_row(x) for x in outputs], masks, layer_inputs


def _scale_if_float(x: Tensor, gain: Tensor) -> Tensor:
    return x * ops.cast(gain, x.dtype) if is_dense_float(x) else x


def _output_statistics(output: Tensor) -> Tensor:
    """Return the fields of `OutputStatistics`, stacked in one tensor."""
    x = ops.cast(output, "float32")
    mean = ops.mean(x)
    sums = ops.sum(x, -1) if len(x.shape) else x
    # Only the first values count, or this would take as much memory again.
    variance = ops.mean(ops.square(ops.reshape(x, (-1,))[:TARGET_VALUES] - mean))
    return ops.stack([ops.min(x), ops.max(x), mean, variance, ops.max(abs(sums - 1))])


def _mean_row(output: Tensor) -> Tensor | None:
    """Return an output's mean over the batch, or None if one row is large."""
    size = math.prod(n or math.inf for n in output.shape[1:])
    fits = len(output.shape) and FEWEST_ROWS * size <= TARGET_VALUES
    return ops.mean(ops.cast(output, "float32"), 0) if fits else None


def _column_statistics(x: Tensor) -> Tensor:
    """Return the rows `MEAN` to `NONZERO_SHARE` for each feature of the last axis."""
    x = ops.reshape(ops.cast(x, "float32"), (-1, x.shape[-1]))
    mean = ops.mean(x, 0)
    is_nonzero = ops.cast(x != 0, "float32")
    variance = ops.mean((x - mean) ** 2, 0)
    low, high = ops.min(x, 0), ops.max(x, 0)
    return ops.stack([mean, variance, low, high, ops.mean(is_nonzero, 0)])
