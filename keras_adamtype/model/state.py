"""State: all that a step can change. Frozen weights are not in it."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import has_own_step
from keras_adamtype.backend.protocol import Variable


def of_a_pass(model: Any) -> list[Variable]:
    """Return what a forward pass may change: statistics, seeds, recurrent states."""
    layers = keras_private.all_layers(model)
    weights = {id(v) for layer in layers for v in _weights_of(layer)}
    others = [v for v in model.variables if id(v) not in weights and not v.trainable]
    recurrent = [
        x.states for x in layers if isinstance(x, keras.layers.RNN) and x.states
    ]
    return _distinct(
        [*others, *keras.tree.flatten(recurrent), *ops.foreign_state(model)]
    )


def of_a_step(model: Any, optimizers: Iterable[Any]) -> list[Variable]:
    """Return that, and the trainable weights, the metrics and the optimizers' own."""
    weights = model.trainable_variables
    if has_own_step(model):
        # It may move a frozen copy of the network, as a teacher or an average.
        layers = [x for x in keras_private.all_layers(model) if not _is_a_base(x)]
        weights = [*weights, *(v for layer in layers for v in _weights_of(layer))]
    return _distinct(
        [
            *weights,
            *of_a_pass(model),
            *model.metrics_variables,
            *keras_private.global_seeds(),
            *(v for each in optimizers for v in each.variables),
        ]
    )


def layers_with_statistics(model: Any) -> list[Any]:
    kind, layers = keras.layers.BatchNormalization, keras_private.all_layers(model)
    return [x for x in layers if isinstance(x, kind) and x.trainable]


def _weights_of(layer: Any) -> list[Variable]:
    """Return those of a layer that only an optimizer changes, frozen or not."""
    if _is_a_base(layer) or isinstance(layer, keras.layers.TorchModuleWrapper):
        return list(layer.weights)
    return keras_private.own_weights(layer)


def _is_a_base(layer: Any) -> bool:
    is_adapted = getattr(layer, "lora_enabled", False) or layer.quantization_mode
    return bool(is_adapted) and len(keras_private.all_layers(layer)) == 1


def _distinct(variables: Iterable[Variable]) -> list[Variable]:
    return list({id(v): v for v in variables}.values())


class Snapshot:
    """The values of some variables, kept off the accelerator.

    If processes share the variables, each must take it and restore it.
    """

    def __init__(
        self, variables: Iterable[Variable], earlier: "Snapshot | None" = None
    ) -> None:
        """With an `earlier` one of the same variables, it is quicker and smaller."""
        self._variables = variables = _distinct(variables)
        if earlier and [*map(id, variables)] != [*map(id, earlier._variables)]:
            earlier = None
        self._read: Callable[[], list[np.ndarray]]
        self._read = earlier._read if earlier else ops.reader(variables)
        self._values: list[np.ndarray] = self._read() if variables else []
        for i, old in enumerate(earlier._values if earlier else ()):
            is_frozen = not getattr(variables[i], "trainable", True) and old.ndim > 1
            if is_frozen and np.array_equal(old, self._values[i]):
                self._values[i] = old

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self._values)

    def by_id(self) -> dict[int, np.ndarray]:
        return dict(zip(map(id, self._variables), self._values, strict=True))

    def restore(self, replaced: dict[int, np.ndarray] | None = None) -> None:
        for variable, own in zip(self._variables, self._values, strict=True):
            value = (replaced or {}).get(id(variable), own)
            # A back end may adopt the array's memory, and then update it in place.
            ops.overwrite(variable, value.copy())
