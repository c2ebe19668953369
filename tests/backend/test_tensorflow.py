"""XLA, stacks, sparse gradients, replicas and checkpoints on TensorFlow."""

import keras
import numpy as np
import pytest

from keras_adamtype import AMSGrad
from tests import helpers as h

if h.BACKEND != "tensorflow":
    pytest.skip("for tensorflow only", allow_module_level=True)

import tensorflow as tf

from keras_adamtype.backend.tensorflow import running

pytestmark = pytest.mark.whole_xla


def compiled_calls(optimizer, weights):
    """Return the ops of each XLA function that a traced update calls."""
    optimizer.build(weights)
    step = tf.function(lambda g: optimizer.apply(g))
    graph = step.get_concrete_function(
        h.tensors(h.gradients(1)[0])
    ).graph.as_graph_def()
    bodies = {
        f.signature.name: [n.op for n in f.node_def] for f in graph.library.function
    }
    return [
        bodies[node.attr["f"].func.name]
        for node in graph.node
        if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
    ]


@h.every_rule
def test_all_variables_and_terms_are_one_xla_call(rule):
    optimizer = h.make(rule, jit_compile="auto")
    (body,) = compiled_calls(optimizer, h.variables())
    # All is written there but the learning rate, Keras' counter and `first_fault`.
    written = len(optimizer.variables) - 3 + len(h.SHAPES)
    assert body.count("AssignVariableOp") == written


@pytest.mark.parametrize(
    ("least", "calls", "reduces"),
    [((19, 19), 0, False), ((18, 19), 1, False), ((18, 18), 1, True)],
)
def test_on_a_cpu_xla_takes_what_is_large_enough(least, calls, reduces, monkeypatch):
    """The three variables hold 18 numbers."""
    monkeypatch.setattr(running, "XLA_PAYS_FROM", least[0])
    monkeypatch.setattr(running, "XLA_MEASURES_FROM", least[1])
    weights, optimizer = h.variables(), h.make("AMSGrad")
    reference = h.reference_for("AMSGrad", weights)
    h.train(optimizer, weights, h.gradients(8), reference)
    h.assert_matches(optimizer, weights, reference)
    step = tf.function(lambda g: optimizer.apply(g))
    graph = step.get_concrete_function(h.tensors(h.gradients(1)[0])).graph
    bodies = [
        {node.op for node in f.node_def}
        for f in graph.as_graph_def().library.function
        if f.attr["_XlaMustCompile"].b
    ]
    assert [("Sqrt" in ops, "Sum" in ops) for ops in bodies] == [
        (True, reduces)
    ] * calls


def test_stacked_variables_are_updated_in_one_xla_call():
    weights = h.variables([(3,)] * 3 + [(2,), (2, 2)])
    optimizer = AMSGrad(bias_correction=False)
    optimizer.build(weights)
    step = tf.function(lambda: optimizer.apply([tf.ones(v.shape) for v in weights]))
    library = step.get_concrete_function().graph.as_graph_def().library
    roots = [
        (f.signature.name, f.attr["_XlaMustCompile"].b)
        for f in library.function
        for node in f.node_def
        if node.op == "Sqrt"
    ]
    # One for the stack, and one for the variable that is alone.
    assert roots == [(roots[0][0], True)] * 2


@pytest.mark.parametrize("jit_compile", [False, True])
def test_stacked_variables_update_inside_a_compiled_step(jit_compile):
    shapes = [(3,)] * 3
    weights = h.variables(shapes)
    optimizer, reference = h.make("AMSGrad"), h.reference_for("AMSGrad", weights)
    step = tf.function(lambda g: optimizer.apply(g, weights), jit_compile=jit_compile)
    optimizer.build(weights)
    for gradient in h.gradients(4, shapes):
        step(h.tensors(gradient))
        reference.step(h.flat(gradient))
    h.assert_matches(optimizer, weights, reference)


def test_a_stacked_variable_takes_a_sparse_gradient():
    weights = h.variables([(3, 2)] * 3)
    optimizer, reference = h.make("AdaGrad"), h.reference_for("AdaGrad", weights)
    sparse = tf.IndexedSlices(tf.ones([2, 2]), tf.constant([1, 1]))
    optimizer.apply([tf.ones([3, 2]), sparse, tf.ones([3, 2])], weights)
    reference.step(np.array([1] * 6 + [0, 0, 2, 2, 0, 0] + [1] * 6, float))
    h.assert_matches(optimizer, weights, reference)


