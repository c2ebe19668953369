"""The policy and the shelf, on blow-ups that never took place."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_adamtype.diagnosis.checks.blow_ups import Blame, BlowUp
from keras_adamtype.diagnosis.recovery.policy import (
    MOST_TRIES,
    Action,
    Incident,
    State,
    decide,
)
from keras_adamtype.diagnosis.recovery.snapshots import Snapshots


def seen(blame=Blame.DATA, kept=100, rise=None, is_certain=False, step=None, **others):
    """The loss has risen to 10, and is still there when it has been compared."""
    step = step or kept + 10
    blow_up = BlowUp("", step, blame, "", is_certain, rise, 10.0)
    others = {"left": 200, "loss": 10.0 if "gain" in others else None} | others
    return Incident(blow_up, step + 30, (*sorted({0, kept // 2, kept}),), **others)


def actions(sightings):
    state, taken = State(0), []
    for each in sightings:
        state, action = decide(state, each)
        taken.append(action)
    return state, taken


NAN = seen(is_certain=True)
STORIES = {
    "a NaN batch": ([NAN], "SKIP"),
    "NaN, however far back": ([seen(is_certain=True, step=5000)], "SKIP"),
    "NaN for good": ([NAN] * 8, "SKIP " * 7 + "STOP"),
    "NaN here and there": (
        [seen(kept=100 * k, is_certain=True) for k in range(20)],
        "SKIP " * 20,
    ),
    "a rise is compared first": ([seen(Blame.RATE, rise=1)], "COMPARE"),
    "and the weights were to blame": ([seen(Blame.RATE, rise=1, gain=0.9)], "LOWER"),
    "or the data was": ([seen(Blame.RATE, rise=1, gain=-0.5)], "GO_ON"),
    "or an earlier task has come back": (
        [seen(Blame.RATE, rise=1, gain=0.9, last_gain=-2)],
        "GO_ON",
    ),
    "or little of it is theirs": ([seen(Blame.RATE, rise=1, gain=0.1)], "GO_ON"),
    "or nobody knows": ([seen(Blame.RATE, rise=1, gain=float("nan"))], "GO_ON"),
    "a relapse that comes again": (
        [seen(Blame.RATE_IF_AGAIN, k, rise=1, gain=1) for k in (100, 900, 2000)],
        "SKIP LOWER SKIP",
    ),
    "a first step that throws the weights": (
        [seen(Blame.RATE_IF_REPEATED, 0)] * 3,
        "SKIP SKIP LOWER",
    ),
    "no rate is low enough": ([seen(Blame.RATE)] * 9, "LOWER " * 8 + "STOP"),
    "the cut does not hold": (
        [seen(Blame.RATE), seen(Blame.RATE, is_uncut=True)],
        "LOWER STOP",
    ),
    "a corrupt row in each epoch": (
        [seen(kept=100 * k, epoch=k) for k in range(5)],
        "SKIP " * 5,
    ),
    "rare rows keep coming": (
        [seen(kept=100 * k) for k in range(3)],
        "SKIP SKIP GO_ON",
    ),
    "a stall": ([seen(Blame.RATE, 0, rise=0)], "LOWER"),
    "a stall at about the right rate": (
        [seen(Blame.RATE, 0, rise=0, rate=3e-3, lower_rate=1e-3)],
        "GO_ON",
    ),
    "a stall at the end": ([seen(Blame.RATE, 0, rise=0, left=10)], "GO_ON"),
    "too dear to undo": ([seen(Blame.RATE, rise=1, step=5000)], "GO_ON"),
}


@pytest.mark.parametrize("name", STORIES)
def test_what_is_done(name):
    sightings, expected = STORIES[name]
    assert [x.name for x in actions(sightings)[1]] == expected.split()


def test_a_new_level_holds_until_the_run_goes_back_before_it():
    harder = seen(Blame.RATE, rise=1, gain=0)
    state, _ = actions([harder])
    assert (state.since, state.has_changed) == (harder.now, True)
    assert actions([harder, seen(kept=50, is_certain=True)])[0].since == 50


def test_a_rise_that_has_passed_by_itself_is_no_new_level():
    assert decide(State(0), seen(Blame.RATE, rise=8, gain=0, loss=3)) == (
        State(0),
        Action.GO_ON,
    )


def test_a_cut_starts_again_while_that_is_cheap_and_else_goes_further_each_time():
    def targets(count, **facts):
        return actions([seen(Blame.RATE, **facts)] * count)[0].back_to

    assert targets(1, left=10**5) == 0
    assert targets(1, left=10**5, kept=5000) == 5000
    assert [targets(1), targets(2)] == [100, 50]


SIGHTINGS = st.builds(
    seen,
    blame=st.sampled_from(Blame),
    kept=st.sampled_from([0, 100, 700]),
    rise=st.sampled_from([None, 0.0, 0.5, 8.0]),
    is_certain=st.booleans(),
    epoch=st.integers(0, 2),
    gain=st.sampled_from([-1.0, 0.0, 0.3, 6.0]),
    loss=st.sampled_from([None, 1.0, 9.9]),
)


@given(st.lists(SIGHTINGS, max_size=30), st.floats(-3, 3), st.floats(-100, 100))
def test_a_constant_or_a_factor_changes_no_action(sightings, power, shift):
    def scaled(x, k=10**power):
        rise, level = x.blow_up.rise and k * x.blow_up.rise, k * x.blow_up.level + shift
        blow_up = dataclasses.replace(x.blow_up, rise=rise, level=level)
        loss = x.loss and k * x.loss + shift
        return dataclasses.replace(x, blow_up=blow_up, loss=loss, gain=k * x.gain)

    assert actions(sightings) == actions(map(scaled, sightings))


@given(st.lists(SIGHTINGS, max_size=60))
def test_sound_weights_are_never_undone_and_bad_data_never_cuts_the_rate(sightings):
    taken = actions(sightings)[1]
    for each, action in zip(sightings, taken, strict=True):
        if each.blow_up.rise and not each.gain > 0:
            assert action in (Action.COMPARE, Action.GO_ON)
        assert action != Action.LOWER or each.blow_up.blame != Blame.DATA
    assert taken.count(Action.LOWER) <= MOST_TRIES


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_the_shelf_keeps_the_start_and_a_late_calm_state_in_six_places(calm):
    shelf = Snapshots()
    for k, is_near_best in enumerate([True, *calm]):
        shelf.add(20 * k, is_near_best, is_near_best)
    last_calm = 20 * max(k for k, x in enumerate([True, *calm]) if x)
    assert len(shelf.states) <= 6
    assert 0 in shelf.states
    assert any(x and k > last_calm - 50 for k, x in shelf.states.items())


def test_a_stretch_of_bad_batches_does_not_eat_the_earlier_states():
    shelf = Snapshots()
    for step in (0, 20, 40, 60):
        shelf.add(step, None, True)
    assert shelf.before(61)[-1] == 40
    shelf.go_back(shelf.before(70)[-1])
    assert shelf.before(61)[-1] == 60
