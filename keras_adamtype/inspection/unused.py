"""Tells a variable that the loss ignores from one whose gradient is cut off."""

import collections
import math
from typing import Any

import numpy as np

from keras_adamtype.model.arrays import Batch
from keras_adamtype.model.look import Look

_MOST_LAYERS = 12
# Enough to wake a dead ReLU. NaN gets past zero weights, but not past every ReLU.
_SHOVE = 1e3


def unused(forward: Look, batch: Batch, suspects: dict[str, Any]) -> tuple[str, ...]:
    """Return the names of the variables that no change of makes the loss change."""
    random = np.random.default_rng(0)
    loss = forward(batch)

    def is_ignored(names: list[str]) -> bool:
        variables = [suspects[name] for name in names]
        return all(
            loss
            == forward(
                batch,
                {
                    id(v): (x * random.standard_normal(v.shape, "float32")).astype(
                        v.dtype
                    )
                    for v in variables
                },
            )
            for x in (_SHOVE, math.nan)
        )

    if is_ignored([*suspects]):
        return tuple(suspects)
    layers = collections.defaultdict(list)
    for name in suspects:
        layers[name.rpartition("/")[0]].append(name)
    # Heads that nothing uses come last.
    tried = [*layers.values()][-_MOST_LAYERS:]
    return tuple(name for names in tried if is_ignored(names) for name in names)
