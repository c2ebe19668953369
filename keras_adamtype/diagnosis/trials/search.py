"""Which rates to try, and what follows from their losses.

The rates are a grid, half a decade apart. Short trials find the best index on it,
and longer ones then compare its neighbours. `suite/rates` judges the constants.
"""

import math
from dataclasses import dataclass

import numpy as np

from keras_adamtype.diagnosis.trials.runner import Trials, batch_order

_USUAL_BUDGET = 600
# The length of a trial in each round, as a share of the budget.
_ROUNDS = (1 / 30, 0.22)
# The search starts where the first update changes the kernels by this share.
_FIRST_ADAPTIVE_STEP, _FIRST_PLAIN_STEP = 0.1, 0.003
_DEFAULT_RATE, _LOWEST_INDEX, _HIGHEST_INDEX = 1e-3, -24, 6
# In grid steps: the choice is this far below the trials' best, and so much further for
# each tenfold of the real run over a trial. A rate that decays to zero wins some back.
_MARGIN, _PER_DECADE, _DECAY_CREDIT = 0.3, 0.4, 0.4
# Losses this near the best, as a share of it or of its gain, count towards the choice.
_SOFTNESS = 0.15
_BLOWN_UP = 1000.0  # times the first loss
_LEVEL, _BETTER = 0.05, 0.01
# Losses this near the best, in the same way, do not tell rates apart.
_TIED = 0.02
# A trial that goes through its batches more often is soon held back by overfitting.
_FEW_PASSES = 8
# A long trial is on a plateau unless it ends this share below the best short one.
_PLATEAU = 0.2


@dataclass(frozen=True)
class Trial:
    """`loss` is the mean over its last batches, which were new to it; or infinity."""

    learning_rate: float
    loss: float
    updates: int


