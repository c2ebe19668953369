"""The moments of Keras' own optimizers, under this package's names."""

import collections
from typing import Any

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.types import Group
from keras_adamtype.optimizers.exclusions import path_of

_OURS = {
    "momentum": "momentum",
    "velocity": "v",
    "velocity_hat": "v_hat",
    "accumulator": "square_sum",
    "average_gradient": "mean",
    "norm": "u",
}


def moments_of(optimizer: Any) -> list[Group]:
    """Return them for each model variable, after which Keras names them."""
    named = collections.defaultdict(list)
    for each in optimizer.variables:
        named[each.name].append(each)
    groups = []
    for variable in keras_private.model_variables(optimizer):
        stem = path_of(variable).replace("/", "_").replace(":", "_")
        found = {ours: named[f"{stem}_{theirs}"] for theirs, ours in _OURS.items()}
        # Variables of one name get theirs in turn.
        groups.append({name: each.pop(0) for name, each in found.items() if each})
    return groups
