"""The update runs eagerly and in place, or under `torch.compile` on request."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_adamtype.backend.torch import shards
from keras_adamtype.backend.torch.arithmetic import dense, write
from keras_adamtype.backend.types import (
    Group,
    Program,
    Stacks,
    Store,
    Tensor,
    Variable,
)

outside_trace = contextlib.nullcontext


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.no_grad()(function)


def is_traced(gradient: Any) -> bool:
    return False


def run_once(action: Callable[[], Any]) -> Any:
    return action()


def is_chief(strategy: None) -> bool:
    distributed = (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    )
    return not distributed or torch.distributed.get_rank() == 0


def is_worth_stacking(variable: Variable) -> bool:
    return math.prod(variable.shape) <= 2**15 and not shards.is_sharded(variable.value)


def is_worth_bundling(variable: Variable) -> bool:
    return is_worth_stacking(variable)


class Runner:
    """Runs a program on a store of variables, and writes back what it returns."""

    def __init__(
        self,
        program: Program,
        store: Store,
        jit_compile: bool | str,
        strategy: None,
        stacks: Stacks = (),
    ) -> None:
        def run(values: Store, inputs: Any) -> Any:
            new_store, outputs = program(values, inputs)
            for targets, new in zip(values, new_store, strict=True):
                write(targets, new)
            return outputs, [[*new] for new in new_store[len(store) :]]

        # "auto" stays eager: compiling needs a C++ compiler and a long start.
        self._run = torch.compile(run, dynamic=False) if jit_compile is True else run
        self._store = store
        self._stacks = stacks
        self._is_sharded = any(
            shards.is_sharded(v.value) for g in store for v in g.values()
        )

    @torch.no_grad()
    def read(self, inputs: Any = None) -> Any:
        values = [{name: v.value for name, v in group.items()} for group in self._store]
        members = [
            {name: [group[name].value for group in stack] for name in stack[0]}
            for stack in self._stacks
        ]
        stacked = [{k: torch.stack(x) for k, x in each.items()} for each in members]
        with shards.mixing() if self._is_sharded else contextlib.nullcontext():
            outputs, written = self._run(values + stacked, inputs)
        for each, group, names in zip(members, stacked, written, strict=True):
            for name in names:
                torch._foreach_copy_(each[name], group[name].unbind())
        return outputs

    # A compiled model would take minutes to trace the blocks, and gain nothing.
    @torch.compiler.disable
    def update(self, gradients: list[Any], rates: Group, by_rows: list[bool]) -> None:
        count = len(self._store) - 1
        values = [
            g if g is None else self._placed(dense(g), group["weight"])
            for g, group in zip(gradients[:count], self._store[1:], strict=True)
        ]
        values += [
            torch.stack([shards.whole(dense(g)) for g in each])
            for each in gradients[count:]
        ]
        rates = {name: keras.ops.convert_to_tensor(x) for name, x in rates.items()}
        self.read((values, [None] * len(values), rates))

    def _placed(self, gradient: Tensor, weight: Variable) -> Tensor:
        # Reading a variable's value costs as much as a small operation.
        if not self._is_sharded:
            return shards.whole(gradient)
        return shards.laid_out_like(gradient, weight.value)
