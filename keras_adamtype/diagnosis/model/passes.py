"""Forward passes and training steps, each on a copy of the model."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.loss_observer import loss_name
from keras_adamtype.backend.protocol import Tensor
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.active import model_ops
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.copies import ModelCopy

# Trains on one batch from `Batches.read`, and returns its loss.
TrainStep = Callable[[Any], float]


class ForwardPass:
    """Calls `function(copy, batch)` on a `ModelCopy` with the model's current values.

    All that the function returns comes to the host, so it must reduce what is large.
    """

    def __init__(
        self, model: keras.Model, function: Callable[[ModelCopy, Batch], Any]
    ) -> None:
        self._model = model
        self._function = function
        self._trained_weights = model.trainable_variables
        self._non_trainable = model.non_trainable_variables
        self._forward = model_ops.compile_pass(model, self._call_on_a_copy)

    def __call__(self, batch: Batch, replaced: dict[int, Any] | None = None) -> Any:
        """Run the pass. `replaced` overrides some variables' values, by their ids."""

        def run() -> Any:
            weights = _current_values(self._trained_weights, replaced or {})
            others = _current_values(self._non_trainable, replaced or {})
            result = self._forward(weights, (others, arrays.as_tensors(tuple(batch))))
            return arrays.mapped(ops.to_host, result)

        # Under a strategy's scope, Keras would divide a loss by the replicas.
        return ops.run_once(run)

    def gradient(self, weights: list[Tensor], batch: Batch) -> list[Tensor]:
        """Return the gradient of this pass's output at these trainable weights."""

        def run() -> list[Tensor]:
            inputs = (
                _current_values(self._non_trainable, {}),
                arrays.as_tensors(tuple(batch)),
            )
            return self._gradient(weights, inputs)

        result: list[Tensor] = ops.run_once(run)
        return result

    @functools.cached_property
    def _gradient(self) -> Callable[[list[Tensor], Any], list[Tensor]]:
        """The compiled gradient of the function, which must return a scalar."""
        return model_ops.compile_pass(
            self._model, model_ops.gradient_function(self._call_on_a_copy)
        )

    def _call_on_a_copy(self, weights: list[Tensor], inputs: Any) -> Any:
        """Call the function statelessly. `inputs` is (non-trainable values, batch)."""
        others, (x, *labels) = inputs
        batch = Batch(arrays.mapped(_shard_rows, x), *labels)
        variables = self._trained_weights + self._non_trainable
        pairs = list(zip(variables, [*weights, *others], strict=True))
        # A new copy for each trace or eager call, so that no call affects the next.
        copy = ModelCopy.sharing_variables(self._model)
        with copy.calling():
            call = functools.partial(self._function, copy, batch)
            return model_ops.call_with(copy.model, pairs, call)


def _shard_rows(x: Tensor) -> Tensor:
    """Give each of JAX's devices its share of the rows, as training does."""
    distribution = keras.distribution.distribution()
    # A process may make a pass alone, so its rows must not reach the others.
    if not distribution or keras.backend.backend() != "jax" or ops.has_peers(None):
        return x
    layout = distribution.get_data_layout(x.shape)
    return keras.distribution.distribute_tensor(x, layout)


def _current_values(variables: list[Any], replaced: dict[int, Any]) -> list[Tensor]:
    """Return each variable's value, or the one that `replaced` has for its id."""
    return [model_ops.placed_like(replaced.get(id(v), v.value), v) for v in variables]


def predict(copy: ModelCopy, batch: Batch, training: bool = False) -> Any:
    """Return the copy's outputs for a batch, in training or inference mode."""
    if model_private.takes_training(copy.model):
        return copy.model(batch.x, training=training)
    return copy.model(batch.x)


def loss_of(copy: ModelCopy, batch: Batch, training: bool = True) -> Any:
    """Return the copy's loss on a batch, including any penalties."""
    outputs = predict(copy, batch, training)
    return copy.model.compute_loss(batch.x, batch.y, outputs, batch.sample_weight)


def train_step_of(
    copy: ModelCopy, optimizer: keras.Optimizer, loss: str | None = None
) -> TrainStep:
    """Return a function that trains a built copy. Call it in `copy.training()`.

    Args:
        copy: A copy with its own variables.
        optimizer: An optimizer that is built on the copy's trainable variables.
        loss: The name of the loss among the step's logs, if it is not the usual one.
    """
    model = copy.model

    def train_step(*arguments: Any) -> Any:
        # The batch has come whole, as `x`, so that it keeps its structure.
        *jax_state, data = arguments
        return model.train_step(*jax_state, data[0])

    def step(data: Any) -> float:
        # Before Keras 3.15, `train_on_batch` returns a running mean.
        model.reset_metrics()
        batch = model_ops.ready_for_a_step(model, arrays.as_tensors(data))
        # Not a subclass's, which may preprocess the batch a second time.
        logs = keras.Model.train_on_batch(model, batch, return_dict=True)
        if (name := loss_name(model, logs, loss)) is None:
            raise ValueError(
                "Name the loss among `train_step`'s logs: `loss` takes any of "
                f"{', '.join(logs)}. Received: {loss=}"
            )
        return float(np.mean(logs[name]))

    model_private.prepare_for_steps(model, optimizer, train_step)
    return step
