"""The optimizers' arguments: their ranges, defaults, help and config."""

import json
import re

import keras
import numpy as np
import pytest

import keras_adamtype
from keras_adamtype import SGD, AdaFom, AdaGradMomentum, AMSGrad
from tests import helpers as h


@pytest.mark.parametrize(
    ("rule", "name", "value", "allowed"),
    [
        *[(rule, "learning_rate", -1, "[0, inf)") for rule in h.RULES],
        ("Adam", "learning_rate", float("nan"), "[0, inf)"),
        ("Adam", "learning_rate", "0.1", "[0, inf)"),
        ("Adam", "beta_1", 1.5, "[0, 1)"),
        ("HeavyBall", "beta_1", None, "[0, 1)"),
        ("Adam", "beta_1", keras.optimizers.schedules.CosineDecay(2.0, 5), "[0, 1)"),
        ("RMSProp", "beta_2", 1, "[0, 1)"),
        ("AdaGrad", "epsilon", -1, "[0, inf)"),
        ("AdaGradNorm", "b0", -1, "[0, inf)"),
        ("ClippedSGD", "gamma", -1, "[0, inf)"),
        ("SGD", "weight_decay", -0.1, "[0, inf)"),
        ("SGD", "clipnorm", -1, "[0, inf)"),
        ("SGD", "loss_scale_factor", 0, "(0, inf)"),
        ("SGD", "gradient_accumulation_steps", 2.5, ">= 2"),
        ("SGD", "sqrt_decay", "yes", "True or False"),
        ("SGD", "guard", "yes", "True or False"),
        ("RMSProp", "nesterov", True, "needs momentum"),
        ("SGD", "jit_compile", "yes", '"auto"'),
        ("SGD", "beta_1", 0.9, "not recognized"),
    ],
)
def test_bad_argument_is_named_with_its_range(rule, name, value, allowed):
    with pytest.raises(ValueError, match=name) as error:
        getattr(keras_adamtype, rule)(**{name: value})
    assert allowed in str(error.value)


@h.every_rule
@pytest.mark.parametrize("rate", [1, np.float32(0.5), np.int64(2), np.array(0.25)])
def test_any_real_number_is_a_learning_rate(rule, rate):
    assert h.make(rule, learning_rate=rate).get_config()["learning_rate"] == rate


@h.every_rule
def test_config_survives_json(rule):
    options = {
        "sqrt_decay": True,
        "jit_compile": False,
        "weight_decay": np.float32(0.5),
    }
    if "beta_1" in h.RULES[rule]:
        options["beta_1"] = keras.optimizers.schedules.CosineDecay(0.9, 10)
    optimizer = h.make(rule, **options)
    text = json.dumps(keras.optimizers.serialize(optimizer))
    copy = keras.optimizers.deserialize(json.loads(text))
    assert type(copy) is type(optimizer)
    assert copy.get_config() == optimizer.get_config()
    weights = h.variables()
    reference = h.reference_for(rule, weights, **options)
    h.train(copy, weights, h.gradients(4), reference)
    h.assert_matches(copy, weights, reference)


def test_plain_callables_work_as_in_keras():
    weights = h.variables()
    optimizer = h.make("Adam", learning_rate=lambda: 0.05, beta_1=lambda: 0.8)
    reference = h.reference_for("Adam", weights)
    h.train(optimizer, weights, h.gradients(4), reference)
    h.assert_matches(optimizer, weights, reference)


def test_a_setting_changed_in_mid_run_takes_effect():
    weights, steps = h.variables(), h.gradients(6)
    optimizer, reference = h.make("Adam"), h.reference_for("Adam", weights)
    h.train(optimizer, weights, steps[:3], reference)
    optimizer.beta_2 = reference.options["beta_2"] = 0.6
    h.train(optimizer, weights, steps[3:], reference)
    h.assert_matches(optimizer, weights, reference)


