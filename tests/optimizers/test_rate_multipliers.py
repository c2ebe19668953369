"""A variable with a multiplier steps as under an optimizer with that rate."""

import keras
import numpy as np
import pytest

import keras_adamtype
from keras_adamtype import SOAP, AMSGrad, TermsLogger
from keras_adamtype.selftest.reference import ALL_RULES, Reference
from tests import helpers as h
from tests.logs import Logs

pytestmark = pytest.mark.each_backend
# Enough small variables for a stack at each rate.
FACTORS = {"slow_1": 0.1, "fast": 3.0, "slow_2": 0.1, "other": 1.0, "slow_3": 0.1}
MULTIPLIERS = {"^slow": 0.1, "fast|slow": 3.0}
SHAPES = [(3,)] * len(FACTORS)
# One rule of each structure. The others are slow tests.
QUICK = "SGD", "AMSGrad", "RMSprop"
# Their stepsize depends on the other variables' gradients.
COUPLED = "AdaGradNorm", "NormalizedSGD", "ClippedSGD"


def named_variables():
    return [keras.Variable(np.ones(3, "float32"), name=name) for name in FACTORS]


@pytest.mark.parametrize(
    "rule", [h.case(x, is_slow=x not in QUICK) for x in ALL_RULES if x not in COUPLED]
)
def test_steps_decay_and_terms_are_those_of_a_multiple_of_the_rate(rule):
    settings = {"sqrt_decay": False, "weight_decay": 0.1, **ALL_RULES[rule]}
    optimizer = getattr(keras_adamtype, rule)(
        0.05, rate_multipliers=MULTIPLIERS, track_terms=True, **settings
    )
    weights, steps = named_variables(), h.gradients(8, SHAPES)
    h.train(optimizer, weights, steps)
    apart = [Reference(rule, [1] * 3, 0.05 * x, **settings) for x in FACTORS.values()]
    for step in steps:
        for reference, gradient in zip(apart, step, strict=True):
            reference.step(gradient)
    wanted = np.concatenate([reference.x for reference in apart])
    np.testing.assert_allclose(h.flat(weights), wanted, atol=1e-5)
    for term in "step_energy", "oscillation":
        total = sum(reference.terms[term] for reference in apart)
        assert optimizer.terms()[term] == pytest.approx(total, rel=1e-3)


@pytest.mark.parametrize("rule", COUPLED)
def test_a_rule_with_one_stepsize_scales_each_step(rule):
    moved = []
    for multipliers in None, MULTIPLIERS:
        optimizer = h.make(rule, rate_multipliers=multipliers)
        h.train(optimizer, weights := named_variables(), h.gradients(5, SHAPES))
        moved.append(h.flat(weights) - 1)
    factors = np.repeat([*FACTORS.values()], 3)
    np.testing.assert_allclose(moved[1], moved[0] * factors, atol=1e-6)


@pytest.mark.parametrize("rule", [AMSGrad, SOAP])
def test_the_automatic_rate_keeps_the_ratio(rule):
    start = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")
    weights = [keras.Variable(start, name=name) for name in ("base", "head")]
    optimizer = rule("auto", total_steps=30, rate_multipliers={"base": 0.1})
    h.train(optimizer, weights, [step * 2 for step in h.gradients(30, [(4, 4)])])
    base, head = (h.numpy(weight) - start for weight in weights)
    assert np.abs(head).max() > 0.005
    np.testing.assert_allclose(base, 0.1 * head, atol=2e-6)


def test_the_logged_stepsizes_have_the_multipliers(tmp_path):
    optimizer = keras_adamtype.HeavyBall(0.1, rate_multipliers={"hidden/": 0.25})
    h.fit(h.small_model(optimizer), TermsLogger(tmp_path))
    logs = Logs(tmp_path)
    for layer, stepsize in ("hidden", 0.025), ("out", 0.1):
        logged = logs.last(f"layer_stepsize_median/net/{layer}/kernel")
        assert logged == pytest.approx(stepsize)


def test_they_outlast_saving_though_loading_changes_the_paths(tmp_path):
    model = h.small_model(AMSGrad(0.01, rate_multipliers={"^net/hidden/": 0.1}))
    h.fit(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.rate_multipliers == {"^net/hidden/": 0.1}
    for each in model, loaded:
        h.fit(each)
    np.testing.assert_array_equal(h.flat(loaded.weights), h.flat(model.weights))


def test_a_key_that_matches_nothing_is_refused_with_the_paths():
    model = h.small_model(AMSGrad(rate_multipliers={"backbone/": 0.1}))
    with pytest.raises(ValueError, match=r"'backbone/'.*net/hidden/kernel"):
        h.fit(model)


@pytest.mark.parametrize("value", [0.1, {"(": 1}, {"a": 0}, {"a": "1"}, {1: 1}])
def test_an_unfit_argument_is_refused_at_once(value):
    with pytest.raises(ValueError, match="rate_multipliers"):
        AMSGrad(rate_multipliers=value)


def test_they_are_fixed_once_the_optimizer_is_built():
    optimizer = AMSGrad()
    optimizer.build(named_variables())
    with pytest.raises(ValueError, match="fixed once"):
        optimizer.rate_multipliers = MULTIPLIERS
