"""Runs each trial from the same start, on a copy of the model and its optimizer."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_adamtype import ensure
from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import inner_optimizers
from keras_adamtype.backend.parts import is_kernel
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.active import model_ops
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.batches import Batches
from keras_adamtype.diagnosis.model.copies import ModelCopy
from keras_adamtype.diagnosis.model.passes import train_step_of
from keras_adamtype.diagnosis.model.state import Snapshot
from keras_adamtype.optimizers import warm_up
from keras_adamtype.optimizers.schedules import Shape, shape_of
from keras_adamtype.optimizers.stock import is_adaptive

LEAST_BUDGET = 60
# A trial is scored on this share of its updates, the last ones.
_SCORED = 0.25
_PROBING_RATE = 1e-3
# A loss scale halves at each overflow, and takes no step until it has none.
_MOST_SKIPS = 20
# The updates of a run, or of an epoch, whose length is not told.
_ASSUMED_LENGTH = 1000
_MOST_BYTES, _FEWEST_BATCHES = 2**30, 4


class TrialOptimizer:
    """Make it in the scope of the model's strategy."""

    def __init__(self, optimizer: Any, variables: list[Any]) -> None:
        self._copies: dict[Any, Any] = {}
        self.optimizer = self._copy(optimizer, variables)
        self.optimizer.build(variables)
        self._shares = dict.fromkeys(self._copies.values(), 1.0)

    def _copy(self, optimizer: Any, variables: list[Any]) -> Any:
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return keras.optimizers.LossScaleOptimizer(
                self._copy(optimizer.inner_optimizer, variables),
                optimizer.initial_scale,
                optimizer.dynamic_growth_steps,
            )
        if inner_optimizers(optimizer) != [optimizer]:
            choose = model_private.optimizer_chooser(optimizer)
            chosen = {id(v): self._copy(choose(v), variables) for v in variables}
            return type(optimizer)(lambda v: chosen[id(v)], optimizer.loss_scale_factor)
        if optimizer not in self._copies:
            self._copies[optimizer] = model_private.copy_with_a_fixed_rate(optimizer)
            warm_up.switch_off(self._copies[optimizer])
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

    def warm_up_of(self, updates: int) -> Shape:
        return warm_up.shape_of([*self._copies], updates)

    def set_rate(self, rate: float) -> None:
        for copy, share in self._shares.items():
            copy.learning_rate = rate * share


class Experiment:
    """What all the trials of one call share: the real run's length, and a budget.

    Attributes:
        model: A `StandIn`'s, of which each series of trials gets a copy.
        length: The updates of the real run.
        period: The batches of one update.
        spent: The updates that trials have taken so far.
    """

    def __init__(self, model: Any, data: Batches, loss: str | None) -> None:
        self.model, self.data, self.loss = model, data, loss
        self.optimizers = inner = inner_optimizers(model.optimizer)
        periods = (each.gradient_accumulation_steps or 1 for each in inner)
        self.period, self.spent = max(periods, default=1), 0
        self.length = math.ceil(self._batches_of_the_run() / self.period)

    def _batches_of_the_run(self) -> int:
        assumed, per_epoch = _ASSUMED_LENGTH * self.period, self.data.per_epoch
        if epochs := self.data.arguments.get("epochs"):
            left = max(epochs - self.data.arguments.get("initial_epoch", 0), 1)
            return int(left * (per_epoch or assumed))
        # Keras' own schedules state their length.
        stated = [
            int(getattr(x, "decay_steps", 0) + getattr(x, "warmup_steps", 0))
            for x in map(keras_private.learning_rate_source, self.optimizers)
        ]
        return max(stated, default=0) or max(per_epoch or 0, assumed)

    def read(self, updates: int) -> list[Any]:
        """Return the batches of so many updates at most, and build the model."""
        batches = self.data.read(updates * self.period, _MOST_BYTES, _FEWEST_BATCHES)
        if arrays.size_in_bytes(batches[-1]) < arrays.size_in_bytes(batches[0]):
            # A short last batch would compile the step again.
            batches = batches[:-1]
        model_ops.build_step(self.model, arrays.as_tensors(batches[0]))
        return batches

    @contextlib.contextmanager
    def showing_progress(self, budget: int) -> Iterator[None]:
        verbose = self.data.arguments.get("verbose", "auto")
        self.verbose = 1 if verbose == "auto" else int(verbose)
        self._bar = keras.utils.Progbar(
            budget, verbose=self.verbose, unit_name="update"
        )
        yield
        self._bar.target = self.spent
        if self.spent:
            self._bar.update(self.spent, finalize=True)

    def count_an_update(self) -> None:
        self.spent += 1
        self._bar.update(self.spent, finalize=False)

    @contextlib.contextmanager
    def trials(
        self,
        batches: Sequence[Any],
        change: Callable[[ModelCopy], None] | None = None,
    ) -> Iterator["Trials"]:
        """Yield trials on a new copy of the model, to which `change` is made first."""
        with self.training_a_copy(change) as (copy, scratch, reseed):
            yield Trials(self, copy, scratch, batches, reseed)

    @contextlib.contextmanager
    def training_a_copy(
        self, change: Callable[[ModelCopy], None] | None = None
    ) -> Iterator[tuple[ModelCopy, TrialOptimizer, Callable[[], None]]]:
        """Yield a copy, an optimizer for it, and what rewinds its random draws."""
        copy = ModelCopy.with_own_variables(self.model, may_unfreeze=bool(change))
        if change:
            change(copy)
        model = copy.model
        if not model.trainable_variables:
            raise ValueError("The model has no trainable weights, so no rate matters.")
        with (
            copy.training() as reseed,
            # Rates that are far too high are tried on purpose.
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ):
            with keras_private.strategy_scope(model.optimizer):
                scratch = TrialOptimizer(model.optimizer, model.trainable_variables)
            yield copy, scratch, reseed