def test_untracked_update_reduces_nothing():
    (body,) = compiled_calls(AMSGrad(), h.variables())
    assert not {"Sum", "Min"} & set(body)


def test_jit_compile_false_turns_xla_off():
    assert compiled_calls(AMSGrad(jit_compile=False), h.variables()) == []


def test_eager_loop_traces_once_as_steps_and_rate_change():
    traces = []

    class Counting(AMSGrad):
        elementwise = True

        def denominator(self, state, t):
            traces.append(tf.executing_eagerly())
            return super().denominator(state, t)

    optimizer, weights = Counting(sqrt_decay=True), h.variables([(2,)])
    for rate, step in zip([0.1, 0.2, 0.3], h.gradients(3, [(2,)]), strict=True):
        optimizer.learning_rate = rate
        h.train(optimizer, weights, [step])
    assert traces == [False]


def test_auto_works_with_variables_on_two_devices():
    def spread_variables():
        with tf.device("CPU:1"):
            far = h.variables()[0]
        return [far, *h.variables()[1:]]

    assert compiled_calls(h.make("AMSGrad"), spread_variables()) == []
    weights = spread_variables()
    optimizer, reference = h.make("AMSGrad"), h.reference_for("AMSGrad", weights)
    h.train(optimizer, weights, h.gradients(5), reference)
    h.assert_matches(optimizer, weights, reference)


def test_auto_avoids_a_device_without_xla(monkeypatch):
    monkeypatch.setattr(running, "xla_runs_on", lambda device: False)
    assert compiled_calls(AMSGrad(), h.variables()) == []


def test_an_optimizer_of_plain_tensorflow_variables_builds_inside_a_function():
    weights = [tf.Variable(v.numpy()) for v in h.variables()]
    optimizer, reference = h.make("Adam"), h.reference_for("Adam", weights)
    step = tf.function(
        lambda g: optimizer.apply_gradients(zip(g, weights, strict=True))
    )
    for gradient in h.gradients(5):
        step(h.tensors(gradient))
        reference.step(h.flat(gradient))
    h.assert_matches(optimizer, weights, reference)


@h.every_rule
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clipvalue": 1.0},
        {"clipnorm": 1.0},
        {"loss_scale_factor": 1.0},
        {"weight_decay": 0.1},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_sparse_gradients_give_the_dense_result(rule, options):
    weights, rng = h.variables([(6, 2)]), np.random.default_rng(0)
    optimizer = h.make(rule, **options)
    reference = h.reference_for(
        rule, weights, global_clipnorm=options.get("clipnorm"), **options
    )
    for rows in ([1, 1, 4], [0, 5, 5], [4, 1, 4]):
        values = rng.uniform(1, 2, (len(rows), 2)).astype("float32")
        optimizer.apply(
            [
                tf.IndexedSlices(
                    tf.constant(values), tf.constant(rows), tf.constant([6, 2])
                )
            ],
            weights,
        )
        dense = np.zeros((6, 2))
        np.add.at(dense, rows, values)
        reference.step(dense.ravel())
    # Clipped to one norm, NormalizedSGD's stepsize changes by rounding alone.
    is_flat = rule == "NormalizedSGD" and "clipnorm" in options
    h.assert_matches(optimizer, weights, reference, floor=1e-6 if is_flat else 1e-12)


@pytest.mark.parametrize("rule", ["SGD", "AdaGrad", "AdaGradNorm"])
def test_row_updates_take_any_number_of_ids(rule):
    weights = h.variables([(6, 2)])
    optimizer, reference = (
        h.make(rule, track_terms=False, jit_compile="auto"),
        h.reference_for(rule, weights),
    )
    optimizer.build(weights)

    @tf.function(input_signature=[tf.TensorSpec([None], "int32")])
    def step(rows):
        optimizer.apply([tf.IndexedSlices(tf.ones([tf.size(rows), 2]), rows)])

    for rows in ([3], [0, 5, 5], [], [2, 1, 2, 2, 0]):
        step(tf.constant(rows, "int32"))
        reference.step(np.repeat(np.bincount(np.array(rows, int), minlength=6), 2))
    np.testing.assert_allclose(h.flat(weights), reference.x, atol=1e-6)


