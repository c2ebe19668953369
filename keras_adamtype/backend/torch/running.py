"""Runs the update eagerly and in place, or under `torch.compile` on request."""

import contextlib
from collections.abc import Callable, Collection, Hashable
from typing import Any

import keras
import numpy as np
import torch
from torch._utils import _flatten_dense_tensors as _flatten
from torch._utils import _unflatten_dense_tensors as _unflatten

from keras_adamtype.backend import keras_private, patches
from keras_adamtype.backend.protocol import (
    Group,
    Sparse,
    Stacks,
    Store,
    StoreFunction,
    Tensor,
    Variable,
)
from keras_adamtype.backend.torch import shards
from keras_adamtype.backend.torch.arithmetic import dense, is_on_cpu, write
from keras_adamtype.backend.torch.foreach import TensorList

# In coordinates of one variable.
_LARGEST_BUNDLED_ON_CPU = 2**15
_LARGEST_BUNDLED_ON_ACCELERATOR = 2**18

observing_gradients = patches.observing_gradients


class Buffer:
    """A tensor that Keras does not track. See `Required.Buffer`."""

    def __init__(
        self, initial: np.ndarray, beside: Variable, per_replica: bool = False
    ) -> None:
        self.value = torch.tensor(initial, device=beside.value.device)

    def assign(self, value: Tensor) -> None:
        self.value.copy_(torch.as_tensor(value))

    def numpy(self) -> np.ndarray:
        return np.array(self.value.cpu().numpy())


@torch.compiler.disable
def add_to_row(buffer: Buffer, clock: Buffer, shift: int, row: Tensor) -> None:
    position = (clock.value + shift).clamp_min(0) if shift else clock.value
    position = position.int() % len(buffer.value)
    buffer.value.index_add_(0, position, shards.gathered(row.detach())[None])


def has_peers(strategy: None) -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_chief(strategy: None) -> bool:
    return not has_peers(strategy) or torch.distributed.get_rank() == 0


def all_reduce_max(values: np.ndarray, strategy: None) -> np.ndarray:
    if not has_peers(strategy):
        return values
    shared = keras.ops.convert_to_tensor(values.copy())
    torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
    return to_host(shared)


def to_host(x: Any) -> np.ndarray:
    x = x.value if isinstance(x, keras.Variable) else x
    return np.array(keras.ops.convert_to_numpy(shards.gathered(x)))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.no_grad()(function)


def device_name(x: Tensor) -> str:
    name = torch.cuda.get_device_name(x.device) if x.is_cuda else x.device.type
    return f"{name}, PyTorch {torch.__version__}"


def is_worth_bundling(variable: Variable) -> bool:
    value = variable.value
    most = (
        _LARGEST_BUNDLED_ON_CPU if is_on_cpu(value) else _LARGEST_BUNDLED_ON_ACCELERATOR
    )
    return value.numel() <= most and not shards.is_sharded(value)


def listing_key(variable: Variable) -> Hashable | None:
    """Put all unsharded variables of one accelerator in a list."""
    value = variable.value
    return None if is_on_cpu(value) or shards.is_sharded(value) else value.device


def stacking_key(variable: Variable) -> Hashable | None:
    """Stack the small variables of one device, whatever their shapes."""
    return variable.value.device if is_worth_bundling(variable) else None


class _Stack:
    """Small tensors, and a flat copy that holds them end to end.

    The copy is kept between updates, as making its views costs more than the copying.
    """

    def __init__(self, members: list[Tensor]) -> None:
        self._members = members
        with torch.inference_mode(False), torch.no_grad():
            self._flat = _flatten(members)
            self._views = _unflatten(self._flat, members)

    def gather(self) -> Tensor:
        """Copy the members into the flat tensor, and return that."""
        torch._foreach_copy_(self._views, self._members)
        return self._flat

    def scatter(self) -> None:
        """Copy the flat tensor back into the members."""
        torch._foreach_copy_(self._members, self._views)


class Runner:
    """Runs a program on the variables' own tensors. See `Required.Runner`."""

    def __init__(
        self,
        program: StoreFunction,
        store: Store,
        jit_compile: bool | str,
        strategy: None,
        stacks: Stacks = (),
        are_lists: bool = False,
        is_slow_to_compile: bool = True,
        added_to: Collection[str] = (),
    ) -> None:
        def run(values: Store, inputs: Any) -> Any:
            """Return the outputs, and for each stack the names that were written."""
            new_store, outputs = program(values, inputs)
            for targets, new in zip(values, new_store, strict=True):
                write(targets, new)
            return outputs, [list(new) for new in new_store[len(store) :]]

        # "auto" stays eager: compiling needs a C++ compiler and a long start.
        self._run = torch.compile(run, dynamic=False) if jit_compile is True else run
        self._store = store
        self._stacks = stacks
        self._are_lists = are_lists
        self._cached_tensors: tuple[Store, Store] | None = None
        self._is_sharded = any(
            shards.is_sharded(v.value) for g in store for v in g.values()
        )

    def _tensors(self) -> tuple[Store, Store]:
        """Return the store's tensors, and per stack a group of `_Stack`s or lists."""
        # Reading a variable's value costs as much as a small operation.
        is_stateless = keras_private.is_stateless()
        if self._cached_tensors and not is_stateless:
            return self._cached_tensors
        join = TensorList if self._are_lists else _Stack
        tensors = (
            [{name: v.value for name, v in group.items()} for group in self._store],
            [
                {
                    name: join([group[name].value for group in stack])
                    for name in stack[0]
                }
                for stack in self._stacks
            ],
        )
        self._cached_tensors = None if is_stateless else tensors
        return tensors

    def read(self, inputs: Any = None) -> Any:
        """Run the program, store what it changes, if anything, and return outputs."""
        if torch.is_grad_enabled():
            return torch.no_grad()(self.read)(inputs)
        values, stacks = self._tensors()
        if self._are_lists:
            # Lists are updated in place, with nothing to gather or scatter.
            values = values + stacks
            stacks = []
        flat = [{name: x.gather() for name, x in stack.items()} for stack in stacks]
        context = (
            shards.replicating_plain_tensors()
            if self._is_sharded
            else contextlib.nullcontext()
        )
        with context:
            outputs, written = self._run(values + flat, inputs)
        for stack, names in zip(stacks, written, strict=False):
            for name in names:
                stack[name].scatter()
        return outputs

    # A compiled model would take minutes to trace the blocks, and gain nothing.
    @torch.compiler.disable
    def update(
        self, gradients: list[Any], rates: Group, sparse: list[Sparse], is_summed: bool
    ) -> None:
        """Run one update, with dense gradients. See `protocol.Runner.update`."""
        count = len(self._store) - 1
        values = [
            g if g is None else self._placed(dense(g), group["weight"])
            for g, group in zip(gradients[:count], self._store[1:], strict=True)
        ]
        join = TensorList if self._are_lists else _flatten
        values += [
            join([shards.gathered(dense(g)) for g in stack])
            for stack in gradients[count:]
        ]
        # A user's callable or schedule may return a tensor on any device.
        like = self._store[0]["rate"].value
        rates = {k: dense(x).to(like.device, like.dtype) for k, x in rates.items()}
        self.read((values, [None] * len(values), rates))

    def _placed(self, gradient: Tensor, weight: Variable) -> Tensor:
        """Return the gradient sharded like its weight, or plain if that is plain."""
        if not self._is_sharded:
            return shards.gathered(gradient)
        return shards.laid_out_like(gradient, weight.value)
