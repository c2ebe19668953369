"""Keeps a model's untrained weights, to show later whether training made it worse."""

import math
import tempfile

import keras
import numpy as np

from keras_adamtype.backend import model_state
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Tensor, Variable

# More than this goes to a temporary file.
_MOST_BYTES_IN_MEMORY = 2**25
_MOST_BYTES = 3 * 2**26


class InitialWeights:
    """A float32 copy of a model's weights. It is empty for a very large model."""

    def __init__(self, model: keras.Model) -> None:
        changing = [
            *model.trainable_variables,
            *model_state.variables_changed_by_forward_pass(model),
        ]
        self._variables = [v for v in changing if _is_worth_keeping(v)]
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        if sum(map(_bytes_as_float32, self._variables)) > _MOST_BYTES:
            self._variables = []
        for variable in self._variables:
            np.save(self._file, np.asarray(ops.to_host(variable), "float32"))

    def read(self) -> dict[int, Tensor]:
        """Return the saved values, by the ids of their variables."""
        self._file.seek(0)
        return {
            id(v): keras.ops.convert_to_tensor(np.load(self._file), v.dtype)
            for v in self._variables
        }

    def close(self) -> None:
        self._file.close()


def _is_worth_keeping(variable: Variable) -> bool:
    """Whether it is a float weight, other than a large embedding table."""
    if not (isinstance(variable, keras.Variable) and "float" in variable.dtype):
        return False
    # Training changes a large table the least, so its current value will do.
    is_large = _bytes_as_float32(variable) > _MOST_BYTES_IN_MEMORY
    return not (is_large and variable.name == "embeddings")


def _bytes_as_float32(variable: Variable) -> int:
    return 4 * math.prod(variable.shape)