def test_no_momentum_is_stored_for_beta_1_zero():
    with_momentum, without = AMSGrad(), AMSGrad(beta_1=0)
    for optimizer in (with_momentum, without):
        optimizer.build(h.variables())
    assert len(with_momentum.variables) - len(without.variables) == len(h.SHAPES)
    with pytest.raises(ValueError, match="stores no momentum"):
        without.beta_1 = 0.9


def test_integer_variables_are_refused():
    with pytest.raises(ValueError, match="floating-point"):
        SGD().build([keras.Variable([1], dtype="int32", trainable=False)])


def test_adafom_is_an_alias_of_adagrad_momentum():
    assert AdaFom is AdaGradMomentum


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        ("Padam", "power", 0.7),
        ("Padam", "root_epsilon", -1),
        ("NosAdam", "gamma", -1),
        ("ClippedSGD", "gamma", -1),
        ("NormalizedSGD", "gamma", float("nan")),
        ("AdaGradNorm", "b0", -1),
        ("AdaGradMomentum", "initial_accumulator_value", -1),
        ("HeavyBall", "sum_gradients", "yes"),
        ("SGD", "learning_rate", -1.0),
    ],
)
def test_a_bad_attribute_gets_the_same_error_as_a_bad_argument(rule, name, value):
    with pytest.raises(ValueError, match=name) as at_construction:
        h.make(rule, **{name: value})
    optimizer = h.make(rule)
    with pytest.raises(ValueError, match=name) as later:
        setattr(optimizer, name, value)
    assert str(later.value) == str(at_construction.value)
    assert optimizer.get_config()[name] == h.make(rule).get_config()[name]


@h.every_rule
def test_help_describes_every_argument(rule):
    optimizer = h.make(rule)
    described = re.findall(r"^    (\w+)[=:]", type(optimizer).__doc__, re.M)
    assert sorted(described) == sorted(optimizer.get_config())


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("Adam(amsgrad=True)", "AMSGrad()"),
        ("Adam(3e-4, amsgrad=False)", "Adam(learning_rate=0.0003)"),
        (
            "SGD(momentum=0.9)",
            "HeavyBall(learning_rate=0.01, beta_1=0.9, sum_gradients=True)",
        ),
        ("RMSProp(rho=0.9)", "RMSProp(beta_2=0.9)"),
        (
            "RMSProp(rho=0.9, centered=True)",
            "RMSprop(rho=0.9, centered=True)",
        ),
        (
            "AMSGrad(lr=0.1, betas=(0.5, 0.9))",
            "AMSGrad(learning_rate=0.1, beta_1=0.5, beta_2=0.9)",
        ),
        ("AMSGrad(beta1=0.5, use_locking=False)", "AMSGrad(beta_1=0.5)"),
    ],
)
def test_another_librarys_argument_gets_the_line_to_type(wrong, right):
    names = {name: getattr(keras_adamtype, name) for name in [*h.RULES, "RMSprop"]}
    with pytest.raises(ValueError, match=re.escape(f"Write `{right}`.")):
        eval(wrong, names)
    assert isinstance(eval(right, names), keras.Optimizer)


@pytest.mark.parametrize("rule", ["Adam", "AMSGrad"])
@pytest.mark.parametrize("options", [{}, {"beta_2": 0.999}])
def test_by_default_early_steps_equal_the_learning_rate_as_in_keras(rule, options):
    weights, optimizer = h.variables([(2,)]), getattr(keras_adamtype, rule)(**options)
    start = h.flat(weights)
    h.train(optimizer, weights, [[[1.0, 3.0]]] * 20)
    assert start - h.flat(weights) == pytest.approx(20 * 1e-3, rel=1e-3)


@h.only_on("torch")
@pytest.mark.parametrize("rule", h.RULES)
def test_no_default_rate_blows_up_on_an_ordinary_regression(rule):
    x = np.random.default_rng(0).normal(size=(3200, 8)).astype("float32")
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(1)])
    model.compile(getattr(keras_adamtype, rule)(), "mse")
    losses = model.fit(x, 20 + 10 * x[:, 0], epochs=2, verbose=0).history["loss"]
    assert losses[-1] < (2 if rule == "SGD" else 500)
