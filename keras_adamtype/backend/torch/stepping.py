"""What happens around a Keras training step."""

from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.types import Tensor, Variable


def between(model: Any, first: Any, step: Any, last: Any, *arguments: Any) -> Any:
    before = torch.compiler.disable(first)()
    return torch.compiler.disable(last)(before, step(*arguments))


def peek(model: Any, hear: Callable[[Any], bool], *arguments: Any) -> Any:
    all(map(hear, arguments[0]))
    return arguments


def batches_from(adapter: Any) -> Any:
    return adapter.get_torch_dataloader()


build_step = keras_private.build_as_fit_does


def ready_for_a_step(model: Any, batch: Any) -> Any:
    model.train()
    return batch


@torch.no_grad()
def overwrite(variable: Variable, value: Tensor) -> None:
    if torch.is_tensor(variable):
        variable.copy_(keras.ops.convert_to_tensor(value, variable.dtype))
    else:
        variable.assign(value)


def updater(
    optimizer: Any, weights: list[Variable], gradients: list[Tensor]
) -> Callable[[], Any]:
    optimizer.build(weights)

    @torch.no_grad()
    def update() -> Any:
        optimizer.apply(gradients, weights)
        return optimizer.iterations

    return update
