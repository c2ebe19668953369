"""Chooses which learning rates to try, and the final rate from their losses.

The rates lie on a grid, half a decade apart: index k stands for 10^(k/2). A round of
short trials finds the best index, and a round of longer ones then compares its
neighbours. `suite/rates` judges the constants.
"""

import math
from dataclasses import dataclass

import numpy as np

from keras_adamtype.diagnosis.trials.runner import Trials, batch_order

_USUAL_BUDGET = 600
# The length of a trial in each round, as a share of the budget.
_TRIAL_SHARES = (1 / 30, 0.22)
# The search starts at the rate whose first update changes the kernels by this share,
# for an adaptive optimizer and for a plain one such as SGD.
_FIRST_ADAPTIVE_STEP = 0.1
_FIRST_PLAIN_STEP = 0.003
# Where it starts if the size of the first update could not be measured.
_DEFAULT_RATE = 1e-3
# The ends of the grid: 1e-12 and 1e3.
_LOWEST_INDEX = -24
_HIGHEST_INDEX = 6
# In grid steps: the choice is this far below the trials' best rate, and further for
# each tenfold of the real run over a trial. A rate that decays to zero wins some back.
_MARGIN = 0.3
_MARGIN_PER_DECADE = 0.4
_DECAY_CREDIT = 0.4
# Losses this near the best, as a share of it or of its gain, count towards the choice.
_SOFTNESS = 0.15
# Losses this near the best, in the same way, do not tell rates apart.
_TIED = 0.02
# A trial has blown up at this many times the untrained loss.
_BLOWN_UP = 1000.0
# Two losses are level if they differ by less than this share.
_LEVEL = 0.05
# A model has learnt something if its loss has fallen by this share.
_BETTER = 0.01
# A trial that goes through its batches more often is soon held back by overfitting.
_FEW_PASSES = 8
# A long trial is on a plateau unless it ends this share below the best short one.
_PLATEAU = 0.2


@dataclass(frozen=True)
class Trial:
    """One short training run.

    Attributes:
        learning_rate: Its rate, or the peak of its schedule.
        loss: The mean over its last batches, which it had not trained on. Infinite if
            it blew up.
        updates: Its length.
    """

    learning_rate: float
    loss: float
    updates: int


