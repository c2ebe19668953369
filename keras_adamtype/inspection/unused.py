"""Tells a variable that the loss ignores from one whose gradient is cut off."""

import collections
import math
from typing import Any

import numpy as np

from keras_adamtype.model.arrays import Batch
from keras_adamtype.model.look import Look

_MOST_LAYERS, _MOST_VALUES = 12, 2**23
_ROUNDING = 1e-4  # two passes on a GPU need not agree to the bit
# Enough to wake a dead ReLU. NaN gets past zero weights, but not past every ReLU.
_SHOVE = 1e3


def unused(forward: Look, batch: Batch, suspects: dict[str, Any]) -> tuple[str, ...]:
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
            for scale in (_SHOVE, math.nan)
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
