"""A forward pass that brings the predictions, and each layer's features, to the host.

`features.py` explains `positions`.
"""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_adamtype.backend.protocol import Tensor
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.measure import features
from keras_adamtype.diagnosis.measure.probe_task import OutputFormat, ProbeTask
from keras_adamtype.diagnosis.model.arrays import Batch, is_dense, leaves
from keras_adamtype.diagnosis.model.copies import ModelCopy
from keras_adamtype.diagnosis.model.passes import ForwardPass, predict

# Of a deep model, the last layers are read, and others that are evenly spread.
_MOST_LAYERS = 24
_LAST_LAYERS = 8
_ONLY_RESHAPING = layers.InputLayer, layers.Flatten, layers.Identity


@dataclass(frozen=True)
class Readings:
    """What a `LayerReader` has read. Each array has one line for each sample.

    Attributes:
        mask: 0 where the output is masked, and 1 elsewhere.
        predictions: The output in the task's columns, and the classes that it chose.
            Empty if the output cannot be compared with the targets.
        output_features: In that case, the output's feature sets.
        layer_features: The feature sets of each of `LayerReader.layers_read`.
    """

    mask: np.ndarray
    predictions: list[np.ndarray]
    output_features: list[np.ndarray]
    layer_features: list[list[np.ndarray]]


class LayerReader:
    """Reads one output of a model and, if it `reads_layers`, its layers' outputs.

    Attributes:
        layers_read: The layers of the last trace, each with the width of its output.
        adding_losses: The ids of the layers that call `add_loss`.
    """

    def __init__(
        self,
        model: keras.Model,
        output_format: OutputFormat,
        reads_layers: bool,
        training: bool,
    ) -> None:
        self._model = model
        self._format = output_format
        self._reads_layers = reads_layers
        self._training = training
        self.layers_read: list[tuple[keras.Layer, int]] = []
        self.adding_losses: set[int] = set()
        self._forward_pass = ForwardPass(model, self._read_on_device)

    def __call__(
        self, task: ProbeTask, batch_count: int, replaced: dict[int, Any] | None = None
    ) -> Readings:
        """Read a task's first batches. `replaced` overrides variables, by their ids."""
        pairs = zip(task.batches[:batch_count], task.positions, strict=False)
        by_batch = [
            self._forward_pass(Batch(batch.x, (positions, task.columns)), replaced)
            for batch, positions in pairs
        ]
        fields = keras.tree.map_structure(features.concatenate_batches, *by_batch)
        return Readings(*fields)

    def _read_on_device(self, copy: ModelCopy, batch: Batch) -> list[Any]:
        """Compute the fields of `Readings`. `batch.y` carries positions and columns."""
        positions, columns = batch.y
        # For each call: the layer, the width of its output, and its feature sets.
        calls: list[tuple[keras.Layer, int, list[Tensor]]] = []

        def observe(layer: Any, call: Any, *arguments: Any, **options: Any) -> Any:
            result = call(*arguments, **options)
            x = next(filter(_can_be_probed, leaves(result)), None)
            if x is not None and (sets := _feature_sets(x, positions)):
                width = x.shape[-1] if len(x.shape) > 1 else 1
                calls.append((layer, width, sets))
            return result

        def note_added_loss(layer: Any, add_loss: Any, loss: Tensor) -> None:
            self.adding_losses.add(id(layer))
            add_loss(loss)

        tapped = _listed_layers(self._model) if self._reads_layers else []
        copy.tap_calls(tapped, observe)
        copy.tap_method(tapped, "add_loss", note_added_loss)
        outputs = predict(copy, batch, self._training)
        output = keras.tree.flatten(outputs)[self._format.index]
        calls = _limit_layers(calls)
        self.layers_read = [(layer, width) for layer, width, _ in calls]
        layer_features = [sets for _, _, sets in calls]
        mask = _mask_at_positions(output, self._format.axes, positions)
        if not self._format.kind:
            return [mask, [], _feature_sets(output, positions), layer_features]
        predictions = _predictions(output, self._format, positions, columns)
        return [mask, predictions, [], layer_features]


def _mask_at_positions(output: Tensor, axes: int, positions: Tensor) -> Tensor:
    """Return an output's Keras mask for each sample, or ones if it has none."""
    mask = model_private.mask_of(output)
    if mask is None or len(mask.shape) != axes + 1:
        return ops.ones((positions.shape[0] * positions.shape[1],))
    mask = ops.expand_dims(ops.cast(mask, "float32"), -1)
    return features.at_positions(ops, mask, positions)[:, 0]


def _predictions(
    output: Tensor, output_format: OutputFormat, positions: Tensor, columns: Tensor
) -> list[Tensor]:
    """Return an output's values in the `columns`, and the classes that it chose."""
    x = ops.reshape(output, (*output.shape[: output_format.axes + 1], -1))
    x = ops.cast(features.at_positions(ops, x, positions), "float32")
    if output_format.from_logits:
        x = ops.softmax(x) if output_format.kind == "classes" else ops.sigmoid(x)
    if output_format.kind == "bit":
        x = ops.concatenate([1 - x, x], 1)
    return [ops.take(x, columns, axis=1), ops.argmax(x, 1)]


def _feature_sets(x: Tensor, positions: Tensor) -> list[Tensor]:
    """Return a tensor's feature sets, or none if its first axis is not the batch."""
    if x.shape[0] != positions.shape[0]:
        return []
    return features.feature_sets(ops, ops.cast(x, "float32"), positions)


def _can_be_probed(x: Any) -> bool:
    """Whether `x` is a dense tensor of floats, whose axes all have a known size."""
    if not (ops.is_tensor(x) and is_dense(x) and len(x.shape) and all(x.shape)):
        return False
    return "float" in keras.backend.standardize_dtype(x.dtype)


def _listed_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the layers of `summary(expand_nested=True)` that do more than reshape."""
    by_id = {}
    for layer in model.layers:
        for part in (
            _listed_layers(layer) if isinstance(layer, keras.Model) else [layer]
        ):
            if not isinstance(part, _ONLY_RESHAPING):
                by_id[id(part)] = part
    return list(by_id.values())


def _limit_layers(calls: list[Any]) -> list[Any]:
    """Keep at most `_MOST_LAYERS` calls: the last ones, and evenly spread others."""
    if len(calls) <= _MOST_LAYERS:
        return calls
    early = len(calls) - _LAST_LAYERS
    count = _MOST_LAYERS - _LAST_LAYERS
    return [calls[i * early // count] for i in range(count)] + calls[early:]