def usual_budget(run_length: int) -> int:
    """Return the number of updates to spend if the user gives no `budget`."""
    return max(_USUAL_BUDGET, run_length // 5)


@dataclass(frozen=True)
class Plan:
    """The lengths of a search's trials, from its budget and the real run's length."""

    budget: int
    run_length: int

    @property
    def lengths(self) -> list[int]:
        """The updates of one trial in each round, shortest first."""
        wanted = (max(round(share * self.budget), 4) for share in _TRIAL_SHARES)
        return sorted({max(min(n, self.run_length), 2) for n in wanted})

    @property
    def distinct_updates(self) -> int:
        """The number of updates' worth of batches that the search needs."""
        return self.lengths[-1]


@dataclass(frozen=True)
class SearchOutcome:
    """The chosen learning rate, and how well the trials learnt."""

    rate: float
    trials: list[Trial]
    best_loss: float
    gain: float  # over no training, on the same batches, as a share of that loss
    is_level: bool  # the longest trials did hardly better than the shortest

    @property
    def is_doubtful(self) -> bool:
        """Whether the trials learnt so little that the set-up should be checked."""
        return self.is_level or not self.gain > _BETTER

    def learns(self, baseline: float | None) -> bool:
        """Whether any rate learns, given a constant prediction's loss as `baseline`."""
        if baseline is not None and self.is_level:
            return self.gain > 0 and self.best_loss < baseline - _BETTER * abs(baseline)
        return self.gain > _BETTER


def search(trainer: Trials, plan: Plan, decay: float) -> SearchOutcome:
    """Run the rounds of trials, and choose the learning rate for the real run.

    Args:
        trainer: Runs the trials.
        plan: The budget, and the lengths of the trials and of the real run.
        decay: From 0 for a constant rate, to 1 for one that ends at zero.
    """
    index = _first_index(trainer)
    untrained = np.array([*trainer.untrained_losses(plan.lengths[0])])
    rounds = _run_rounds(trainer, plan, index, untrained)
    last = next((r for r in rounds[::-1] if math.isfinite(r.best_loss)), rounds[-1])
    decades = max(math.log10(plan.run_length / last.updates), 0)
    margin = max(_MARGIN + _MARGIN_PER_DECADE * decades - _DECAY_CREDIT * decay, 0)
    choice = last.centre() - margin
    if np.ptp(last.tied) > 1:
        # The trials ended on a plateau, which the highest of those rates leaves first.
        choice = max(last.tied)
    # Keep a grid step away from any rate that blew up.
    blown_up = [k for round_ in rounds for k in round_.blown_up]
    choice = min(choice, min(blown_up, default=math.inf) - 1)
    short_loss = rounds[0].best_loss
    with np.errstate(all="ignore"):
        before = untrained.mean()
        after = last.scored_losses[last.best][: len(untrained)].mean()
        gain = float((before - after) / abs(before))
    return SearchOutcome(
        float(f"{_rate_at(choice):.1e}"),
        [trial for round_ in rounds for trial in round_.trials()],
        last.best_loss,
        gain,
        is_level=not last.best_loss < short_loss - _LEVEL * abs(short_loss),
    )


def _first_index(trainer: Trials) -> int:
    """Return the grid index at which the first update has a usual size."""
    step = trainer.step_per_rate()
    wanted = _FIRST_ADAPTIVE_STEP if trainer.is_adaptive else _FIRST_PLAIN_STEP
    rate = wanted / step if step > 0 else _DEFAULT_RATE
    return int(np.clip(round(2 * math.log10(rate)), _LOWEST_INDEX, _HIGHEST_INDEX))


def _run_rounds(
    trainer: Trials, plan: Plan, index: int, untrained: np.ndarray
) -> list["_Round"]:
    """Run a round for each length of trial. Return the rounds that fitted the budget.

    The first starts at the grid's `index`, and the next from the first one's result.
    """
    rounds: list[_Round] = []
    longest = plan.lengths[-1]
    is_lower_bound = False
    may_memorize = longest > _FEW_PASSES * trainer.distinct_updates
    for updates in plan.lengths:
        # Leave room for three of the longest trials.
        reserved = 3 * longest if updates < longest else 0
        shorter = rounds[-1] if rounds and not may_memorize else None
        round_ = _Round(trainer, updates, untrained, shorter)
        round_.search(index, plan.budget - reserved, plan.budget, is_lower_bound)
        if round_.scored_losses:
            rounds.append(round_)
            # A trained model gains nothing in a short trial. That then shows only
            # which rates add noise, and not which would learn.
            is_lower_bound = round_.has_gained_nothing and not may_memorize
            index = round_.highest_harmless if is_lower_bound else round_.best
    return rounds


def _rate_at(index: float) -> float:
    """Return the learning rate at an index of the grid."""
    return float(10 ** (index / 2))


class _Round:
    """Trials of one length, at several indices of the grid.

    Args:
        trainer: Runs the trials.
        updates: The length of each trial.
        untrained: The losses of the initial weights.
        shorter: The previous round, which shows whether more updates help.

    Attributes:
        scored_losses: For each index tried, the losses of the trial's last updates.
    """

    def __init__(
        self,
        trainer: Trials,
        updates: int,
        untrained: np.ndarray,
        shorter: "_Round | None",
    ) -> None:
        self._trainer, self.updates, self._shorter = trainer, updates, shorter
        self._limit = _BLOWN_UP * max(np.abs(untrained).max(), 1e-3)
        self._untrained = float(untrained.mean())
        self.scored_losses: dict[int, np.ndarray] = {}

    def loss(self, index: int) -> float:
        """Return the mean loss with which the trial at `index` ended."""
        return float(self.scored_losses[index].mean())

    @property
    def best(self) -> int:
        """The index with the lowest loss."""
        return min(self.scored_losses, key=lambda index: (self.loss(index), index))

    @property
    def best_loss(self) -> float:
        return self.loss(self.best)

    @property
    def blown_up(self) -> list[int]:
        """The indices whose trials blew up."""
        return [index for index in self.scored_losses if math.isinf(self.loss(index))]

    @property
    def has_gained_nothing(self) -> bool:
        """Whether the best loss is level with that of the untrained model."""
        return abs(self._untrained - self.best_loss) < _LEVEL * abs(self._untrained)

    @property
    def highest_harmless(self) -> int:
        """The highest index whose loss is level with the best."""
        limit = self.best_loss + _LEVEL * abs(self.best_loss)
        return max(index for index in self.scored_losses if self.loss(index) <= limit)

    @property
    def tied(self) -> list[int]:
        """The best index, and any whose losses are too near to tell apart."""
        best = self.best_loss
        limit = best + _TIED * min(abs(best), self._untrained - best)
        return [k for k in self.scored_losses if self.loss(k) < limit or k == self.best]

    def trials(self) -> list[Trial]:
        return [
            Trial(float(f"{_rate_at(k):.2e}"), self.loss(k), self.updates)
            for k in self.scored_losses
        ]

    def search(self, start: int, allowance: int, budget: int, is_upward: bool) -> None:
        """Try indices until the best one has a worse neighbour on each side.

        Args:
            start: The first index to try.
            allowance: Stop before the search as a whole exceeds this many updates.
            budget: The limit instead, for as long as no trial has stayed finite.
            is_upward: Whether to try higher rates before lower ones.
        """
        index: int | None = start
        while index is not None:
            # Nothing else is worth trying before some rate has stayed finite.
            has_no_finite_loss = not self.scored_losses or math.isinf(self.best_loss)
            if self._trainer.spent + self.updates > (
                budget if has_no_finite_loss else allowance
            ):
                return
            self._run_trial(index)
            untried = (
                k for k in self._candidates(is_upward) if k not in self.scored_losses
            )
            index = next(
                (k for k in untried if _LOWEST_INDEX <= k <= _HIGHEST_INDEX), None
            )

    def _candidates(self, is_upward: bool) -> list[int]:
        """Return the indices that are worth a trial, the most promising first."""
        best = self.best
        if math.isinf(self.best_loss):
            return [best - 2]
        # Longer runs favour lower rates, unless a lower one has already done worse.
        if is_upward or min(self.scored_losses) < best:
            candidates = [best + 1, best - 1]
        else:
            candidates = [best - 1, best + 1]
        if len(self.tied) > 1:
            candidates.insert(0, max(self.tied) + 2)
        if self._may_leave_a_plateau(best + 2):
            candidates.insert(0, best + 2)
        return candidates

    def _may_leave_a_plateau(self, index: int) -> bool:
        """Whether more updates have hardly helped, and this higher rate might.

        Short trials that all end on a plateau are ranked by their noise, which favours
        a rate that is too low ever to leave it.
        """
        shorter = self._shorter
        if shorter is None or self.best < max(self.scored_losses):
            return False
        expected = shorter.best_loss - _PLATEAU * abs(shorter.best_loss)
        # On the batches that scored the shorter trials: others may just be easier.
        reached = self.scored_losses[self.best][
            : len(shorter.scored_losses[shorter.best])
        ].mean()
        is_stable = index < min(shorter.blown_up, default=math.inf)
        return is_stable and bool(reached > expected)

    def _run_trial(self, index: int) -> None:
        """Run the trial at `index` and record its losses: infinite if it blows up."""
        _, count = batch_order(self.updates, self._trainer.distinct_updates)
        losses = []
        for loss in self._trainer.losses(_rate_at(index), self.updates):
            if not loss < self._limit:
                self.scored_losses[index] = np.full(count, math.inf)
                return
            losses.append(loss)
        self.scored_losses[index] = np.array(losses[-count:])

    def centre(self) -> float:
        """Return the mean index, weighted by how near each loss is to the best."""
        best = self.best_loss
        if not best or math.isinf(best):
            return self.best
        spread = _SOFTNESS * min(abs(best), abs(self._untrained - best) or math.inf)
        weights = [math.exp((best - self.loss(k)) / spread) for k in self.scored_losses]
        return float(np.average([*self.scored_losses], weights=weights))
