"""Lowering for accelerators, counts of compilations, and several devices, on JAX."""

import pytest

from tests import helpers as h

if h.BACKEND != "jax":
    pytest.skip("for jax only", allow_module_level=True)

import re
from typing import ClassVar

import jax
import keras
import numpy as np

from keras_adamtype import ConvergenceMonitor
from keras_adamtype.backend import platform

pytestmark = pytest.mark.each_backend
_UNWANTED = re.compile(r"f64>|callback|stablehlo\.(custom_call|while|case|if)\b")


@h.every_rule
@pytest.mark.parametrize("track_terms", [False, True])
@pytest.mark.parametrize("target", ["tpu", "cuda"])
def test_the_update_lowers_for_accelerators(rule, track_terms, target):
    weights = h.variables([(2**19 + 1,), (3, 4), ()])
    optimizer = h.make(rule, track_terms, sqrt_decay=True, global_clipnorm=1.0)
    optimizer.build(weights)
    values, state = [v.value for v in weights], [v.value for v in optimizer.variables]
    # With float64 switched off, none could show.
    with jax.enable_x64(), platform.pretending("gpu"):
        export = jax.export.export(
            jax.jit(optimizer.stateless_apply), platforms=[target]
        )
        module = export(state, values, values).mlir_module()
    assert "stablehlo.subtract" in module
    assert not _UNWANTED.search(module)


@pytest.mark.parametrize(
    "options",
    [{}, {"state_dtype": "bfloat16"}, {"learning_rate": "auto", "total_steps": 9}],
)
def test_the_guard_and_auto_lower_for_accelerators(options):
    weights = h.variables([(60, 2), (3,), (3,), (3,)])
    optimizer = h.make("Adam", guard=True, **options)
    optimizer.build(weights)
    values, state = [v.value for v in weights], [v.value for v in optimizer.variables]
    with jax.enable_x64(), platform.pretending("gpu"):
        lowered = jax.jit(optimizer.stateless_apply).trace(state, values, values)
        for target in ("tpu", "cuda"):
            module = lowered.lower(lowering_platforms=(target,)).as_text()
            assert not _UNWANTED.search(module)


def test_jax_arrays_cause_no_more_compilations_than_numpy_arrays(tmp_path, caplog):
    def compilations(convert, rows):
        x = np.random.default_rng(0).normal(size=(rows, 40_000)).astype("float32")
        model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1e-6), "mse")
        data, monitor = (convert(x), convert(x[:, :1])), ConvergenceMonitor(tmp_path)
        caplog.clear()
        with jax.log_compiles():
            model.fit(*data, verbose=0, callbacks=[monitor])
        return caplog.text.count("Finished XLA compilation")

    compilations(np.asarray, 64)
    assert 0 < compilations(jax.device_put, 64) <= compilations(np.asarray, 64)


def test_a_healthy_run_compiles_its_forward_pass_once_more(tmp_path):
    class Noting(keras.layers.Layer):
        # The monitor calls a copy of the layer, which shares only its class.
        shapes: ClassVar = []

        def call(self, x):
            self.shapes.append(x.shape)
            return x

    def traces(*callbacks):
        layers = [keras.Input((3,)), Noting(), keras.layers.Dense(2, "tanh")]
        model = keras.Sequential(layers)
        model.compile(h.make("AMSGrad"), "mse")
        Noting.shapes.clear()
        h.fit(model, *callbacks, epochs=20)
        return len(Noting.shapes)

    assert traces(ConvergenceMonitor(tmp_path, verbose=False)) == traces() + 1


def test_data_and_model_parallelism_equal_one_device():
    output = h.run_python(
        h.ROOT / "tests/scripts/jax_devices.py",
        "Adam",
        "AdaGradNorm",
        "keras",
        "auto",
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="4",
    )
    # The 3×4 kernel is split in two, and so are its m and v.
    expected = ["Adam 2 [(3, 2)]", "AdaGradNorm 0 []", "keras 2 [(3, 2)]"]
    assert output.splitlines() == [*expected, "auto 3 [(3, 2)]"]
