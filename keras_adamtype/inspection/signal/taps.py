"""One forward pass that brings back a few columns of the output, or of each layer."""

import functools
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_adamtype.backend import isolation, keras_private, patches
from keras_adamtype.inspection.signal import features
from keras_adamtype.inspection.signal.task import Reading, Task, guesses
from keras_adamtype.model.arrays import Batch, is_dense, leaves
from keras_adamtype.model.look import Look, predict

# Of a deep model: its last layers, and others evenly spread.
_MOST_LAYERS, _LAST_LAYERS = 24, 8
_ONLY_RESHAPING = layers.InputLayer, layers.Flatten, layers.Identity


@dataclass(frozen=True)
class Seen:
    mask: np.ndarray
    guesses: list[np.ndarray]  # and the chosen classes; or none, by the `Reading`
    output: list[np.ndarray]  # its views
    layers: list[list[np.ndarray]]


class Taps:
    """With `is_deep` it taps the layers too, and with `training` in that mode.

    Attributes:
        tapped: Those layers, and the widths of their outputs.
        penalizing: The ids of those that call `add_loss`.
    """

    def __init__(
        self, model: Any, reading: Reading, is_deep: bool, training: bool
    ) -> None:
        self._reading, self._is_deep, self._training = reading, is_deep, training
        self.tapped: list[tuple[Any, int]] = []
        self.penalizing: set[int] = set()
        self._look = Look(model, self._traced)

    def __call__(
        self, task: Task, batches: int, replaced: dict[int, Any] | None = None
    ) -> Seen:
        each = [
            self._look(Batch(batch.x, (places, task.columns)), replaced)
            for batch, places in zip(task.batches[:batches], task.places, strict=False)
        ]
        return Seen(*keras.tree.map_structure(lambda *x: np.concatenate(x), *each))

    def _traced(self, model: Any, batch: Batch) -> Any:
        (places, columns), reading = batch.y, self._reading
        calls: list[tuple[Any, int, list[Any]]] = []
        describe = functools.partial(_views, places=places)

        def spy(layer: Any, call: Any, *arguments: Any, **options: Any) -> Any:
            result = call(*arguments, **options)
            x = next(filter(_is_signal, leaves(result)), None)
            if x is not None and (found := describe(x)):
                calls.append((layer, (1, *x.shape[1:])[-1], found))
            return result

        def note(layer: Any, add_loss: Any, loss: Any) -> None:
            self.penalizing.add(id(layer))
            add_loss(loss)

        blocks = _blocks(model) * self._is_deep
        with (
            isolation.around_layer_calls(model, blocks, spy),
            patches.around_add_loss(blocks, note),
        ):
            outputs = predict(model, batch, self._training)
        output, calls = keras.tree.flatten(outputs)[reading.position], _thinned(calls)
        self.tapped = [(layer, width) for layer, width, _ in calls]
        mask = ops.ones((places.shape[0] * places.shape[1],))
        given = keras_private.mask_of(output)
        if given is not None and len(given.shape) == reading.axes + 1:
            given = ops.expand_dims(ops.cast(given, "float32"), -1)
            mask = features.at_places(ops, given, places)[:, 0]
        read = guesses(output, reading, places, columns) if reading.kind else []
        own = [] if reading.kind else describe(output)
        return [mask, read, own, [found for *_, found in calls]]


def _views(x: Any, places: Any) -> list[Any]:
    if x.shape[0] != places.shape[0]:
        return []
    return features.views(ops, ops.cast(x, "float32"), places)


def _is_signal(x: Any) -> bool:
    if not (ops.is_tensor(x) and is_dense(x) and len(x.shape) and all(x.shape)):
        return False
    return "float" in keras.backend.standardize_dtype(x.dtype)


def _blocks(model: Any) -> list[Any]:
    """Return the layers that `summary(expand_nested=True)` would list."""
    each = [
        block
        for layer in model.layers
        for block in (_blocks(layer) if isinstance(layer, keras.Model) else [layer])
    ]
    return [*{id(x): x for x in each if not isinstance(x, _ONLY_RESHAPING)}.values()]


def _thinned(calls: list[Any]) -> list[Any]:
    if len(calls) <= _MOST_LAYERS:
        return calls
    early, count = len(calls) - _LAST_LAYERS, _MOST_LAYERS - _LAST_LAYERS
    return [calls[i * early // count] for i in range(count)] + calls[early:]


def role_of(layer: Any) -> str:
    name = type(layer).__name__
    roles = {
        "recurrent": isinstance(layer, layers.RNN | layers.Bidirectional),
        "embedding": isinstance(layer, layers.Embedding),
        "pooling": "Pool" in name,
        "normalization": "Normalization" in name,
        "dropout": "Dropout" in name,
        "random": name.startswith(("Random", "GaussianNoise")),
        "weighted": bool(layer.quantization_mode)
        or any(map(keras_private.own_weights, keras_private.all_layers(layer))),
    }
    return next((role for role, holds in roles.items() if holds), "other")


def activation_of(layer: Any) -> str:
    if isinstance(layer, layers.ReLU | layers.Softmax):
        return type(layer).__name__.lower()
    return str(getattr(getattr(layer, "activation", None), "__name__", ""))
