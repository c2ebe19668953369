"""Lists and saves the variables that a training step can change."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import has_own_step
from keras_adamtype.backend.model_state import (
    distinct,
    is_frozen_base,
    optimized_weights,
    variables_changed_by_forward_pass,
)
from keras_adamtype.backend.protocol import Variable
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.active import model_ops


def variables_changed_by_train_step(
    model: keras.Model, optimizers: Iterable[Any]
) -> list[Variable]:
    """Return the trainable weights, and the state of layers, metrics and optimizers."""
    weights = model.trainable_variables
    if has_own_step(model):
        # It may move a frozen copy of the network, as a teacher or an average.
        layers = [x for x in keras_private.all_layers(model) if not is_frozen_base(x)]
        weights = [*weights, *(v for layer in layers for v in optimized_weights(layer))]
    return distinct(
        [
            *weights,
            *variables_changed_by_forward_pass(model),
            *model.metrics_variables,
            *model_private.global_seeds(),
            *(v for optimizer in optimizers for v in optimizer.variables),
        ]
    )


def layers_with_statistics(model: keras.Model) -> list[Any]:
    """Return the `BatchNormalization` layers that update their running statistics."""
    return [
        layer
        for layer in keras_private.all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]


class Snapshot:
    """The values of some variables, kept off the accelerator.

    If processes share the variables, each must take it and restore it.
    """

    def __init__(
        self, variables: Iterable[Variable], earlier: "Snapshot | None" = None
    ) -> None:
        """Read the variables' values now.

        An `earlier` snapshot of the same variables lends its compiled reader, and its
        copies of any frozen weights that have not changed.
        """
        self._variables = variables = distinct(variables)
        if earlier and [*map(id, variables)] != [*map(id, earlier._variables)]:
            earlier = None
        self._read: Callable[[], list[np.ndarray]]
        self._read = earlier._read if earlier else model_ops.reader(variables)
        self._values: list[np.ndarray] = self._read() if variables else []
        for i, old in enumerate(earlier._values if earlier else ()):
            is_frozen = not getattr(variables[i], "trainable", True) and old.ndim > 1
            if is_frozen and np.array_equal(old, self._values[i]):
                self._values[i] = old

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self._values)

    def by_id(self) -> dict[int, np.ndarray]:
        """Return the saved values, by the ids of their variables."""
        return dict(zip(map(id, self._variables), self._values, strict=True))

    def restore(self, replaced: dict[int, np.ndarray] | None = None) -> None:
        """Write the saved values back, or the one that `replaced` has for an id."""
        for variable, saved in zip(self._variables, self._values, strict=True):
            value = (replaced or {}).get(id(variable), saved)
            # A back end may adopt the array's memory, and then update it in place.
            ops.overwrite(variable, value.copy())
