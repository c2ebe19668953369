"""Variables in half and double precision, and loss scaling."""

import keras
import numpy as np
import pytest

from keras_adamtype import AMSGrad, ConvergenceMonitor
from tests import helpers as h
from tests.logs import Logs

pytestmark = pytest.mark.each_backend


@pytest.mark.default_xla
@h.every_rule
@pytest.mark.parametrize(
    ("dtype", "size"), [("bfloat16", 0.5), ("float16", 1e-3), ("float16", 300.0)]
)
def test_half_precision_takes_the_float32_step_rounded(rule, dtype, size):
    options = {"learning_rate": 1e-3, "beta_2": 0.999, "epsilon": 1e-8}
    options = {k: v for k, v in options.items() if k in h.make(rule).get_config()}
    weights = [keras.Variable(np.zeros(2), dtype=dtype)]
    optimizer = h.make(rule, **options)
    reference = h.reference_for(rule, weights, **options)
    gradient = h.tensors([[size, -size]], dtype)
    for _ in range(3):
        reference.x = h.flat(weights)
        reference.step(h.flat(gradient))
        optimizer.apply(gradient, weights)
        rounded = h.flat(h.tensors([reference.x.astype("float32")], dtype))
        np.testing.assert_array_equal(h.flat(weights), rounded)
    # A change in e is the difference of two float32 numbers of the size of e.
    rounding = 2**-23 * reference.e.sum()
    assert optimizer.terms() == pytest.approx(reference.terms, rel=1e-4, abs=rounding)
    assert {v.dtype for v in optimizer.variables} <= {"float32", "int32", "int64"}


@h.every_rule
@pytest.mark.parametrize(("dtype", "floor"), [("float16", 1e-8), ("float32", 0)])
def test_zero_gradient_moves_nothing(rule, dtype, floor):
    floors = {"epsilon", "b0", "gamma"} & h.RULES[rule].keys()
    optimizer = h.make(rule, **dict.fromkeys(floors, floor))
    weights = h.variables(dtype=dtype)
    before = h.flat(weights)
    h.train(optimizer, weights, [[np.zeros(shape) for shape in h.SHAPES]] * 2)
    np.testing.assert_array_equal(h.flat(weights), before)
    assert np.isfinite(list(optimizer.terms().values())).all()


@h.every_rule
def test_float64_keeps_its_digits(rule, float64):
    weights = h.variables(dtype="float64")
    # Keras stores the rate as float32, so this one is exact there.
    optimizer = h.make(rule, learning_rate=0.0625)
    reference = h.reference_for(rule, weights, learning_rate=0.0625)
    h.train(optimizer, weights, h.gradients(8), reference)
    h.assert_matches(optimizer, weights, reference, tolerance=1e-11)


def test_variables_of_several_types_share_one_norm(float64):
    weights = h.variables([(3,)], "float64") + h.variables([(2,)], "float32")
    optimizer = h.make("AdaGradNorm")
    reference = h.reference_for("AdaGradNorm", weights)
    for step in h.gradients(4, [(3,), (2,)]):
        optimizer.apply(h.tensors(step[:1], "float64") + h.tensors(step[1:]), weights)
        reference.step(h.flat(step))
    h.assert_matches(optimizer, weights, reference)


def test_half_precision_floatx_does_not_round_the_rate():
    keras.config.set_floatx("float16")
    try:
        optimizer = AMSGrad(1e-8)
    finally:
        keras.config.set_floatx("float32")
    assert h.numpy(optimizer.learning_rate) == pytest.approx(1e-8)


@h.every_rule
def test_loss_scaling_skips_an_overflow_in_weights_and_terms(rule):
    weights, steps, inner = h.variables(), h.gradients(5), h.make(rule)
    optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=8.0)
    reference = h.reference_for(rule, weights)
    for step, scale in zip(steps, [8, 8, np.inf, 4, 4], strict=True):
        h.train(optimizer, weights, [[g * scale for g in step]])
        if scale != np.inf:
            reference.step(h.flat(step))
    h.assert_matches(inner, weights, reference)


def test_monitor_counts_updates_under_mixed_float16(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = h.small_model(AMSGrad())
    finally:
        keras.config.set_dtype_policy("float32")
    x, y = h.regression_data()
    y *= 0.1
    y[[5, 17]] = 6e4
    monitor = ConvergenceMonitor(tmp_path, 1)
    model.fit(x / 10, y, batch_size=4, shuffle=False, verbose=0, callbacks=[monitor])
    assert Logs(tmp_path).steps() == [1, 2, 3, 4, 5, 6]
    assert np.isfinite(list(model.optimizer.inner_optimizer.terms().values())).all()
