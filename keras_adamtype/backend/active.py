"""`ops`: the operations of the back end that Keras runs on."""

import importlib
from typing import TYPE_CHECKING, Any

import keras

from keras_adamtype.backend.protocol import Backend, Required

if TYPE_CHECKING:
    from keras_adamtype.backend import jax, tensorflow, torch

    # Makes mypy check each back end's module against the protocol.
    _modules: list[Required] = [jax, tensorflow, torch]

NAME = keras.backend.backend()
CAN_TRAIN = NAME in ("tensorflow", "jax", "torch")

# On NumPy and OpenVINO, which cannot train, the defaults are enough to load a model.
_module: Any = None
if CAN_TRAIN:
    _module = importlib.import_module(f"keras_adamtype.backend.{NAME}")
ops = Backend(_module)  # type: ignore[abstract]


def require_training() -> None:
    """Raise an error if Keras runs on a back end that cannot train."""
    if not CAN_TRAIN:
        raise NotImplementedError(
            "keras_adamtype trains on the tensorflow, jax and torch back ends. "
            f"Received: KERAS_BACKEND={NAME}"
        )
