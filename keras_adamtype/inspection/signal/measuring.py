"""Holds the model against a linear one, and if it does poorly, probes each layer."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_adamtype.facts.signal import FAR_BEHIND, Score, Signal, Stage
from keras_adamtype.inspection.signal import features, taps
from keras_adamtype.inspection.signal.first_weights import FirstWeights
from keras_adamtype.inspection.signal.ridge import Sample
from keras_adamtype.inspection.signal.taps import Seen, Taps
from keras_adamtype.inspection.signal.task import Reading, Task

_POOR = 0.5  # a model's skill
_ROWS_BY_LAYER = 1024
# The next layer cannot use what varies by less than this share of its value.
_FAINT = 0.01


class Prober:
    """Keeps its compiled passes, for a later check or `fit` of the same model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._taps: dict[tuple[Reading, bool, bool], Taps] = {}

    def measure(
        self,
        tasks: list[Task],
        step: int,
        least: float,
        first: FirstWeights | None,
        is_stuck: bool,
    ) -> Signal | None:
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

    def _tapping(self, reading: Reading, is_deep: bool, training: bool = False) -> Taps:
        if (key := (reading, is_deep, training)) not in self._taps:
            self._taps[key] = Taps(self._model, *key)
        return self._taps[key]

    def _at_the_ends(self, task: Task, step: int, least: float) -> Signal:
        seen = self._tapping(task.reading, False)(task, len(task.batches))
        sample, model = task.sample(seen.mask), _of_the_model(task, seen)
        if least > max(model.skill, FAR_BEHIND) and task.reading.kind:
            # A stream may have moved on from the rows that were kept.
            model = dataclasses.replace(model, explained=least, certainty=math.inf)
        pairs = zip(task.batches, task.places, strict=True)
        views = zip(*(features.of_inputs(b.x, at) for b, at in pairs), strict=True)
        inputs = [np.concatenate(each) for each in views]
        has_classes = task.reading.kind in ("classes", "bit")
        return Signal(
            step,
            sum(map(len, task.places)),
            task.output.name if task.output else "",
            _best(sample, inputs, 1e-6) if inputs else None,
            model,
            ignored=sample.ignored(*seen.guesses) if has_classes else None,
            padding=features.padding(task.batches[0].x),
            is_copy=task.is_copy,
        )

    def _by_layer(
        self, signal: Signal, task: Task, first: FirstWeights | None, training: bool
    ) -> Signal:
        tapping = self._tapping(task.reading, True, training)
        count = max(_ROWS_BY_LAYER // len(task.places[0]), 1)
        seen = tapping(task, count)
        sample = task.sample(seen.mask)
        # Statistics that lag may spoil the one mode, and dropout the other.
        model = max(signal.model, _of_the_model(task, seen), key=lambda x: x.skill)
        stages = [
            Stage(
                layer.path or layer.name,
                taps.role_of(layer),
                taps.activation_of(layer),
                width,
                all(map(_is_constant, views)),
                _best(sample, views),
                size=float(views[-1].std(0, dtype="float64").mean()),
                has_penalty=id(layer) in tapping.penalizing,
            )
            for (layer, width), views in zip(tapping.tapped, seen.layers, strict=True)
        ]
        del seen
        has_worsened = model.skill < _POOR / 2
        if has_worsened and first and (weights := first.read()):
            stages = [
                dataclasses.replace(stage, first=_best(sample, views))
                for stage, views in zip(
                    stages, tapping(task, count, weights).layers, strict=True
                )
            ]
        return dataclasses.replace(signal, model=model, stages=stages)


def _of_the_model(task: Task, seen: Seen) -> Score:
    sample = task.sample(seen.mask)
    return sample.score(*seen.guesses) if seen.guesses else _best(sample, seen.output)


def _best(sample: Sample, views: list[np.ndarray], floor: float = _FAINT) -> Score:
    varying = [each[:, np.ptp(each, 0) > 0] for each in views]
    scores = [sample.probe(each, floor) for each in varying]
    return max(scores, key=lambda score: (score.skill, score.certainty))


def _is_constant(view: np.ndarray) -> bool:
    return bool((view.std(0) <= _FAINT * np.abs(view.mean(0))).all())


def _lag(signal: Signal) -> float:
    return (signal.inputs.skill if signal.inputs else 0) - signal.model.skill
