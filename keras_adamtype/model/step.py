"""`Step`: one real training step on a batch, whatever the model's `train_step`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import isolation, keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.listening import loss_name
from keras_adamtype.model import arrays, state

# From one of `Batches.read` to its loss.
Step = Callable[[Any], float]


def build_for_a_step(model: Any, data: Any) -> None:
    """Make the variables that the first step would, apart from the optimizer's."""
    with ops.keeping_modules(model):
        ops.build_step(model, arrays.as_tensors(data))


@contextlib.contextmanager
def stepping(model: Any, optimizer: Any, loss: str | None = None) -> Iterator[Step]:
    """Train a built model with this optimizer for a while. Then undo all of it.

    The global random generators are left to the caller.
    """

    def train_step(*arguments: Any) -> Any:
        # The batch has come whole, as `x`, so that it keeps its structure.
        return model.train_step(*arguments[:-1], arguments[-1][0])

    def step(data: Any) -> float:
        # Before Keras 3.15, `train_on_batch` returns a running mean.
        model.reset_metrics()
        batch = ops.ready_for_a_step(model, arrays.as_tensors(data))
        # Not a subclass's, which may preprocess the batch a second time.
        logs = keras.Model.train_on_batch(model, batch, return_dict=True)
        if (name := loss_name(model, logs, loss)) is None:
            raise ValueError(
                "Name the loss among `train_step`'s logs: `loss` takes any of "
                f"{', '.join(logs)}. Received: {loss=}"
            )
        return float(np.mean(logs[name]))

    # On JAX, a step that is interrupted has used up even the frozen weights' arrays.
    at_risk = model.variables if keras.backend.backend() == "jax" else []
    start = state.Snapshot([*state.of_a_step(model, []), *at_risk])
    with contextlib.ExitStack() as undo:
        undo.enter_context(isolation.keeping_layers(model))
        undo.callback(start.restore)
        # The first step may make more of them.
        undo.callback(model.reset_metrics)
        # JAX's step uses up the arrays it is given, which the optimizer may share.
        start.restore()
        undo.enter_context(keras_private.training_with(model, optimizer, train_step))
        yield step
