"""What happens around a Keras training step, on one worker or several."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.fit_hook import has_own_step
from keras_adamtype.backend.patches import patched
from keras_adamtype.backend.protocol import Tensor, Variable
from keras_adamtype.backend.tensorflow.running import compiled, xla_runs_on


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


def foreign_state(model: Any) -> list[Variable]:
    layers = keras_private.custom_layers(model)
    return _variables_in([vars(layer) for layer in layers])


def _variables_in(x: Any) -> list[Variable]:
    if isinstance(x, list | tuple | dict):
        parts = x.values() if isinstance(x, dict) else x
        return [variable for part in parts for variable in _variables_in(part)]
    if isinstance(x, tf.Module):
        return [*x.variables]
    x = x.state if isinstance(x, tf.random.Generator) else x
    return [x] if isinstance(x, tf.Variable) else []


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
            keras_private.build_as_fit_does(model, local)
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


def updater(
    optimizer: Any, weights: list[Variable], gradients: list[Tensor]
) -> Callable[[], Any]:
    optimizer.build(weights)
    # Variables, so that no graph folds the gradients as constants.
    held = [tf.Variable(g) for g in gradients]

    def update() -> Any:
        optimizer.apply([g.value() for g in held], weights)
        return tf.convert_to_tensor(optimizer.iterations)

    xla = xla_runs_on(held[0].device)
    compiled: Callable[[], Any] = tf.function(update, jit_compile=xla, autograph=False)
    return compiled


def has_peers(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    return bool(strategy.extended.should_save_summary)


def all_reduce_max(values: np.ndarray, strategy: tf.distribute.Strategy) -> np.ndarray:
    if not has_peers(strategy):
        return values
    each = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant(values[None])
    )
    return np.asarray(np.max(strategy.gather(each, 0), 0))


def to_host(x: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(x))


def reader(variables: list[Any]) -> Callable[[], list[np.ndarray]]:
    # One call, where reading each variable takes two eager operations.
    read = compiled(lambda: [tf.convert_to_tensor(v) for v in variables])
    return lambda: [np.asarray(x.numpy()) for x in read()]
