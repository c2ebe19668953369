"""What to do about a blow-up: from a state and a sighting, to a state and an action."""

import enum
import math
from dataclasses import dataclass, replace

from keras_adamtype.checks.blow_ups import Blame, BlowUp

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
class Sighting:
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


def decide(state: State, seen: Sighting) -> tuple[State, Action]:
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


def _cut(state: State, seen: Sighting) -> tuple[State, Action]:
    """A state made at too high a rate may be damaged, though its loss is low."""
    start, kept = seen.kept[0], seen.kept[-1]
    if seen.is_uncut or state.cuts >= MOST_TRIES:
        return replace(state, back_to=kept), Action.STOP
    if kept - start <= min(_MOST_UNDONE, max(seen.left, 0) / 3):
        kept = start
    elif state.cuts and kept == state.since:
        kept = seen.kept[-2]
    return State(kept, state.has_changed, kept, cuts=state.cuts + 1), Action.LOWER
