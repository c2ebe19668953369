"""Runs the update as one jitted function, on variables and on buffers."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.extend
import keras
import numpy as np
from jax.experimental import multihost_utils

from keras_adamtype.backend import patches
from keras_adamtype.backend.jax.arithmetic import dense
from keras_adamtype.backend.protocol import (
    Group,
    Sparse,
    Stacks,
    Step,
    Store,
    StoreFunction,
    Tensor,
    Variable,
)

_LARGEST_BUNDLED = 2**14  # coordinates of one variable

compiled = jax.jit
observing_gradients = patches.observing_gradients


def has_peers(strategy: None) -> bool:
    return bool(jax.process_count() > 1)


def is_chief(strategy: None) -> bool:
    return bool(jax.process_index() == 0)


def all_reduce_max(values: np.ndarray, strategy: None) -> np.ndarray:
    if not has_peers(strategy):
        return values
    return np.asarray(np.max(multihost_utils.process_allgather(values), 0))


def to_host(x: Any) -> np.ndarray:
    x = x.value if isinstance(x, keras.Variable) else x
    if isinstance(x, jax.Array) and not (
        x.is_fully_addressable or x.is_fully_replicated
    ):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(keras.ops.convert_to_numpy(x))


def placed(value: np.ndarray, sharding: Any) -> Tensor:
    """Put a NumPy array on the devices of `sharding`, which may span processes."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(value, sharding)
    # `device_put` would compare the processes' copies, and NaN differs from itself.
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


class Buffer:
    """State that Keras does not track. See `Required.Buffer`.

    It holds a plain array until a traced function needs to write to it. From then on it
    holds a mutable JAX reference, `ref`.
    """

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
        """Move the value into a reference, which outlives the current trace."""
        if self.ref is None:
            with jax.core.eval_context():
                self.ref = jax.new_ref(self._array)


def with_buffers(
    buffers: Sequence[Buffer], step: Step, compile_step: Callable[[Step, int], Step]
) -> Step:
    """Return a train function that carries the buffers in `fit`'s state.

    Their values follow those of the metrics. The simpler way, a reference that the
    jitted step closes over, costs a millisecond a call.
    """
    count = len(buffers)
    if not count:
        return compile_step(step, 0)

    @functools.wraps(step)
    def step_with_buffers(state: Any, data: Any) -> Any:
        """Run `step`, with each buffer's reference local to this trace."""
        *others, metrics = state
        outer_refs = [buffer.ref for buffer in buffers]
        for buffer, value in zip(buffers, metrics[-count:], strict=True):
            buffer.ref = jax.new_ref(value)
        try:
            logs, (*others, metrics) = step((*others, metrics[:-count]), data)
            return logs, (*others, [*metrics, *(b.value for b in buffers)])
        finally:
            for buffer, ref in zip(buffers, outer_refs, strict=True):
                buffer.ref = ref

    compiled = compile_step(step_with_buffers, count)

    def train_function(state: Any, iterator: Any) -> Any:
        """Append the buffers to the state, run the step, and take them out again."""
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
    rows = buffer.value
    position = jax.numpy.maximum(clock.value + shift, 0).astype("int32")
    buffer.assign(rows.at[position % len(rows)].add(jax.lax.stop_gradient(row)))


def is_traced(gradient: Any) -> bool:
    return isinstance(gradient, jax.core.Tracer)


def is_on_cpu(x: Tensor) -> bool:
    return bool(next(iter(x.devices())).platform == "cpu")


def device_name(x: Tensor) -> str:
    return f"{next(iter(x.devices())).device_kind}, JAX {jax.__version__}"


def run_once(action: Callable[[], Any]) -> Any:
    with jax.core.eval_context():
        return action()


def may_compile(model: Any) -> bool:
    return model is None or bool(model.jit_compile and not model.run_eagerly)


def is_worth_bundling(variable: Variable) -> bool:
    # Flattening a sharded array would gather it.
    return jax.device_count() == 1 and math.prod(variable.shape) <= _LARGEST_BUNDLED


class Runner:
    """Runs a program as one jitted function. See `Required.Runner`.

    JAX asks for no stacks and takes no gradient by rows, and it sums over devices by
    itself. So most arguments have no effect here.
    """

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
        self._program = jax.jit(program) if jit_compile else program
        self._store = store

    def _values(self) -> Store:
        """Return the store with each variable replaced by its current value."""
        return [{name: v.value for name, v in group.items()} for group in self._store]

    def read(self, inputs: Any = None) -> Any:
        return self._program(self._values(), inputs)[1]

    def update(
        self, gradients: list[Any], rates: Group, sparse: list[Sparse], is_summed: bool
    ) -> None:
        gradients = [dense(g) for g in gradients]
        if any(map(is_traced, gradients)):
            for variable in self._store[0].values():
                if isinstance(variable, Buffer):
                    variable.make_writable_in_trace()
        rates = {name: getattr(x, "value", x) for name, x in rates.items()}
        inputs = gradients, [None] * len(gradients), rates
        new_store, _ = self._program(self._values(), inputs)
        for variables, values in zip(self._store, new_store, strict=True):
            for name, value in values.items():
                variables[name].assign(value)
