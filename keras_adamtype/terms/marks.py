"""A digest of a model's weights, by which a resumed run finds its log."""

import hashlib
import math
from typing import Any, NamedTuple

import numpy as np

from keras_adamtype.backend.active import ops

_MARKED_VARIABLES, _LARGEST_MARKED_KERNEL = 4, 2**18


class Mark(NamedTuple):
    """What a log holds of the weights, so that a resumed run can find that log."""

    digest: str | None
    positions: list[int]  # in `model.weights`, of the variables in the digest


def model_mark(model: Any) -> Mark:
    """Return the mark of the model's trainable weights as they are now."""
    marked = _marked_variables(model.trainable_variables)
    positions = {id(v): i for i, v in enumerate(model.weights)}
    found = [positions[id(v)] for v in marked if id(v) in positions]
    return Mark(weights_digest(marked), found)


def _marked_variables(variables: list[Any]) -> list[Any]:
    """Return the variables in a digest: the smallest few, and a kernel."""
    by_size = sorted(variables, key=lambda v: math.prod(v.shape))
    # Logs hold the digest, so this choice is part of their format.
    kernels = [v for v in by_size[_MARKED_VARIABLES:] if len(v.shape) > 1][:1]
    kernels = [v for v in kernels if math.prod(v.shape) <= _LARGEST_MARKED_KERNEL]
    return by_size[:_MARKED_VARIABLES] + kernels


def weights_digest(variables: list[Any]) -> str | None:
    """Return a digest of the smallest variables, which are quick to read."""
    digest = hashlib.sha256()
    for variable in _marked_variables(variables):
        values = np.ascontiguousarray(ops.to_host(variable), "float32")
        # Back ends differ in the bits of a NaN.
        values = values if np.isfinite(values).all() else np.nan_to_num(values)
        digest.update(values.data)
    return digest.hexdigest()[:16] if variables else None
