"""Runs the update as one XLA function per replica, inside any graph or none."""

import concurrent.futures
import contextvars
import functools
import math
from collections.abc import Callable, Collection, Hashable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context as eager_context
from tensorflow.python.framework.config import is_op_determinism_enabled

from keras_adamtype.backend import keras_private, platform
from keras_adamtype.backend.patches import patched
from keras_adamtype.backend.protocol import (
    Context,
    GradientObserver,
    Group,
    Sparse,
    Stacks,
    Store,
    StoreFunction,
    Tensor,
    Variable,
)
from keras_adamtype.backend.tensorflow.arithmetic import (
    XLA_PAYS_FROM,
    Target,
    dense,
    row_mask,
    target,
    widen,
)

outside_trace = tf.init_scope
# On a CPU, XLA takes seconds to compile all of a measured update. That pays only from
# this many parameters.
XLA_MEASURES_FROM = 2**20
_LARGEST_BUNDLED = 2**13  # coordinates of one variable
# Summing a sparse gradient's repeated rows and moving them takes several passes. That
# pays only if the variable has this many times the rows of the gradient.
_SPARSITY_FOR_ROWS = 4


def run_once(action: Callable[[], Any]) -> Any:
    """Run `action` in a new thread, which is in no graph and no strategy's scope.

    The thread takes over the caller's device and Keras settings.
    """
    device = eager_context.context().device_name
    settings = keras_private.thread_settings()
    if not device and tf.distribute.has_strategy() and tf.executing_eagerly():
        strategy = tf.distribute.get_strategy()
        if isinstance(strategy, tf.distribute.TPUStrategy):
            device = strategy.extended.worker_devices[0]

    def run() -> Any:
        keras_private.set_thread_settings(settings)
        with tf.device(device or None):
            return action()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


class Buffer:
    """A `tf.Variable` that Keras does not track. See `Required.Buffer`."""

    def __init__(
        self, initial: np.ndarray, beside: Variable, per_replica: bool = False
    ) -> None:
        options = (
            {"synchronization": tf.VariableSynchronization.ON_READ}
            if per_replica
            else {}
        )
        aggregation = tf.VariableAggregation.MEAN if per_replica else None

        strategy = beside.value._distribute_strategy

        def create() -> tf.Variable:
            with strategy.scope() if strategy else tf.device(beside.value.device):
                return tf.Variable(
                    initial, trainable=False, aggregation=aggregation, **options
                )

        self.variable = run_once(create)

    @property
    def value(self) -> Tensor:
        return tf.convert_to_tensor(self.variable)

    def assign(self, value: Tensor) -> None:
        self.variable.assign(value)

    def numpy(self) -> np.ndarray:
        return np.array(self.value)


def add_to_row(buffer: Buffer, clock: Buffer, shift: int, row: Tensor) -> None:
    rows = buffer.value
    position = tf.maximum(clock.value + shift, 0)
    buffer.assign(tf.where(row_mask(position, rows), rows + row, rows))


