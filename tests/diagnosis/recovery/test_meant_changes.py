"""What the user changes on purpose is kept, and is no blow-up."""

import contextlib

import keras
import numpy as np
import pytest

from keras_adamtype import AMSGrad
from keras_adamtype.diagnosis.recovery import damage
from tests import helpers as h
from tests.diagnosis.model.kinds import OwnStep
from tests.diagnosis.recovery.runs import (
    BATCH,
    X,
    Y,
    fit,
    model_with,
    recovering,
    spoilt,
    state_of,
)

pytestmark = pytest.mark.filterwarnings("error:ConvergenceMonitor")
TURN = 90
LONG_X, LONG_Y = np.tile(X, (4, 1)), np.tile(Y, (4, 1))
IS_LATE = (np.arange(len(LONG_X)) >= TURN * BATCH)[:, None]
OTHER_TASK = np.where(IS_LATE, 4 - LONG_Y, LONG_Y)


class AtBatches(keras.callbacks.Callback):
    """Calls `action(model)` before each of these batches."""

    def __init__(self, batches, action):
        super().__init__()
        self.batches, self.action = batches, action

    def on_train_batch_begin(self, batch, logs=None):
        if batch in self.batches:
            self.action(self.model)


def reset(model):
    model.layers[-1].set_weights([0 * x for x in model.layers[-1].get_weights()])


def plain_model(optimizer):
    return model_with(optimizer, False)


class Penalty(keras.layers.Layer):
    """A second term with a weight of its own, as in a VAE."""

    def __init__(self):
        super().__init__()
        self.beta = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.add_loss(self.beta * keras.ops.mean(1 + x**2))
        return x


def penalized(optimizer):
    model = plain_model(optimizer)
    model = keras.Sequential([keras.Input((3,)), *model.layers, Penalty()])
    model.compile(optimizer, "mse")
    return model


def anneal(model):
    model.layers[-1].beta.assign_add(0.05)


def own_step(optimizer):
    keras.utils.set_random_seed(0)
    model = OwnStep()
    model.compile(optimizer)
    return model


@pytest.fixture
def gains(monkeypatch):
    """A list that collects the result of each comparison with the snapshots."""
    found, gains = [], damage.loss_gains

    def recorded(*arguments):
        found.append(gains(*arguments))
        return found[-1]

    monkeypatch.setattr(damage, "loss_gains", recorded)
    return found


@pytest.mark.parametrize(
    ("make", "y", "callbacks"),
    [
        (plain_model, OTHER_TASK, []),
        (own_step, OTHER_TASK, []),
        (plain_model, LONG_Y, [AtBatches(range(TURN, TURN + 60, 2), reset)]),
        (penalized, LONG_Y, [AtBatches(range(TURN, 140), anneal)]),
    ],
    ids=["another task", "in a custom step", "resets", "annealed"],
)
@pytest.mark.matrix
@pytest.mark.each_backend
def test_an_intended_rise_of_the_loss_is_compared_and_left_alone(
    make, y, callbacks, gains, tmp_path
):
    watched, plain = (make(keras.optimizers.Adam(0.007)) for _ in range(2))
    history = fit(watched, LONG_X, y, monitor := recovering(tmp_path), *callbacks)
    expected = fit(plain, LONG_X, y, *callbacks)
    assert gains
    assert not monitor.recoveries
    np.testing.assert_allclose(state_of(watched), state_of(plain), atol=1e-4)
    assert history == {k: pytest.approx(x, rel=1e-4) for k, x in expected.items()}


