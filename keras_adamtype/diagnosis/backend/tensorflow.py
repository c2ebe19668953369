"""Copies TensorFlow's stateful objects, and keeps its global generators apart."""

import contextlib
import copy
import inspect
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context as eager_context
from tensorflow.python.ops import stateful_random_ops

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.fit_hook import has_own_step
from keras_adamtype.backend.patches import patched
from keras_adamtype.backend.protocol import Tensor, Variable
from keras_adamtype.backend.tensorflow.arithmetic import (
    dense,
)
from keras_adamtype.backend.tensorflow.running import compiled
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.keras_copying import checkpoint_links
from keras_adamtype.diagnosis.backend.protocol import Copier, Loss

_MUTABLE_TABLES = (
    tf.lookup.experimental.MutableHashTable,
    tf.lookup.experimental.DenseHashTable,
)
_PRIVATE_SEED = "keras_adamtype"


def copy_foreign(original: Any, copier: Copier) -> Any:
    if isinstance(original, tf.Variable):
        if tf.inside_function():
            # No variable can be made here. `compile_pass` runs the graph on copies.
            return original
        copier.variables.append(duplicate := copy.deepcopy(original))
        return duplicate
    if isinstance(original, tf.types.experimental.PolymorphicFunction):
        return _copy_traced_function(original, copier)
    if isinstance(original, _MUTABLE_TABLES):
        return copier.unavailable("a mutable lookup table")
    if isinstance(original, tf.Module | tf.random.Generator):
        return copier.copy_instance(original, **checkpoint_links(original))
    if isinstance(original, tf.__internal__.tracking.TrackableDataStructure):
        # A `tf.Module` wraps its containers in these.
        return _copy_wrapped_container(original, copier)
    return NotImplemented


def copy_variable(original: Variable, copier: Copier, is_read_only: bool) -> Variable:
    """TensorFlow shares the memory until one of the two is written to."""
    value = copier.remember(original.value, copy.deepcopy(original.value))
    return copier.copy_instance(original, _value=value, **checkpoint_links(original))


def _copy_traced_function(original: Any, copier: Copier) -> Any:
    """Return a `tf.function` that has no traces, and calls the copies."""
    function = original.python_function
    method = inspect.unwrap(function, stop=inspect.ismethod)
    if inspect.ismethod(method) and hasattr(method.__self__, "weakrefself_target__"):
        # A traced method reaches its instance through a weak reference.
        owner = method.__self__.weakrefself_target__()
        function = types.MethodType(method.__func__, owner)
    return original._clone(copier.copy(function))


def _copy_wrapped_container(original: Any, copier: Copier) -> Any:
    if isinstance(original, dict):
        return copier.copy(dict(original))
    if isinstance(original, list):
        return copier.copy(list(original))
    return copier.copy(getattr(original, "__wrapped__", tuple(original)))


@contextlib.contextmanager
def private_generator() -> Iterator[None]:
    """Give eager random operations other seeds than the user's own will get.

    TensorFlow keeps a kernel, and with it a counter, for each seed that it has seen.
    """
    shared = stateful_random_ops.global_generator
    with contextlib.ExitStack() as undo:
        if tf.executing_eagerly():
            seeds = random.Random(_PRIVATE_SEED)
            undo.enter_context(patched(eager_context.context(), _rng=seeds))
        if tf.executing_eagerly() and shared is not None:
            own = tf.random.Generator(copy_from=shared)
            undo.enter_context(patched(stateful_random_ops, global_generator=own))
        yield


@contextlib.contextmanager
def rewinding_generator() -> Iterator[Callable[[], None]]:
    with private_generator():
        yield lambda: None


def peek(model: Any, observe: Callable[[Any], bool], *arguments: Any) -> Any:
    local = model.distribute_strategy.experimental_local_results

    def passing(batch: Any) -> Iterator[Any]:
        wants_more = True
        while batch is not None:
            wants_more = wants_more and observe(local(batch)[0])
            yield batch
            batch = next(arguments[0], None)

    # At the end of the data, this raises as Keras' function would.
    return (passing(next(arguments[0])),)


def compile_pass(model: Any, function: Callable[..., Any]) -> Any:
    traced: Any = compiled(function)

    def on_copies(*arguments: Any) -> Any:
        """The graph names every variable that it uses, wherever a layer keeps it."""
        # A variable in place of a tensor would be traced anew.
        arguments = tf.nest.map_structure(_read, arguments)
        graph = traced.get_concrete_function(*arguments)
        parts = [x for v in graph.variables for x in getattr(v, "values", [v])]
        copies = {id(v.handle): tf.Variable(v) for v in parts}
        own = graph.captured_inputs
        handles = [copies[id(x)].handle if id(x) in copies else x for x in own]
        graph.set_external_captures(handles)
        try:
            return graph(*arguments)
        finally:
            graph.set_external_captures(own)

    is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
    return function if is_eager else on_copies


def _read(x: Any) -> Any:
    return tf.convert_to_tensor(x) if isinstance(x, tf.Variable) else x


current_trace = tf.compat.v1.get_default_graph


def batches_from(adapter: Any) -> Any:
    return adapter.get_tf_dataset()


def build_step(model: Any, batch: Any) -> None:
    is_ragged = any(isinstance(x, tf.RaggedTensor) for x in tf.nest.flatten(batch))
    if model._distribute_strategy or not (has_own_step(model) or is_ragged):
        local = model.distribute_strategy.experimental_local_results(batch)[0]
        with model.distribute_strategy.scope():
            model_private.build_as_fit_does(model, local)
    elif not all(each.built for each in keras_private.all_layers(model)[1:]):
        # Only the step knows how to call the layers. A trace runs nothing.
        with patched(model, optimizer=keras.optimizers.SGD()):
            tf.function(model.train_step).get_concrete_function(batch)


def ready_for_a_step(model: Any, batch: Any) -> Any:
    strategy = model.distribute_strategy
    is_shared_out = isinstance(
        tf.nest.flatten(batch)[0], tf.distribute.DistributedValues
    )
    if strategy.num_replicas_in_sync == 1 or is_shared_out:
        return batch

    def share(context: Any) -> Any:
        def of(x: Any) -> Any:
            size = -(-x.shape[0] // context.num_replicas_in_sync)
            return x[context.replica_id_in_sync_group * size :][:size]

        return keras.tree.map_structure(lambda x: x if x is None else of(x), batch)

    return strategy.experimental_distribute_values_from_function(share)


def reader(variables: list[Any]) -> Callable[[], list[np.ndarray]]:
    # One call, where reading each variable takes two eager operations.
    read = compiled(lambda: [tf.convert_to_tensor(v) for v in variables])
    return lambda: [np.asarray(x.numpy()) for x in read()]


def gradient_function(loss: Loss) -> Callable[[list[Tensor], Any], list[Tensor]]:
    def gradient(weights: list[Tensor], inputs: Any) -> list[Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            value = loss(weights, inputs)
        found = tape.gradient(value, weights, unconnected_gradients="zero")
        return [dense(g) for g in found]

    return gradient
