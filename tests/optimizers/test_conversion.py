"""`from_keras`, and the classes that share a name with one of Keras'."""

import keras
import numpy as np
import pytest

import keras_adamtype
from keras_adamtype import AMSGrad, ConvergenceMonitor, from_keras
from tests import helpers as h
from tests.logs import Logs

pytestmark = pytest.mark.keras_behaviour

builtin = keras.optimizers
FALLING = builtin.schedules.InverseTimeDecay(0.05, 3, 1.0)
RESTARTING = builtin.schedules.PiecewiseConstantDecay(
    [2, 5, 8], [0.05, 0.01, 0.0, 0.03]
)


def adamw_without_decay_of(weights):
    optimizer = builtin.AdamW(0.05, weight_decay=0.3, amsgrad=True, beta_2=0.9)
    optimizer.exclude_from_weight_decay([weights[0]], [weights[1].name + r"\b"])
    return optimizer


SOURCES = {
    "adamw": adamw_without_decay_of,
    "adam": lambda _: builtin.Adam(FALLING, epsilon=0.1, clipnorm=1.0),
    "no_momentum": lambda _: builtin.Adam(0.05, beta_1=0.0),
    "accumulating": lambda _: builtin.Adam(0.05, gradient_accumulation_steps=3),
    "ema": lambda _: builtin.Adam(0.05, use_ema=True, ema_overwrite_frequency=5),
    "rmsprop": lambda _: builtin.RMSprop(0.05, epsilon=0.1),
    "centered": lambda _: builtin.RMSprop(0.05, momentum=0.8, centered=True),
    "scheduled_rmsprop": lambda _: builtin.RMSprop(RESTARTING, momentum=0.9),
    "adagrad": lambda _: builtin.Adagrad(0.05, epsilon=0.1),
    "sgd": lambda _: builtin.SGD(FALLING),
    "momentum": lambda _: builtin.SGD(0.05, momentum=0.8, weight_decay=0.1),
    "nesterov": lambda _: builtin.SGD(0.05, momentum=0.8, nesterov=True),
    "adamax": lambda _: builtin.Adamax(0.05, 0.8, 0.9, 0.01),
    "loss_scale": lambda _: builtin.LossScaleOptimizer(builtin.SGD(0.05, 0.5), 2.0, 4),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("switch_at", [0, 7])
@pytest.mark.parametrize("name", SOURCES)
def test_converted_optimizer_follows_the_keras_trajectory(name, switch_at):
    steps, expected, weights = h.gradients(16), h.variables(), h.variables()
    h.train(SOURCES[name](expected), expected, steps)
    source = SOURCES[name](weights)
    h.train(source, weights, steps[:switch_at])
    before = h.flat(source.variables)
    h.train(from_keras(source), weights, steps[switch_at:])
    np.testing.assert_allclose(h.flat(weights), h.flat(expected), atol=1e-5, rtol=0)
    np.testing.assert_array_equal(h.flat(source.variables), before)


def test_an_optimizer_converted_between_fits_is_monitored(tmp_path):
    unbroken, model = (h.small_model(builtin.AdamW(0.02, amsgrad=True)) for _ in "ab")
    h.fit(unbroken, epochs=3)
    h.fit(model)
    model.compile(from_keras(model.optimizer), "mse")
    h.fit(model, ConvergenceMonitor(tmp_path, "epoch"), epochs=2)
    assert type(model.optimizer) is AMSGrad
    assert Logs(tmp_path).steps() == [16, 24]
    np.testing.assert_allclose(
        h.flat(model.weights), h.flat(unbroken.weights), atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"learning_rate": 0.05, "weight_decay": 0.3, "amsgrad": True}),
        ("RMSprop", {}),
        ("RMSprop", {"learning_rate": 0.05, "rho": 0.8, "momentum": 0.7}),
        ("RMSprop", {"learning_rate": 0.05, "epsilon": 0.1, "centered": True}),
    ],
)
def test_classes_named_as_in_keras_have_its_arguments_defaults_and_steps(name, options):
    ours, theirs = (getattr(x, name)(**options) for x in (keras_adamtype, builtin))
    shared = {k: x for k, x in theirs.get_config().items() if k != "name"}
    assert {k: ours.get_config()[k] for k in shared} == shared
    weights, expected = h.variables(), h.variables()
    h.train(type(ours).from_config(ours.get_config()), weights, h.gradients(16))
    h.train(theirs, expected, h.gradients(16))
    close = 1e-3 * options.get("learning_rate", 1e-3)
    np.testing.assert_allclose(h.flat(weights), h.flat(expected), atol=close, rtol=0)


class Custom(builtin.Adam):
    pass


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("lion", "Lion"),
        (Custom(), "Custom"),
    ],
)
def test_an_optimizer_without_an_equivalent_is_refused_by_name(source, cause):
    with pytest.raises(ValueError, match=cause):
        from_keras(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (builtin.SGD(FALLING, momentum=0.9), "momentum"),
        (builtin.Adam(use_ema=True, gradient_accumulation_steps=2), "use_ema"),
    ],
)
def test_a_conversion_that_will_differ_from_keras_warns_of_the_cause(source, cause):
    with pytest.warns(UserWarning, match=cause):
        from_keras(source)


@pytest.mark.each_backend
@pytest.mark.parametrize("rate", [FALLING, RESTARTING])
def test_rmsprop_with_momentum_takes_keras_steps_under_a_schedule(rate):
    steps, expected, weights = h.gradients(12), h.variables(), h.variables()
    h.train(builtin.RMSprop(rate, momentum=0.9), expected, steps)
    h.train(keras_adamtype.RMSprop(rate, momentum=0.9), weights, steps)
    np.testing.assert_allclose(h.flat(weights), h.flat(expected), atol=1e-5, rtol=0)
