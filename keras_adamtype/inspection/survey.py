"""One forward pass that also tells what its first layers got, and which came last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_adamtype.backend import isolation, keras_private
from keras_adamtype.inspection.sources import FEWEST_WHOLE_TARGETS, TARGET_VALUES
from keras_adamtype.model.arrays import Batch, is_dense, leaves, mapped
from keras_adamtype.model.look import Look, predict

_HEARD_LAYERS = 4  # and two for each input
# Their inner layers run inside a loop, from which no tensor can be taken.
_LOOPS = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.Wrapper
_LARGEST_COPIED = 2**20  # values of a variable


class Figures(NamedTuple):
    """Of one output. The mean is not finite if any value is not."""

    low: float
    high: float
    mean: float
    variance: float
    off_one: float  # the most by which a sum over the last axis misses 1


@dataclass(frozen=True)
class Pass:
    """An output may be far larger than the host has room for, so none is brought."""

    figures: list[Figures]
    mean_rows: list[Any]  # one for each output, or None if that is large
    masks: list[Any]  # one for each output, or None
    # For each of the first layers, by column: the mean, the variance, the lowest
    # and highest values, and the share that is not zero.
    heard: list[np.ndarray]


class Survey:
    """Attributes:
    called: The layers with weights, in the order of their first calls.
    heard: Those of them whose inputs a `Pass` describes.
    keeps_logits: For each output, whether a loss can see through its activation.
    outputs: Their structure, shapes and types.
    """

    def __init__(self, model: Any) -> None:
        self.called: list[Any] = []
        self.heard: list[Any] = []
        self.keeps_logits: list[bool] = []
        self.outputs: Any = None
        self._outputs_by_shapes: dict[str, Any] = {}
        self._large = [
            layer
            for layer in _with_weights(model)
            if not all(map(is_small, weights_of(layer)))
        ]
        self._look = Look(model, self._traced)

    def __call__(
        self,
        batch: Batch,
        replaced: dict[int, Any] | None = None,
        scaled: Sequence[Any] = (),
        gain: float = 1.0,
    ) -> Pass:
        """Of the `scaled` layers, weights too large to replace are times `gain`."""
        gains = [np.float32(gain if layer in scaled else 1) for layer in self._large]
        figures, *others = self._look(Batch(batch.x, gains), replaced)
        # A compiled pass describes them only the first time that it meets a shape.
        shapes = str([each.shape for each in leaves(batch.x)])
        self.outputs = self._outputs_by_shapes.setdefault(shapes, self.outputs)
        return Pass([Figures(*each.tolist()) for each in figures], *others)

    def _traced(self, model: Any, batch: Batch) -> Any:
        called: dict[int, Any] = {}
        gains = dict(zip(map(id, self._large), batch.y, strict=True))
        heard, layers, most = [], [], _HEARD_LAYERS + 2 * len(leaves(batch.x))

        def spy(layer: Any, call: Any, *arguments: Any, **options: Any) -> Any:
            x = next(filter(ops.is_tensor, leaves([arguments, options])), None)
            is_early = id(layer) not in called and len(called) < most
            called.setdefault(id(layer), layer)
            if is_early and x is not None and _is_dense_float(x):
                heard.append(_by_column(x))
                layers.append(layer)
            if (gain := gains.get(id(layer))) is None:
                return call(*arguments, **options)
            if arguments and arguments[0] is x and _is_dense_float(x):
                return call(_times(gain, x), *arguments[1:], **options)
            return mapped(lambda y: _times(gain, y), call(*arguments, **options))

        with isolation.around_layer_calls(model, _with_weights(model), spy):
            outputs = predict(model, batch)
        each = keras.tree.flatten(outputs)
        self.called, self.heard = [*called.values()], layers
        self.keeps_logits = [*map(keras_private.keeps_logits, each)]
        self.outputs = keras.tree.map_structure(
            lambda x: keras.KerasTensor(x.shape, x.dtype), outputs
        )
        masks = [*map(keras_private.mask_of, each)]
        return [*map(_figures, each)], [*map(_mean_row, each)], masks, heard


def is_small(variable: Any) -> bool:
    """Whether a pass can afford another value for it."""
    return math.prod(variable.shape) <= _LARGEST_COPIED


def _times(gain: Any, x: Any) -> Any:
    return x * ops.cast(gain, x.dtype) if _is_dense_float(x) else x


def _figures(output: Any) -> Any:
    x = ops.cast(output, "float32")
    mean, sums = ops.mean(x), ops.sum(x, -1) if len(x.shape) else x
    variance = ops.mean(ops.square(x - mean))
    return ops.stack([ops.min(x), ops.max(x), mean, variance, ops.max(abs(sums - 1))])


def _mean_row(output: Any) -> Any:
    size = math.prod(n or math.inf for n in output.shape[1:])
    is_small = len(output.shape) and FEWEST_WHOLE_TARGETS * size <= TARGET_VALUES
    return ops.mean(ops.cast(output, "float32"), 0) if is_small else None


def _is_dense_float(x: Any) -> bool:
    is_float = "float" in keras.backend.standardize_dtype(x.dtype)
    return is_float and len(x.shape) > 1 and is_dense(x)


def _by_column(x: Any) -> Any:
    x = ops.reshape(ops.cast(x, "float32"), (-1, x.shape[-1]))
    mean, is_used = ops.mean(x, 0), ops.cast(x != 0, "float32")
    rows = mean, ops.mean((x - mean) ** 2, 0), ops.min(x, 0), ops.max(x, 0)
    return ops.stack([*rows, ops.mean(is_used, 0)])


def _with_weights(model: Any) -> list[Any]:
    layers = keras_private.all_layers(model)
    loops = [each for each in layers if isinstance(each, _LOOPS)]
    inner = {id(x) for each in loops for x in keras_private.all_layers(each)[1:]}
    return [x for x in layers if id(x) not in inner and weights_of(x)]


def weights_of(layer: Any) -> list[Any]:
    """Return its own, frozen or not, without statistics."""
    parts = keras_private.all_layers(layer) if isinstance(layer, _LOOPS) else [layer]
    return [v for each in parts for v in keras_private.own_weights(each)]
