"""What to do about a blow-up, and how to say it."""

import dataclasses
import enum
import math
from dataclasses import dataclass, replace
from typing import Any

from keras_adamtype.backend.keras_private import has_fixed_learning_rate
from keras_adamtype.diagnosis.checks.blow_ups import Blame, BlowUp
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from keras_adamtype.records.point import Recovery

# `fit` stops after so many tries from one state, or cuts of the rate in all.
MOST_TRIES = 8
# Harm that a run may get over is not worth undoing more than so many sound updates.
_MOST_UNDONE = 600
_FAR_TOO_HIGH = 5
_MOST_SPIKES = 2  # in one epoch. One corrupt row comes once.
# Of a rise. The kept state is older than the last sound one, so it cannot undo all.
_WEIGHTS_SHARE = 0.25


class Action(enum.Enum):
    COMPARE = "compare"  # the kept weights with the present ones, on the next batches
    GO_ON = "go on"
    SKIP = "skipped"
    LOWER = "lowered_rate"
    STOP = "stopped"


@dataclass(frozen=True)
class Incident:
    blow_up: BlowUp
    now: int  # the count of updates
    kept: tuple[int, ...]  # the states' counts, from the start to the one to go back to
    left: int  # the updates that `fit` has yet to make
    epoch: int = 0
    rate: float = 0.0  # the highest since the trouble began
    lower_rate: float = 0.0
    is_uncut: bool = False  # the rate is as high as before it was last lowered
    loss: float | None = None  # on the next batches, once they have been compared
    gain: float = 0.0  # how much lower the best kept state's is
    last_gain: float = math.inf  # and that of the last before the trouble


@dataclass(frozen=True)
class State:
    since: int  # the count of updates up to which the run is taken as sound
    has_changed: bool = False  # the data or the loss is no longer that of the start
    back_to: int = -1
    blames: tuple[Blame, ...] = ()  # of each try from there
    doubted: bool = False  # an earlier blow-up may have been the rate's doing
    cuts: int = 0
    spikes: tuple[int, ...] = ()  # the epochs of the latest finite ones


def decide(state: State, seen: Incident) -> tuple[State, Action]:
    blow_up, blame, kept = seen.blow_up, seen.blow_up.blame, seen.kept[-1]
    accepted = replace(state, since=seen.now, has_changed=True), Action.GO_ON
    is_a_spike = blame == Blame.DATA and not blow_up.is_certain
    if is_a_spike and state.spikes.count(seen.epoch) >= _MOST_SPIKES:
        return accepted
    if not blow_up.is_certain and blow_up.step - kept > _MOST_UNDONE:
        return accepted
    # A stall is worth a new start if the rate is far too high, and enough is left.
    is_mild = seen.rate < _FAR_TOO_HIGH * seen.lower_rate
    if blow_up.rise == 0 and (is_mild or 2 * seen.left < seen.now - kept):
        return accepted
    if blow_up.rise and seen.loss is None:
        return state, Action.COMPARE
    # Where tasks take turns, an older state does well, but the last sound one does not.
    least = _WEIGHTS_SHARE * (blow_up.rise or 0)
    if blow_up.rise and not (seen.gain > least and seen.last_gain > 0):
        has_passed = (seen.loss or 0) < blow_up.level - blow_up.rise / 2
        is_as_it_was = has_passed and seen.last_gain > -least
        return (state, Action.GO_ON) if is_as_it_was else accepted

    blames = (*(state.blames if kept <= state.back_to else ()), blame)
    is_doubt = blame == Blame.RATE_IF_AGAIN
    if blame and blames.count(blame) + (is_doubt and state.doubted) >= blame:
        return _cut(state, seen)
    state = replace(
        state,
        since=min(state.since, kept),
        back_to=kept,
        blames=blames,
        doubted=state.doubted or is_doubt,
        spikes=state.spikes[-_MOST_SPIKES:] + (seen.epoch,) * is_a_spike,
    )
    return state, Action.SKIP if len(blames) < MOST_TRIES else Action.STOP


def _cut(state: State, seen: Incident) -> tuple[State, Action]:
    """A state made at too high a rate may be damaged, though its loss is low."""
    start, kept = seen.kept[0], seen.kept[-1]
    if seen.is_uncut or state.cuts >= MOST_TRIES:
        return replace(state, back_to=kept), Action.STOP
    if kept - start <= min(_MOST_UNDONE, max(seen.left, 0) / 3):
        kept = start
    elif state.cuts and kept == state.since:
        kept = seen.kept[-2]
    return State(kept, state.has_changed, kept, cuts=state.cuts + 1), Action.LOWER


def described(
    facts: Recovery, seen: Incident, earlier: list[Recovery], optimizers: list[Any]
) -> Recovery:
    """Return `facts` with their message and advice."""
    place = f" (batch {facts.batch:,} of epoch {facts.epoch:,})" if facts.batch else ""
    start = f"update {facts.back_to:,}" if facts.back_to else "the start"
    message = (
        f"At update {facts.step:,}{place}, {seen.blow_up.sign}. The run went back "
        f"to {start}, and lost {facts.lost:,} update{'s' * (facts.lost != 1)}."
    )
    advice = "Look for NaN or a huge value in that batch's inputs and targets."
    if facts.action == "stopped" and seen.is_uncut:
        message += " Something sets the rate back after each cut, so `fit` stops there."
        advice = "Lower the rate in the code that sets it."
    elif facts.action == "stopped":
        message += " Going back does not cure this, so `fit` stops there."
        advice = (
            "Cure the first problem that was found. If there is none, check the data "
            "with `np.isfinite`, and the loss for a root or a logarithm taken at 0."
        )
    elif facts.learning_rate and all(map(auto_rate_of, optimizers)):
        message += f" The automatic rate is held below {facts.learning_rate:.2g}."
        advice = "Keep `recover=True` for this model."
    elif facts.learning_rate:
        is_scheduled = not all(map(has_fixed_learning_rate, optimizers))
        rate = f"{facts.learning_rate:.2g}"
        message += f" The {'peak ' * is_scheduled}rate is lowered to {rate}."
        setting = "a peak of " if is_scheduled else "learning_rate="
        advice = f"Next time, start with {setting}{rate}."
    elif not facts.batch:
        advice = "Look for NaN or huge values in the batches that were lost."
        if facts.kind in ("loss_spike", "rate_too_high"):
            advice = "If it keeps happening, the rate will be lowered."
    elif epochs := [
        x.epoch for x in earlier if x.batch == facts.batch and x.epoch != facts.epoch
    ]:
        advice = (
            f"The same batch did so in epoch {epochs[-1]:,}: mend it or take it out."
        )
    return dataclasses.replace(facts, message=message, advice=advice)
