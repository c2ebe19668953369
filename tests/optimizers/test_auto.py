"""The automatic rate, update by update."""

import keras
import numpy as np
import pytest

import keras_adamtype
from keras_adamtype import AMSGrad, RMSprop, from_keras
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from keras_adamtype.records.format_1 import AUTO_SCALARS
from keras_adamtype.selftest.reference import AutoReference
from tests import helpers as h

# Each size divides the sample's, which is then exact.
SHAPES = [(4, 8), (8, 2), (8,), (4,), (4,), (4,), ()]
UPDATES, FAR = 40, 20.0
RULES = ["AdaGrad", "AdaGradMomentum", "RMSProp", "Adam", "NosAdam", "Adamax", "ADOPT"]


def first_weights(kind):
    """Return weights that look fresh, trained, trained in the kernels, or zero."""
    weights = [h.numpy(x) / 9 for x in h.variables(SHAPES)]
    if kind == "fresh":
        return [x * (x.ndim > 1) for x in weights]
    if kind == "trained kernels":
        return [99 * x**5 * (x.ndim > 1) for x in weights]
    return weights if kind == "trained" else [0 * x for x in weights]


def descend(
    optimizer, first, updates=UPDATES, repeats=1, factor=1, trust=1, dies_at=None
):
    """Yield the weights and the gradient of each update, on a far and noisy slope."""
    weights = [keras.Variable(x, dtype="float32") for x in first]
    optimizer.build(weights)
    auto_rate_of(getattr(optimizer, "inner_optimizer", optimizer)).plan(trust)
    for t, noise in enumerate(h.gradients(updates, SHAPES)):
        x = [h.numpy(w) for w in weights]
        gradient = [a - FAR + b for a, b in zip(x, noise, strict=True)]
        if dies_at and t >= dies_at:
            gradient[0][:], gradient[1][:4] = 0, 0
        for _ in range(repeats):
            h.apply(optimizer, h.tensors([factor * g for g in gradient]), weights)
        yield x, gradient, weights


def against_reference(
    rule,
    kind="fresh",
    length=UPDATES,
    updates=UPDATES,
    trust=1,
    dies_at=None,
    **options,
):
    """Assert that each update equals the reference's. Return the reference's rate."""
    first, period = first_weights(kind), options.get("gradient_accumulation_steps", 1)
    total, rate = length and length * period, AutoReference(first, length, trust)
    optimizer = h.make(rule, learning_rate="auto", total_steps=total, **options)
    reference = h.reference_for(rule, first, learning_rate=rate, **options)
    for _, gradient, weights in descend(
        optimizer, first, updates, period, 1, trust, dies_at
    ):
        reference.step(h.flat(gradient))
        assert h.numpy(optimizer.learning_rate) == pytest.approx(rate.rates[-1], 2e-4)
        np.testing.assert_allclose(h.flat(weights), reference.x, 1e-4, 1e-5)
    assert optimizer.terms() == pytest.approx(reference.terms, 2e-3)
    return rate


@pytest.mark.parametrize("kind", ["fresh", "trained", "trained kernels", "zeros"])
@pytest.mark.each_backend
def test_the_rate_matches_the_reference_from_any_initial_weights(kind):
    rate = against_reference("AMSGrad", kind)
    assert max(rate.rates) > 2 * rate.start
    assert (rate.start > 0.01) == (kind == "fresh")


@pytest.mark.parametrize(
    "rule", [h.case(r, is_slow=r not in h.SOME_RULES) for r in RULES]
)
def test_other_rules_match_the_reference(rule):
    against_reference(rule)


@pytest.mark.whole_xla
def test_the_rate_matches_the_reference_with_keras_optimizer_options():
    against_reference(
        "AMSGrad", global_clipnorm=50.0, weight_decay=0.1, gradient_accumulation_steps=2
    )


@h.once
def test_the_rate_matches_the_reference_as_units_die():
    healthy, dying = (against_reference("AMSGrad", dies_at=x) for x in (None, 5))
    assert dying.rates[30] < healthy.rates[30] / 10


@h.once
@pytest.mark.parametrize("trust", [0, 0.1])
def test_the_rate_matches_the_reference_with_little_trust(trust):
    assert max(against_reference("Adam", trust=trust).rates) < 0.01


@pytest.mark.each_backend
def test_past_total_steps_the_rate_stays_low_and_warns_once():
    with pytest.warns(RuntimeWarning, match="past `total_steps`") as caught:
        rate = against_reference("AMSGrad", length=20, trust=0)
    assert sum(each.category is RuntimeWarning for each in caught) == 1
    assert max(rate.rates[20:]) < max(rate.rates) / 10


@pytest.mark.each_backend
def test_a_run_may_be_longer_than_32_bits_count():
    against_reference("Adam", length=2**31, updates=3)


@h.once
def test_rate_scale_multiplies_the_rate():
    rates = []
    for scale in 1, 0.25:
        optimizer = h.auto(total_steps=9, rate_scale=scale)
        next(descend(optimizer, first_weights("fresh")))
        rates.append(h.numpy(optimizer.learning_rate))
    assert rates[1] == pytest.approx(rates[0] / 4)


@h.once
def test_without_a_run_length_the_rate_does_not_decay_and_warns_once():
    with pytest.warns(RuntimeWarning, match="total_steps") as caught:
        rate = against_reference("Adam", length=None)
    assert sum(each.category is RuntimeWarning for each in caught) == 1
    assert (np.diff(rate.rates) > 0).all()


