"""Operations on TensorFlow tensors, as `backend/protocol.py` describes them."""

import contextvars
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla as xla_ops

from keras_adamtype.backend import xla
from keras_adamtype.backend.protocol import Group, Measure, Move, Tensor

# This module, for the functions of `xla` to compute with.
_ops = sys.modules[__name__]
# On a CPU, XLA takes time to compile, and TensorFlow never frees the result. It pays
# for the step of a model, or the sums of a variable, from this many coordinates.
XLA_PAYS_FROM = 2**16


class Target(NamedTuple):
    """What an update is being traced for."""

    is_cpu: bool = True
    is_xla: bool = False  # XLA compiles the whole program
    has_xla_step: bool = False  # XLA compiles only what `fused` is given


# The runner sets this while it traces a program.
target = contextvars.ContextVar("target", default=Target())  # noqa: B039

abs = tf.abs
bitcast = tf.bitcast
cast = tf.cast
cond = tf.cond
exp = tf.exp
expm1 = tf.math.expm1
is_finite = tf.math.is_finite
log = tf.math.log
max = tf.reduce_max
maximum = tf.maximum
min = tf.reduce_min
minimum = tf.minimum
reshape = tf.reshape
split = tf.split
sqrt = tf.sqrt
stack = tf.stack
sum = tf.reduce_sum
take_rows = tf.gather
transpose = tf.transpose
unaliased = tf.convert_to_tensor
zeros_like = tf.zeros_like


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return tf.concat(tensors, axis)


def constant_like(values: Any, like: Tensor) -> Tensor:
    return tf.constant(values, like.dtype)


def where(condition: Tensor, x: Any, y: Tensor) -> Tensor:
    return tf.where(condition, tf.convert_to_tensor(x, y.dtype), y)


def matmul(a: Tensor, b: Tensor, transposes: str | None = None) -> Tensor:
    # Outside XLA, `tf.transpose` would make a copy.
    return tf.matmul(a, b, transposes == "first", transposes == "second")


def orthonormalized(matrices: Tensor, priorities: Tensor) -> Tensor:
    order = tf.argsort(priorities, direction="DESCENDING", stable=True)
    return tf.linalg.qr(tf.gather(matrices, order, axis=2, batch_dims=1))[0]


def zero_if_nan(x: Tensor) -> Tensor:
    return where(tf.math.is_nan(x), 0.0, x)


def coordinates(like: Tensor) -> Tensor:
    return tf.reshape(tf.range(tf.size(like)), tf.shape(like))


def unstack(x: Tensor, axis: int = 0) -> Sequence[Tensor]:
    return list(tf.unstack(x, axis=axis))


def dense(gradient: Any) -> Tensor:
    """Return a gradient as a dense tensor, summing its rows in at least 32 bits."""
    if isinstance(gradient, tf.IndexedSlices):
        values = gradient.values
        return tf.math.unsorted_segment_sum(
            widen(values), gradient.indices, gradient.dense_shape[0]
        )
    return keras.ops.convert_to_tensor(gradient, sparse=False)


def widen(x: Tensor) -> Tensor:
    """Cast half precision to float32, and leave wider types as they are."""
    return tf.cast(x, tf.float32) if x.dtype.size < 4 else x


def take(x: Tensor, flat_indices: Any) -> Tensor:
    return tf.gather(tf.reshape(x, [-1]), flat_indices)


def take_from_rows(
    values: Tensor, rows: Tensor, wanted_rows: Any, columns: Any
) -> Tensor:
    """Return some coordinates of a sparse gradient, without making it dense.

    Args:
        values: The rows that the gradient has.
        rows: Their indices in the variable.
        wanted_rows: The row of each coordinate to return.
        columns: The index of each such coordinate within its flattened row.
    """
    in_columns = tf.gather(tf.reshape(values, [tf.size(rows), -1]), columns, axis=1)
    is_wanted = rows[:, None] == tf.constant(wanted_rows, rows.dtype)
    return tf.reduce_sum(where(~is_wanted, 0.0, in_columns), 0)


