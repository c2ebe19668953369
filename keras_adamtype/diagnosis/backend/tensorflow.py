"""Copies, calls and feeds a model on TensorFlow, as `protocol.ModelBackend` asks.

A `tf.function` remembers the objects and variables that it was traced with, and no
variable can be made inside one. Most of the work here follows from those two facts.
"""

import contextlib
import copy
import inspect
import math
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
from keras_adamtype.backend.tensorflow.arithmetic import dense
from keras_adamtype.backend.tensorflow.running import compiled
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.keras_copying import checkpoint_links
from keras_adamtype.diagnosis.backend.protocol import Copier, Loss

_MUTABLE_TABLES = (
    tf.lookup.experimental.MutableHashTable,
    tf.lookup.experimental.DenseHashTable,
)
_PRIVATE_SEED = "keras_adamtype"


# Copying.


def copy_foreign(original: Any, copier: Copier) -> Any:
    """Copy a TensorFlow object that has state. Otherwise return NotImplemented."""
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
    """Copy a Keras variable. The two share memory until one of them is written to."""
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
    """Copy a container that a `tf.Module` tracks, as a plain dict, list or tuple."""
    if isinstance(original, dict):
        return copier.copy(dict(original))
    if isinstance(original, list):
        return copier.copy(list(original))
    return copier.copy(getattr(original, "__wrapped__", tuple(original)))


def reader(variables: list[Any]) -> Callable[[], list[np.ndarray]]:
    """Return a function that copies these variables to the host."""
    # One call, where reading each variable takes two eager operations.
    read = compiled(lambda: [tf.convert_to_tensor(v) for v in variables])
    return lambda: [np.asarray(x.numpy()) for x in read()]


# Calling.


def build_step(model: keras.Model, batch: Any) -> None:
    """Create the variables that the first training step would, without running it."""
    is_ragged = any(isinstance(x, tf.RaggedTensor) for x in tf.nest.flatten(batch))
    if model._distribute_strategy or not (has_own_step(model) or is_ragged):
        local = model.distribute_strategy.experimental_local_results(batch)[0]
        with model.distribute_strategy.scope():
            model_private.build_as_fit_does(model, local)
    elif not all(layer.built for layer in keras_private.all_layers(model)[1:]):
        # Only the step knows how to call the layers. A trace runs nothing.
        with patched(model, optimizer=keras.optimizers.SGD()):
            tf.function(model.train_step).get_concrete_function(batch)


def compile_pass(model: keras.Model, function: Callable[..., Any]) -> Any:
    """Trace a pass, and run its graph on copies of the variables that it captures."""
    traced: Any = compiled(function)

    def run_on_copies(*arguments: Any) -> Any:
        # A variable in place of a tensor would be traced anew.
        arguments = tf.nest.map_structure(_read_if_variable, arguments)
        graph = traced.get_concrete_function(*arguments)
        # The graph lists every variable that it uses, wherever a layer keeps it.
        parts = [x for v in graph.variables for x in getattr(v, "values", [v])]
        copies = {id(v.handle): tf.Variable(v) for v in parts}
        captured = graph.captured_inputs
        handles = [copies[id(x)].handle if id(x) in copies else x for x in captured]
        graph.set_external_captures(handles)
        try:
            return graph(*arguments)
        finally:
            graph.set_external_captures(captured)

    is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
    return function if is_eager else run_on_copies


def _read_if_variable(x: Any) -> Any:
    return tf.convert_to_tensor(x) if isinstance(x, tf.Variable) else x


def gradient_function(loss: Loss) -> Callable[[list[Tensor], Any], list[Tensor]]:
    """Return the dense gradient of `loss` with respect to its first argument."""

    def gradient(weights: list[Tensor], inputs: Any) -> list[Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            value = loss(weights, inputs)
        gradients = tape.gradient(value, weights, unconnected_gradients="zero")
        return [dense(g) for g in gradients]

    return gradient


# Each traced loop, branch or function has a graph of its own.
current_trace = tf.compat.v1.get_default_graph


# Feeding.


def batches_from(adapter: Any) -> Any:
    """Return an epoch of a Keras data adapter, as `fit` reads it."""
    return adapter.get_tf_dataset()


def ready_for_a_step(model: keras.Model, batch: Any) -> Any:
    """Split a batch among the strategy's replicas, unless that is already done."""
    strategy = model.distribute_strategy
    is_distributed = isinstance(
        tf.nest.flatten(batch)[0], tf.distribute.DistributedValues
    )
    if strategy.num_replicas_in_sync == 1 or is_distributed:
        return batch

    def replica_share(context: Any) -> Any:
        def slice_rows(x: Any) -> Any:
            size = math.ceil(x.shape[0] / context.num_replicas_in_sync)
            return x[context.replica_id_in_sync_group * size :][:size]

        return keras.tree.map_structure(
            lambda x: x if x is None else slice_rows(x), batch
        )

    return strategy.experimental_distribute_values_from_function(replica_share)


def peek(model: keras.Model, observe: Callable[[Any], bool], *arguments: Any) -> Any:
    """Wrap the step's iterator, so that `observe` sees each batch as it is taken.

    Under a strategy, it sees the first local replica's share.
    """
    iterator = arguments[0]
    local_results = model.distribute_strategy.experimental_local_results

    def observed_batches(batch: Any) -> Iterator[Any]:
        wants_more = True
        while batch is not None:
            wants_more = wants_more and observe(local_results(batch)[0])
            yield batch
            batch = next(iterator, None)

    # At the end of the data, this raises as Keras' function would.
    return (observed_batches(next(iterator)),)


# Random generators.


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
            private = tf.random.Generator(copy_from=shared)
            undo.enter_context(patched(stateful_random_ops, global_generator=private))
        yield


@contextlib.contextmanager
def rewinding_generator() -> Iterator[Callable[[], None]]:
    """Use a private generator, which leaves nothing global to rewind."""
    with private_generator():
        yield lambda: None