@h.only_on("jax")
def test_the_distance_estimate_matches_optax_prodigy():
    """Both weigh an update by its squared rate, so Optax is given ours."""
    optax = pytest.importorskip("optax")
    theirs = optax.contrib.prodigy(betas=(0.0, 0.0), beta3=0.9995, estim_lr0=1.0)
    optimizer, first = h.auto(total_steps=UPDATES), first_weights("trained")
    state, largest = theirs.init(h.tensors(first)), 0
    for x, gradient, _ in descend(optimizer, first):
        state = state._replace(estim_lr=optimizer.learning_rate)
        state = theirs.update(h.tensors(gradient), state, h.tensors(x))[1]
        estimate = state.numerator_weighted / np.abs(h.flat(state.grad_sum)).sum()
        largest = max(largest, float(estimate))
        scalars = h.numpy(optimizer._runtime.store[0]["auto_scalars"])
        assert scalars[AUTO_SCALARS.index("distance")] == pytest.approx(largest, 1e-4)
    assert largest > 0.1


def final_weights(optimizer, **options):
    *_, (_, _, weights) = descend(optimizer, first_weights("fresh"), **options)
    return h.flat(weights)


@h.once
@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_the_scale_of_the_loss_does_not_matter(factor):
    ends = [
        final_weights(h.auto(total_steps=UPDATES, epsilon=0), factor=k)
        for k in (1, factor)
    ]
    np.testing.assert_allclose(*ends, 1e-3)


@h.once
def test_a_momentum_that_sums_takes_no_longer_steps():
    ends = [
        final_weights(RMSprop("auto", momentum=m, total_steps=99)) for m in (0, 0.9)
    ]
    assert np.abs(ends[1] - FAR).max() < FAR / 2 > np.abs(ends[0] - FAR).max()


def test_loss_scaling_and_16_bit_state_change_next_to_nothing():
    plain = final_weights(h.auto(total_steps=UPDATES))
    scaled = keras.optimizers.LossScaleOptimizer(h.auto(total_steps=UPDATES), 64.0)
    np.testing.assert_allclose(final_weights(scaled, factor=64), plain, 1e-4)
    small = final_weights(h.auto(total_steps=UPDATES, state_dtype="bfloat16"))
    np.testing.assert_allclose(small, plain, 0.03)


def test_an_update_that_the_guard_skips_leaves_no_trace():
    steps, ends = h.gradients(8, SHAPES), []
    for each in steps, [*steps[:3], [g * np.nan for g in steps[0]], *steps[3:]]:
        weights, optimizer = h.variables(SHAPES), h.auto(total_steps=8, guard=True)
        h.train(optimizer, weights, each)
        state = [v for v in optimizer.variables if v.name != "guard_counts"]
        ends.append(h.flat(weights + state))
    np.testing.assert_array_equal(*ends)


@h.only_on("tensorflow")
@pytest.mark.parametrize("rule", ["AdaGrad", "AMSGrad"])
def test_sparse_gradients_equal_dense_ones(rule):
    import tensorflow as tf

    ends = []
    for form in tf.convert_to_tensor, lambda same: same:
        weights = [keras.Variable(np.full((64, 4), 0.1, "float32"))]
        optimizer = h.make(rule, False, learning_rate="auto", total_steps=30)
        for t in range(30):
            rows = tf.IndexedSlices(
                tf.ones([3, 4]), tf.constant([1, 1, t % 4]), [64, 4]
            )
            optimizer.apply([form(rows)], weights)
        ends.append(h.flat([*weights, optimizer.learning_rate]))
    np.testing.assert_allclose(*ends, 1e-4)


@pytest.mark.each_backend
def test_a_variable_that_joins_late_or_has_no_gradient_does_no_harm():
    weights, optimizer = h.variables(SHAPES), h.auto(total_steps=8)
    steps = h.gradients(8, SHAPES)
    steps[0] = [0 * g for g in steps[0]]
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        h.train(optimizer, weights, [[None, *each[1:]] for each in steps[:4]])
    before = h.numpy(weights[0])
    h.train(optimizer, weights, steps[4:])
    assert 0 < np.abs(h.numpy(weights[0]) - before).max() < 0.01
    assert np.isfinite(h.flat(weights)).all()
    origin = optimizer._runtime.store[0]["auto_sample"][0, 0]
    np.testing.assert_allclose(h.numpy(origin)[::8], before.ravel())


@h.once
@pytest.mark.parametrize("rule", sorted({*h.RULES} - {*RULES, "AMSGrad"}))
def test_unsupported_rules_refuse_auto_by_name(rule):
    with pytest.raises(ValueError, match=f'{rule} cannot take learning_rate="auto"'):
        getattr(keras_adamtype, rule)("auto")


@h.once
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: AMSGrad("Auto"), 'a callable or "auto"'),
        (lambda: AMSGrad(total_steps=9), "only for"),
        (lambda: AMSGrad(rate_scale=2), "only for"),
        (lambda: AMSGrad("auto", rate_scale=0), "rate_scale"),
        (lambda: AMSGrad("auto", total_steps=0), "integer >= 1"),
        (lambda: setattr(AMSGrad("auto"), "learning_rate", 0.1), "nothing else"),
        (lambda: setattr(AMSGrad("auto"), "sqrt_decay", True), "nothing else"),
        (lambda: setattr(AMSGrad(), "learning_rate", "auto"), "a new optimizer"),
    ],
)
def test_misuse_of_auto_raises_an_error_that_names_it(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()


@h.once
def test_the_extra_state_is_bounded_and_exists_only_with_auto():
    weights, sizes = h.variables([(2000, 500), (500,)]), []
    for optimizer in AMSGrad(), from_keras(AMSGrad("auto"), track_terms=True):
        optimizer.build(weights)
        sizes.append(sum(np.prod(v.shape) for v in optimizer.variables))
    assert optimizer.get_config()["learning_rate"] == "auto"
    assert 0 < sizes[1] - sizes[0] < 1100