def _as_rows(
    gradient: tf.IndexedSlices, height: int, form: Sparse
) -> tuple[Tensor, Tensor]:
    """Return a sparse gradient's rows and their indices, in the given `form`.

    For `DISTINCT_ROWS`, the first of a row's repeats gets their sum, and the others get
    zeros. `height` is the number of rows in the variable.
    """
    values = widen(gradient.values)
    rows = tf.cast(gradient.indices, "int32")
    if (count := rows.shape[0]) is None:
        # XLA compiles once per shape, so pad to a power of two.
        powers = tf.constant([2**k for k in range(31)])
        count = tf.reduce_min(tf.where(powers >= tf.size(rows), powers, 2**30))
        missing = count - tf.size(rows)
        rows = tf.pad(rows, [[0, missing]])
        values = tf.pad(values, [[0, missing]] + [[0, 0]] * (values.shape.rank - 1))
    if form is Sparse.DISTINCT_ROWS:
        # `tf.unique` compiles to a loop with a turn for each index.
        first = tf.math.unsorted_segment_min(tf.range(count), rows, height)
        values = tf.math.unsorted_segment_sum(values, tf.gather(first, rows), count)
    return values, rows


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return `function` as a `tf.function` with these options, and no AutoGraph."""
    traced = tf.function(function, autograph=False, **options)
    # A few shapes are traced on purpose, and a user can do nothing about them.
    traced._omit_frequent_tracing_warning = True
    return traced


def is_traced(gradient: Any) -> bool:
    return bool(tf.inside_function())


def device_name(x: Tensor) -> str:
    kind = tf.DeviceSpec.from_string(x.device).device_type
    for device in tf.config.list_physical_devices(kind)[:1]:
        kind = tf.config.experimental.get_device_details(device).get(
            "device_name", kind
        )
    return f"{kind}, TensorFlow {tf.__version__}"


def may_compile(model: Any) -> bool:
    """Whether our passes over `model` may use XLA: not if the user has declined it."""
    if model is None:
        return True
    # Keras sets False by itself on a CPU and under a strategy, where that says nothing.
    is_declined = (
        not model.jit_compile
        and not model._distribute_strategy
        and bool(tf.config.list_logical_devices("GPU"))
    )
    return not (model.run_eagerly or is_declined)


def observing_gradients(optimizer: Any, observe: GradientObserver) -> Context:
    """Call `observe` in each update, once Keras has summed the replicas' gradients."""
    add_up = optimizer._all_reduce_sum_gradients

    def add_up_and_observe(pairs: Any) -> Any:
        pairs = list(add_up(pairs))
        graph = tf.compat.v1.get_default_graph()
        first_of_ours = len(graph.get_operations())
        observe(pairs, optimizer.learning_rate)
        # Keras' step can reuse a gradient's memory only once that has been measured.
        with tf.control_dependencies(graph.get_operations()[first_of_ours:]):
            return [
                (tf.identity(g) if tf.is_symbolic_tensor(g) else g, v) for g, v in pairs
            ]

    return patched(optimizer, _all_reduce_sum_gradients=add_up_and_observe)


@functools.cache
def xla_runs_on(device: str) -> bool:
    """Whether XLA can compile and run a trivial function on `device`."""
    with tf.init_scope(), tf.device(device):
        try:
            tf.function(tf.sqrt, jit_compile=True, autograph=False)(tf.ones([2]))
        except tf.errors.OpError:
            return False
    return True


def _xla_can_take(store: Store) -> bool:
    """Whether one XLA function can update all variables of the store."""
    if is_op_determinism_enabled():
        # XLA refuses to scatter then.
        return False
    # Parameter-server and central-storage variables belong to no replica.
    devices = {v.device for group in store for v in group.values()}
    return len(devices) == 1 and xla_runs_on(devices.pop())


def is_on_cpu(variable: tf.Variable) -> bool:
    return platform.is_cpu(tf.DeviceSpec.from_string(variable.device).device_type or "")


def _unwrap(variable: Variable) -> tf.Variable:
    """Return the `tf.Variable` behind a Keras variable or a buffer."""
    if isinstance(variable, Buffer):
        return variable.variable
    return variable.value if isinstance(variable, keras.Variable) else variable


def _unwrap_all(store: Store) -> Store:
    return [{name: _unwrap(v) for name, v in group.items()} for group in store]


def is_worth_bundling(variable: Variable) -> bool:
    variable = _unwrap(variable)
    is_local = variable._distribute_strategy is None
    return math.prod(variable.shape) <= _LARGEST_BUNDLED and (
        is_local or not is_on_cpu(variable)
    )


def stacking_key(variable: Variable) -> Hashable | None:
    """Stack small variables on a CPU: all vectors together, and others by shape."""
    if not (is_worth_bundling(variable) and is_on_cpu(_unwrap(variable))):
        return None
    return "vector" if len(variable.shape) == 1 else tuple(variable.shape)


