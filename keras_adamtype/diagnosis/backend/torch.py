"""Copying, calling and feeding a model on PyTorch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.protocol import Tensor, Variable
from keras_adamtype.backend.torch import shards
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.protocol import Copier, Loss


def batches_from(adapter: Any) -> Any:
    return adapter.get_torch_dataloader()


build_step = model_private.build_as_fit_does


def ready_for_a_step(model: Any, batch: Any) -> Any:
    model.train()
    return batch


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


def call_with(
    model: Any, pairs: list[tuple[Variable, Tensor]], call: Callable[[], Any]
) -> Any:
    raw, given = _Wrapped(model, call), {id(v.value): x for v, x in pairs}
    replacements = {
        k: given[id(x)] for k, x in raw.named_parameters() if id(x) in given
    }
    with keras.StatelessScope(pairs, collect_losses=True):
        return torch.func.functional_call(raw, replacements, ())


def copy_foreign(original: Any, copier: Copier) -> Any:
    if isinstance(original, torch.nn.Parameter):
        if not copier.owns_variables:
            return original
        return torch.nn.Parameter(original.detach().clone(), original.requires_grad)
    if isinstance(original, torch.Tensor):
        # A buffer or a plain attribute, which a call may change in place.
        copier.variables.append(duplicate := original.detach().clone())
        return duplicate
    if isinstance(original, torch.Generator):
        return torch.Generator(original.device).set_state(original.get_state())
    if isinstance(original, torch.nn.parallel.DistributedDataParallel):
        return copier.copy(original.module)
    if isinstance(original, torch.jit.ScriptModule):
        return copier.unavailable("a TorchScript module")
    kinds = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    if isinstance(original, kinds):
        return copier.copy_instance(original)
    return NotImplemented


def copy_variable(original: Variable, copier: Copier, is_read_only: bool) -> Variable:
    if is_read_only:
        value = original.value
        copier.remember(value, torch.nn.Parameter(value.detach(), value.requires_grad))
    return copier.copy_instance(original)


def gradient_function(loss: Loss) -> Callable[[list[Tensor], Any], list[Tensor]]:
    @torch.enable_grad()
    def gradient(weights: list[Tensor], inputs: Any) -> list[Tensor]:
        weights = [each.detach().requires_grad_() for each in weights]
        value = loss(weights, inputs)
        found = torch.autograd.grad(value, weights, materialize_grads=True)
        return [*map(shards.laid_out_like, found, weights)]

    return gradient


class _PrivateGenerator(TorchDispatchMode):
    """Gives a copy of the CPU's generator to each random operation of this thread."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().set_state(torch.get_rng_state())

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        seeded = _with_generator(operation)
        if seeded and kwargs.get("generator") is None:
            device = kwargs.get("device") or getattr(args[0], "device", "cpu")
            is_given = any(isinstance(x, torch.Generator) for x in args)
            if str(device) == "cpu" and not is_given:
                return seeded(*args, **kwargs | {"generator": self._generator})
        return operation(*args, **kwargs)


@functools.cache
def _with_generator(operation: Any) -> Any:
    """Return the form of a random operation that takes a generator, if it has one."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return None

    def names(form: Any) -> set[str]:
        return {each.name for each in form._schema.arguments}

    packet, wanted = operation.overloadpacket, names(operation) | {"generator"}
    forms = [operation, *(getattr(packet, name) for name in packet.overloads())]
    return next((form for form in forms if names(form) == wanted), None)


@contextlib.contextmanager
def private_generator() -> Iterator[None]:
    """Fused dropout takes no generator. But no loader draws on an accelerator."""
    restore = _accelerators_state()
    try:
        with _PrivateGenerator():
            yield
    finally:
        restore()


@contextlib.contextmanager
def rewinding_generator() -> Iterator[Callable[[], None]]:
    on_cpu, restore_accelerators = torch.get_rng_state(), _accelerators_state()

    def rewind() -> None:
        torch.set_rng_state(on_cpu)
        restore_accelerators()

    try:
        yield rewind
    finally:
        rewind()


def _accelerators_state() -> Callable[[], None]:
    kind = keras.ops.zeros(()).device.type
    module: Any = torch.get_device_module(kind) if kind not in ("cpu", "meta") else None
    states = [
        module.get_rng_state(i) for i in range(module.device_count() if module else 0)
    ]

    def restore() -> None:
        for i, state in enumerate(states):
            module.set_rng_state(state, i)

    return restore
