"""Keeps the weights that a `fit` began with, so that only a poor run probes them."""

import math
import shutil
import tempfile
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.model import state

_IN_MEMORY, _ON_DISK, _LARGEST = 2**25, 2**31, 2**26  # bytes
_OF_FREE_DISK = 0.05


class FirstWeights:
    """Read back, they take the room of the gradients, which are gone by then."""

    def __init__(self, model: Any) -> None:
        self._variables = [
            v
            for v in [*model.trainable_variables, *state.of_a_pass(model)]
            if isinstance(v, keras.Variable) and "float" in v.dtype
            # Training changes a large table the least, so it can stand as it is.
            if not (_size(v) > _LARGEST and _is_table(v))
        ]
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        free = _OF_FREE_DISK * shutil.disk_usage(tempfile.gettempdir()).free
        sizes = [0, *map(_size, self._variables)]
        if max(sizes) > _LARGEST or sum(sizes) > max(_IN_MEMORY, min(_ON_DISK, free)):
            self._variables = []
        for each in self._variables:
            np.save(self._file, np.asarray(ops.to_host(each), "float32"))

    def read(self) -> dict[int, Any]:
        """Return them by their variables' ids. There are none of a vast model."""
        self._file.seek(0)
        return {
            id(v): keras.ops.convert_to_tensor(np.load(self._file), v.dtype)
            for v in self._variables
        }

    def close(self) -> None:
        self._file.close()


def _size(variable: Any) -> int:
    return 4 * math.prod(variable.shape)


def _is_table(variable: Any) -> bool:
    return bool(variable.name == "embeddings")