def usual_budget(run_length: int) -> int:
    return max(_USUAL_BUDGET, run_length // 5)


@dataclass(frozen=True)
class Plan:
    budget: int
    run_length: int

    @property
    def lengths(self) -> list[int]:
        wanted = (max(round(share * self.budget), 4) for share in _ROUNDS)
        return sorted({max(min(n, self.run_length), 2) for n in wanted})

    @property
    def distinct_updates(self) -> int:
        return self.lengths[-1]


@dataclass(frozen=True)
class SearchOutcome:
    rate: float
    trials: list[Trial]
    best_loss: float
    gain: float  # over no training, on the same batches, as a share of that loss
    is_level: bool  # the longest trials did hardly better than the shortest

    @property
    def is_doubtful(self) -> bool:
        return self.is_level or not self.gain > _BETTER

    def learns(self, baseline: float | None) -> bool:
        """`baseline` is the loss of a constant prediction."""
        if baseline is not None and self.is_level:
            return self.gain > 0 and self.best_loss < baseline - _BETTER * abs(baseline)
        return self.gain > _BETTER


def search(trainer: Trials, plan: Plan, decay: float) -> SearchOutcome:
    """`decay` is from 0 for a constant rate, to 1 for one that ends at zero."""
    step = trainer.step_per_rate()
    wanted = _FIRST_ADAPTIVE_STEP if trainer.is_adaptive else _FIRST_PLAIN_STEP
    rate = wanted / step if step > 0 else _DEFAULT_RATE
    index = int(np.clip(round(2 * math.log10(rate)), _LOWEST_INDEX, _HIGHEST_INDEX))
    untrained = np.array([*trainer.untrained(plan.lengths[0])])
    rounds: list[_Round] = []
    is_lower_bound = False
    may_memorize = plan.lengths[-1] > _FEW_PASSES * trainer.distinct_updates
    for updates in plan.lengths:
        # The longest trials need room for three.
        kept = 3 * plan.lengths[-1] * (updates < plan.lengths[-1])
        shorter = rounds[-1] if rounds and not may_memorize else None
        each = _Round(trainer, updates, untrained, shorter)
        each.search(index, plan.budget - kept, plan.budget, is_lower_bound)
        if each.scored:
            rounds.append(each)
            # A trained model gains nothing in a short trial. That then shows only
            # which rates add noise, and not which would learn.
            is_lower_bound = each.has_gained_nothing and not may_memorize
            index = each.highest_harmless if is_lower_bound else each.best
    last = next((r for r in rounds[::-1] if math.isfinite(r.best_loss)), rounds[-1])
    decades = max(math.log10(plan.run_length / last.updates), 0)
    choice = last.centre() - max(
        _MARGIN + _PER_DECADE * decades - _DECAY_CREDIT * decay, 0
    )
    if np.ptp(last.tied) > 1:
        # The trials ended on a plateau, which the highest of those rates leaves first.
        choice = max(last.tied)
    # Keep a grid step away from any rate that blew up.
    lost = [k for each in rounds for k in each.blown_up]
    choice = min(choice, min(lost, default=math.inf) - 1)
    first = rounds[0].best_loss
    with np.errstate(all="ignore"):
        before = untrained.mean()
        after = last.scored[last.best][: len(untrained)].mean()
        gain = float((before - after) / abs(before))
    return SearchOutcome(
        float(f"{_rate(choice):.1e}"),
        [trial for each in rounds for trial in each.trials()],
        last.best_loss,
        gain,
        is_level=not last.best_loss < first - _LEVEL * abs(first),
    )


def _rate(index: float) -> float:
    return float(10 ** (index / 2))


class _Round:
    """Trials of one length. A `shorter` round shows whether more updates pay."""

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
        self.scored: dict[int, np.ndarray] = {}

    def loss(self, index: int) -> float:
        return float(self.scored[index].mean())

    @property
    def best(self) -> int:
        return min(self.scored, key=lambda index: (self.loss(index), index))

    @property
    def best_loss(self) -> float:
        return self.loss(self.best)

    @property
    def blown_up(self) -> list[int]:
        return [index for index in self.scored if math.isinf(self.loss(index))]

    @property
    def has_gained_nothing(self) -> bool:
        return abs(self._untrained - self.best_loss) < _LEVEL * abs(self._untrained)

    @property
    def highest_harmless(self) -> int:
        limit = self.best_loss + _LEVEL * abs(self.best_loss)
        return max(index for index in self.scored if self.loss(index) <= limit)

    @property
    def tied(self) -> list[int]:
        best = self.best_loss
        limit = best + _TIED * min(abs(best), self._untrained - best)
        return [k for k in self.scored if self.loss(k) < limit or k == self.best]

    def trials(self) -> list[Trial]:
        return [
            Trial(float(f"{_rate(k):.2e}"), self.loss(k), self.updates)
            for k in self.scored
        ]

    def search(self, start: int, allowance: int, budget: int, is_upward: bool) -> None:
        """Try indices until the best has a worse one on each side."""
        index: int | None = start
        while index is not None:
            # Nothing else is worth trying before some rate has stayed finite.
            is_lost = not self.scored or math.isinf(self.best_loss)
            if self._trainer.spent + self.updates > (budget if is_lost else allowance):
                return
            self._run(index)
            untried = (k for k in self._candidates(is_upward) if k not in self.scored)
            index = next(
                (k for k in untried if _LOWEST_INDEX <= k <= _HIGHEST_INDEX), None
            )

    def _candidates(self, is_upward: bool) -> list[int]:
        """Return the indices that are worth a trial, the most promising first."""
        best = self.best
        if math.isinf(self.best_loss):
            return [best - 2]
        # Longer runs favour lower rates, unless a lower one has already done worse.
        if is_upward or min(self.scored) < best:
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
        if shorter is None or self.best < max(self.scored):
            return False
        expected = shorter.best_loss - _PLATEAU * abs(shorter.best_loss)
        # On the batches that scored the shorter trials: others may just be easier.
        found = self.scored[self.best][: len(shorter.scored[shorter.best])].mean()
        is_stable = index < min(shorter.blown_up, default=math.inf)
        return is_stable and bool(found > expected)

    def _run(self, index: int) -> None:
        count = batch_order(self.updates, self._trainer.distinct_updates)[1]
        losses = []
        for loss in self._trainer.losses(_rate(index), self.updates):
            if not loss < self._limit:
                self.scored[index] = np.full(count, math.inf)
                return
            losses.append(loss)
        self.scored[index] = np.array(losses[-count:])

    def centre(self) -> float:
        """Return the mean index, weighted by how near each loss is to the best."""
        best = self.best_loss
        if not best or math.isinf(best):
            return self.best
        spread = _SOFTNESS * min(abs(best), abs(self._untrained - best) or math.inf)
        weights = [math.exp((best - self.loss(k)) / spread) for k in self.scored]
        return float(np.average([*self.scored], weights=weights))
