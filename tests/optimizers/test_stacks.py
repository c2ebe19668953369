"""Small variables are updated as a stack, with the same result."""

import numpy as np
import pytest

from keras_adamtype.backend.active import ops
from keras_adamtype.terms.reader import OptimizerReader
from tests import helpers as h

pytestmark = [
    pytest.mark.each_backend,
    pytest.mark.skipif(h.BACKEND == "jax", reason="JAX stacks nothing"),
]

SHAPES = [(2, 3), (), (5,), (2, 3), (), (2, 3), (0,), (), (2, 3), (0,), (0,)]


@h.every_rule
def test_stacked_variables_match_the_reference(rule):
    weights, options = h.variables(SHAPES), {"global_clipnorm": 2.0}
    optimizer = h.make(rule, **options)
    reference = h.reference_for(rule, weights, **options)
    h.train(optimizer, weights, h.gradients(10, SHAPES), reference)
    h.assert_matches(optimizer, weights, reference)


@pytest.mark.parametrize(
    ("rule", "dtype", "options"),
    [
        ("Adam", "float32", {"clipnorm": 1.0, "weight_decay": 0.1}),
        ("Adam", "float32", {"use_ema": True, "gradient_accumulation_steps": 2}),
        ("RMSProp", "bfloat16", {}),
        ("ClippedSGD", "float64", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.matrix
def test_a_stacked_variable_gets_the_update_it_would_get_alone(
    rule, dtype, options, monkeypatch
):
    def run():
        weights, steps = h.variables(SHAPES, dtype), h.gradients(6, SHAPES)
        steps[3][0] = steps[4][1] = None
        optimizer = h.make(rule, **options)
        optimizer.exclude_from_weight_decay([weights[3]])
        h.train(optimizer, weights, steps)
        layers = OptimizerReader(optimizer, 1).terms()[1]
        terms = [[*t.values()] for t in layers.values()]
        state = [v for v in optimizer.variables if "term_sums" not in v.path]
        return h.flat(weights + state), terms

    stacked = run()
    monkeypatch.setattr(ops, "stacking_key", lambda variable: None)
    for actual, expected in zip(stacked, run(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


def test_a_nan_in_a_stack_shows_only_in_its_own_variables_terms():
    weights, steps = h.variables(SHAPES), h.gradients(2, SHAPES)
    steps[1][5][0, 1] = np.nan
    optimizer = h.make("Adam")
    h.train(optimizer, weights, steps)
    watch = OptimizerReader(optimizer, 1)
    sums = watch.terms()[1]
    broken = [name for name in sums if np.isnan(sums[name]["grad_norm_sq"])]
    assert broken == [watch.names()[5]]