def put_row_(x: Tensor, position: Tensor, row: Tensor) -> Tensor:
    # Without XLA, a GPU leaves arithmetic on int32 to the host.
    is_the_row = row_mask(position, x)[:, 0]
    # This picks whole rows. `tf.where` would broadcast, at 25 ns for each value.
    return tf.compat.v1.where(is_the_row, tf.broadcast_to(row, x.shape), x)


def row_mask(position: Tensor, ring: Tensor) -> Tensor:
    """Return a column that is True only at row `position`, modulo the ring's length."""
    length = ring.shape[0]
    place = position - length * tf.floor((position + 0.5) / length)
    return constant_like([[i] for i in range(length)], place) == place


def window(x: Tensor, start: Tensor, length: int) -> Tensor:
    """Return `length` values of a vector, from a `start` that may be a tensor."""
    return tf.slice(x, [start], [length])


def loop(turns: int, body: Callable[[Tensor, Any], Any], start: Any) -> Any:
    """Run `total = body(turn, total)` in a graph's loop, and return the last total."""
    return tf.while_loop(
        lambda turn, _: turn < turns,
        lambda turn, total: (turn + 1, body(turn, total)),
        (0, start),
    )[1]


def fused(step: Callable[[], Any]) -> Any:
    """Call `step`, as an XLA function of its own if the runner has chosen that."""
    if not target.get().has_xla_step:
        return step()

    # Graphs and profiles show this function's name.
    def adamtype_fused() -> Any:
        return step()

    return tf.function(adamtype_fused, jit_compile=True, autograph=False)()


def map_rows(move: Move, group: Group, gradient: Tensor, rows: Tensor) -> Group:
    """Apply `move` to only the `rows` of a sparse gradient. Return whole tensors."""
    old = {name: tf.gather(x, rows) for name, x in group.items()}
    # No step depends on the weights, so it can start from zero.
    old["weight"] = tf.zeros_like(gradient, old["weight"].dtype)
    new = move({**old, "gradient": gradient})
    # Adding the change, not storing the row, makes the padding harmless.
    return {
        name: tf.tensor_scatter_nd_add(group[name], rows[:, None], x - old[name])
        for name, x in new.items()
    }


def is_for_cpu() -> bool:
    """Whether the program that is being traced takes its form for a CPU."""
    return target.get().is_cpu


def variadic_reduce(
    operands: list[Tensor], starts: list[Tensor], merge: Any, axes: list[int]
) -> Any:
    """Reduce several operands in one pass, like `jax.lax.reduce`."""
    count = len(starts)
    reducer = tf.function(lambda *x: merge(x[:count], x[count:]), autograph=False)
    scalars = [tf.TensorSpec((), x.dtype) for x in starts]
    traced = reducer.get_concrete_function(*scalars, *scalars)
    return xla_ops.variadic_reduce(operands, starts, axes, traced)


def barrier(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors through an operation that XLA does not optimize across."""
    return list(xla_ops.optimization_barrier(*tensors))


def reduce_blocks(measure: Measure, group: Group) -> tuple[Tensor, Tensor]:
    if target.get().is_xla:
        return xla.reduce_blocks(_ops, measure, group, may_slice=True)
    measure_whole = functools.partial(xla.reduce_whole, _ops, measure, group)
    if next(iter(group.values())).shape.num_elements() < XLA_PAYS_FROM:
        return measure_whole()
    # As a function of its own, it runs beside the rest of the backward pass.
    sums, minima = fused(measure_whole)
    return sums, minima


def in_order(first: Tensor, later: list[Tensor], may_fuse: bool = False) -> Any:
    if not target.get().is_xla:
        return first, later
    return xla.in_order(_ops, first, later, may_fuse)


def materialize(scalars: list[Tensor]) -> list[Tensor]:
    return barrier(scalars) if target.get().is_xla and not is_for_cpu() else scalars


def cond_rarely(predicate: Tensor, rare: Callable[[], Tensor], usual: Tensor) -> Tensor:
    if is_for_cpu():
        return tf.cond(predicate, rare, lambda: usual)
    return tf.where(predicate, rare(), usual)


def print_if(predicate: Tensor, message: str) -> None:
    """Print `message` to stderr if `predicate` holds. XLA cannot print."""
    if tf.__internal__.get_enclosing_xla_context() is None:
        tf.cond(predicate, lambda: tf.print(message), tf.no_op)
