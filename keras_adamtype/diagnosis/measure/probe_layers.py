"""Compares the model with a linear one and, if it does poorly, probes each layer."""

import dataclasses
import functools
import math
import tempfile
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_adamtype.backend import keras_private, model_state
from keras_adamtype.backend.active import ops as backend
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.facts.probes import (
    FAR_BEHIND,
    LayerScore,
    ProbeScores,
    Score,
)
from keras_adamtype.diagnosis.measure import linear_probe
from keras_adamtype.diagnosis.measure.linear_probe import Reading, Sample, Task, guesses
from keras_adamtype.diagnosis.model.arrays import Batch, is_dense, leaves
from keras_adamtype.diagnosis.model.copies import ModelCopy
from keras_adamtype.diagnosis.model.passes import ForwardPass, predict

# Of a deep model: its last layers, and others evenly spread.
_MOST_LAYERS, _LAST_LAYERS = 24, 8
_ONLY_RESHAPING = layers.InputLayer, layers.Flatten, layers.Identity
_IN_MEMORY, _MOST_BYTES = 2**25, 3 * 2**26
_POOR = 0.5  # a model's skill
_ROWS_BY_LAYER = 1024
# The next layer cannot use what varies by less than this share of its value.
_FAINT = 0.01


@dataclass(frozen=True)
class Readings:
    mask: np.ndarray
    guesses: list[np.ndarray]  # and the chosen classes; or none, by the `Reading`
    output: list[np.ndarray]  # its views
    layers: list[list[np.ndarray]]


class LayerReader:
    """Reads features of the output, and with `is_deep` of each layer too.

    Attributes:
        layers_read: Those layers, and the widths of their outputs.
        penalizing: The ids of those that call `add_loss`.
    """

    def __init__(
        self, model: Any, reading: Reading, is_deep: bool, training: bool
    ) -> None:
        self._reading, self._is_deep, self._training = reading, is_deep, training
        self._model = model
        self.layers_read: list[tuple[Any, int]] = []
        self.penalizing: set[int] = set()
        self._forward_pass = ForwardPass(model, self._traced)

    def __call__(
        self, task: Task, batches: int, replaced: dict[int, Any] | None = None
    ) -> Readings:
        each = [
            self._forward_pass(Batch(batch.x, (places, task.columns)), replaced)
            for batch, places in zip(task.batches[:batches], task.places, strict=False)
        ]
        return Readings(*keras.tree.map_structure(linear_probe.joined, *each))

    def _traced(self, copy: ModelCopy, batch: Batch) -> Any:
        (places, columns), reading = batch.y, self._reading
        calls: list[tuple[Any, int, list[Any]]] = []
        describe = functools.partial(_layer_views, places=places)

        def observe(layer: Any, call: Any, *arguments: Any, **options: Any) -> Any:
            result = call(*arguments, **options)
            x = next(filter(_is_signal, leaves(result)), None)
            if x is not None and (found := describe(x)):
                calls.append((layer, (1, *x.shape[1:])[-1], found))
            return result

        def note(layer: Any, add_loss: Any, loss: Any) -> None:
            self.penalizing.add(id(layer))
            add_loss(loss)

        blocks = _blocks(self._model) if self._is_deep else []
        copy.tap_calls(blocks, observe)
        copy.tap_method(blocks, "add_loss", note)
        outputs = predict(copy, batch, self._training)
        output = keras.tree.flatten(outputs)[reading.position]
        calls = _some_layers(calls)
        self.layers_read = [(layer, width) for layer, width, _ in calls]
        mask = ops.ones((places.shape[0] * places.shape[1],))
        given = model_private.mask_of(output)
        if given is not None and len(given.shape) == reading.axes + 1:
            given = ops.expand_dims(ops.cast(given, "float32"), -1)
            mask = linear_probe.at_places(ops, given, places)[:, 0]
        read = guesses(output, reading, places, columns) if reading.kind else []
        own = [] if reading.kind else describe(output)
        return [mask, read, own, [found for *_, found in calls]]


def _layer_views(x: Any, places: Any) -> list[Any]:
    if x.shape[0] != places.shape[0]:
        return []
    return linear_probe.views(ops, ops.cast(x, "float32"), places)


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


def _some_layers(calls: list[Any]) -> list[Any]:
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


class FirstWeights:
    """A model that is too large to hold twice gets none."""

    def __init__(self, model: Any) -> None:
        self._variables = [
            v
            for v in [
                *model.trainable_variables,
                *model_state.variables_changed_by_forward_pass(model),
            ]
            if isinstance(v, keras.Variable) and "float" in v.dtype
            # Training changes a large table the least, so it can stand as it is.
            if not (_size(v) > _IN_MEMORY and _is_table(v))
        ]
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        if sum(map(_size, self._variables)) > _MOST_BYTES:
            self._variables = []
        for each in self._variables:
            np.save(self._file, np.asarray(backend.to_host(each), "float32"))

    def read(self) -> dict[int, Any]:
        """Return them by their variables' ids."""
        self._file.seek(0)
        return {
            id(v): keras.ops.convert_to_tensor(np.load(self._file), v.dtype)
            for v in self._variables
        }

    def close(self) -> None:
        self._file.close()


