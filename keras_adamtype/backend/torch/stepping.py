"""Training steps and forward passes, and the state that `torch.nn` keeps for them."""

from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.protocol import Tensor, Variable


def around_step(model: Any, first: Any, step: Any, last: Any, *arguments: Any) -> Any:
    """Run `step` between `first` and `last`, which `torch.compile` must not trace."""
    before = torch.compiler.disable(first)()
    return torch.compiler.disable(last)(before, step(*arguments))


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


def _modules(model: Any) -> list[torch.nn.Module]:
    """Return each `torch.nn.Module` in the model once."""
    # PyTorch does not know of the layers of a `Sequential`.
    layers = keras_private.all_layers(model)
    return list(dict.fromkeys(module for layer in layers for module in layer.modules()))


def foreign_state(model: Any) -> list[Variable]:
    """Return the tensors that the model's modules hold, other than parameters."""
    return [x for module in _modules(model) for x in _tensors_of(module).values()]


def _tensors_of(module: torch.nn.Module) -> dict[str, Tensor]:
    """Return a module's buffers, and its attributes that are plain tensors."""
    plain = {k: x for k, x in vars(module).items() if type(x) is torch.Tensor}
    return dict(module.named_buffers(recurse=False)) | plain
