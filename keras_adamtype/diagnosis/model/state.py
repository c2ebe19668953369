"""State: all that a step can change. Frozen weights are not in it."""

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
    model: Any, optimizers: Iterable[Any]
) -> list[Variable]:
    """Return that, and the trainable weights, the metrics and the optimizers' own."""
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
            *(v for each in optimizers for v in each.variables),
        ]
    )


def layers_with_statistics(model: Any) -> list[Any]:
    kind, layers = keras.layers.BatchNormalization, keras_private.all_layers(model)
    return [x for x in layers if isinstance(x, kind) and x.trainable]


class Snapshot:
    """The values of some variables, kept off the accelerator.

    If processes share the variables, each must take it and restore it.
    """

    def __init__(
        self, variables: Iterable[Variable], earlier: "Snapshot | None" = None
    ) -> None:
        """With an `earlier` one of the same variables, it is quicker and smaller."""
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
        return dict(zip(map(id, self._variables), self._values, strict=True))

    def restore(self, replaced: dict[int, np.ndarray] | None = None) -> None:
        for variable, own in zip(self._variables, self._values, strict=True):
            value = (replaced or {}).get(id(variable), own)
            # A back end may adopt the array's memory, and then update it in place.
            ops.overwrite(variable, value.copy())
