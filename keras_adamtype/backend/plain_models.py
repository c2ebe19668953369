"""What TensorFlow and JAX share: no modules, and no global generator to keep."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from keras_adamtype.backend.types import Tensor, Variable

keeping_modules = private_generator = contextlib.nullcontext


def call_with(
    model: Any, pairs: list[tuple[Variable, Tensor]], call: Callable[[], Any]
) -> Any:
    with keras.StatelessScope(pairs, collect_losses=True):
        return call()


def random_state() -> Callable[[], None]:
    return lambda: None
