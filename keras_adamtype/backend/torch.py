"""PyTorch: eager operations on cache-sized blocks, or `torch.compile` on request.

Functions whose name ends in `_` overwrite their first argument.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from keras_adamtype.backend.types import (
    Group,
    Loss,
    Measure,
    Program,
    Stacks,
    Store,
    Tensor,
    Variable,
)

# PyTorch gives each thread at least 2**15 elements. Temporaries no larger than that
# stay in cache, and the allocator reuses their memory.
_BLOCK = 2**15 * max(2, torch.get_num_threads())

abs = torch.abs
concatenate = torch.cat
expm1 = torch.expm1
is_finite = torch.isfinite
log = torch.log
min = torch.amin
minimum = torch.minimum
move_towards = torch.lerp
outside_trace = contextlib.nullcontext
reshape = torch.reshape
sqrt = torch.sqrt
stack = torch.stack
sum = torch.sum
where = torch.where
zeros_like = torch.zeros_like


def cast(x: Tensor, dtype: Any) -> Tensor:
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return x if x.dtype is dtype else x.to(dtype)


def constant_like(values: Any, like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype, device=like.device)


def maximum(x: Tensor, y: Any) -> Tensor:
    return torch.clamp_min(x, y)


def cond(
    predicate: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
) -> Any:
    return if_true() if predicate else if_false()


def dense(gradient: Any) -> Tensor:
    if not isinstance(gradient, torch.Tensor):
        return keras.ops.convert_to_tensor(gradient)
    return gradient.to_dense() if gradient.is_sparse else gradient


def take(x: Tensor, flat_indices: Any) -> Tensor:
    return x.reshape(-1)[torch.as_tensor(flat_indices, device=x.device)]


def squared_norm(x: Tensor) -> Tensor:
    if not _wants_blocks(x):
        return torch.sum(x * x)
    return torch.stack([torch.dot(b, b) for b in x.reshape(-1).split(_BLOCK)]).sum()


def move_towards_(x: Tensor, target: Tensor, share: Any) -> Tensor:
    return x.lerp_(target, share)


def subtract_product_(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return x.addcmul_(a, b, value=-1)


def _wants_blocks(x: Tensor) -> bool:
    return bool(x.numel() > _BLOCK and x.is_cpu and not torch.compiler.is_compiling())


def _blocks(group: Group) -> Iterator[Group]:
    written = [x for name, x in group.items() if name != "gradient"]
    if _wants_blocks(written[0]) and all(x.is_contiguous() for x in written):
        pieces = [x.reshape(-1).split(_BLOCK) for x in group.values()]
        for block in zip(*pieces, strict=True):
            yield dict(zip(group, block, strict=True))
    else:
        yield group


def _write(targets: Group, values: Group) -> None:
    for name, value in values.items():
        if value is not targets[name]:
            targets[name].copy_(value)


def map_blocks(move: Callable[[Group], Group], group: Group) -> Group:
    for block in _blocks(group):
        _write(block, move(block))
    return {}


def reduce_blocks(measure: Measure, group: Group) -> tuple[Tensor, Tensor]:
    sums, minima = [], []
    for block in _blocks(group):
        to_add, to_minimize = measure(block)
        sums.append(torch.stack([x.sum() for x in to_add]))
        minima.append(torch.stack([x.amin() for x in to_minimize]))
    if len(sums) == 1:
        return sums[0], minima[0]
    return torch.stack(sums).sum(0), torch.stack(minima).amin(0)


def after(non_negative: Tensor, x: Tensor) -> Tensor:
    return x


def gradient_function(loss: Loss) -> Callable[[list[Tensor], Any], list[Tensor]]:
    def gradient(weights: list[Tensor], inputs: Any) -> list[Tensor]:
        weights = [w.detach().requires_grad_() for w in weights]
        # Unseeded dropout draws from PyTorch's global generator.
        gpus = [weights[0].device] if weights[0].is_cuda else []
        with torch.random.fork_rng(gpus), torch.enable_grad():
            value = loss(weights, inputs)
            return list(torch.autograd.grad(value, weights, materialize_grads=True))

    return gradient


def run_once(action: Callable[[], None]) -> None:
    action()


def is_chief(strategy: None) -> bool:
    distributed = (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    )
    return not distributed or torch.distributed.get_rank() == 0


def is_worth_stacking(variable: Variable) -> bool:
    return math.prod(variable.shape) <= 2**15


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
                _write(targets, new)
            return outputs

        # "auto" stays eager: compiling needs a C++ compiler and a long start.
        self._run = torch.compile(run, dynamic=False) if jit_compile is True else run
        self._store = store
        self._stacks = stacks

    @torch.no_grad()
    def read(self, inputs: Any = None) -> Any:
        values = [{name: v.value for name, v in group.items()} for group in self._store]
        members = [
            {name: [group[name].value for group in stack] for name in stack[0]}
            for stack in self._stacks
        ]
        stacked = [{k: torch.stack(x) for k, x in each.items()} for each in members]
        outputs = self._run(values + stacked, inputs)
        for each, group in zip(members, stacked, strict=True):
            for name, targets in each.items():
                torch._foreach_copy_(targets, group[name].unbind())
        return outputs

    # A compiled model would take minutes to trace the blocks, and gain nothing.
    @torch.compiler.disable
    def update(self, gradients: list[Any], rates: Group, by_rows: list[bool]) -> None:
        count = len(self._store) - 1
        values = [None if g is None else dense(g) for g in gradients[:count]]
        values += [torch.stack([*map(dense, each)]) for each in gradients[count:]]
        rates = {name: keras.ops.convert_to_tensor(x) for name, x in rates.items()}
        self.read((values, [None] * len(values), rates))
