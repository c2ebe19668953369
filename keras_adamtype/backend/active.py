"""The module of the back end that Keras runs on."""

import contextlib
import importlib
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import keras

from keras_adamtype.backend.protocol import Backend, SparseBackend

if TYPE_CHECKING:
    from keras_adamtype.backend import jax, tensorflow, torch

    _each_meets_the_protocol: list[Backend] = [jax, tensorflow, torch]

NAME = keras.backend.backend()
CAN_TRAIN = NAME in ("tensorflow", "jax", "torch")

# On NumPy and OpenVINO, which cannot train, this is enough to load a saved model.
_FOR_LOADING: Any = SimpleNamespace(
    outside_trace=contextlib.nullcontext, run_once=lambda action: action()
)
ops: Backend = (
    importlib.import_module(f"keras_adamtype.backend.{NAME}")
    if CAN_TRAIN
    else _FOR_LOADING
)
sparse_ops = cast(SparseBackend, ops)


def require_training() -> None:
    if not CAN_TRAIN:
        raise NotImplementedError(
            "keras_adamtype trains on the tensorflow, jax and torch back ends. "
            f"Received: KERAS_BACKEND={NAME}"
        )