@pytest.mark.parametrize("is_own", [False, True], ids=["in replicas", "custom step"])
@pytest.mark.matrix
def test_the_comparison_confirms_real_harm(is_own, gains, tmp_path):
    is_shared = h.BACKEND == "tensorflow" and not is_own
    with h.two_replicas().scope() if is_shared else contextlib.nullcontext():
        optimizer = keras.optimizers.Adam(0.01)
        model = own_step(optimizer) if is_own else model_with(optimizer, False)
    raiser = AtBatches([TURN], lambda m: setattr(m.optimizer, "learning_rate", 1.0))
    fit(model, LONG_X, LONG_Y, monitor := recovering(tmp_path), raiser)
    assert gains[-1][:-1].max() > 1
    assert [x.action for x in monitor.recoveries] == ["lowered_rate"]
    assert np.mean((h.numpy(model(X)) - Y) ** 2) < 0.5 * Y.var()


def test_a_custom_step_at_far_too_high_a_rate_is_recovered(tmp_path):
    model = own_step(AMSGrad(10.0))
    fit(model, LONG_X, LONG_Y, monitor := recovering(tmp_path), epochs=3)
    assert monitor.recoveries[-1].action == "lowered_rate"
    assert np.mean((h.numpy(model(X)) - Y) ** 2) < 0.25 * Y.var()


@pytest.mark.parametrize("when", [20, 24], ids=["before", "after"])
@pytest.mark.matrix
@pytest.mark.each_backend
def test_a_weight_set_by_a_callback_survives_a_rollback(when, tmp_path):
    model, setter = penalized("adam"), AtBatches([when], anneal)
    fit(model, spoilt(X, [23]), Y, setter, monitor := recovering(tmp_path))
    (done,) = monitor.recoveries
    assert done.back_to <= when < done.back_to + done.lost
    assert h.numpy(model.layers[-1].beta) == pytest.approx(0.05)


def test_a_reset_survives_a_rollback_but_an_edit_of_damaged_weights_does_not(tmp_path):
    model = model_with(keras.optimizers.SGD(1e-6), False)
    first = model.layers[0].kernel
    before = h.numpy(first)
    clipper = AtBatches(range(40), lambda _: first.assign(keras.ops.clip(first, -9, 9)))
    others = AtBatches([20], reset), clipper
    fit(model, spoilt(X, [23]), Y, *others, monitor := recovering(tmp_path))
    assert [x.back_to for x in monitor.recoveries] == [16]
    assert np.abs(h.numpy(model.layers[-1].kernel)).max() < 1e-3
    np.testing.assert_allclose(h.numpy(first), before, atol=1e-3)
    assert "assign" not in vars(first)


@h.once
@pytest.mark.parametrize("amount", [3e3, 1e5, 1e8])
@pytest.mark.matrix
def test_rare_targets_among_zeros_are_learnt_from(amount, tmp_path):
    y = np.tile(spoilt(0 * Y, [15, 35], amount), (4, 1))
    model = model_with(keras.optimizers.Adam(0.01), False)
    fit(model, LONG_X, y, monitor := recovering(tmp_path))
    assert not monitor.recoveries


def test_a_cut_holds_against_a_callback_that_sets_the_rate(tmp_path):
    model = model_with(keras.optimizers.SGD(), False)
    setter = AtBatches(range(40), lambda m: setattr(m.optimizer, "learning_rate", 10.0))
    history = fit(model, X, Y, monitor := recovering(tmp_path), setter, epochs=3)
    (lowered,) = [x.learning_rate for x in monitor.recoveries if x.learning_rate]
    assert h.numpy(model.optimizer.learning_rate) == pytest.approx(lowered)
    assert history["loss"][-1] < 0.25 * Y.var()
    model.optimizer.learning_rate = 5.0
    assert h.numpy(model.optimizer.learning_rate) == 5


def test_a_new_scheduler_in_the_next_fit_is_taken_as_it_is(tmp_path):
    model = model_with(keras.optimizers.SGD(10.0), False)
    fit(model, X, Y, monitor := recovering(tmp_path))
    assert monitor.recoveries[-1].learning_rate
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 1e-3)
    history = fit(model, X, Y, recovering(tmp_path), scheduler, epochs=2)
    assert history["learning_rate"] == pytest.approx([1e-3, 1e-3])
