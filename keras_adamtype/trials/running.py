"""Runs trials on a model, and leaves it as it was."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.snapshot import Snapshot
from keras_adamtype.inspection.sample import Batch
from keras_adamtype.trials import search
from keras_adamtype.trials.course import Shape, batch_order
from keras_adamtype.trials.scratch import Scratch

_PROBING_RATE = 1e-3
# A loss scale halves at each overflow, and takes no step until it has none.
_MOST_SKIPS = 20


class Runner:
    def __init__(
        self,
        model: Any,
        scratch: Scratch,
        batches: list[Batch],
        shape: Shape,
        tick: Callable[[], None],
    ) -> None:
        self._model, self._scratch, self._tick = model, scratch, tick
        self._batches, self._shape = batches, shape
        self._start = Snapshot([*model.variables, *ops.forward_state(model)])
        self._fresh = Snapshot(scratch.optimizer.variables)
        self.spent = 0

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        model = self._model
        others = Snapshot([*model.metrics_variables, *keras_private.global_seeds()])
        try:
            # JAX's step uses up the arrays it is given, which the optimizer may share.
            self._start.restore()
            with keras_private.training_with(model, self._scratch.optimizer):
                yield
        finally:
            self._start.restore()
            # The first step may have made more of them.
            model.reset_metrics()
            others.restore()

    def step_per_rate(self) -> float:
        """Return the first change of the kernels, over their size and the rate."""
        scratch, variables = self._scratch, self._model.trainable_variables
        scratch.set_rate(_PROBING_RATE)
        while not scratch.has_stepped and self.spent < _MOST_SKIPS:
            self._update(self.spent)
        before = self._start.values_of(variables)
        share = search.typical_step(before, map(ops.to_host, variables))
        if (scale := getattr(scratch.optimizer, "dynamic_scale", None)) is not None:
            settled = Snapshot([scale])
            self._fresh.restore()
            settled.restore()
            self._fresh = Snapshot(scratch.optimizer.variables)
        return share / _PROBING_RATE

    def losses(self, rate: float, updates: int) -> Iterator[float]:
        """Train from the start, one update for each loss that is taken."""
        self._start.restore()
        self._fresh.restore()
        order, last = batch_order(updates, self.distinct_updates)[0], None
        for place, share in zip(order, self._shape.squeezed(updates), strict=True):
            if share != last:
                self._scratch.set_rate(rate * (last := share))
            yield self._update(place)

    def untrained(self, updates: int) -> Iterator[float]:
        """Yield the first weights' losses on the batches that score such a trial."""
        self._start.restore()
        self._fresh.restore()
        self._scratch.set_rate(0.0)
        order, scored = batch_order(updates, self.distinct_updates)
        for place in order[-scored:]:
            yield self._update(place)

    @property
    def is_adaptive(self) -> bool:
        return self._scratch.is_adaptive

    @property
    def distinct_updates(self) -> int:
        return math.ceil(len(self._batches) / self._scratch.batches_per_update)

    def _update(self, place: int) -> float:
        period = self._scratch.batches_per_update
        places = range(place * period, (place + 1) * period)
        loss = np.mean(
            [self._step(self._batches[i % len(self._batches)]) for i in places]
        )
        self.spent += 1
        self._tick()
        # Each process must take the same turn next.
        own = np.array([loss if np.isfinite(loss) else np.inf], "float32")
        return float(
            ops.highest(own, keras_private.strategy(self._scratch.optimizer))[0]
        )

    def _step(self, batch: Batch) -> float:
        logs = self._model.train_on_batch(*batch, return_dict=True)
        for name in ("loss", "total_loss"):
            if name in logs:
                return float(np.mean(logs[name]))
        raise ValueError(
            "`find_learning_rate` compares losses, so `train_step` must return one "
            f"named `loss`. Received: {', '.join(logs)}"
        )
