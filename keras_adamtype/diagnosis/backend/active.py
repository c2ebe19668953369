"""The diagnosis' functions for the back end that Keras runs on."""

import importlib
from typing import TYPE_CHECKING, Any

from keras_adamtype.backend.active import CAN_TRAIN, NAME
from keras_adamtype.diagnosis.backend.protocol import ModelBackend, Required

if TYPE_CHECKING:
    from keras_adamtype.diagnosis.backend import jax, tensorflow, torch

    _each_meets_the_protocol: list[Required] = [jax, tensorflow, torch]

_module: Any = CAN_TRAIN and importlib.import_module(f"{__package__}.{NAME}")
model_ops = ModelBackend(_module)  # type: ignore[abstract]