def mirrored_run(rule, steps, **options):
    """Split each gradient unevenly over two replicas. Return optimizer and weights."""
    strategy = h.two_replicas()
    with strategy.scope():
        weights, optimizer = h.variables(), h.make(rule, **options)

    def on_replica(gradient):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        share = tf.gather([1.25, -0.25], replica)
        optimizer.apply([share * g for g in gradient], weights)

    run = tf.function(lambda gradient: strategy.run(on_replica, (gradient,)))
    for gradient in steps:
        run(h.tensors(gradient))
    for variable in weights + optimizer.variables:
        np.testing.assert_array_equal(*(v.numpy() for v in variable.value.values))
    return optimizer, weights


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        *[
            (rule, {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2})
            for rule in h.RULES
        ],
        ("SGD", {"clipnorm": 1.0}),
        ("SGD", {"clipvalue": 1.0}),
        (
            "AMSGrad",
            {"use_ema": True, "ema_overwrite_frequency": 2, "weight_decay": 0.1},
        ),
    ],
)
@pytest.mark.matrix
def test_two_replicas_equal_one_device(rule, options):
    single, expected = h.make(rule, **options), h.variables()
    h.train(single, expected, h.gradients(6))
    optimizer, weights = mirrored_run(rule, h.gradients(6), **options)
    np.testing.assert_allclose(h.flat(weights), h.flat(expected), atol=2e-6)
    assert optimizer.terms() == pytest.approx(single.terms(), rel=1e-4)


@pytest.mark.parametrize("wrap", [lambda x: x, keras.optimizers.LossScaleOptimizer])
@pytest.mark.matrix
def test_mirrored_fit_with_embedding_and_monitor(wrap, tmp_path):
    from keras_adamtype import ConvergenceMonitor
    from tests.logs import Logs

    def run(strategy, folder):
        with strategy.scope():
            keras.utils.set_random_seed(0)
            layers = [keras.layers.Embedding(5, 2), keras.layers.Flatten()]
            model = keras.Sequential([keras.Input((1,), dtype="int32"), *layers])
            model.compile(
                wrap(h.make("AMSGrad", track_terms=False, clipnorm=0.1)), "mse"
            )
        ids, y = np.arange(32).reshape(-1, 1) % 3, h.regression_data()[1]
        monitor = ConvergenceMonitor(folder)
        model.fit(ids, y, batch_size=8, shuffle=False, verbose=0, callbacks=[monitor])
        logs = Logs(folder)
        tags = [
            "sum/oscillation_weighted",
            "sum/grad_norm_sq",
            "effective_stepsize/median",
        ]
        return [*h.flat(model.weights), *map(logs.last, tags)]

    mirrored = run(h.two_replicas(), tmp_path / "two")
    assert mirrored == pytest.approx(
        run(tf.distribute.get_strategy(), tmp_path / "one"), rel=1e-4
    )


@pytest.mark.parametrize("is_built", [True, False])
def test_tf_checkpoint_resumes(is_built, tmp_path):
    steps, weights = h.gradients(6), h.variables()
    first, reference = h.make("AMSGrad"), h.reference_for("AMSGrad", weights)
    h.train(first, weights, steps[:3], reference)
    path = tf.train.Checkpoint(optimizer=first, weights=weights).save(
        str(tmp_path / "c")
    )
    second, weights = h.make("AMSGrad"), h.variables()
    if is_built:
        second.build(weights)
    status = tf.train.Checkpoint(optimizer=second, weights=weights).restore(path)
    h.train(second, weights, steps[3:], reference)
    status.assert_consumed()
    h.assert_matches(second, weights, reference)


def test_loaded_state_waits_for_a_build_inside_a_function(tmp_path):
    model = h.small_model(h.make("AMSGrad"))
    h.fit(model)
    model.save_weights(tmp_path / "m.weights.h5")
    copy = h.small_model(h.make("AMSGrad"))
    copy.load_weights(tmp_path / "m.weights.h5")
    for each in (model, copy):
        ones = [tf.ones(v.shape) for v in each.weights]
        step = tf.function(lambda m=each, g=ones: m.optimizer.apply(g, m.weights))
        step()
        step()
    np.testing.assert_allclose(h.flat(copy.weights), h.flat(model.weights), atol=1e-6)
    assert copy.optimizer.terms() == pytest.approx(model.optimizer.terms())
