"""Values that several workers share."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    return bool(strategy.extended.should_save_summary)


def highest(values: np.ndarray, strategy: tf.distribute.Strategy) -> np.ndarray:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return values
    each = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant(values[None])
    )
    return np.asarray(np.max(strategy.gather(each, 0), 0))


def to_host(x: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(x))
