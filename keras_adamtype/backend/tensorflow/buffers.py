"""State outside Keras' variables, which no checkpoint holds."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_adamtype.backend.types import Tensor, Variable


def run_once(action: Callable[[], Any]) -> Any:
    # A new thread is in no graph, no scope and no replica context.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


class Buffer:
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
                return tf.Variable(initial, False, aggregation=aggregation, **options)

        self.variable = run_once(create)

    @property
    def value(self) -> Tensor:
        return tf.convert_to_tensor(self.variable)

    def assign(self, value: Tensor) -> None:
        self.variable.assign(value)

    def numpy(self) -> np.ndarray:
        return np.array(self.value)


def carrying(buffers: Any, step: Any, compile_step: Callable[[Any, int], Any]) -> Any:
    return compile_step(step, 0)


def add_to_row(buffer: Buffer, clock: Buffer, shift: int, row: Tensor) -> None:
    rows, position = buffer.value, tf.cast(tf.maximum(clock.value + shift, 0), "int32")
    buffer.assign(
        tf.tensor_scatter_nd_add(rows, position[None] % rows.shape[0], row[None])
    )
