"""Forward passes that show layers' inputs, outputs' ranges and unused weights."""

import collections
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_adamtype.backend import keras_private
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.facts.setup import FEWEST_ROWS
from keras_adamtype.diagnosis.measure.data import TARGET_VALUES
from keras_adamtype.diagnosis.model.arrays import (
    Batch,
    are_dense,
    is_dense,
    leaves,
    mapped,
)
from keras_adamtype.diagnosis.model.copies import ModelCopy
from keras_adamtype.diagnosis.model.passes import ForwardPass, predict
from keras_adamtype.failsafe import NotApplicable

_FIRST_LAYERS = 4  # and two for each input
# Their inner layers run inside a loop, from which no tensor can be taken.
_LOOPS = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.Wrapper
_LARGEST_COPIED = 2**20  # values of a variable
# Both fit float16. A true bound is the same under both.
_HUGE_WEIGHTS = 1e3, 1e4
_CLOSE = 1e-2
_MOST_LAYERS, _MOST_VALUES = 12, 2**23
_ROUNDING = 1e-4  # two passes on a GPU need not agree to the bit
# Enough to wake a dead ReLU. NaN gets past zero weights, but not past every ReLU.
_HUGE_NOISE = 1e3


class Figures(NamedTuple):
    """Of one output. The mean is not finite if any value is not."""

    low: float
    high: float
    mean: float
    variance: float
    off_one: float  # the most by which a sum over the last axis misses 1


@dataclass(frozen=True)
class PassSummary:
    """An output may be far larger than the host has room for, so none is brought."""

    figures: list[Figures]
    mean_rows: list[Any]  # one for each output, or None if that is large
    masks: list[Any]  # one for each output, or None
    # For each of the first layers, by column: the mean, the variance, the lowest
    # and highest values, and the share that is not zero.
    inputs: list[np.ndarray]


class ModelSurvey:
    """A forward pass that also records the layers that it calls.

    Attributes:
        called: The layers with weights, in the order of their first calls.
        shared: The ids of those that are called again.
        inputs: Those of them whose inputs a `PassSummary` describes.
        keeps_logits: For each output, whether a loss can see through its activation.
        outputs: Their structure, shapes and types.
    """

    def __init__(self, model: Any) -> None:
        self.called: list[Any] = []
        self.shared: set[int] = set()
        self.inputs: list[Any] = []
        self.keeps_logits: list[bool] = []
        self.outputs: Any = None
        self._outputs_by_shapes: dict[str, Any] = {}
        self._model = model
        self._large = [
            layer
            for layer in _with_weights(model)
            if not all(map(is_small, weights_of(layer)))
        ]
        self._forward_pass = ForwardPass(model, self._traced)

    def __call__(
        self,
        batch: Batch,
        replaced: dict[int, Any] | None = None,
        scaled: Sequence[Any] = (),
        gain: float = 1.0,
    ) -> PassSummary:
        """Of the `scaled` layers, weights too large to replace are times `gain`."""
        gains = [np.float32(gain if layer in scaled else 1) for layer in self._large]
        figures, *others = self._forward_pass(Batch(batch.x, gains), replaced)
        # A compiled pass describes them only the first time that it meets a shape.
        shapes = str([each.shape for each in leaves(batch.x)])
        self.outputs = self._outputs_by_shapes.setdefault(shapes, self.outputs)
        return PassSummary([Figures(*each.tolist()) for each in figures], *others)

    def _traced(self, copy: ModelCopy, batch: Batch) -> Any:
        called: dict[int, Any] = {}
        gains = dict(zip(map(id, self._large), batch.y, strict=True))
        inputs, layers, most = [], [], _FIRST_LAYERS + 2 * len(leaves(batch.x))

        def observe(layer: Any, call: Any, *arguments: Any, **options: Any) -> Any:
            x = next(filter(ops.is_tensor, leaves([arguments, options])), None)
            is_early = id(layer) not in called and len(called) < most
            if id(layer) in called:
                self.shared.add(id(layer))
            called.setdefault(id(layer), layer)
            if is_early and x is not None and is_dense_float(x):
                inputs.append(_by_column(x))
                layers.append(layer)
            if (gain := gains.get(id(layer))) is None:
                return call(*arguments, **options)
            if arguments and arguments[0] is x and is_dense_float(x):
                return call(_times(gain, x), *arguments[1:], **options)
            return mapped(lambda y: _times(gain, y), call(*arguments, **options))

        copy.tap_calls(_with_weights(self._model), observe)
        outputs = predict(copy, batch)
        each = keras.tree.flatten(outputs)
        if not are_dense(each):
            raise NotApplicable("an output is ragged or sparse.")
        self.called, self.inputs = [*called.values()], layers
        self.keeps_logits = [*map(model_private.keeps_logits, each)]
        self.outputs = keras.tree.map_structure(
            lambda x: keras.KerasTensor(x.shape, x.dtype), outputs
        )
        masks = [*map(model_private.mask_of, each)]
        return [*map(_figures, each)], [*map(_mean_row, each)], masks, inputs


