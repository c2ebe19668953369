"""What can be known of GPU and TPU without either."""

import keras
import numpy as np
import pytest

from keras_adamtype import SGD, AdaGrad, ConvergenceMonitor
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.terms.reader import OptimizerReader
from tests import helpers as h

if h.BACKEND != "tensorflow":
    pytest.skip("for tensorflow only", allow_module_level=True)

import tensorflow as tf
from tensorflow.python.framework import kernels

from keras_adamtype.backend.tensorflow import running

pytestmark = pytest.mark.whole_xla

# XLA's front end takes these apart by itself.
STRUCTURE = {"Placeholder", "PartitionedCall", "StatefulPartitionedCall"}


def operations(function):
    """Return the names of all operations in a `tf.function` and those it calls."""
    graph = function.get_concrete_function().graph.as_graph_def()
    bodies = [graph.node, *(each.node_def for each in graph.library.function)]
    return {node.op for body in bodies for node in body}


def compiled_for(operation):
    """Return the kinds of device for which TensorFlow has this operation's kernel."""
    return {
        k.device_type for k in kernels.get_registered_kernels_for_op(operation).kernel
    }


@h.every_rule
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"global_clipnorm": 1.0, "use_ema": True, "gradient_accumulation_steps": 2},
        {"clipnorm": 1.0, "state_dtype": "bfloat16", "guard": True},
    ],
    ids=["sparse", "features", "guarded"],
)
def test_each_operation_has_a_kernel_and_no_variable_is_pinned(rule, options):
    if rule in ("AdaGrad", "AMSGrad") and "use_ema" not in options:
        options = options | {"learning_rate": "auto", "total_steps": 9}
    weights = h.variables([(60, 2), (3,), (3,), (3,)])
    optimizer = h.make(rule, False, jit_compile=False, **options)
    optimizer.build(weights)
    watch = OptimizerReader(optimizer, 1)

    @tf.function(jit_compile=True, autograph=False)
    def step():
        rows = tf.IndexedSlices(tf.ones([2, 2]), tf.constant([1, 1]))
        optimizer.apply([rows, *[tf.ones(3)] * 3], weights)
        watch.trace.add_loss(tf.ones([]), True)

    with watch.measuring(Failsafe("The test"), True):
        used = operations(step) - STRUCTURE
    # XLA registers its kernels as it first compiles.
    assert running.xla_runs_on("CPU:0")
    assert "AssignVariableOp" in used
    # Only the TPU build registers XLA_TPU_JIT. `test_jax` lowers the same code for TPU.
    assert [name for name in used if "XLA_GPU_JIT" not in compiled_for(name)] == []
    # TensorFlow keeps int32 variables on the host, where a compiled step cannot go.
    state = [v.value for v in optimizer.variables] + [
        b.variable for b in watch.buffers()
    ]
    assert not {v.dtype for v in state} & {tf.int32, tf.string, tf.float64}


@pytest.mark.filterwarnings("error:ConvergenceMonitor")
@pytest.mark.parametrize("make", [SGD, keras.optimizers.Adam], ids=["ours", "keras"])
def test_the_monitor_follows_a_model_to_the_second_device(make, tmp_path):
    with tf.device("CPU:1"):
        model = h.small_model(make(), jit_compile=True)
        h.fit(model, monitor := ConvergenceMonitor(tmp_path, verbose=False))
    assert "CPU:1" in model.weights[0].value.device
    assert monitor.history[-1]["steps"] == 8


@pytest.mark.parametrize("make", [SGD, AdaGrad])
@pytest.mark.parametrize("height", [50, 100_000])
def test_an_embedding_compiles_to_no_loop_over_its_ids(make, height):
    weights, optimizer = h.variables([(height, 2)]), make()
    optimizer.build(weights)

    @tf.function(jit_compile=True)
    def step(ids):
        optimizer.apply([tf.IndexedSlices(tf.ones([512, 2]), ids)], weights)

    program = step.experimental_get_compiler_ir(tf.zeros([512], "int32"))("hlo")
    assert "scatter" in program
    assert " while(" not in program
    assert " sort(" not in program


def test_watching_keras_optimizer_sums_the_replicas_once(tmp_path, monkeypatch):
    sums, strategy = [], h.two_replicas()
    all_reduce = tf.distribute.ReplicaContext.all_reduce

    def counted(context, operation, values, *rest):
        sums.append(len(tf.nest.flatten(values)))
        return all_reduce(context, operation, values, *rest)

    monkeypatch.setattr(tf.distribute.ReplicaContext, "all_reduce", counted)
    counts = []
    for monitors in [], [ConvergenceMonitor(tmp_path, verbose=False)]:
        with strategy.scope():
            model = h.small_model(keras.optimizers.Adam())
        h.fit(model, *monitors)
        counts.append(sum(sums))
    assert counts[1] == 2 * counts[0] > 0
    alone = ConvergenceMonitor(tmp_path, verbose=False)
    h.fit(h.small_model(keras.optimizers.Adam()), alone)
    assert monitors[0].history[-1] == pytest.approx(alone.history[-1], rel=1e-3)


@pytest.mark.filterwarnings("error:ConvergenceMonitor")
@pytest.mark.parametrize("reason", ["eager", "declined on a GPU", "determinism"])
def test_the_monitor_keeps_off_xla_where_the_model_does(reason, tmp_path, monkeypatch):
    function, compiled = tf.function, []

    def noted(*arguments, jit_compile=None, **keywords):
        compiled.append(bool(jit_compile))
        return function(*arguments, jit_compile=jit_compile, **keywords)

    model = h.small_model("adam", jit_compile=False, run_eagerly=reason == "eager")
    monkeypatch.setattr(tf, "function", noted)
    if reason == "determinism":
        monkeypatch.setattr(running, "is_op_determinism_enabled", lambda: True)
    if reason == "declined on a GPU":
        monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: [kind])
    h.fit(model, monitor := ConvergenceMonitor(tmp_path, verbose=False))
    assert compiled
    assert not any(compiled)
    assert np.isfinite(monitor.history[-1]["oscillation"])


def test_replicas_agree_where_only_the_step_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "XLA_MEASURES_FROM", 2**20)
    with h.two_replicas().scope():
        mirrored = h.small_model(h.make("AMSGrad", guard=True))
    alone = h.small_model(h.make("AMSGrad", guard=True))
    for name, model in ("mirrored", mirrored), ("alone", alone):
        h.fit(model, ConvergenceMonitor(tmp_path / name))
    np.testing.assert_allclose(
        h.flat(mirrored.weights), h.flat(alone.weights), atol=1e-5
    )
    assert mirrored.optimizer.terms() == pytest.approx(alone.optimizer.terms(), 1e-3)


def test_a_diagnostic_pass_has_the_device_and_the_settings_of_training(
    tmp_path, monkeypatch
):
    from keras.src.backend.common import global_state

    seen = set()

    class Noting(keras.layers.Layer):
        def call(self, x):
            if isinstance(x, tf.__internal__.EagerTensor):
                seen.add(
                    ((x + 1).device[-5:], keras.config.is_flash_attention_enabled())
                )
            return x

    state = global_state.GLOBAL_STATE_TRACKER
    monkeypatch.setattr(state, "flash_attention", None, raising=False)
    keras.config.disable_flash_attention()
    with tf.device("CPU:1"):
        model = keras.Sequential([keras.Input((3,)), Noting(), keras.layers.Dense(2)])
        model.compile("adam", "mse", run_eagerly=True)
        h.fit(model, ConvergenceMonitor(tmp_path, verbose=False))
    assert seen == {("CPU:1", False)}
