"""JAX: the update is one jitted function, inlined into the caller's if it has one."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.sparse import JAXSparse

from keras_adamtype.backend import xla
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

_ops = sys.modules[__name__]

abs = jnp.abs
concatenate = jnp.concatenate
cond = jax.lax.cond
expm1 = jnp.expm1
is_finite = jnp.isfinite
log = jnp.log
maximum = jnp.maximum
min = jnp.min
minimum = jnp.minimum
outside_trace = contextlib.nullcontext
reshape = jnp.reshape
sqrt = jnp.sqrt
stack = jnp.stack
sum = jnp.sum
window = jax.lax.dynamic_slice_in_dim
zeros_like = jnp.zeros_like


def cast(x: Tensor, dtype: Any) -> Tensor:
    return jnp.asarray(x, dtype)


def constant_like(values: Any, like: Tensor) -> Tensor:
    return jnp.asarray(values, like.dtype)


def where(condition: Tensor, x: Any, y: Tensor) -> Tensor:
    # With float64 switched on, a Python number would enter the program as one.
    return jnp.where(condition, jnp.asarray(x, y.dtype), y)


def dense(gradient: Any) -> Tensor:
    return gradient.todense() if isinstance(gradient, JAXSparse) else gradient


def take(x: Tensor, flat_indices: Any) -> Tensor:
    return x.reshape(-1)[flat_indices]


def squared_norm(x: Tensor) -> Tensor:
    return jnp.sum(x * x)


def move_towards(x: Tensor, target: Tensor, share: Any) -> Tensor:
    return x + (target - x) * share


move_towards_ = move_towards


def subtract_product_(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return x - a * b


def loop(turns: int, body: Callable[[Tensor, Any], Any], start: Any) -> Any:
    return jax.lax.fori_loop(0, turns, body, start)


def map_blocks(move: Callable[[Group], Group], group: Group) -> Group:
    return move(group)


def reduce_blocks(measure: Measure, group: Group) -> tuple[Tensor, Tensor]:
    whole = functools.partial(xla.reduce_whole, _ops, measure)
    # Slicing a sharded array would gather it.
    if jax.device_count() > 1 or next(iter(group.values())).size <= xla.BLOCK:
        return whole(group)
    in_loop = functools.partial(xla.reduce_in_loop, _ops, measure)
    return jax.lax.platform_dependent(group, cpu=in_loop, default=whole)


def after(non_negative: Tensor, x: Tensor) -> Tensor:
    # Elsewhere XLA fuses the reductions into the update, which an order would prevent.
    return xla.after(_ops, non_negative, x) if jax.default_backend() == "cpu" else x


def gradient_function(loss: Loss) -> Callable[[list[Tensor], Any], list[Tensor]]:
    return jax.jit(jax.grad(loss))


def run_once(action: Callable[[], None]) -> None:
    action()


def is_chief(strategy: None) -> bool:
    return bool(jax.process_index() == 0)


def is_worth_stacking(variable: Variable) -> bool:
    # Inside a jitted step, an array costs next to nothing to pass.
    return False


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
        self._program = jax.jit(program) if jit_compile else program
        self._store = store

    def _values(self) -> Store:
        return [{name: v.value for name, v in group.items()} for group in self._store]

    def read(self, inputs: Any = None) -> Any:
        return self._program(self._values(), inputs)[1]

    def update(self, gradients: list[Any], rates: Group, by_rows: list[bool]) -> None:
        gradients = [dense(g) for g in gradients]
        rates = {name: getattr(x, "value", x) for name, x in rates.items()}
        inputs = gradients, [None] * len(gradients), rates
        new_store, _ = self._program(self._values(), inputs)
        for variables, values in zip(self._store, new_store, strict=True):
            for name, value in values.items():
                variables[name].assign(value)
