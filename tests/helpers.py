import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_adamtype
from keras_adamtype.selftest.reference import RULES, Reference

BACKEND = keras.backend.backend()
IS_OLD_KERAS = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)
ROOT = Path(__file__).parents[1]
SHAPES = [(3, 4), (5,), ()]

_STATELESS = {}

# XLA takes seconds for each, so CI takes one rule of each structure.
SOME_RULES = ["HeavyBall", "AdaGrad", "AMSGrad", "ADOPT", "AdaGradNorm"]


def case(*values, is_slow):
    return pytest.param(*values, marks=[pytest.mark.slow] * is_slow)


every_rule = pytest.mark.parametrize(
    "rule", [case(rule, is_slow=rule not in SOME_RULES) for rule in RULES]
)
only_on = pytest.mark.only_on
# For tests that do not depend on the back end, or that start their own.
once = only_on("tensorflow")

if BACKEND == "tensorflow":
    import tensorflow as tf

# A worker of a cluster has its devices already.
if BACKEND == "tensorflow" and "TF_CONFIG" not in os.environ:
    # Two devices for MirroredStrategy. TensorFlow accepts this only before first use.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * 2,
    )


def settings(rule, **options):
    return {"learning_rate": 0.05, "sqrt_decay": False, **RULES[rule], **options}


def make(rule, track_terms=True, **options):
    # TensorFlow takes a second for each XLA compilation, so there the other rules are
    # compiled only where a test asks. JAX compiles all of them.
    if BACKEND == "tensorflow" and rule not in ("AMSGrad", "AdaGrad", "AdaGradNorm"):
        options.setdefault("jit_compile", False)
    return getattr(keras_adamtype, rule)(
        track_terms=track_terms, **settings(rule, **options)
    )


def auto(**options):
    return make("AMSGrad", learning_rate="auto", **options)


def numpy(x):
    if IS_OLD_KERAS and "bfloat16" in str(getattr(x, "dtype", "")):
        x = keras.ops.cast(x, "float32")
    return np.asarray(keras.ops.convert_to_numpy(x)).astype("float64")


def flat(arrays):
    return np.concatenate([numpy(a).ravel() for a in arrays])


def tensors(arrays, dtype="float32"):
    return [
        None if a is None else keras.ops.convert_to_tensor(np.asarray(a), dtype)
        for a in arrays
    ]


def variables(shapes=SHAPES, dtype="float32"):
    rng = np.random.default_rng(0)
    return [keras.Variable(np.array(rng.normal(size=s)), dtype=dtype) for s in shapes]


def gradients(steps, shapes=SHAPES, seed=1):
    """Gradients whose scale jumps about, so that v both rises and falls."""
    rng = np.random.default_rng(seed)
    return [
        [np.array(scale * rng.normal(size=s), "float32") for s in shapes]
        for scale in 3.0 ** rng.uniform(-2, 1, steps)
    ]


def reference_for(rule, weights, **options):
    return Reference(rule, flat(weights), **settings(rule, **options))


def apply(optimizer, gradient, weights):
    if not (BACKEND == "jax" and hasattr(optimizer, "inner_optimizer")):
        optimizer.apply(gradient, weights)
        return
    # On JAX, Keras' LossScaleOptimizer works only without side effects.
    import jax

    if not optimizer.built:
        optimizer.build(weights)
    compiled = _STATELESS.setdefault(optimizer, jax.jit(optimizer.stateless_apply))
    state, values = ([v.value for v in vs] for vs in (optimizer.variables, weights))
    values, state = compiled(state, gradient, values)
    for variable, value in zip(
        weights + optimizer.variables, values + state, strict=True
    ):
        variable.assign(value)


def train(optimizer, weights, steps, reference=None):
    for step in steps:
        apply(optimizer, tensors(step, weights[0].dtype), weights)
        if reference:
            reference.step(flat(step))


def assert_matches(optimizer, weights, reference, tolerance=1e-4, floor=1e-12):
    # The weights are near 1 and a step near 0.05, so they are held to far less.
    close = tolerance / 20
    np.testing.assert_allclose(flat(weights), reference.x, rtol=close, atol=close)
    assert optimizer.terms() == pytest.approx(reference.terms, rel=tolerance, abs=floor)


def regression_data(samples=32):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(samples, 3)).astype("float32")
    return x, np.tanh(x @ rng.normal(size=(3, 2))).astype("float32")


def small_model(optimizer, names=("hidden", "out"), **compile_options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((3,)),
            keras.layers.Dense(4, activation="tanh", name=names[0]),
            keras.layers.Dense(2, name=names[1]),
        ],
        name="net",
    )
    model.compile(optimizer=optimizer, loss="mse", **compile_options)
    return model


def fit(model, *callbacks, epochs=1, **options):
    """Train on 8 batches an epoch, in a fixed order."""
    options = {"batch_size": 4, "shuffle": False, "verbose": 0, **options}
    return model.fit(
        *regression_data(), epochs=epochs, callbacks=list(callbacks), **options
    )


@functools.cache
def two_replicas():
    # A second strategy in one process would reuse the keys of the first's collectives.
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def start_python(*arguments, **environment):
    paths = str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
    for server in servers:
        server.close()
    return addresses


def last_lines(workers):
    """Return the JSON that each process prints last."""
    try:
        return [json.loads(finish(each).splitlines()[-1]) for each in workers]
    finally:
        for each in workers:
            each.kill()


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, output + errors
    assert "training goes on" not in errors, f"A fault was swallowed:\n{errors}"
    return output


def run_python(*arguments, **environment):
    return finish(start_python(*arguments, **environment))


def fixture_model():
    """The model of tests/data/saved_on_*.keras, before its first epoch."""
    beta_1 = keras.optimizers.schedules.CosineDecay(0.9, 40)
    model = small_model(make("AMSGrad", beta_1=beta_1, bias_correction=True))
    # Initializers differ by back end.
    model.set_weights([numpy(v) for v in variables([w.shape for w in model.weights])])
    return model


def sgd_history(rate, steps, every):
    """Return the terms of SGD on a gradient that is always 1."""
    reference, history = Reference("SGD", [0.0], lambda t: rate(t + 1)), []
    for t in range(1, steps + 1):
        reference.step([1.0])
        if t % every == 0:
            history.append(dict(reference.terms))
    return history
