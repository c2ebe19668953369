"""Compares the model with a linear one and, if it does poorly, probes each layer."""

import dataclasses
import math

import keras
import numpy as np

from keras_adamtype.diagnosis.facts.probes import (
    FAR_BEHIND,
    LayerScore,
    ProbeScores,
    Score,
)
from keras_adamtype.diagnosis.measure import features
from keras_adamtype.diagnosis.measure.initial_weights import InitialWeights
from keras_adamtype.diagnosis.measure.layer_reader import LayerReader, Readings
from keras_adamtype.diagnosis.measure.layers import activation_of, role_of
from keras_adamtype.diagnosis.measure.linear_probe import ProbeTargets
from keras_adamtype.diagnosis.measure.probe_task import OutputFormat, ProbeTask

# The layers of a model with a lower `Score.skill` are probed.
_POOR_SKILL = 0.5
_ROWS_FOR_LAYERS = 1024
# The next layer cannot use what varies by less than this share of its value.
_FAINT_IN_A_LAYER = 0.01
_FAINT_IN_AN_INPUT = 1e-6


class LayerProber:
    """Runs the probes of one model, and keeps their compiled passes for later."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._readers: dict[tuple[OutputFormat, bool, bool], LayerReader] = {}

    def measure(
        self,
        tasks: list[ProbeTask],
        step: int,
        explained_by_loss: float,
        initial_weights: InitialWeights | None,
        is_stuck: bool,
    ) -> ProbeScores | None:
        """Return the scores of the output that is furthest behind a linear model.

        Args:
            tasks: One for each output to probe.
            step: The current training step.
            explained_by_loss: The share of the targets' variance that the model
                explains according to the training loss, or 0 if that is unknown.
            initial_weights: The weights before training, if they were kept.
            is_stuck: Whether the training loss has hardly fallen.
        """
        results = [
            (self._score_inputs_and_output(task, step, explained_by_loss), task)
            for task in tasks
            if task.columns.size
        ]
        if not results:
            return None
        scores, task = max(results, key=lambda pair: _lag_behind_linear(pair[0]))
        is_behind = scores.is_behind(scores.inputs)
        if not (is_behind or scores.model.skill < _POOR_SKILL):
            return scores
        # Dropout and augmentation show only in training mode. A hard task needs none.
        training = is_behind or is_stuck or not scores.model.is_real
        return self._add_layer_scores(scores, task, initial_weights, training)

    def _reader(
        self, task: ProbeTask, reads_layers: bool, training: bool = False
    ) -> LayerReader:
        """Return the cached reader for a task's output and these options."""
        key = task.format, reads_layers, training
        if key not in self._readers:
            self._readers[key] = LayerReader(self._model, *key)
        return self._readers[key]

    def _score_inputs_and_output(
        self, task: ProbeTask, step: int, explained_by_loss: float
    ) -> ProbeScores:
        """Score the model's output, and a linear model on the inputs."""
        readings = self._reader(task, reads_layers=False)(task, len(task.batches))
        targets = task.targets(readings.mask)
        model = _score_output(targets, readings)
        if explained_by_loss > max(model.skill, FAR_BEHIND) and task.format.kind:
            # A stream may have moved on from the rows that were kept.
            model = dataclasses.replace(
                model, explained=explained_by_loss, certainty=math.inf
            )
        by_batch = [
            features.input_feature_sets(batch.x, positions)
            for batch, positions in zip(task.batches, task.positions, strict=True)
        ]
        inputs = [features.concatenate_batches(*x) for x in zip(*by_batch, strict=True)]
        ignored = None
        if task.format.kind in ("classes", "bit"):
            ignored = targets.ignored_classes(*readings.predictions)
        return ProbeScores(
            step=step,
            rows=sum(map(len, task.positions)),
            output=task.output.name if task.output else "",
            inputs=_best_probe(targets, inputs, _FAINT_IN_AN_INPUT) if inputs else None,
            model=model,
            ignored=ignored,
            padding=features.padding_share(task.batches[0].x),
            is_copy=task.is_copy,
        )

    def _add_layer_scores(
        self,
        scores: ProbeScores,
        task: ProbeTask,
        initial_weights: InitialWeights | None,
        training: bool,
    ) -> ProbeScores:
        """Probe each layer and, if the model is very poor, its untrained state too."""
        reader = self._reader(task, reads_layers=True, training=training)
        batch_count = max(_ROWS_FOR_LAYERS // len(task.positions[0]), 1)
        readings = reader(task, batch_count)
        targets = task.targets(readings.mask)
        # Statistics that lag may spoil the one mode, and dropout the other.
        in_this_mode = _score_output(targets, readings)
        model = max(scores.model, in_this_mode, key=lambda score: score.skill)
        stages = [
            LayerScore(
                name=layer.path or layer.name,
                role=role_of(layer),
                activation=activation_of(layer),
                width=width,
                is_constant=all(map(_is_constant, sets)),
                score=_best_probe(targets, sets),
                size=float(sets[-1].std(0, dtype="float64").mean()),
                has_penalty=id(layer) in reader.adding_losses,
            )
            for (layer, width), sets in zip(
                reader.layers_read, readings.layer_features, strict=True
            )
        ]
        del readings  # Free them before the next pass.
        is_very_poor = model.skill < _POOR_SKILL / 2
        if is_very_poor and initial_weights and (weights := initial_weights.read()):
            untrained = reader(task, batch_count, weights).layer_features
            stages = [
                dataclasses.replace(stage, first=_best_probe(targets, sets))
                for stage, sets in zip(stages, untrained, strict=True)
            ]
        return dataclasses.replace(scores, model=model, stages=stages)


def _score_output(targets: ProbeTargets, readings: Readings) -> Score:
    """Score the model's predictions, or a probe of an output that makes none."""
    if readings.predictions:
        return targets.score(*readings.predictions)
    return _best_probe(targets, readings.output_features)


def _best_probe(
    targets: ProbeTargets,
    feature_sets: list[np.ndarray],
    floor: float = _FAINT_IN_A_LAYER,
) -> Score:
    """Probe each feature set, and return the best score. `floor` is `probe`'s."""
    varying = [table[:, np.ptp(table, 0) > 0] for table in feature_sets]
    scores = [targets.probe(table, floor) for table in varying]
    return max(scores, key=lambda score: (score.skill, score.certainty))


def _is_constant(table: np.ndarray) -> bool:
    """Whether every feature varies too little for the next layer to use it."""
    return bool((table.std(0) <= _FAINT_IN_A_LAYER * np.abs(table.mean(0))).all())


def _lag_behind_linear(scores: ProbeScores) -> float:
    """Return how much more skill a linear model on the inputs has than the model."""
    return (scores.inputs.skill if scores.inputs else 0) - scores.model.skill
