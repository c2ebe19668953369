"""State outside Keras' variables, which a jitted step can still write to."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from keras_adamtype.backend.jax.processes import placed
from keras_adamtype.backend.types import Tensor, Variable

Step = Callable[..., Any]


class Buffer:
    """An array; or, once a traced function needs to write to it, a reference."""

    def __init__(
        self, initial: np.ndarray, beside: Variable, per_replica: bool = False
    ) -> None:
        self._sharding = None
        if distribution := keras.distribution.distribution():
            mesh = distribution.device_mesh.backend_mesh
            self._sharding = jax.NamedSharding(mesh, jax.P())
        self.ref: Any = None
        with jax.ensure_compile_time_eval():
            self.assign(initial)

    @property
    def value(self) -> Tensor:
        return self._array if self.ref is None else self.ref[...]

    def assign(self, value: Tensor) -> None:
        if isinstance(value, np.ndarray):
            value = placed(value, self._sharding)
        if self.ref is None:
            self._array = value
        else:
            self.ref[...] = value

    def numpy(self) -> np.ndarray:
        return np.array(self.value)

    def make_writable_in_trace(self) -> None:
        if self.ref is None:
            with jax.core.eval_context():
                self.ref = jax.new_ref(self._array)


def carrying(
    buffers: Sequence[Buffer], step: Step, compile_step: Callable[[Step, int], Step]
) -> Step:
    """Pass the buffers through `fit`'s state, after the metrics.

    A reference that a jitted function closes over costs a millisecond a call.
    """
    count = len(buffers)
    if not count:
        return compile_step(step, 0)

    @functools.wraps(step)
    def step_with_buffers(state: Any, data: Any) -> Any:
        *others, metrics = state
        outer = [buffer.ref for buffer in buffers]
        for buffer, value in zip(buffers, metrics[-count:], strict=True):
            buffer.ref = jax.new_ref(value)
        try:
            logs, (*others, metrics) = step((*others, metrics[:-count]), data)
            return logs, (*others, [*metrics, *(b.value for b in buffers)])
        finally:
            for buffer, ref in zip(buffers, outer, strict=True):
                buffer.ref = ref

    compiled = compile_step(step_with_buffers, count)

    def train_function(state: Any, iterator: Any) -> Any:
        *others, metrics = state
        state = (*others, [*metrics, *(buffer.value for buffer in buffers)])
        logs, (*others, metrics) = compiled(state, iterator)
        for buffer, value in zip(buffers, metrics[-count:], strict=True):
            buffer.assign(value)
        return logs, (*others, metrics[:-count])

    return train_function


def add_to_row(buffer: Buffer, clock: Buffer, shift: int, row: Tensor) -> None:
    if isinstance(row, jax.core.Tracer):
        buffer.make_writable_in_trace()
        clock.make_writable_in_trace()
    rows, position = (
        buffer.value,
        jax.numpy.maximum(clock.value + shift, 0).astype("int32"),
    )
    buffer.assign(rows.at[position % len(rows)].add(jax.lax.stop_gradient(row)))
