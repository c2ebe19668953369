"""The policy and the choice of snapshots, on made-up blow-ups."""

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


def incident(
    blame=Blame.DATA, kept=100, rise=None, is_certain=False, step=None, **others
):
    """Return an incident whose loss rose to 10, and is still there if compared."""
    step = step or kept + 10
    blow_up = BlowUp("", step, blame, "", is_certain, rise, 10.0)
    others = {"left": 200, "loss": 10.0 if "gain" in others else None} | others
    return Incident(blow_up, step + 30, (*sorted({0, kept // 2, kept}),), **others)


def actions(incidents):
    """Return the policy's last state, and its action for each incident."""
    state, taken = State(0), []
    for each in incidents:
        state, action = decide(state, each)
        taken.append(action)
    return state, taken


NAN = incident(is_certain=True)
SCENARIOS = {
    "a NaN batch": ([NAN], "SKIP"),
    "NaN, however far back": ([incident(is_certain=True, step=5000)], "SKIP"),
    "NaN for good": ([NAN] * 8, "SKIP " * 7 + "STOP"),
    "NaN here and there": (
        [incident(kept=100 * k, is_certain=True) for k in range(20)],
        "SKIP " * 20,
    ),
    "a rise is compared first": ([incident(Blame.RATE, rise=1)], "COMPARE"),
    "a rise from the weights": ([incident(Blame.RATE, rise=1, gain=0.9)], "LOWER"),
    "a rise from the data": ([incident(Blame.RATE, rise=1, gain=-0.5)], "GO_ON"),
    "a rise as an earlier task comes back": (
        [incident(Blame.RATE, rise=1, gain=0.9, last_gain=-2)],
        "GO_ON",
    ),
    "a rise that is hardly from the weights": (
        [incident(Blame.RATE, rise=1, gain=0.1)],
        "GO_ON",
    ),
    "a rise whose comparison gives NaN": (
        [incident(Blame.RATE, rise=1, gain=float("nan"))],
        "GO_ON",
    ),
    "a relapse that comes again": (
        [incident(Blame.RATE_IF_AGAIN, k, rise=1, gain=1) for k in (100, 900, 2000)],
        "SKIP LOWER SKIP",
    ),
    "a first step that throws the weights": (
        [incident(Blame.RATE_IF_REPEATED, 0)] * 3,
        "SKIP SKIP LOWER",
    ),
    "no rate is low enough": ([incident(Blame.RATE)] * 9, "LOWER " * 8 + "STOP"),
    "the cut does not hold": (
        [incident(Blame.RATE), incident(Blame.RATE, is_uncut=True)],
        "LOWER STOP",
    ),
    "a corrupt row in each epoch": (
        [incident(kept=100 * k, epoch=k) for k in range(5)],
        "SKIP " * 5,
    ),
    "rare rows keep coming": (
        [incident(kept=100 * k) for k in range(3)],
        "SKIP SKIP GO_ON",
    ),
    "a stall": ([incident(Blame.RATE, 0, rise=0)], "LOWER"),
    "a stall at about the right rate": (
        [incident(Blame.RATE, 0, rise=0, rate=3e-3, lower_rate=1e-3)],
        "GO_ON",
    ),
    "a stall at the end": ([incident(Blame.RATE, 0, rise=0, left=10)], "GO_ON"),
    "too costly to undo": ([incident(Blame.RATE, rise=1, step=5000)], "GO_ON"),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_policy_takes_the_expected_actions(name):
    incidents, expected = SCENARIOS[name]
    assert [x.name for x in actions(incidents)[1]] == expected.split()


def test_a_new_level_holds_until_the_run_goes_back_before_it():
    harder = incident(Blame.RATE, rise=1, gain=0)
    state, _ = actions([harder])
    assert (state.since, state.has_changed) == (harder.now, True)
    assert actions([harder, incident(kept=50, is_certain=True)])[0].since == 50


def test_a_rise_that_has_passed_by_itself_is_no_new_level():
    assert decide(State(0), incident(Blame.RATE, rise=8, gain=0, loss=3)) == (
        State(0),
        Action.GO_ON,
    )


def test_a_cut_restarts_the_run_if_cheap_or_else_goes_further_back_each_time():
    def targets(count, **facts):
        return actions([incident(Blame.RATE, **facts)] * count)[0].back_to

    assert targets(1, left=10**5) == 0
    assert targets(1, left=10**5, kept=5000) == 5000
    assert [targets(1), targets(2)] == [100, 50]


INCIDENTS = st.builds(
    incident,
    blame=st.sampled_from(Blame),
    kept=st.sampled_from([0, 100, 700]),
    rise=st.sampled_from([None, 0.0, 0.5, 8.0]),
    is_certain=st.booleans(),
    epoch=st.integers(0, 2),
    gain=st.sampled_from([-1.0, 0.0, 0.3, 6.0]),
    loss=st.sampled_from([None, 1.0, 9.9]),
)


@given(st.lists(INCIDENTS, max_size=30), st.floats(-3, 3), st.floats(-100, 100))
def test_shifting_or_scaling_the_loss_changes_no_action(incidents, power, shift):
    def scaled(x, k=10**power):
        rise, level = x.blow_up.rise and k * x.blow_up.rise, k * x.blow_up.level + shift
        blow_up = dataclasses.replace(x.blow_up, rise=rise, level=level)
        loss = x.loss and k * x.loss + shift
        return dataclasses.replace(x, blow_up=blow_up, loss=loss, gain=k * x.gain)

    assert actions(incidents) == actions(map(scaled, incidents))


@given(st.lists(INCIDENTS, max_size=60))
def test_sound_weights_are_never_undone_and_bad_data_never_cuts_the_rate(incidents):
    taken = actions(incidents)[1]
    for each, action in zip(incidents, taken, strict=True):
        if each.blow_up.rise and not each.gain > 0:
            assert action in (Action.COMPARE, Action.GO_ON)
        assert action != Action.LOWER or each.blow_up.blame != Blame.DATA
    assert taken.count(Action.LOWER) <= MOST_TRIES


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_at_most_six_snapshots_include_the_start_and_a_late_healthy_one(calm):
    snapshots = Snapshots()
    for k, is_near_best in enumerate([True, *calm]):
        snapshots.add(20 * k, is_near_best, is_near_best)
    last_calm = 20 * max(k for k, x in enumerate([True, *calm]) if x)
    assert len(snapshots.states) <= 6
    assert 0 in snapshots.states
    assert any(x and k > last_calm - 50 for k, x in snapshots.states.items())


def test_repeated_rollbacks_can_reuse_the_same_snapshot():
    snapshots = Snapshots()
    for step in (0, 20, 40, 60):
        snapshots.add(step, None, True)
    assert snapshots.before(61)[-1] == 40
    snapshots.go_back(snapshots.before(70)[-1])
    assert snapshots.before(61)[-1] == 60
