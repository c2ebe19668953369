"""What to do about a blow-up: from a state and a sighting, to a state and an action."""

import dataclasses
import enum
from dataclasses import dataclass

from keras_adamtype.records.blow_up import Blame, BlowUp

# `fit` stops after so many tries from one state, or cuts of the rate in all.
MOST_TRIES = 8
# Harm that a run may get over is not worth undoing more than so many sound updates.
_MOST_UNDONE = 600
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
    """A blow-up, and the counts of updates now and of the state from before it.

    Attributes:
        gain: How much lower that state's loss is on the next batches, once compared.
        is_uncut: Whether the rate is as high as before it was last lowered.
    """

    blow_up: BlowUp
    now: int
    kept: int
    epoch: int = 0
    gain: float | None = None
    is_uncut: bool = False


@dataclass(frozen=True)
class State:
    """Attributes:
    since: The count of updates up to which the run is taken as sound.
    has_changed: Whether the data or the loss is no longer that of the start.
    back_to: Where the latest tries began, and `blames` has one for each.
    doubted: Whether an earlier blow-up may have been the rate's doing.
    spikes: The epoch of each finite spike that was undone.
    """

    since: int
    has_changed: bool = False
    back_to: int = -1
    blames: tuple[Blame, ...] = ()
    doubted: bool = False
    cuts: int = 0
    spikes: tuple[int, ...] = ()


def decide(state: State, seen: Sighting) -> tuple[State, Action]:
    blow_up, blame, change = seen.blow_up, seen.blow_up.blame, dataclasses.replace
    is_a_batch = blame == Blame.DATA and not blow_up.is_certain
    keeps_coming = is_a_batch and state.spikes.count(seen.epoch) >= _MOST_SPIKES
    is_dear = not blow_up.is_certain and blow_up.step - seen.kept > _MOST_UNDONE
    if blow_up.rise and seen.gain is None and not is_dear:
        return state, Action.COMPARE
    # Not `<=`, so that a comparison which failed leaves the run alone.
    is_sound = blow_up.rise and not (seen.gain or 0) > blow_up.rise * _WEIGHTS_SHARE
    if is_sound or keeps_coming or is_dear:
        return change(state, since=seen.now, has_changed=True), Action.GO_ON

    blames = (*(state.blames if seen.kept <= state.back_to else ()), blame)
    is_again = blame == Blame.RATE_IF_AGAIN
    times = blames.count(blame) + (is_again and state.doubted)
    state = change(state, since=min(state.since, seen.kept), back_to=seen.kept)
    if blame and times >= blame:
        can_cut = state.cuts < MOST_TRIES and not seen.is_uncut
        state = State(seen.kept, state.has_changed, seen.kept, cuts=state.cuts + 1)
        return state, Action.LOWER if can_cut else Action.STOP
    spikes = state.spikes[-_MOST_SPIKES:] + (seen.epoch,) * is_a_batch
    state = change(state, blames=blames, spikes=spikes)
    state = change(state, doubted=state.doubted or is_again)
    return state, Action.SKIP if len(blames) < MOST_TRIES else Action.STOP
