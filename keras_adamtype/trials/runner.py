"""Runs each trial from the same start, with a copy of the user's optimizer."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import inner_optimizers
from keras_adamtype.backend.parts import is_kernel
from keras_adamtype.model import state
from keras_adamtype.model.passes import TrainStep
from keras_adamtype.model.state import Snapshot
from keras_adamtype.optimizers.schedules import Shape, shape_of
from keras_adamtype.optimizers.stock import is_adaptive
from keras_adamtype.trials import search
from keras_adamtype.trials.search import batch_order

_PROBING_RATE = 1e-3
# A loss scale halves at each overflow, and takes no step until it has none.
_MOST_SKIPS = 20


class TrialOptimizer:
    """Make it in the scope of the model's strategy."""

    def __init__(self, optimizer: Any, variables: list[Any]) -> None:
        self._copies: dict[Any, Any] = {}
        self.optimizer = self._copy(optimizer, variables)
        self.optimizer.build(variables)
        self._shares = dict.fromkeys(self._copies.values(), 1.0)

    def _copy(self, optimizer: Any, variables: list[Any]) -> Any:
        if hasattr(optimizer, "inner_optimizer"):
            return keras.optimizers.LossScaleOptimizer(
                self._copy(optimizer.inner_optimizer, variables),
                optimizer.initial_scale,
                optimizer.dynamic_growth_steps,
            )
        if inner_optimizers(optimizer) != [optimizer]:
            choose = keras_private.optimizer_chooser(optimizer)
            chosen = {id(v): self._copy(choose(v), variables) for v in variables}
            return type(optimizer)(lambda v: chosen[id(v)], optimizer.loss_scale_factor)
        if optimizer not in self._copies:
            self._copies[optimizer] = keras_private.copy_with_a_fixed_rate(optimizer)
        return self._copies[optimizer]

    @property
    def batches_per_update(self) -> int:
        return max(each.gradient_accumulation_steps or 1 for each in self._copies)

    @property
    def has_stepped(self) -> bool:
        return any(int(ops.to_host(each.iterations)) for each in self._shares)

    @property
    def is_adaptive(self) -> bool:
        return any(map(is_adaptive, self._copies))

    @property
    def decays_by_itself(self) -> bool:
        return all(getattr(each, "sqrt_decay", False) for each in self._copies)

    def follow(self, updates: int) -> Shape:
        """Return the shape of the highest rate. Any others keep their share of it."""
        shapes = {copy: shape_of(own, updates) for own, copy in self._copies.items()}
        top = max(shapes.values(), key=lambda each: each.peak)
        if top.peak:
            self._shares = {copy: each.peak / top.peak for copy, each in shapes.items()}
        return top

    def set_rate(self, rate: float) -> None:
        for copy, share in self._shares.items():
            copy.learning_rate = rate * share


class Trials:
    def __init__(
        self,
        model: Any,
        scratch: TrialOptimizer,
        step: TrainStep,
        batches: list[Any],
        shape: Shape,
        reseed: Callable[[], None],
        tick: Callable[[], None],
    ) -> None:
        self._model, self._scratch, self._tick = model, scratch, tick
        self._step, self._batches, self._shape = step, batches, shape
        self._start = Snapshot(state.of_a_step(model, []))
        self._reseed = reseed
        self._fresh = Snapshot(scratch.optimizer.variables)
        self.spent = 0

    def step_per_rate(self) -> float:
        """Return the first change of the kernels, over their size and the rate."""
        scratch, variables = self._scratch, self._model.trainable_variables
        scratch.set_rate(_PROBING_RATE)
        while not scratch.has_stepped and self.spent < _MOST_SKIPS:
            self._update(self.spent)
        start = self._start.by_id()
        before = [start[id(v)] for v in variables]
        after, kernels = map(ops.to_host, variables), map(is_kernel, variables)
        share = search.typical_step(zip(before, after, kernels, strict=True))
        if (scale := getattr(scratch.optimizer, "dynamic_scale", None)) is not None:
            settled = Snapshot([scale])
            self._fresh.restore()
            settled.restore()
            self._fresh = Snapshot(scratch.optimizer.variables)
        return share / _PROBING_RATE

    def losses(self, rate: float, updates: int) -> Iterator[float]:
        """Train from the start, one update for each loss that is taken."""
        self._start_again()
        order, last = batch_order(updates, self.distinct_updates)[0], None
        for place, share in zip(order, self._shape.squeezed(updates), strict=True):
            if share != last:
                self._scratch.set_rate(rate * (last := share))
            yield self._update(place)

    def untrained(self, updates: int) -> Iterator[float]:
        """Yield the first weights' losses on the batches that score such a trial."""
        self._start_again()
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

    def _start_again(self) -> None:
        self._start.restore()
        self._fresh.restore()
        self._reseed()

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
            ops.all_reduce_max(own, keras_private.strategy(self._scratch.optimizer))[0]
        )
