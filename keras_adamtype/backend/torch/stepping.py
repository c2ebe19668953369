"""What happens around a Keras training step."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import torch

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.torch.gradients import forked_generators
from keras_adamtype.backend.types import Tensor, Variable


def forward_state(model: Any) -> list[Variable]:
    # A wrapped `torch.nn` module keeps its statistics outside Keras' variables.
    return [*keras_private.forward_state(model), *model.buffers()]


def between(model: Any, first: Any, step: Any, last: Any, *arguments: Any) -> Any:
    before = torch.compiler.disable(first)()
    return torch.compiler.disable(last)(before, step(*arguments))


def peek(model: Any, is_wrapped: bool, *arguments: Any) -> tuple[list[Any], Any]:
    return list(arguments[0]), arguments


def keeping_randomness() -> Any:
    return forked_generators(keras.ops.zeros(()).device.type)


@torch.no_grad()
def overwrite(variable: Variable, value: Tensor) -> None:
    if torch.is_tensor(variable):
        variable.copy_(keras.ops.convert_to_tensor(value, variable.dtype))
    else:
        variable.assign(value)


def written_by(functions: Iterable[Any], variables: list[Variable]) -> None:
    """Each step looks anew at which variables train."""


def updater(
    optimizer: Any, weights: list[Variable], gradients: list[Tensor]
) -> Callable[[], Any]:
    optimizer.build(weights)

    @torch.no_grad()
    def update() -> Any:
        optimizer.apply(gradients, weights)
        return optimizer.iterations

    return update
