"""`Look`: a forward pass that leaves the model's state as it was."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_adamtype.backend import isolation, keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Tensor
from keras_adamtype.model import arrays
from keras_adamtype.model.arrays import Batch


class Look:
    """Calls `function(model, batch)` on the model's current values.

    All that the function returns comes to the host, so it must reduce what is large.
    """

    def __init__(self, model: Any, function: Callable[[Any, Batch], Any]) -> None:
        self._model, self._function = model, function
        self._weights = model.trainable_variables
        self._others = model.non_trainable_variables
        self._forward = ops.compile_pass(model, self._stateless)

    def __call__(self, batch: Batch, replaced: dict[int, Any] | None = None) -> Any:
        """`replaced` gives other values to some variables, by their ids."""

        def look() -> Any:
            weights, others = (
                _values(each, replaced or {}) for each in (self._weights, self._others)
            )
            found = self._forward(weights, (others, arrays.as_tensors(tuple(batch))))
            return arrays.mapped(ops.to_host, found)

        # Under a strategy's scope, Keras would divide a loss by the replicas.
        return ops.run_once(look)

    def gradient(self, weights: list[Tensor], batch: Batch) -> list[Tensor]:
        """Return that of a scalar function at these weights. It stays on the device."""

        def look() -> list[Tensor]:
            inputs = _values(self._others, {}), arrays.as_tensors(tuple(batch))
            return self._gradient(weights, inputs)

        found: list[Tensor] = ops.run_once(look)
        return found

    @functools.cached_property
    def _gradient(self) -> Callable[[list[Tensor], Any], list[Tensor]]:
        return ops.compile_pass(self._model, ops.gradient_function(self._stateless))

    def _stateless(self, weights: list[Tensor], inputs: Any) -> Any:
        others, batch = inputs
        pairs = [*zip(self._weights + self._others, [*weights, *others], strict=True)]
        call = functools.partial(self._function, self._model, Batch(*batch))
        with isolation.private_generators(), isolation.keeping_layers(self._model):
            return ops.call_with(self._model, pairs, call)


def _values(variables: list[Any], replaced: dict[int, Any]) -> list[Tensor]:
    return [
        keras.ops.convert_to_tensor(replaced.get(id(v), v.value)) for v in variables
    ]


def build_layers(model: Any, batch: Batch) -> None:
    """Build those that TensorFlow's `fit` leaves to the first step."""
    if not all(layer.built for layer in keras_private.all_layers(model)):
        with ops.keeping_modules(model):
            keras_private.build_layers(model, arrays.as_tensors(batch.x))


def predict(model: Any, batch: Batch, training: bool = False) -> Any:
    if keras_private.takes_training(model):
        return model(batch.x, training=training)
    return model(batch.x)


def loss_of(model: Any, batch: Batch, training: bool = True) -> Any:
    outputs = predict(model, batch, training)
    return model.compute_loss(batch.x, batch.y, outputs, batch.sample_weight)
