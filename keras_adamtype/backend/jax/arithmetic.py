"""Operations on JAX arrays, as `backend/protocol.py` describes them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse

from keras_adamtype.backend import platform, xla
from keras_adamtype.backend.protocol import Group, Measure, Tensor

# This module, for the functions of `xla` to compute with.
_ops = sys.modules[__name__]

abs = jnp.abs
barrier = jax.lax.optimization_barrier
bitcast = jax.lax.bitcast_convert_type
concatenate = jnp.concatenate
cond = jax.lax.cond
exp = jnp.exp
expm1 = jnp.expm1
is_finite = jnp.isfinite
log = jnp.log
max = jnp.max
maximum = jnp.maximum
min = jnp.min
minimum = jnp.minimum
reshape = jnp.reshape
sqrt = jnp.sqrt
stack = jnp.stack
sum = jnp.sum
transpose = jnp.transpose
variadic_reduce = jax.lax.reduce
window = jax.lax.dynamic_slice_in_dim
zeros_like = jnp.zeros_like


def cast(x: Tensor, dtype: Any) -> Tensor:
    return jnp.asarray(x, dtype)


def constant_like(values: Any, like: Tensor) -> Tensor:
    return jnp.asarray(values, like.dtype)


def where(condition: Tensor, x: Any, y: Tensor) -> Tensor:
    # With float64 switched on, a Python number would enter the program as one.
    return jnp.where(condition, jnp.asarray(x, y.dtype), y)


def orthonormalized(matrices: Tensor, priorities: Tensor) -> Tensor:
    order = jnp.argsort(priorities, descending=True, stable=True)
    matrices = jnp.take_along_axis(matrices, order[:, None], 2)
    if not is_for_cpu():
        return jnp.linalg.qr(matrices).Q
    # A batched QR waits for helpers from the pool of threads that it runs in. As many
    # of them at once as there are cores would wait for ever.
    return jax.lax.map(lambda matrix: jnp.linalg.qr(matrix).Q, matrices)


def zero_if_nan(x: Tensor) -> Tensor:
    return where(jnp.isnan(x), 0.0, x)


def coordinates(like: Tensor) -> Tensor:
    # By axis, as reshaping one long range would not be sharded.
    places = jnp.zeros(like.shape, "int32")
    for axis, length in enumerate(like.shape):
        places = places * length + jax.lax.broadcasted_iota("int32", like.shape, axis)
    return places


def split(x: Tensor, sizes: list[int], axis: int) -> Sequence[Tensor]:
    return jax.lax.split(x, sizes, axis)


def unstack(x: Tensor, axis: int = 0) -> Sequence[Tensor]:
    return jnp.unstack(x, axis=axis)


def dense(gradient: Any) -> Tensor:
    return gradient.todense() if isinstance(gradient, JAXSparse) else gradient


def take(x: Tensor, flat_indices: Any) -> Tensor:
    # Flattening a sharded array would gather it.
    x = x if x.ndim and jax.device_count() > 1 else x.reshape(-1)
    axes = tuple(range(x.ndim))
    return jax.lax.gather(
        x,
        np.stack(np.unravel_index(flat_indices, x.shape), -1),
        jax.lax.GatherDimensionNumbers((), axes, axes),
        (1,) * x.ndim,
        mode="promise_in_bounds",
    )


def put_row_(x: Tensor, position: Tensor, row: Tensor) -> Tensor:
    return jax.lax.dynamic_update_index_in_dim(
        x, row, position[0].astype("int32") % len(x), 0
    )


def take_rows(x: Tensor, indices: Any) -> Tensor:
    return x[np.asarray(indices, "int32")]


def loop(turns: int, body: Callable[[Tensor, Any], Any], start: Any) -> Any:
    """Run `total = body(turn, total)` in a traced loop, and return the last total."""
    return jax.lax.fori_loop(0, turns, body, start)


def is_for_cpu() -> bool:
    """Whether the program that is being traced takes its form for a CPU."""
    return platform.is_cpu(jax.default_backend())


def reduce_blocks(measure: Measure, group: Group) -> tuple[Tensor, Tensor]:
    # Slicing a sharded array would gather it.
    return xla.reduce_blocks(_ops, measure, group, may_slice=jax.device_count() == 1)


def in_order(first: Tensor, later: list[Tensor], may_fuse: bool = False) -> Any:
    return xla.in_order(_ops, first, later, may_fuse)


def materialize(scalars: list[Tensor]) -> list[Tensor]:
    if not is_for_cpu():
        return list(barrier(scalars))
    # On a CPU, XLA drops its own barrier before it fuses. But it cannot fuse out of a
    # branch, so the scalars go through one. The first of them must not be negative.
    return list(cond(scalars[0] < 0, lambda: [x * 0 for x in scalars], lambda: scalars))


def cond_rarely(predicate: Tensor, rare: Callable[[], Tensor], usual: Tensor) -> Tensor:
    if is_for_cpu():
        return cond(predicate, rare, lambda: usual)
    return jnp.where(predicate, rare(), usual)
