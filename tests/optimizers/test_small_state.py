"""`state_dtype="bfloat16"`."""

import math

import keras
import numpy as np
import pytest

from keras_adamtype import AdaGrad, AMSGrad, ConvergenceMonitor, RMSProp, from_keras
from keras_adamtype.backend.active import ops
from keras_adamtype.optimizers import rounding
from tests import helpers as h

pytestmark = pytest.mark.each_backend

SMALL = {"state_dtype": "bfloat16"}


def test_amsgrad_keeps_six_bytes_per_parameter():
    weights, optimizer = h.variables([(100, 7)]), AMSGrad(use_ema=True, **SMALL)
    optimizer.build(weights)
    types = [v.dtype for v in optimizer.variables if v.shape == (100, 7)]
    # The average stands in for the weights, and keeps their digits.
    assert types == ["float32"] + ["bfloat16"] * 3


@h.every_rule
@pytest.mark.parametrize("guard", [False, True])
def test_steps_and_terms_stay_near_the_reference(rule, guard):
    shapes = [(40, 30), (50,), (50,), (50,)]
    weights, steps = h.variables(shapes), h.gradients(12, shapes)
    optimizer, reference = (
        h.make(rule, guard=guard, **SMALL),
        h.reference_for(rule, weights),
    )
    h.train(optimizer, weights, steps[:6], reference)
    if guard:
        before = h.flat(weights + optimizer.variables[6:-3])
        h.train(optimizer, weights, [[g * np.nan for g in steps[0]]])
        np.testing.assert_array_equal(
            h.flat(weights + optimizer.variables[6:-3]), before
        )
    h.train(optimizer, weights, steps[6:], reference)
    # A twelfth of one step, after twelve.
    np.testing.assert_allclose(h.flat(weights), reference.x, atol=4e-3)
    assert optimizer.terms() == pytest.approx(reference.terms, rel=0.01)


@pytest.mark.parametrize(
    ("make", "expected"),
    [(AdaGrad, 1000), (lambda **k: RMSProp(beta_2=0.999, **k), 1 - 0.999**1000)],
    ids=["sum", "average"],
)
def test_changes_below_the_resolution_add_up(make, expected):
    """Rounded to nearest, the sum would stop at 256 and the average at 0.25."""
    weights, optimizer = h.variables([(500,)]), make(**SMALL)
    for _ in range(1000):
        optimizer.apply([keras.ops.ones(500)], weights)
    state = h.numpy(optimizer.variables[-1])
    assert state.mean() == pytest.approx(expected, rel=2e-3)
    assert np.abs(state / expected - 1).max() < 0.05


def test_rounding_keeps_what_is_not_finite():
    all_bits = np.array([0x7FFFFFFF, -1], "int32").view("float32")
    x = keras.ops.convert_to_tensor(
        np.r_[all_bits, np.float32([math.inf, -math.inf, 0])]
    )
    rounded = rounding._rounded(x, ops.coordinates(x) + 65000)
    np.testing.assert_array_equal(
        h.numpy(rounded), [math.nan] * 2 + [math.inf, -math.inf, 0]
    )


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_a_run_with_bfloat16_state_resumes_exactly(name, tmp_path):
    model, resumed = (h.small_model(AMSGrad(0.05, **SMALL)) for _ in "ab")
    h.fit(model)
    if name == "m.keras":
        model.save(tmp_path / name)
        resumed = keras.saving.load_model(tmp_path / name)
    else:
        model.save_weights(tmp_path / name)
        resumed.load_weights(tmp_path / name)
    for each in model, resumed:
        h.fit(each)
    np.testing.assert_array_equal(
        *(h.flat(each.weights + each.optimizer.variables) for each in (model, resumed))
    )


@pytest.mark.filterwarnings("error:ConvergenceMonitor")
def test_a_keras_run_continues_in_bfloat16_state_under_the_monitor(tmp_path):
    model, twin = (h.small_model(keras.optimizers.Adam(0.01)) for _ in "ab")
    h.fit(model)
    model.compile(from_keras(model.optimizer, **SMALL), "mse")
    h.fit(model, ConvergenceMonitor(tmp_path, verbose=False))
    h.fit(twin, epochs=2)
    assert model.optimizer.variables[-1].dtype == "bfloat16"
    np.testing.assert_allclose(h.flat(model.weights), h.flat(twin.weights), atol=1e-3)


def test_state_dtype_refuses_other_types_and_a_change_after_build():
    with pytest.raises(ValueError, match="Received: state_dtype='float16'"):
        AMSGrad(state_dtype="float16")
    optimizer = AMSGrad()
    optimizer.build(h.variables())
    with pytest.raises(ValueError, match="fixed once the optimizer is built"):
        optimizer.state_dtype = "bfloat16"
