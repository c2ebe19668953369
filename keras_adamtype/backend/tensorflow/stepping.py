"""What happens around a Keras training step."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.fit_hook import has_own_step
from keras_adamtype.backend.patches import patched
from keras_adamtype.backend.types import Tensor, Variable


def between(model: Any, first: Any, step: Any, last: Any, *arguments: Any) -> Any:
    return last(first(), step(*arguments))


def peek(model: Any, *arguments: Any) -> tuple[list[Any], Any]:
    # `iter` would start a distributed iterator again.
    calls = iter(lambda: next(arguments[0]), None)
    batches = list(itertools.islice(calls, model.steps_per_execution))
    if not batches:
        raise StopIteration
    local = model.distribute_strategy.experimental_local_results
    return [local(batch)[0] for batch in batches], (iter(batches),)


def batches_from(adapter: Any) -> Any:
    return adapter.get_tf_dataset()


def build_step(model: Any, batch: Any) -> None:
    if not has_own_step(model) or model._distribute_strategy:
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


def overwrite(variable: Variable, value: Tensor) -> None:
    variable.assign(value)


def updater(
    optimizer: Any, weights: list[Variable], gradients: list[Tensor]
) -> Callable[[], Any]:
    optimizer.build(weights)
    # Variables, so that no graph folds the gradients as constants.
    held = [tf.Variable(g) for g in gradients]

    def update() -> Any:
        optimizer.apply([g.value() for g in held], weights)
        return tf.convert_to_tensor(optimizer.iterations)

    compiled: Callable[[], Any] = tf.function(update, jit_compile=True, autograph=False)
    return compiled
