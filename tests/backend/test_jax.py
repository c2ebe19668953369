import pytest

from tests import helpers as h

if h.BACKEND != "jax":
    pytest.skip("for jax only", allow_module_level=True)

import jax

pytestmark = pytest.mark.each_backend


@h.every_rule
@pytest.mark.parametrize("track_terms", [False, True])
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_lowers_for_accelerators(rule, track_terms, platform):
    weights = h.variables([(2**19 + 1,), (3, 4), ()])
    optimizer = h.make(rule, track_terms, sqrt_decay=True, global_clipnorm=1.0)
    optimizer.build(weights)
    values, state = [v.value for v in weights], [v.value for v in optimizer.variables]
    # With float64 switched off, none could show.
    with jax.enable_x64():
        export = jax.export.export(
            jax.jit(optimizer.stateless_apply), platforms=[platform]
        )
        module = export(state, values, values).mlir_module()
    assert "stablehlo.subtract" in module
    for unwanted in ("f64>", "callback", "stablehlo.custom_call", "stablehlo.while"):
        assert unwanted not in module


@pytest.mark.parametrize(
    "options",
    [{}, {"state_dtype": "bfloat16"}, {"learning_rate": "auto", "total_steps": 9}],
)
def test_the_guard_and_auto_lower_for_accelerators(options):
    weights = h.variables([(60, 2), (3,), (3,), (3,)])
    optimizer = h.make("Adam", guard=True, **options)
    optimizer.build(weights)
    values, state = [v.value for v in weights], [v.value for v in optimizer.variables]
    with jax.enable_x64():
        lowered = jax.jit(optimizer.stateless_apply).trace(state, values, values)
        for platform in ("tpu", "cuda"):
            assert "f64>" not in lowered.lower(lowering_platforms=(platform,)).as_text()


def test_data_and_model_parallelism_equal_one_device():
    output = h.run_python(
        h.ROOT / "tests/scripts/jax_devices.py",
        "Adam",
        "AdaGradNorm",
        "keras",
        "auto",
        JAX_NUM_CPU_DEVICES="4",
    )
    # The 3×4 kernel is split in two, and so are its m and v.
    expected = ["Adam 2 [(3, 2)]", "AdaGradNorm 0 []", "keras 2 [(3, 2)]"]
    assert output.splitlines() == [*expected, "auto 3 [(3, 2)]"]
