"""Decides when a run is worth probing. One whose loss is low never is."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.diagnosis.facts.probes import FAR_BEHIND, ProbeScores
from keras_adamtype.diagnosis.facts.training import (
    HARDLY_BETTER,
    SHORTEST_RUN,
    Training,
)
from keras_adamtype.diagnosis.measure.data import DataSample
from keras_adamtype.diagnosis.measure.initial_weights import InitialWeights
from keras_adamtype.diagnosis.measure.outputs import Head
from keras_adamtype.diagnosis.measure.probe_layers import LayerProber
from keras_adamtype.diagnosis.measure.probe_task import ProbeTask
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch

# Scores are stale once the loss has moved by this share of the baseline.
_STALE_AFTER = 0.1
_FEWEST_ROWS = 48
_ROWS_OF_A_SHORT_RUN = 384
_MOST_OUTPUTS = 3


@dataclass
class ProbeCache:
    """Shared by all `fit`s of a model, so that a loop of them seldom probes."""

    prober: LayerProber | None = None
    scores: ProbeScores | None = None
    # The training step, and `Training.loss_left`, at the last attempt.
    step: int = 0
    loss_left: float = 0.0


class ProbeSchedule:
    """Probes a model during one `fit`, when the course of its loss leaves doubt."""

    def __init__(self, model: keras.Model, cache: ProbeCache) -> None:
        self._cache = cache
        self._initial_weights: InitialWeights | None = None
        # Each process has other rows, and a pass that one made alone could hang.
        strategy = keras_private.strategy(model.optimizer)
        self._is_single_process = not ops.has_peers(strategy)
        if not cache.prober or int(ops.to_host(model.optimizer.iterations)) == 0:
            cache.prober = cache.prober or LayerProber(model)
            cache.scores = None
            cache.step = 0
            cache.loss_left = 0.0
            if self._is_single_process:
                self._initial_weights = InitialWeights(model)

    def measure_if_due(
        self, training: Training, sample: DataSample, heads: list[Head], outputs: Any
    ) -> ProbeScores | None:
        """Probe the model if it is time. Return the latest scores, unless stale.

        `outputs` are the model's symbolic outputs, which serve if there are no `heads`.
        """
        cache = self._cache
        if training.step < cache.step:
            # The run has gone back to an earlier step.
            cache.scores = None
            cache.step = 0
        has_loss_moved = abs(training.loss_left - cache.loss_left) > _STALE_AFTER
        if has_loss_moved:
            cache.scores = None
        prober = cache.prober if self._is_single_process else None
        if prober and self._is_due(training, has_loss_moved):
            # Note the attempt first, so that one that fails is not repeated at once.
            cache.scores = None
            cache.step = training.step
            cache.loss_left = training.loss_left
            explained = 1 - training.loss_left if _loss_shows_fit(training) else 0
            batches = _affordable_batches(training, sample)
            tasks = _make_tasks(training, batches, heads, outputs)
            is_stuck = training.loss_left > HARDLY_BETTER
            cache.scores = prober.measure(
                tasks, training.step, explained, self._initial_weights, is_stuck
            )
        return cache.scores

    def close(self) -> None:
        """Release the saved initial weights."""
        if self._initial_weights:
            self._initial_weights.close()

    def _is_due(self, training: Training, has_loss_moved: bool) -> bool:
        """Whether to probe now: once while a run is stuck, and at a doubtful end."""
        last_step = self._cache.step
        if training.count < SHORTEST_RUN or training.step == last_step:
            return False
        if not training.is_over:
            can_be_judged = training.has_had_time and not training.is_warming_up
            is_first = last_step <= training.start
            return is_first and can_be_judged and training.is_near_baseline
        has_doubled = training.count >= 2 * (last_step - training.start)
        has_news = has_doubled or has_loss_moved or not training.is_continued
        return has_news and _leaves_doubt(training)


def _loss_shows_fit(training: Training) -> bool:
    """Whether the training loss says how well the output matches the targets."""
    outputs = training.setup.outputs
    if not (training.baseline and len(outputs) == 1 and outputs[0].task):
        return False
    # Sorted batches flatter the loss, and the baseline leaves outliers out.
    return not training.setup.order.is_sorted and not outputs[0].targets.outliers


def _leaves_doubt(training: Training) -> bool:
    """Whether the losses of a finished run fail to show that the model is good."""
    if training.setup.has_own_step:
        # Its model may get other data than the rows that pass.
        return training.loss_left > HARDLY_BETTER
    is_good = _loss_shows_fit(training) and training.loss_left < FAR_BEHIND
    return not is_good or training.has_not_generalized


def _affordable_batches(training: Training, sample: DataSample) -> list[Batch]:
    """Return the batches to probe on: few enough to be a small part of a short run."""
    batches = sample.batches_for_probes()
    rows_so_far = np.cumsum([arrays.length(batch.x) for batch in batches])
    fewest = int(np.sum(rows_so_far < _ROWS_OF_A_SHORT_RUN)) + 1
    return batches[: max(training.count // 2, fewest)]


def _make_tasks(
    training: Training, batches: list[Batch], heads: list[Head], outputs: Any
) -> list[ProbeTask]:
    """Return a task for each of the first heads, or for a model's only output."""
    if sum(arrays.length(batch.x) for batch in batches) < _FEWEST_ROWS:
        return []
    if heads:
        pairs = list(zip(heads, training.setup.outputs, strict=False))[:_MOST_OUTPUTS]
        return [
            ProbeTask(batches, head.pick, head.position, head.shape, output)
            for head, output in pairs
        ]
    flat_outputs = keras.tree.flatten(outputs)
    if not len(flat_outputs) == len(arrays.leaves(batches[0].y)) == 1:
        return []
    return [ProbeTask(batches, _first_leaf, 0, tuple(flat_outputs[0].shape[1:]), None)]


def _first_leaf(structure: Any) -> Any:
    return keras.tree.flatten(structure)[0]
