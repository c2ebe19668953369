"""The module of the back end that Keras runs on."""

import importlib
from typing import Any

import keras

if keras.backend.backend() not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "keras_adamtype trains on the tensorflow, jax and torch back ends. "
        f"Received: KERAS_BACKEND={keras.backend.backend()}"
    )

ops: Any = importlib.import_module(f"keras_adamtype.backend.{keras.backend.backend()}")