def _stacked(members: list[Tensor]) -> Tensor:
    """Join a stack's members: vectors end to end, and others along a new axis."""
    return tf.concat(members, 0) if members[0].shape.rank == 1 else tf.stack(members)


def _unstacked(x: Tensor, like: list[Tensor]) -> Any:
    """Undo `_stacked`, for members with the shapes of `like`."""
    if like[0].shape.rank == 1:
        return tf.split(x, [member.shape[0] for member in like])
    return tf.unstack(x)


def _is_worth_rows(group: Group, gradient: Any, form: Sparse) -> bool:
    """Whether to update only the rows that the gradient has, and not all of them."""
    if form is Sparse.DENSE or not isinstance(gradient, tf.IndexedSlices):
        return False
    count = gradient.indices.shape[0] or 0
    height = group["weight"].shape[0]
    return form is Sparse.REPEATED_ROWS or bool(_SPARSITY_FOR_ROWS * count < height)


def _dense_for(group: Group, gradient: Any) -> Tensor:
    """Return the gradient as a dense tensor in the shape of the group's weight."""
    if isinstance(gradient, tf.IndexedSlices):
        # Hand-made slices may lack their dense shape.
        shape = list(group["weight"].shape)
        gradient = tf.IndexedSlices(gradient.values, gradient.indices, shape)
    return dense(gradient)