def is_small(variable: Any) -> bool:
    """Whether a pass can afford another value for it."""
    return math.prod(variable.shape) <= _LARGEST_COPIED


def _times(gain: Any, x: Any) -> Any:
    return x * ops.cast(gain, x.dtype) if is_dense_float(x) else x


def _figures(output: Any) -> Any:
    x = ops.cast(output, "float32")
    mean, sums = ops.mean(x), ops.sum(x, -1) if len(x.shape) else x
    # Of its first values, or it would take as much memory again.
    variance = ops.mean(ops.square(ops.reshape(x, (-1,))[:TARGET_VALUES] - mean))
    return ops.stack([ops.min(x), ops.max(x), mean, variance, ops.max(abs(sums - 1))])


def _mean_row(output: Any) -> Any:
    size = math.prod(n or math.inf for n in output.shape[1:])
    is_small = len(output.shape) and FEWEST_ROWS * size <= TARGET_VALUES
    return ops.mean(ops.cast(output, "float32"), 0) if is_small else None


def is_dense_float(x: Any) -> bool:
    is_float = "float" in keras.backend.standardize_dtype(x.dtype)
    return is_float and len(x.shape) > 1 and is_dense(x)


def _by_column(x: Any) -> Any:
    x = ops.reshape(ops.cast(x, "float32"), (-1, x.shape[-1]))
    mean, is_used = ops.mean(x, 0), ops.cast(x != 0, "float32")
    rows = mean, ops.mean((x - mean) ** 2, 0), ops.min(x, 0), ops.max(x, 0)
    return ops.stack([*rows, ops.mean(is_used, 0)])


def outside_loops(model: Any) -> list[Any]:
    layers = keras_private.all_layers(model)
    loops = [each for each in layers if isinstance(each, _LOOPS)]
    inner = {id(x) for each in loops for x in keras_private.all_layers(each)[1:]}
    return [x for x in layers if id(x) not in inner]


def _with_weights(model: Any) -> list[Any]:
    return [*filter(weights_of, outside_loops(model))]


def noise_layers(model: Any) -> list[Any]:
    """Return those that drop, disturb or augment their inputs in training."""
    return [
        layer
        for layer in keras_private.all_layers(model)
        if re.search("Dropout|^Random|^GaussianNoise", type(layer).__name__)
        and model_private.takes_training(layer)
        and getattr(layer, "rate", True)
    ]


def weights_of(layer: Any) -> list[Any]:
    """Return its own, frozen or not, without statistics."""
    parts = keras_private.all_layers(layer) if isinstance(layer, _LOOPS) else [layer]
    return [v for each in parts for v in keras_private.own_weights(each)]


class Range(NamedTuple):
    low: float = math.nan
    high: float = math.nan
    is_distribution: bool = False


