"""Keeps the weights that a `fit` began with, so that only a poor run probes them."""

import math
import tempfile
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.model import state

_IN_MEMORY, _MOST_BYTES = 2**25, 3 * 2**26


class FirstWeights:
    """A model that is too large to hold twice gets none."""

    def __init__(self, model: Any) -> None:
        self._variables = [
            v
            for v in [*model.trainable_variables, *state.of_a_pass(model)]
            if isinstance(v, keras.Variable) and "float" in v.dtype
            # Training changes a large table the least, so it can stand as it is.
            if not (_size(v) > _IN_MEMORY and _is_table(v))
        ]
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        if sum(map(_size, self._variables)) > _MOST_BYTES:
            self._variables = []
        for each in self._variables:
            np.save(self._file, np.asarray(ops.to_host(each), "float32"))

    def read(self) -> dict[int, Any]:
        """Return them by their variables' ids."""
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
