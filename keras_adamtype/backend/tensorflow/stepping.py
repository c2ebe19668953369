"""What happens around a Keras training step, on one worker or several."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.protocol import Tensor, Variable
from keras_adamtype.backend.tensorflow.running import xla_runs_on


def foreign_state(model: Any) -> list[Variable]:
    """Return the plain TensorFlow variables that the user's own layers hold."""
    layers = keras_private.custom_layers(model)
    return _variables_in([vars(layer) for layer in layers])


def _variables_in(x: Any) -> list[Variable]:
    """Return the `tf.Variable`s in a nest of variables, modules and generators."""
    if isinstance(x, list | tuple | dict):
        parts = x.values() if isinstance(x, dict) else x
        return [variable for part in parts for variable in _variables_in(part)]
    if isinstance(x, tf.Module):
        return [*x.variables]
    x = x.state if isinstance(x, tf.random.Generator) else x
    return [x] if isinstance(x, tf.Variable) else []


def updater(
    optimizer: Any, weights: list[Variable], gradients: list[Tensor]
) -> Callable[[], Any]:
    optimizer.build(weights)
    # Variables, so that no graph folds the gradients as constants.
    stored_gradients = [tf.Variable(g) for g in gradients]

    def update() -> Any:
        optimizer.apply([g.value() for g in stored_gradients], weights)
        return tf.convert_to_tensor(optimizer.iterations)

    has_xla = xla_runs_on(stored_gradients[0].device)
    compiled: Callable[[], Any] = tf.function(
        update, jit_compile=has_xla, autograph=False
    )
    return compiled


def has_peers(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    return bool(strategy.extended.should_save_summary)


def all_reduce_max(values: np.ndarray, strategy: tf.distribute.Strategy) -> np.ndarray:
    if not has_peers(strategy):
        return values
    per_replica = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant(values[None])
    )
    return np.asarray(np.max(strategy.gather(per_replica, 0), 0))


def to_host(x: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(x))


def without_traces(function: Any) -> Any:
    """Return a `tf.function` as a copy with no traces, and any other function as is."""
    if isinstance(function, tf.types.experimental.PolymorphicFunction):
        return function._clone(function.python_function)
    return function