class Runner:
    """Runs a program as one `tf.function` per replica. See `Required.Runner`."""

    def __init__(
        self,
        program: StoreFunction,
        store: Store,
        jit_compile: bool | str,
        strategy: tf.distribute.Strategy,
        stacks: Stacks = (),
        are_lists: bool = False,
        is_slow_to_compile: bool = True,
        added_to: Collection[str] = (),
    ) -> None:
        self._is_slow_to_compile = is_slow_to_compile
        self._program = program
        self._jit_compile = jit_compile
        self._strategy = strategy
        self._store = _unwrap_all(store)
        self._stacks = [_unwrap_all(stack) for stack in stacks]
        # This variable stands for the store wherever a device or a replica is needed.
        self._anchor = self._store[0]["rate"]
        self._is_distributed = self._anchor._distribute_strategy is not None
        self._is_shared_by_workers = isinstance(
            strategy, tf.distribute.experimental.ParameterServerStrategy
        )
        self._added_to = added_to if self._is_shared_by_workers else ()
        self._functions: dict[int, Any] = {}  # by the id of a replica's anchor
        self._update_stacked = compiled(self._stack_and_update)

    def _function(self, store: Store) -> Any:
        """Return the `tf.function` that runs the program on one replica's store.

        The function takes the program's inputs and the joined groups of the stacks. It
        writes to the store, and returns the stacks' new groups and the outputs.
        """
        anchor = store[0]["rate"]
        if id(anchor) in self._functions:
            return self._functions[id(anchor)]
        traced_for = self._target(store)

        def adamtype_update(inputs: Any, stacked: Store) -> Any:
            old = [{name: v.value() for name, v in group.items()} for group in store]
            context = contextvars.copy_context()
            context.run(target.set, traced_for)
            new, outputs = context.run(self._program, old + stacked, inputs)
            for variables, before, values in zip(store, old, new, strict=False):
                for name, value in values.items():
                    if value is before[name]:
                        continue
                    if name in self._added_to:
                        variables[name].assign_add(value - before[name])
                    else:
                        variables[name].assign(value, read_value=False)
            return new[len(store) :], outputs

        function = compiled(adamtype_update, jit_compile=traced_for.is_xla)
        self._functions[id(anchor)] = function
        return function

    def _target(self, store: Store) -> Target:
        """Decide how much of the program XLA compiles: all, the step, or nothing."""
        is_cpu = is_on_cpu(store[0]["rate"])
        if self._jit_compile != "auto":
            return Target(is_cpu, is_xla=bool(self._jit_compile))
        groups = store + [group for stack in self._stacks for group in stack]
        size = sum(math.prod(g["weight"].shape) for g in groups if "weight" in g)
        is_inside_xla = tf.__internal__.get_enclosing_xla_context() is not None
        pays_at_any_size = is_inside_xla or not is_cpu
        step_pays = pays_at_any_size or size >= XLA_PAYS_FROM
        measuring_pays = pays_at_any_size or size >= XLA_MEASURES_FROM
        if not step_pays or self._is_shared_by_workers or not _xla_can_take(groups):
            return Target(is_cpu)
        if self._is_slow_to_compile and not measuring_pays:
            return Target(is_cpu, has_xla_step=True)
        return Target(is_cpu, is_xla=True)

    def read(self, inputs: Any = None) -> Any:
        """Return the outputs of a program that writes nothing, on the first replica."""
        local = self._strategy.experimental_local_results(self._store)[0]
        with tf.device(local[0]["rate"].device):
            return self._function(local)(inputs, [])[1]

    def update(
        self, gradients: list[Any], rates: Group, sparse: list[Sparse], is_summed: bool
    ) -> None:
        """Run one update. See `protocol.Runner.update`."""
        rates = {name: tf.convert_to_tensor(x) for name, x in rates.items()}
        values = list(gradients)
        rows = [None] * len(gradients)
        for i, group in enumerate(self._store[1:]):
            if gradients[i] is None:
                continue
            if not self._is_distributed and _is_worth_rows(
                group, gradients[i], sparse[i]
            ):
                height = group["weight"].shape[0]
                values[i], rows[i] = _as_rows(gradients[i], height, sparse[i])
            else:
                values[i] = _dense_for(group, gradients[i])
        for i, stack in enumerate(self._stacks, len(self._store) - 1):
            values[i] = list(map(_dense_for, stack, gradients[i]))
        if self._is_distributed:
            self._update_replicas(values, rows, rates, is_summed)
            return
        with tf.device(self._anchor.device):
            if self._stacks:
                self._update_stacked(values, rows, rates)
            else:
                self._function(self._store)((values, rows, rates), [])

    def _stack_and_update(
        self, gradients: list[Any], rows: list[Any], rates: Group
    ) -> None:
        """Join the stacks, run the program, and write the stacks' members back.

        The joining happens outside XLA, whose launch takes longer with each variable.
        """
        count = len(self._store) - 1
        stacked = [
            {name: _stacked([group[name] for group in stack]) for name in stack[0]}
            for stack in self._stacks
        ]
        gradients = gradients[:count] + [
            _stacked([widen(g) for g in stack]) for stack in gradients[count:]
        ]
        stacked, _ = self._function(self._store)((gradients, rows, rates), stacked)
        for stack, new in zip(self._stacks, stacked, strict=True):
            for name, values in new.items():
                members = [group[name] for group in stack]
                for v, x in zip(members, _unstacked(values, members), strict=True):
                    v.assign(x, read_value=False)

    def _update_replicas(
        self, gradients: list[Any], rows: list[Any], rates: Group, is_summed: bool
    ) -> None:
        """Sum the gradients over the replicas, and update each replica's variables."""

        def update_one(_: tf.Variable, store: Store, inputs: Any) -> None:
            self._function(store)(inputs, [])

        def update_all(strategy: tf.distribute.Strategy, inputs: Any) -> None:
            arguments = self._store, inputs
            strategy.extended.update(self._anchor, update_one, arguments, group=False)

        context = (
            tf.distribute.get_replica_context()
            if tf.distribute.has_strategy()
            else None
        )
        if context is None:
            update_all(self._strategy, (gradients, rows, rates))
            return
        summed = {i: widen(g) for i, g in enumerate(gradients) if g is not None}
        if not is_summed:
            summed = context.all_reduce(tf.distribute.ReduceOp.SUM, summed)
        inputs = [summed.get(i) for i in range(len(gradients))], rows, rates
        # A plain merge_call is not allowed where the whole step is compiled.
        tf.__internal__.distribute.interim.maybe_merge_call(
            update_all, context.strategy, inputs
        )
