"""Empties an optimizer's trace into its evidence, and keeps the findings current."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_adamtype.diagnosis.evidence import Evidence, Task
from keras_adamtype.diagnosis.findings import examine
from keras_adamtype.monitor.describing import describe_setup
from keras_adamtype.monitor.skips import Skips
from keras_adamtype.monitor.watches import Watch
from keras_adamtype.records.updates import Updates


class Examiner:
    def __init__(self, watch: Watch, skips: Skips) -> None:
        self._watch, self.skips = watch, skips
        self.task = Task()
        # From a custom loop, and still on the device.
        self.losses: list[Any] = []

    def collect(self, step: int) -> int:
        """Examine the updates up to `step`, and return how many there were."""
        watch = self._watch
        if not (updates := watch.trace.take(step)):
            return 0
        if self.losses:
            updates = self._with_losses(updates)
        setup = describe_setup(watch, self.skips.is_loss_scaled)
        if watch.evidence is None or watch.evidence.end > updates.start:
            # A checkpoint was loaded, and what came after it has not happened.
            watch.evidence = Evidence(setup, self.task, updates.start)
            watch.findings = [f for f in watch.findings if f.step <= updates.start]
        watch.evidence.setup, watch.evidence.task = setup, self.task
        watch.evidence.add(updates)
        for tally in watch.tallies:
            tally.add(updates)
        watch.findings = examine(watch.evidence, watch.findings)
        return len(updates)

    def _with_losses(self, updates: Updates) -> Updates:
        losses = np.array(
            [np.mean(keras.ops.convert_to_numpy(x)) for x in self.losses], "float64"
        )
        self.losses = []
        losses[np.isnan(losses)] = np.inf
        # A call of `step` may stand for several updates, or for part of one.
        last = np.ceil(np.arange(1, len(updates) + 1) * len(losses) / len(updates))
        return dataclasses.replace(updates, loss=losses[last.astype(int) - 1])
