"""Finds the folder of a run: the one that it is shown to continue, or a new one."""

import hashlib
import math
from typing import Any

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.records.folders import Place
from keras_adamtype.records.lineage import Origin

_MARKED_VARIABLES, _LARGEST_MARKED_KERNEL = 4, 2**18


def mark_of(variables: list[Any]) -> str | None:
    """Return a digest of the smallest variables, which are quick to read."""
    by_size = sorted(variables, key=lambda v: math.prod(v.shape))
    # Logs hold the digest, so this choice is part of their format.
    kernels = [v for v in by_size[_MARKED_VARIABLES:] if len(v.shape) > 1][:1]
    kernels = [v for v in kernels if math.prod(v.shape) <= _LARGEST_MARKED_KERNEL]
    digest = hashlib.sha256()
    for variable in by_size[:_MARKED_VARIABLES] + kernels:
        values = np.asarray(ops.to_host(variable), "float32")
        # Back ends differ in the bits of a NaN.
        digest.update(np.nan_to_num(values).tobytes())
    return digest.hexdigest()[:16] if variables else None


def settle(place: Place, origin: Origin | None) -> bool:
    """Take a folder, and return whether it is the origin's, whose log then goes on."""
    if origin and origin.is_end and place.take(origin.folder):
        return True
    place.folder()
    return False