def ranges_of(survey: ModelSurvey, batch: Batch, plain: PassSummary) -> list[Range]:
    outputs, random = keras.tree.flatten(survey.outputs), np.random.default_rng(0)
    layers = survey.called[-(2 * len(outputs) - 1) :]
    if any(id(each) in survey.shared for each in layers):
        # Two towers would move together, and their distance would seem bounded.
        return [Range() for _ in outputs]
    # A bias is enough, and much smaller than its kernel.
    biases = [[v for v in weights_of(each) if v.ndim < 2] for each in layers]
    unbiased = [each for each, found in zip(layers, biases, strict=True) if not found]
    kernels = [v for each in unbiased for v in weights_of(each) if is_small(v)]
    variables = [v for v in keras.tree.flatten([biases, kernels]) if "float" in v.dtype]
    extremes = []
    for scale in _HUGE_WEIGHTS:
        draws = {id(v): [_signed(random, n) for n in v.shape] for v in variables}
        for sign in 1, -1:
            values = {
                id(v): np.asarray(_outer(sign * scale, draws[id(v)]), v.dtype)
                for v in variables
            }
            extremes.append(survey(batch, values, unbiased, sign * scale).figures)
    return [
        _range(x.shape, plain.figures[i], [each[i] for each in extremes])
        for i, x in enumerate(outputs)
    ]


def _signed(random: Any, count: int) -> np.ndarray:
    return np.asarray(
        random.choice([-1, 1], count) * random.uniform(0.5, 1, count), "f"
    )


def _outer(scale: float, axes: list[np.ndarray]) -> Any:
    """A draw for each axis, as one for each weight of a large kernel fills the host."""
    start: Any = np.float32(scale)
    return functools.reduce(np.multiply.outer, axes, start)


def _range(shape: tuple[int, ...], plain: Figures, extremes: list[Figures]) -> Range:
    sums_to_one = all(each.off_one < 2 * _CLOSE for each in (plain, *extremes))
    if len(shape) > 1 and sums_to_one and plain.low >= 0:
        return Range(float(shape[-1] == 1), 1.0, True)
    if np.isnan([x.off_one for x in (plain, *extremes)]).any() or {*extremes} == {
        plain
    }:
        return Range()
    lows, highs = np.array([(x.low, x.high) for x in (plain, *extremes)]).T
    return Range(-_top(-lows), _top(highs))


def _top(highs: np.ndarray) -> float:
    """`highs` are of the plain pass, two with huge weights, and two with larger."""
    plain, first, second = highs[0], float(highs[1:3].max()), float(highs[3:].max())
    if second == math.inf or second > max(3 * first, plain, _HUGE_WEIGHTS[0]):
        return math.inf
    is_bound = abs(first - second) < 1e-4 * (1 + abs(second))
    return second if is_bound and second >= plain - _CLOSE else math.nan


def unused(
    forward: ForwardPass, batch: Batch, suspects: dict[str, Any]
) -> tuple[str, ...]:
    """Return the names of the variables that no change of makes the loss change."""
    random = np.random.default_rng(0)
    loss = forward(batch)

    def is_ignored(names: list[str]) -> bool:
        variables = _affordable([suspects[name] for name in names])

        def values(scale: float) -> dict[int, np.ndarray]:
            noise = {id(v): random.standard_normal(v.shape, "f") for v in variables}
            return {id(v): np.asarray(scale * noise[id(v)], v.dtype) for v in variables}

        return all(
            np.isclose(forward(batch, values(scale)), loss, _ROUNDING, 0)
            for scale in (_HUGE_NOISE, math.nan)
        )

    if is_ignored([*suspects]):
        return tuple(suspects)
    layers = collections.defaultdict(list)
    for name in suspects:
        layers[name.rpartition("/")[0]].append(name)
    # Heads that nothing uses come last.
    tried = [*layers.values()][-_MOST_LAYERS:]
    return tuple(name for names in tried if is_ignored(names) for name in names)


def _affordable(variables: list[Any]) -> list[Any]:
    """A bias speaks for its kernel, where that is too large to copy."""
    variables = sorted(variables, key=lambda v: math.prod(v.shape))
    totals = np.cumsum([math.prod(v.shape) for v in variables])
    return variables[: np.searchsorted(totals, _MOST_VALUES, "right")]
