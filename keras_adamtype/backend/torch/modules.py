"""Calls of a model that leave alone what `torch.nn` keeps outside Keras' variables."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.torch import shards
from keras_adamtype.backend.types import Loss, Tensor, Variable


class _Wrapped(torch.nn.Module):
    """The modules inside `TorchModuleWrapper`s, which `StatelessScope` cannot reach."""

    def __init__(self, model: Any, call: Callable[[], Any]) -> None:
        super().__init__()
        self.wrapped = torch.nn.ModuleList(
            each.module
            for each in keras_private.all_layers(model)
            if isinstance(each, keras.layers.TorchModuleWrapper)
        )
        self.forward = call


def _modules(model: Any) -> list[torch.nn.Module]:
    # PyTorch does not know of the layers of a `Sequential`.
    layers = keras_private.all_layers(model)
    return [*dict.fromkeys(module for each in layers for module in each.modules())]


def foreign_state(model: Any) -> list[Variable]:
    return [x for module in _modules(model) for x in module.buffers(recurse=False)]


def call_with(
    model: Any, pairs: list[tuple[Variable, Tensor]], call: Callable[[], Any]
) -> Any:
    raw, given = _Wrapped(model, call), {id(v.value): x for v, x in pairs}
    stand_ins = {k: given[id(x)] for k, x in raw.named_parameters() if id(x) in given}
    with keras.StatelessScope(pairs, collect_losses=True):
        return torch.func.functional_call(raw, stand_ins, ())


@contextlib.contextmanager
def keeping_modules(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in _modules(model)}
    buffers = [
        (module, name, x, x.detach().clone())
        for module in modes
        for name, x in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
        for module, name, x, value in buffers:
            x.data.copy_(value)
            setattr(module, name, x)


def gradient_function(loss: Loss) -> Callable[[list[Tensor], Any], list[Tensor]]:
    @torch.enable_grad()
    def gradient(weights: list[Tensor], inputs: Any) -> list[Tensor]:
        weights = [each.detach().requires_grad_() for each in weights]
        value = loss(weights, inputs)
        found = torch.autograd.grad(value, weights, materialize_grads=True)
        return [*map(shards.laid_out_like, found, weights)]

    return gradient


def random_state() -> Callable[[], None]:
    """Unseeded dropout draws from the global generator of whichever device it is on."""
    kind, on_cpu = keras.ops.zeros(()).device.type, torch.get_rng_state()
    module: Any = torch.get_device_module(kind) if kind not in ("cpu", "meta") else None
    on_devices = [
        module.get_rng_state(i) for i in range(module.device_count() if module else 0)
    ]

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        for i, state in enumerate(on_devices):
            module.set_rng_state(state, i)

    return restore
