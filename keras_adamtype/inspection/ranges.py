"""The range of each output, found by shoving the weights of the last layers."""

import functools
import math
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_adamtype.inspection.survey import Figures, Pass, Survey, is_small, weights_of
from keras_adamtype.model.arrays import Batch

# Both fit float16. A true bound is the same under both.
_SHOVES = 1e3, 1e4
_CLOSE = 1e-2


class Range(NamedTuple):
    low: float = math.nan
    high: float = math.nan
    is_distribution: bool = False


def ranges_of(survey: Survey, batch: Batch, plain: Pass) -> list[Range]:
    outputs, random = keras.tree.flatten(survey.outputs), np.random.default_rng(0)
    layers = survey.called[-(2 * len(outputs) - 1) :]
    # A bias is enough, and much smaller than its kernel.
    biases = [[v for v in weights_of(each) if v.ndim < 2] for each in layers]
    unbiased = [each for each, found in zip(layers, biases, strict=True) if not found]
    kernels = [v for each in unbiased for v in weights_of(each) if is_small(v)]
    variables = [v for v in keras.tree.flatten([biases, kernels]) if "float" in v.dtype]
    shoved = []
    for shove in _SHOVES:
        draws = {id(v): [_signed(random, n) for n in v.shape] for v in variables}
        for sign in 1, -1:
            values = {
                id(v): np.asarray(_outer(sign * shove, draws[id(v)]), v.dtype)
                for v in variables
            }
            shoved.append(survey(batch, values, unbiased, sign * shove).figures)
    return [
        _range(x.shape, plain.figures[i], [each[i] for each in shoved])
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


def _range(shape: tuple[int, ...], plain: Figures, shoved: list[Figures]) -> Range:
    sums_to_one = all(each.off_one < 2 * _CLOSE for each in (plain, *shoved))
    if len(shape) > 1 and sums_to_one and plain.low >= 0:
        return Range(float(shape[-1] == 1), 1.0, True)
    if np.isnan([x.off_one for x in (plain, *shoved)]).any() or {*shoved} == {plain}:
        return Range()
    lows, highs = np.array([(x.low, x.high) for x in (plain, *shoved)]).T
    return Range(-_top(-lows), _top(highs))


def _top(highs: np.ndarray) -> float:
    """`highs` are of the plain pass, then two weak shoves and two strong ones."""
    plain, first, second = highs[0], float(highs[1:3].max()), float(highs[3:].max())
    if second == math.inf or second > max(3 * first, plain, _SHOVES[0]):
        return math.inf
    is_bound = abs(first - second) < 1e-4 * (1 + abs(second))
    return second if is_bound and second >= plain - _CLOSE else math.nan
