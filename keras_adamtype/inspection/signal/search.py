"""`Search`: probes a run when it is worth it. One whose loss is low never is."""

import functools
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.checks import signal, stalls
from keras_adamtype.facts.signal import FAR_BEHIND, Signal
from keras_adamtype.facts.training import Training
from keras_adamtype.inspection.heads import Head
from keras_adamtype.inspection.signal.first_weights import FirstWeights
from keras_adamtype.inspection.signal.measuring import Prober
from keras_adamtype.inspection.signal.task import Task
from keras_adamtype.inspection.sources import View
from keras_adamtype.model import arrays

_CHANGED = 0.1  # of the baseline
_SORTED = 0.5
_FEWEST_ROWS, _ENOUGH_ROWS, _MOST_OUTPUTS = 48, 384, 3


@dataclass
class Memory:
    """One for all `fit`s of a model, so that a loop of them probes ever more seldom."""

    prober: Prober | None = None
    signal: Signal | None = None
    step: int = 0  # of the last try
    loss_left: float = 0.0


class Search:
    def __init__(self, model: Any, memory: Memory) -> None:
        self._memory, self._first = memory, None
        # Each process has other rows, and a pass that one made alone could hang.
        self._is_alone = not ops.has_peers(keras_private.strategy(model.optimizer))
        if not memory.prober or not int(ops.to_host(model.optimizer.iterations)):
            memory.prober = memory.prober or Prober(model)
            memory.signal, memory.step, memory.loss_left = None, 0, 0.0
            self._first = FirstWeights(model) if self._is_alone else None

    def follow(
        self, training: Training, view: View, heads: list[Head], outputs: Any
    ) -> Signal | None:
        """Return the latest measurement, unless the run has left it behind."""
        memory = self._memory
        if training.step < memory.step:
            memory.signal, memory.step = None, 0
        has_changed = abs(training.loss_left - memory.loss_left) > _CHANGED
        if has_changed:
            memory.signal = None
        if self._is_alone and memory.prober and self._is_due(training, has_changed):
            memory.signal, memory.step = None, training.step
            memory.loss_left = training.loss_left
            least = 1 - training.loss_left if _is_plain(training) else 0
            tasks = _tasks(training, _affordable(training, view), heads, outputs)
            is_stuck = training.loss_left > stalls.HARDLY_BETTER
            memory.signal = memory.prober.measure(
                tasks, training.step, least, self._first, is_stuck
            )
        return memory.signal

    def close(self) -> None:
        if self._first:
            self._first.close()

    def _is_due(self, training: Training, has_changed: bool) -> bool:
        done, last = training.step - training.start, self._memory.step
        if done < signal.FEWEST_UPDATES or training.step == last:
            return False
        if not training.is_over:
            is_judged = training.has_had_time and not training.is_warming_up
            is_first = last <= training.start
            return is_first and is_judged and signal.is_near_baseline(training)
        is_later = done >= 2 * (last - training.start)
        is_new = is_later or has_changed or not training.is_continued
        return is_new and _leaves_doubt(training)


def _is_plain(training: Training) -> bool:
    """Whether the loss says how well the output matches the targets."""
    outputs, order = training.setup.outputs, training.setup.order
    if not (training.baseline and len(outputs) == 1 and outputs[0].task):
        return False
    # Sorted batches flatter the loss, and the baseline leaves outliers out.
    return order.sortedness < _SORTED and not outputs[0].targets.outliers


def _leaves_doubt(training: Training) -> bool:
    if training.setup.has_own_step:
        # Its model may get other data than the rows that pass.
        return training.loss_left > stalls.HARDLY_BETTER
    is_good = _is_plain(training) and training.loss_left < FAR_BEHIND
    return not is_good or signal.has_not_generalized(training)


def _affordable(training: Training, view: View) -> list[Any]:
    """A short run gets fewer rows, so that probing stays a small part of it."""
    batches, done = view.for_probes(), training.step - training.start
    enough = np.cumsum([arrays.length(each.x) for each in batches]) >= _ENOUGH_ROWS
    return batches[: max(done // 2, int(np.sum(~enough)) + 1)]


def _tasks(
    training: Training, batches: list[Any], heads: list[Head], outputs: Any
) -> list[Task]:
    if sum(arrays.length(each.x) for each in batches) < _FEWEST_ROWS:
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