class LayerProber:
    """Keeps its compiled passes, for a later check or `fit` of the same model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._readers: dict[tuple[Reading, bool, bool], LayerReader] = {}

    def measure(
        self,
        tasks: list[Task],
        step: int,
        least: float,
        first: FirstWeights | None,
        is_stuck: bool,
    ) -> ProbeScores | None:
        """Return that of the output that is furthest behind a linear model.

        Args:
            least: The share of the variance that the training loss shows is explained.
            is_stuck: Whether that loss has hardly fallen.
        """
        each = [(self._at_the_ends(t, step, least), t) for t in tasks if t.columns.size]
        if not each:
            return None
        signal, task = max(each, key=lambda pair: _lag(pair[0]))
        is_behind = signal.is_behind(signal.inputs)
        if not (is_behind or signal.model.skill < _POOR):
            return signal
        # Dropout and augmentation show only in training mode. A hard task needs none.
        training = is_behind or is_stuck or not signal.model.is_real
        return self._by_layer(signal, task, first, training)

    def _reader(
        self, reading: Reading, is_deep: bool, training: bool = False
    ) -> LayerReader:
        if (key := (reading, is_deep, training)) not in self._readers:
            self._readers[key] = LayerReader(self._model, *key)
        return self._readers[key]

    def _at_the_ends(self, task: Task, step: int, least: float) -> ProbeScores:
        seen = self._reader(task.reading, False)(task, len(task.batches))
        sample, model = task.sample(seen.mask), _of_the_model(task, seen)
        if least > max(model.skill, FAR_BEHIND) and task.reading.kind:
            # A stream may have moved on from the rows that were kept.
            model = dataclasses.replace(model, explained=least, certainty=math.inf)
        pairs = zip(task.batches, task.places, strict=True)
        views = zip(*(linear_probe.of_inputs(b.x, at) for b, at in pairs), strict=True)
        inputs = [linear_probe.joined(*each) for each in views]
        has_classes = task.reading.kind in ("classes", "bit")
        return ProbeScores(
            step,
            sum(map(len, task.places)),
            task.output.name if task.output else "",
            _best(sample, inputs, 1e-6) if inputs else None,
            model,
            ignored=sample.ignored(*seen.guesses) if has_classes else None,
            padding=linear_probe.padding(task.batches[0].x),
            is_copy=task.is_copy,
        )

    def _by_layer(
        self,
        signal: ProbeScores,
        task: Task,
        first: FirstWeights | None,
        training: bool,
    ) -> ProbeScores:
        reader = self._reader(task.reading, True, training)
        count = max(_ROWS_BY_LAYER // len(task.places[0]), 1)
        seen = reader(task, count)
        sample = task.sample(seen.mask)
        # Statistics that lag may spoil the one mode, and dropout the other.
        model = max(signal.model, _of_the_model(task, seen), key=lambda x: x.skill)
        stages = [
            LayerScore(
                layer.path or layer.name,
                role_of(layer),
                activation_of(layer),
                width,
                all(map(_is_constant, views)),
                _best(sample, views),
                size=float(views[-1].std(0, dtype="float64").mean()),
                has_penalty=id(layer) in reader.penalizing,
            )
            for (layer, width), views in zip(
                reader.layers_read, seen.layers, strict=True
            )
        ]
        del seen
        has_worsened = model.skill < _POOR / 2
        if has_worsened and first and (weights := first.read()):
            stages = [
                dataclasses.replace(stage, first=_best(sample, views))
                for stage, views in zip(
                    stages, reader(task, count, weights).layers, strict=True
                )
            ]
        return dataclasses.replace(signal, model=model, stages=stages)


def _of_the_model(task: Task, seen: Readings) -> Score:
    sample = task.sample(seen.mask)
    return sample.score(*seen.guesses) if seen.guesses else _best(sample, seen.output)


def _best(sample: Sample, views: list[np.ndarray], floor: float = _FAINT) -> Score:
    varying = [each[:, np.ptp(each, 0) > 0] for each in views]
    scores = [sample.probe(each, floor) for each in varying]
    return max(scores, key=lambda score: (score.skill, score.certainty))


def _is_constant(view: np.ndarray) -> bool:
    return bool((view.std(0) <= _FAINT * np.abs(view.mean(0))).all())


def _lag(signal: ProbeScores) -> float:
    return (signal.inputs.skill if signal.inputs else 0) - signal.model.skill


def _size(variable: Any) -> int:
    return 4 * math.prod(variable.shape)


def _is_table(variable: Any) -> bool:
    return bool(variable.name == "embeddings")
