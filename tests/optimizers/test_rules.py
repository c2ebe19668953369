"""One matrix: every rule against the float64 reference, in weights and terms."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_adamtype import SGD, AdaGrad, AMSGrad
from tests import helpers as h

pytestmark = pytest.mark.each_backend

schedules = keras.optimizers.schedules
FALLING_RATE = schedules.InverseTimeDecay(0.1, 3, 1.0)
FALLING_BETA = schedules.PolynomialDecay(0.9, 10, 0.0)

VARIANTS = {
    "plain": {},
    "sqrt_decay": {"sqrt_decay": True},
    "scheduled_rate": {"learning_rate": FALLING_RATE, "weight_decay": 0.1},
    "not_compiled": {"jit_compile": False},
    "clipvalue": {"clipvalue": 0.5},
    "global_clipnorm": {"global_clipnorm": 2.0},
    "scheduled_beta_1": {"beta_1": FALLING_BETA},
    "no_momentum": {"beta_1": 0},
    "small_beta_2": {"beta_2": 0.1},
    "power_by_roots": {"power": 0.125},
    "no_epsilon": {"epsilon": 0},
    "bias_correction": {"bias_correction": True},
    "corrected_schedule": {"bias_correction": True, "beta_1": FALLING_BETA},
    "nesterov": {"nesterov": True, "beta_1": 0.7},
    "nadam": {"nesterov": True, "bias_correction": True, "beta_1": FALLING_BETA},
}


def accepts(rule, options):
    return options.keys() - {"nesterov"} <= h.make(rule).get_config().keys()


@pytest.mark.parametrize(
    ("rule", "variant"),
    [
        h.case(r, v, is_slow=r not in h.SOME_RULES and v != "plain")
        for r in h.RULES
        for v in VARIANTS
        if accepts(r, VARIANTS[v])
    ],
)
@pytest.mark.default_xla
def test_weights_and_terms_match_the_float64_reference(rule, variant):
    weights, options = h.variables(), VARIANTS[variant]
    optimizer = h.make(rule, **{"jit_compile": "auto", **options})
    reference = h.reference_for(rule, weights, **options)
    h.train(optimizer, weights, h.gradients(25), reference)
    h.assert_matches(optimizer, weights, reference)


@h.every_rule
def test_untracked_run_has_the_same_weights_and_layout(rule):
    weights = h.variables()
    optimizer, reference = (
        h.make(rule, track_terms=False, jit_compile="auto"),
        h.reference_for(rule, weights),
    )
    h.train(optimizer, weights, h.gradients(10), reference)
    np.testing.assert_allclose(h.flat(weights), reference.x, atol=2e-6)
    assert set(optimizer.terms().values()) == {0}
    tracked = h.make(rule)
    tracked.build(weights)
    assert [v.shape for v in tracked.variables] == [
        v.shape for v in optimizer.variables
    ]


@h.every_rule
def test_tracking_can_start_in_mid_run(rule):
    weights, steps = h.variables(), h.gradients(10)
    optimizer = h.make(rule, track_terms=False, sqrt_decay=True)
    reference = h.reference_for(rule, weights, sqrt_decay=True)
    h.train(optimizer, weights, steps[:5], reference)
    optimizer.track_terms = True
    reference.terms = dict.fromkeys(reference.terms, 0)
    h.train(optimizer, weights, steps[5:], reference)
    h.assert_matches(optimizer, weights, reference)


@pytest.mark.default_xla
@pytest.mark.parametrize("rule", ["AMSGrad", "NormalizedSGD"])
def test_variables_larger_than_a_block_match_the_reference(rule):
    shapes = [(1201, 1003), (2**19 + 1,), (7,)]
    weights = h.variables(shapes)
    optimizer = h.make(rule, jit_compile="auto")
    reference = h.reference_for(rule, weights)
    h.train(optimizer, weights, h.gradients(3, shapes), reference)
    h.assert_matches(optimizer, weights, reference)


@pytest.mark.default_xla
@pytest.mark.parametrize("jit_compile", ["auto", False])
@pytest.mark.parametrize("jump", [1e8, 1e13])
def test_term_sums_keep_small_increments_after_a_huge_one(jump, jit_compile):
    weights = h.variables([()])
    optimizer = SGD(1.0, track_terms=True, jit_compile=jit_compile)
    h.train(optimizer, weights, [[np.sqrt(0.09 * jump)]])
    before = optimizer.terms()
    h.train(optimizer, weights, [[0.3]] * 200)
    for key in ("step_energy", "grad_norm_sq"):
        assert optimizer.terms()[key] - before[key] == pytest.approx(
            200 * 0.09, rel=1e-3
        )


def test_coordinates_without_gradient_sit_at_alpha_over_epsilon():
    weights = h.variables([(2,)])
    optimizer = AMSGrad(bias_correction=False, track_terms=True)
    h.train(optimizer, weights, [[[1.0, 0.0]]] * 2 + [[[0.0, 0.0]]])
    quiet = optimizer.terms()["oscillation"]
    assert quiet == pytest.approx(1e-3 / 0.1 - 1e-3 / np.sqrt(0.0199), rel=1e-4)
    h.train(optimizer, weights, [[[0.0, 1.0]]])
    assert optimizer.terms()["oscillation"] == pytest.approx(1e5, rel=1e-4)


def test_adagrad_defaults_to_the_textbook_rule():
    weights, steps = h.variables(), h.gradients(8)
    g = np.array([h.flat(step) for step in steps])
    expected = h.flat(weights) - np.sum(0.01 * g / np.sqrt(np.cumsum(g**2, 0)), 0)
    h.train(AdaGrad(0.01), weights, steps)
    np.testing.assert_allclose(h.flat(weights), expected, atol=1e-6)


@settings(max_examples=25)
@given(
    rule=st.sampled_from(sorted(h.RULES)),
    shapes=st.lists(st.lists(st.integers(0, 4), max_size=3).map(tuple), max_size=3),
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
    options=st.fixed_dictionaries(
        {"learning_rate": st.floats(1e-3, 0.1), "sqrt_decay": st.booleans()},
        optional={
            "beta_1": st.floats(0, 0.99),
            "beta_2": st.floats(0, 0.9999),
            "epsilon": st.floats(1e-10, 1),
            "bias_correction": st.booleans(),
            "weight_decay": st.floats(0, 0.5),
            "global_clipnorm": st.floats(0.1, 10),
        },
    ),
)
def test_any_shapes_types_and_settings_match_the_reference(
    rule, shapes, dtype, options
):
    options = {k: v for k, v in options.items() if accepts(rule, {k: v})}
    shapes = [*shapes, (2,)]
    weights = h.variables(shapes, dtype)
    optimizer, reference = (
        h.make(rule, **options),
        h.reference_for(rule, weights, **options),
    )
    half_ulp = {"float32": 1e-6, "float16": 2**-11, "bfloat16": 2**-8}[dtype]
    for step in h.gradients(4, shapes):
        step = h.tensors(step, dtype)
        reference.x = h.flat(weights)
        reference.step(h.flat(step))
        optimizer.apply(step, weights)
        np.testing.assert_allclose(
            h.flat(weights), reference.x, rtol=half_ulp, atol=2e-6
        )
    # A change in e is the difference of two float32 numbers of the size of e.
    rounding = 1e-6 * reference.e.sum()
    assert optimizer.terms() == pytest.approx(reference.terms, rel=1e-4, abs=rounding)


@pytest.mark.parametrize("rule", ["SGD", "AMSGrad"])
@pytest.mark.parametrize("listed_twice_at_build", [False, True])
def test_gradients_of_a_variable_listed_twice_are_summed(rule, listed_twice_at_build):
    (x,), optimizer = h.variables([(3,)]), h.make(rule, use_ema=True)
    reference = h.reference_for(rule, [x])
    optimizer.build([x, x] if listed_twice_at_build else [x])
    for a, b in h.gradients(3, [(3,), (3,)]):
        optimizer.apply_gradients(zip(h.tensors([a, b]), [x, x], strict=True))
        reference.step(a + b)
    h.assert_matches(optimizer, [x], reference)


@pytest.mark.parametrize("period", [None, 3])
def test_training_goes_on_past_a_32_bit_count(period):
    weights, start = h.variables([()]), 2**31 - 5  # a multiple of 3
    optimizer = h.make(
        "Adam",
        bias_correction=True,
        sqrt_decay=True,
        learning_rate=100.0,
        beta_1=0,
        beta_2=0,
        epsilon=0,
        gradient_accumulation_steps=period,
    )
    optimizer.build(weights)
    optimizer.variables[0].assign(start)
    before = h.flat(weights)
    h.train(optimizer, weights, [[1.0]] * 12)
    updates = 12 // (period or 1)
    step = 100 / np.sqrt(start / (period or 1))
    assert before - h.flat(weights) == pytest.approx(updates * step, rel=1e-3)
    assert optimizer.terms()["steps"] == updates


@pytest.mark.default_xla
@pytest.mark.parametrize(
    ("rule", "options", "size"),
    [
        ("ClippedSGD", {}, 1e20),
        ("NormalizedSGD", {}, 1e30),
        ("NormalizedSGD", {"gamma": 0}, 1e-25),
        ("AdaGradNorm", {}, 1e20),
        ("AdaGradNorm", {}, 3e18),
        ("Adam", {"global_clipnorm": 1.0}, 1e20),
    ],
)
def test_a_gradient_whose_square_leaves_float32_gives_the_right_step(
    rule, options, size
):
    weights, optimizer = h.variables(), h.make(rule, jit_compile="auto", **options)
    reference = h.reference_for(rule, weights, **options)
    steps = [[size * g for g in step] for step in h.gradients(8)]
    h.train(optimizer, weights, [*steps, *h.gradients(2)], reference)
    np.testing.assert_allclose(h.flat(weights), reference.x, atol=5e-6)


def test_clipnorm_of_a_gradient_whose_square_overflows():
    weights = h.variables([(2,)] * 3)
    before = h.flat(weights)
    h.train(SGD(1.0, clipnorm=1.0), weights, [[[3e20, 4e20], [0.3, 0.4], [3.0, 4.0]]])
    assert before - h.flat(weights) == pytest.approx(
        [0.6, 0.8, 0.3, 0.4, 0.6, 0.8], 1e-5
    )
