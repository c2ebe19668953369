"""Forward passes that leave the model and the random state as they were."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.inspection.sample import Batch


class Forward:
    """Calls `function(model, batch)` on the model's current values, compiled once."""

    def __init__(self, model: Any, function: Callable[[Any, Batch], Any]) -> None:
        self._variables = variables = model.variables

        def stateless(values: list[Any], batch: Any) -> Any:
            # The scope swallows every write: statistics, seeds and metrics.
            pairs = list(zip(variables, values, strict=True))
            with keras.StatelessScope(pairs, collect_losses=True):
                return function(model, Batch(*batch))

        self._function = ops.compiled(stateless)

    def __call__(self, batch: Batch, replaced: dict[int, Any] | None = None) -> Any:
        """`replaced` gives other values to some variables, by their ids."""
        values = [(replaced or {}).get(id(v), v.value) for v in self._variables]

        def run() -> Any:
            tensors = [*map(keras.ops.convert_to_tensor, values)]
            return _mapped(
                ops.to_host,
                self._function(tensors, as_tensors(tuple(batch))),
            )

        with keeping_randomness():
            # Under a strategy's scope, Keras would divide a loss by the replicas.
            return ops.run_once(run)


def predict(model: Any, batch: Batch, training: bool = False) -> Any:
    if keras_private.takes_training(model):
        return model(batch.x, training=training)
    return model(batch.x)


def loss_of(model: Any, batch: Batch, training: bool = True) -> Any:
    outputs = predict(model, batch, training)
    return model.compute_loss(batch.x, batch.y, outputs, batch.sample_weight)


def as_tensors(arrays: Any) -> Any:
    def convert(array: Any) -> Any:
        is_text = getattr(array, "dtype", None) == np.dtype(object)
        return keras.ops.convert_to_tensor(array, "string" if is_text else None)

    return _mapped(convert, arrays)


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    return keras.tree.map_structure(lambda x: x if x is None else function(x), tree)


@contextlib.contextmanager
def keeping_randomness() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with ops.keeping_randomness():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