def checked_budget(budget: int | None) -> int | None:
    return budget if budget is None else ensure.integer("budget", budget, LEAST_BUDGET)


class Trials:
    """Each one's rate follows `shape`, which is the real run's unless it is set."""

    def __init__(
        self,
        experiment: Experiment,
        copy: ModelCopy,
        scratch: TrialOptimizer,
        batches: Sequence[Any],
        reseed: Callable[[], None],
    ) -> None:
        self._experiment, self.model = experiment, copy.model
        self._scratch, self._batches = scratch, batches
        self._step = train_step_of(copy, scratch.optimizer, experiment.loss)
        self._start = Snapshot(copy.changing_variables)
        self._fresh, self._reseed = Snapshot(scratch.optimizer.variables), reseed
        self.shape = scratch.follow(experiment.length)
        self._warm_up = scratch.warm_up_of(experiment.length)

    @property
    def spent(self) -> int:
        return self._experiment.spent

    @property
    def decay(self) -> float:
        return max(self.shape.decay, self._scratch.decays_by_itself)

    def step_per_rate(self) -> float:
        """Return the first change of the kernels, over their size and the rate."""
        scratch, variables = self._scratch, self.model.trainable_variables
        scratch.set_rate(_PROBING_RATE)
        while not scratch.has_stepped and self.spent < _MOST_SKIPS:
            self._update(self.spent)
        start = self._start.by_id()
        before = [start[id(v)] for v in variables]
        after, kernels = map(ops.to_host, variables), map(is_kernel, variables)
        share = _typical_step(zip(before, after, kernels, strict=True))
        if (scale := getattr(scratch.optimizer, "dynamic_scale", None)) is not None:
            settled = Snapshot([scale])
            self._fresh.restore()
            settled.restore()
            self._fresh = Snapshot(scratch.optimizer.variables)
        return share / _PROBING_RATE

    def losses(self, rate: float, updates: int, shift: int = 0) -> Iterator[float]:
        """Train from the start, one update for each loss. `shift` skips batches."""
        self._start_again()
        order, last = batch_order(updates, self.distinct_updates)[0], None
        warming = self._warm_up.peak * self._warm_up.squeezed(updates)
        shares = warming * self.shape.squeezed(updates)
        for place, share in zip(order, shares, strict=True):
            if share != last:
                self._scratch.set_rate(rate * (last := share))
            yield self._update(place + shift)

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
        self._experiment.count_an_update()
        # Each process must take the same turn next.
        own = np.array([loss if np.isfinite(loss) else np.inf], "float32")
        return float(
            ops.all_reduce_max(own, keras_private.strategy(self._scratch.optimizer))[0]
        )


def batch_order(updates: int, batches: int) -> tuple[np.ndarray, int]:
    """Return the batch of each update, and how many at the end are scored.

    Those are new to the trial however few the batches are, so memorizing earns nothing.
    """
    scored = max(int(_SCORED * min(updates, batches)), 1)
    held = int(np.ceil(_SCORED * batches)) if batches > 1 else 0
    before = held + np.arange(updates - scored) % (batches - held)
    return np.concatenate([before, np.arange(scored)]), scored


def _typical_step(changes: Iterable[tuple[np.ndarray, np.ndarray, bool]]) -> float:
    """Return the median change over the size, of the kernels that moved; or NaN."""
    shares: dict[bool, list[float]] = {True: [], False: []}
    for old, new, is_matrix in changes:
        old, new = old.astype("float32"), new.astype("float32")
        with np.errstate(all="ignore"):
            share = float(np.linalg.norm(new - old) / np.linalg.norm(old))
        if 0 < share < math.inf:
            shares[bool(is_matrix and np.ptp(old))].append(share)
    return float(np.median(shares[True] or shares[False] or [math.nan]))
