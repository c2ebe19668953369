"""Decides what to do about a blow-up. It is pure: it touches no model."""

import enum
import math
from dataclasses import dataclass, replace

from keras_adamtype.diagnosis.checks.blow_ups import Blame, BlowUp

# `fit` stops after this many attempts from one snapshot, or cuts of the rate in all.
MOST_TRIES = 8
# Harm that a run may get over is not worth undoing more healthy updates than this.
_MOST_UNDONE = 600
# A learning rate is far too high at this many times the advised one.
_FAR_TOO_HIGH = 5
# The most finite spikes to undo in one epoch. One corrupt sample causes only one.
_MOST_SPIKES = 2
# The weights are to blame for a rise of the loss if a snapshot undoes this share of it.
# The snapshot is older than the last healthy weights, so it cannot undo all.
_WEIGHTS_SHARE = 0.25
# How often a blow-up must happen before the learning rate is taken for its cause.
_OCCURRENCES_BEFORE_A_CUT = {
    Blame.RATE: 1,
    Blame.RATE_IF_AGAIN: 2,
    Blame.RATE_IF_REPEATED: 3,
}


class Action(enum.Enum):
    """The response to a blow-up. The last three are values of `Recovery.action`."""

    COMPARE = "compare"  # the snapshots with the present weights, on the next batches
    GO_ON = "go on"  # change nothing
    SKIP = "skipped"  # roll back, and train on with the next batches
    LOWER = "lowered_rate"  # roll back, and lower the learning rate
    STOP = "stopped"  # roll back, and end `fit`


@dataclass(frozen=True)
class Incident:
    """A blow-up, and what is known of the run when it is noticed.

    Attributes:
        blow_up: What was seen.
        now: The present update count.
        kept: The update counts of the snapshots that may be restored, from the start
            of the run to the preferred one.
        left: The updates that `fit` has yet to make.
        epoch: The present epoch, from 0.
        rate: The highest learning rate since the trouble began.
        lower_rate: The learning rate to cut it to.
        is_uncut: Whether something has raised the rate again since the last cut.
        loss: The present weights' loss on the next batches. None until compared.
        gain: How much lower the best snapshot's loss is on those batches.
        last_gain: How much lower that of the last snapshot before the trouble is.
    """

    blow_up: BlowUp
    now: int
    kept: tuple[int, ...]
    left: int
    epoch: int = 0
    rate: float = 0.0
    lower_rate: float = 0.0
    is_uncut: bool = False
    loss: float | None = None
    gain: float = 0.0
    last_gain: float = math.inf


@dataclass(frozen=True)
class State:
    """What the policy remembers from one incident to the next.

    Attributes:
        since: The update count up to which the run is taken as healthy.
        has_changed: Whether the data or the loss has changed since the start.
        back_to: The update count of the snapshot that was last chosen.
        blames: What was blamed for each failed attempt from that snapshot.
        doubted: Whether the learning rate may have caused an earlier blow-up.
        cuts: How often the learning rate has been lowered.
        spikes: The epochs of the latest finite spikes.
    """

    since: int
    has_changed: bool = False
    back_to: int = -1
    blames: tuple[Blame, ...] = ()
    doubted: bool = False
    cuts: int = 0
    spikes: tuple[int, ...] = ()


def decide(state: State, incident: Incident) -> tuple[State, Action]:
    """Return the policy's next state, and what to do about the incident."""
    blow_up = incident.blow_up
    # Go on, and take the present loss as the new normal.
    accepted = replace(state, since=incident.now, has_changed=True), Action.GO_ON
    if not _is_worth_undoing(state, incident):
        return accepted
    if blow_up.rise:
        if incident.loss is None:
            return state, Action.COMPARE
        least_gain = _WEIGHTS_SHARE * blow_up.rise
        # Where tasks take turns, an older snapshot does well, but the last does not.
        if not (incident.gain > least_gain and incident.last_gain > 0):
            has_passed = incident.loss < blow_up.level - blow_up.rise / 2
            is_as_before = has_passed and incident.last_gain > -least_gain
            return (state, Action.GO_ON) if is_as_before else accepted
    return _roll_back(state, incident)


def _is_spike(blow_up: BlowUp) -> bool:
    """Whether the data is to blame for harm that the run might get over."""
    return blow_up.blame == Blame.DATA and not blow_up.is_certain


def _is_worth_undoing(state: State, incident: Incident) -> bool:
    """Whether a rollback could gain more than it costs."""
    blow_up, kept = incident.blow_up, incident.kept[-1]
    if _is_spike(blow_up) and state.spikes.count(incident.epoch) >= _MOST_SPIKES:
        return False
    if not blow_up.is_certain and blow_up.step - kept > _MOST_UNDONE:
        return False
    # A stall is worth a new start if the rate is far too high, and enough is left.
    is_stall = blow_up.rise == 0
    is_mild = incident.rate < _FAR_TOO_HIGH * incident.lower_rate
    is_late = 2 * incident.left < incident.now - kept
    return not (is_stall and (is_mild or is_late))


def _roll_back(state: State, incident: Incident) -> tuple[State, Action]:
    """Choose between skipping the batches, lowering the rate and stopping."""
    blame, kept = incident.blow_up.blame, incident.kept[-1]
    # A newer snapshot shows that the run got past the earlier trouble.
    earlier_blames = state.blames if kept <= state.back_to else ()
    blames = (*earlier_blames, blame)
    is_doubt = blame == Blame.RATE_IF_AGAIN
    occurrences = blames.count(blame)
    if is_doubt and state.doubted:
        occurrences += 1
    if blame != Blame.DATA and occurrences >= _OCCURRENCES_BEFORE_A_CUT[blame]:
        return _lower_rate(state, incident)
    spikes = state.spikes[-_MOST_SPIKES:]
    if _is_spike(incident.blow_up):
        spikes += (incident.epoch,)
    state = replace(
        state,
        since=min(state.since, kept),
        back_to=kept,
        blames=blames,
        doubted=state.doubted or is_doubt,
        spikes=spikes,
    )
    return state, Action.SKIP if len(blames) < MOST_TRIES else Action.STOP


def _lower_rate(state: State, incident: Incident) -> tuple[State, Action]:
    """Choose the snapshot to resume from at a lower rate, or stop if cuts fail.

    Weights trained at too high a rate may be damaged though their loss is low. So go
    back to the start if that is cheap, and one snapshot further if a cut did not help.
    """
    start, kept = incident.kept[0], incident.kept[-1]
    if incident.is_uncut or state.cuts >= MOST_TRIES:
        return replace(state, back_to=kept), Action.STOP
    if kept - start <= min(_MOST_UNDONE, max(incident.left, 0) / 3):
        kept = start
    elif state.cuts and kept == state.since:
        kept = incident.kept[-2]
    return State(kept, state.has_changed, kept, cuts=state.cuts + 1), Action.LOWER
