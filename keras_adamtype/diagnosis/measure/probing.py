"""Decides when a run is worth probing. One whose loss is low never is."""

import functools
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
from keras_adamtype.diagnosis.measure.data import View
from keras_adamtype.diagnosis.measure.linear_probe import Task
from keras_adamtype.diagnosis.measure.outputs import Head
from keras_adamtype.diagnosis.measure.probe_layers import FirstWeights, LayerProber
from keras_adamtype.diagnosis.model import arrays

_CHANGED = 0.1  # of the baseline
_FEWEST_PROBED_ROWS, _ENOUGH_ROWS, _MOST_OUTPUTS = 48, 384, 3


@dataclass
class ProbeCache:
    """One for all `fit`s of a model, so that a loop of them probes ever more seldom."""

    prober: LayerProber | None = None
    signal: ProbeScores | None = None
    step: int = 0  # of the last try
    loss_left: float = 0.0


class ProbeSchedule:
    def __init__(self, model: Any, cache: ProbeCache) -> None:
        self._cache, self._first = cache, None
        # Each process has other rows, and a pass that one made alone could hang.
        self._is_alone = not ops.has_peers(keras_private.strategy(model.optimizer))
        if not cache.prober or not int(ops.to_host(model.optimizer.iterations)):
            cache.prober = cache.prober or LayerProber(model)
            cache.signal, cache.step, cache.loss_left = None, 0, 0.0
            self._first = FirstWeights(model) if self._is_alone else None

    def measure_if_due(
        self, training: Training, view: View, heads: list[Head], outputs: Any
    ) -> ProbeScores | None:
        """Return the latest measurement, unless the run has left it behind."""
        cache = self._cache
        if training.step < cache.step:
            cache.signal, cache.step = None, 0
        has_changed = abs(training.loss_left - cache.loss_left) > _CHANGED
        if has_changed:
            cache.signal = None
        if self._is_alone and cache.prober and self._is_due(training, has_changed):
            cache.signal, cache.step = None, training.step
            cache.loss_left = training.loss_left
            least = 1 - training.loss_left if _is_plain(training) else 0
            tasks = _tasks(training, _affordable(training, view), heads, outputs)
            is_stuck = training.loss_left > HARDLY_BETTER
            cache.signal = cache.prober.measure(
                tasks, training.step, least, self._first, is_stuck
            )
        return cache.signal

    def close(self) -> None:
        if self._first:
            self._first.close()

    def _is_due(self, training: Training, has_changed: bool) -> bool:
        done, last = training.count, self._cache.step
        if done < SHORTEST_RUN or training.step == last:
            return False
        if not training.is_over:
            is_judged = training.has_had_time and not training.is_warming_up
            is_first = last <= training.start
            return is_first and is_judged and training.is_near_baseline
        is_later = done >= 2 * (last - training.start)
        is_new = is_later or has_changed or not training.is_continued
        return is_new and _leaves_doubt(training)


def _is_plain(training: Training) -> bool:
    """Whether the loss says how well the output matches the targets."""
    outputs, order = training.setup.outputs, training.setup.order
    if not (training.baseline and len(outputs) == 1 and outputs[0].task):
        return False
    # Sorted batches flatter the loss, and the baseline leaves outliers out.
    return not order.is_sorted and not outputs[0].targets.outliers


def _leaves_doubt(training: Training) -> bool:
    if training.setup.has_own_step:
        # Its model may get other data than the rows that pass.
        return training.loss_left > HARDLY_BETTER
    is_good = _is_plain(training) and training.loss_left < FAR_BEHIND
    return not is_good or training.has_not_generalized


def _affordable(training: Training, view: View) -> list[Any]:
    """A short run gets fewer rows, so that probing stays a small part of it."""
    batches, done = view.for_probes(), training.count
    enough = np.cumsum([arrays.length(each.x) for each in batches]) >= _ENOUGH_ROWS
    return batches[: max(done // 2, int(np.sum(~enough)) + 1)]


def _tasks(
    training: Training, batches: list[Any], heads: list[Head], outputs: Any
) -> list[Task]:
    if sum(arrays.length(each.x) for each in batches) < _FEWEST_PROBED_ROWS:
        return []
    task, each = functools.partial(Task, batches), keras.tree.flatten(outputs)
    if not heads:
        is_single = len(each) == len(arrays.leaves(batches[0].y)) == 1
        shape = tuple(each[0].shape[1:])
        return [task(_only, 0, shape, None)] if is_single else []
    pairs = [*zip(heads, training.setup.outputs, strict=False)][:_MOST_OUTPUTS]
    return [task(h.pick, h.position, h.shape, output) for h, output in pairs]


def _only(given: Any) -> Any:
    return keras.tree.flatten(given)[0]
