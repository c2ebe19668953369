"""A setting that is changed on an optimizer in use."""

import keras
import numpy as np
import pytest

from keras_adamtype import ConvergenceMonitor
from tests import helpers as h
from tests.logs import Logs

pytestmark = pytest.mark.each_backend

CHANGES = {"beta_1": 0.3, "epsilon": 1.0, "weight_decay": 0.5, "clipnorm": 0.1}


def changed_by_loading(folder, **changes):
    """The weights after an epoch, and one more by an optimizer made with `changes`."""
    first, second = (h.small_model(h.make("AMSGrad", **c)) for c in ({}, changes))
    h.fit(first)
    first.save_weights(folder / "m.weights.h5")
    second.load_weights(folder / "m.weights.h5")
    h.fit(second)
    return h.flat(second.weights)


def change(optimizer):
    for name, value in CHANGES.items():
        setattr(optimizer, name, value)


@pytest.mark.filterwarnings("error::UserWarning:keras_adamtype", "error:.*was changed")
@pytest.mark.parametrize("is_monitored", [False, True])
@pytest.mark.parametrize("is_between_fits", [False, True])
@pytest.mark.matrix
def test_a_changed_setting_applies_from_the_next_update(
    is_between_fits, is_monitored, tmp_path
):
    model = h.small_model(h.make("AMSGrad", track_terms=False))
    monitor = ConvergenceMonitor(tmp_path, "epoch", verbose=False)
    monitors = [monitor] if is_monitored else []
    if is_between_fits:
        h.fit(model, *monitors)
        change(model.optimizer)
        h.fit(model, *monitors)
    else:
        changer = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: change(model.optimizer)
        )
        h.fit(model, changer, *monitors, epochs=2)
    expected = changed_by_loading(tmp_path, **CHANGES)
    np.testing.assert_allclose(h.flat(model.weights), expected, atol=2e-6)
    if is_monitored:
        before, after = Logs(tmp_path).values("effective_stepsize/max")
        assert after < 0.05 < before
        h.fit(model)
        assert model.optimizer.terms()["steps"] == 16


@pytest.mark.skipif(h.BACKEND == "torch", reason="there nothing is compiled again")
def test_changing_beta_1_at_every_batch_advises_a_schedule():
    model = h.small_model(h.make("HeavyBall", track_terms=False))
    changer = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(
            model.optimizer, "beta_1", 0.5 + batch / 100
        )
    )
    with pytest.warns(UserWarning, match="compiles the training step again.*schedule"):
        h.fit(model, changer, batch_size=8)


@pytest.mark.skipif(h.BACKEND == "torch", reason="there nothing is traced")
def test_a_change_warns_if_the_user_has_compiled_the_step():
    weights, optimizer = h.variables(), h.make("Adam")
    optimizer.build(weights)
    gradients = h.tensors(h.gradients(1)[0])
    if h.BACKEND == "jax":
        import jax

        state = [v.value for v in optimizer.variables]
        jax.jit(optimizer.stateless_apply)(state, gradients, gradients)
    else:
        import tensorflow as tf

        tf.function(lambda: optimizer.apply(gradients))()
    with pytest.warns(UserWarning, match="`epsilon` was changed.*keeps the old value"):
        optimizer.epsilon = 1.0


@pytest.mark.parametrize(
    ("name", "value"), [("use_ema", True), ("gradient_accumulation_steps", 2)]
)
def test_a_setting_that_needs_more_state_is_refused(name, value):
    optimizer = h.make("SGD")
    optimizer.build(h.variables())
    with pytest.raises(ValueError, match=f"`{name}` was off"):
        setattr(optimizer, name, value)
