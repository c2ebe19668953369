import keras
import numpy as np
import pytest

from keras_adamtype import SGD, Adam, ConvergenceMonitor, NormalizedSGD, from_keras
from tests import helpers as h
from tests.logs import Logs
from tests.optimizers.test_custom_rule import LayerWise

STACKED = [(2, 3), (5,), (2, 3), (2, 3)]


def steady(steps, shapes=h.SHAPES, seed=1):
    rng = np.random.default_rng(seed)
    return [
        [np.array(rng.uniform(0.5, 1.5, s) * rng.choice([-1, 1], s)) for s in shapes]
        for _ in range(steps)
    ]


def times(factor, steps):
    return [[factor * g for g in step] for step in steps]


def done(optimizer):
    return [optimizer.guard_counts()[k] for k in ("skipped", "clipped", "floored")]


def unguarded_state(optimizer):
    return h.flat(v for v in optimizer.variables if "guard" not in v.name)


@h.every_rule
def test_a_bad_update_is_skipped_whole_and_the_rest_is_the_plain_rule(rule):
    weights, optimizer = h.variables(), h.make(rule, guard=True, weight_decay=0.1)
    reference, steps = h.reference_for(rule, weights, weight_decay=0.1), steady(9)
    for start, value in [(0, np.nan), (3, np.inf), (6, -np.inf)]:
        bad = steady(1)
        bad[0][1][2] = value
        h.train(optimizer, weights, bad)
        h.train(optimizer, weights, steps[start : start + 3], reference)
    h.assert_matches(optimizer, weights, reference)
    assert done(optimizer) == [3, 0, 0]
    assert h.numpy(optimizer.iterations) == 9


@pytest.mark.default_xla
@pytest.mark.parametrize("rule", ["Adam", "HeavyBall", "AdaGradNorm"])
def test_where_it_never_steps_in_the_weights_are_the_same(rule):
    def run(guard):
        weights = h.variables(STACKED)
        optimizer = h.make(rule, False, guard=guard, jit_compile="auto")
        h.train(optimizer, weights, steady(30, STACKED))
        return h.flat(weights)

    np.testing.assert_allclose(run(True), run(False), rtol=0, atol=3e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"use_ema": True, "ema_overwrite_frequency": 2},
        {"gradient_accumulation_steps": 2},
        {"loss_scale_factor": 4.0, "clipvalue": 0.1},
        {"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 10)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_skip_leaves_no_trace_whatever_else_is_on(options):
    def run(steps, guard):
        weights, optimizer = (
            h.variables(STACKED),
            h.make("Adam", guard=guard, **options),
        )
        h.train(optimizer, weights, steps)
        return np.concatenate([h.flat(weights), unguarded_state(optimizer)])

    steps, period = steady(8, STACKED), options.get("gradient_accumulation_steps", 1)
    bad = times(np.inf, steps[:1]) + steps[: period - 1]
    expected = run(steps, False)
    actual = run(steps[: 3 * period] + bad + steps[3 * period :], True)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("size", [1e3, 1e30])
def test_a_huge_gradient_is_scaled_to_its_own_recent_ones(size):
    weights, optimizer = h.variables(STACKED), h.make("Adam", guard=True)
    reference, steps = h.reference_for("Adam", weights), steady(12, STACKED)
    h.train(optimizer, weights, steps[:8], reference)
    recent = max(
        np.linalg.norm(s[2]) * 0.99 ** (7 - t) for t, s in enumerate(steps[:8])
    )
    spike = steps[8]
    h.train(optimizer, weights, [[*spike[:2], size * spike[2], spike[3]]])
    spike[2] *= 1.2 * recent / np.linalg.norm(spike[2])
    reference.step(h.flat(spike))
    h.train(optimizer, weights, steps[9:], reference)
    h.assert_matches(optimizer, weights, reference)
    assert done(optimizer) == [0, 1, 0]


@pytest.mark.parametrize(
    ("before", "most_clipped"), [(1e-2, 15), (1e-9, 20), (0, 0)], ids=str
)
def test_gradients_that_rise_and_stay_are_followed(before, most_clipped):
    weights, optimizer = h.variables([(2,)]), SGD(1.0, guard=True)
    h.train(optimizer, weights, [[[before, before]]] * 30 + [[[1.0, 1.0]]] * 25)
    start = h.flat(weights)
    h.train(optimizer, weights, [[[1.0, 1.0]]])
    assert start - h.flat(weights) == pytest.approx([1, 1], abs=1e-5)
    assert done(optimizer)[1] <= most_clipped


def test_a_long_silence_does_not_make_the_next_gradient_an_outlier():
    weights, optimizer = h.variables([(2,)]), SGD(1.0, guard=True)
    h.train(optimizer, weights, ([[[1.0, 1.0]]] * 3 + [[[0.0, 0.0]]] * 300) * 2)
    assert done(optimizer) == [0, 0, 0]


@pytest.mark.parametrize(
    ("make", "floor"),
    [
        (lambda **kw: Adam(1.0, 0, 0.5, 0, **kw), 1e-3),
        (lambda **kw: Adam(1.0, 0, 0.5, 0, clipnorm=0.1, **kw), 1e-4 / 6**0.5),
        (lambda **kw: NormalizedSGD(1.0, 0, **kw), 1e-3 * 23**0.5),
    ],
)
def test_the_stepsize_cannot_run_away(make, floor, tmp_path):
    weights, optimizer = h.variables(STACKED), make(guard=True)
    ones = [[np.ones(shape) for shape in STACKED]]
    with ConvergenceMonitor(tmp_path, optimizer=optimizer, verbose=False) as monitor:
        for step in ones * 25 + times(1e-9, ones) * 60:
            h.train(optimizer, weights, [step])
            monitor.step()
        weights[0].assign(np.zeros((2, 3)))
        before = optimizer.terms()["step_energy"]
        h.train(optimizer, weights, times(1e-9, ones))
    assert h.flat(weights[:1]) == pytest.approx(-1e-9 / floor, rel=1e-3)
    logs = Logs(tmp_path)
    largest = logs.last(f"layer_stepsize_max/{weights[0].path}")
    assert largest == pytest.approx(1 / floor, rel=1e-3)
    assert optimizer.terms()["step_energy"] - before < 1e-7
    assert 25 < logs.last("guard/floored") == monitor.diagnosis.guard["floored"] <= 61

    h.train(optimizer, weights, ones * 250)
    floored = done(optimizer)[2]
    h.train(optimizer, weights, ones)
    assert done(optimizer)[2] == floored


def test_a_custom_rule_is_guarded():
    def run(steps, guard):
        weights = h.variables()
        h.train(LayerWise(guard=guard), weights, steps)
        return h.flat(weights)

    steps = steady(6)
    spoilt = steps[:3] + times(np.nan, steps[:1]) + steps[3:]
    np.testing.assert_allclose(run(spoilt, True), run(steps, False), atol=1e-6)


@h.only_on("torch")
@pytest.mark.default_xla
def test_under_torch_compile():
    weights = h.variables([(3,)])
    optimizer = h.make("Adam", False, guard=True, jit_compile=True)
    reference, steps = h.reference_for("Adam", weights), steady(4, [(3,)])
    h.train(optimizer, weights, steps[:2], reference)
    h.train(optimizer, weights, times(np.nan, steps[:1]))
    h.train(optimizer, weights, steps[2:], reference)
    np.testing.assert_allclose(h.flat(weights), reference.x, atol=1e-6)


@h.only_on("tensorflow")
def test_sparse_gradients():
    import tensorflow as tf

    def run(values, sparse):
        weights, optimizer = h.variables([(5, 2)]), h.make("AdaGrad", False, guard=True)
        for value in values:
            g = tf.IndexedSlices(tf.fill([3, 2], value), tf.constant([1, 3, 1]), [5, 2])
            optimizer.apply([g if sparse else tf.convert_to_tensor(g)], weights)
        return [*h.flat(weights), *done(optimizer)]

    values = [1.0, -1.0, np.nan, 2.0, 1e9, 1.0]
    assert run(values, True) == pytest.approx(run(values, False), abs=1e-6)
    assert run(values, True)[-3:] == [1, 1, 0]


def data(bad_rows=(), value=np.nan):
    x, y = h.regression_data()
    x[list(bad_rows)] = value
    return x, y


def fit(model, x, y, *callbacks, epochs=1):
    model.fit(x, y, 4, epochs, verbose=0, shuffle=False, callbacks=list(callbacks))


@h.only_on("tensorflow")
def test_replicas_take_the_same_decision():
    """The bad row is on one of them only."""
    single = h.small_model(Adam(guard=True))
    with h.two_replicas().scope():
        mirrored = h.small_model(Adam())
        mirrored.optimizer.build(mirrored.trainable_variables)
    mirrored.optimizer.guard = True
    for model in (single, mirrored):
        fit(model, *data([11]))
    assert done(mirrored.optimizer) == [1, 0, 0]
    for variable in mirrored.weights + mirrored.optimizer.variables:
        np.testing.assert_array_equal(*(v.numpy() for v in variable.value.values))
    np.testing.assert_allclose(
        h.flat(mirrored.weights), h.flat(single.weights), atol=1e-6
    )


def test_resumes_exactly(tmp_path):
    x, y = data([5])
    y[20] = 1e6
    model = h.small_model(Adam(0.01, guard=True))
    fit(model, x, y)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for each in (model, loaded):
        fit(each, x, y)
    assert done(loaded.optimizer) == [2, 2, 0]
    np.testing.assert_array_equal(
        *(h.flat(m.weights + m.optimizer.variables) for m in (model, loaded))
    )


@pytest.mark.parametrize("way", ["load_weights", "attribute", "from_keras"])
def test_an_unguarded_run_goes_on_with_the_guard(way, tmp_path):
    plain = h.small_model(Adam(0.01))
    fit(plain, *data())
    plain.save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    if way == "load_weights":
        model = h.small_model(Adam(0.01, guard=True))
        plain.save_weights(tmp_path / "m.weights.h5")
        model.load_weights(tmp_path / "m.weights.h5")
    elif way == "attribute":
        model.optimizer.guard = True
    else:
        model.compile(from_keras(model.optimizer, guard=True), "mse")
    fit(model, *data([30]))
    fit(plain, *(a[:28] for a in data()))
    assert done(model.optimizer) == [1, 0, 0]
    np.testing.assert_allclose(h.flat(model.weights), h.flat(plain.weights), atol=1e-6)

    model.save_weights(tmp_path / "guarded.weights.h5")
    plain.optimizer.variables[0].assign(0)
    plain.load_weights(tmp_path / "guarded.weights.h5")
    assert h.numpy(plain.optimizer.iterations) == 15


def test_keras_own_optimizer_gets_the_guard_inside_a_loss_scale():
    wrapped = keras.optimizers.LossScaleOptimizer(keras.optimizers.get("adamw"))
    model = h.small_model(from_keras(wrapped, guard=True))
    x, y = data([9])
    y[20] = 1e6
    fit(model, x, y)
    # The wrapper skips the NaN before the guard sees it.
    assert done(model.optimizer.inner_optimizer) == [0, 1, 0]
    assert np.isfinite(h.flat(model.weights)).all()


def test_off_it_adds_nothing_and_on_only_scalars():
    plain, guarded = Adam(), Adam(guard=True)
    for optimizer in (plain, guarded):
        optimizer.build(h.variables())
    shapes = [tuple(v.shape) for v in plain.variables]
    assert [tuple(v.shape) for v in guarded.variables] == [*shapes, (6, 3), (), (5,)]
    assert "guard" not in plain.get_config()


def test_skipping_everything_is_told_in_fit():
    with pytest.warns(RuntimeWarning, match="skipping every update"):
        fit(h.small_model(Adam(guard=True)), *data(range(32)))


def test_skipping_everything_is_told_in_an_eager_loop():
    with pytest.warns(RuntimeWarning, match="skipping every update") as caught:
        h.train(Adam(guard=True), h.variables(), times(np.nan, steady(60)))
    assert sum("skipping" in str(w.message) for w in caught) == 1


@h.only_on("tensorflow")
def test_skipping_everything_is_told_in_a_traced_loop(capfd):
    import tensorflow as tf

    optimizer, bad = Adam(guard=True), h.tensors(times(np.nan, steady(1))[0])
    optimizer.build(h.variables())
    # XLA cannot print, and must not be asked to.
    for jit_compile in (False, True):
        step = tf.function(optimizer.apply, jit_compile=jit_compile)
        for _ in range(25):
            step(bad)
    assert optimizer.guard_counts()["skipped_in_a_row"] == 50
    assert capfd.readouterr().err.count("skipping every update") == 1


@h.only_on("jax")
def test_a_stateless_loop_can_read_the_counts():
    weights, optimizer = h.variables(), Adam(guard=True)
    optimizer.build(weights)
    state, values = ([v.value for v in vs] for vs in (optimizer.variables, weights))
    _, state = optimizer.stateless_apply(state, times(np.nan, steady(1))[0], values)
    assert optimizer.guard_counts(state)["skipped_in_a_row"] == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_monitor_reports_what_it_did(tmp_path, capsys):
    x, y = data([9])
    y[20] = 1e6
    monitor = ConvergenceMonitor(tmp_path, 5)
    fit(h.small_model(Adam(guard=True)), x, y, monitor, epochs=2)
    logs = Logs(tmp_path)
    assert logs.steps("guard/skipped") == [5, 10, 14]
    assert [logs.last(f"guard/{k}") for k in monitor.diagnosis.guard] == [2, 2, 0]
    printed = capsys.readouterr().out
    assert "No problem found in 14 updates." in printed
    assert "The guard skipped 2, clipped 2." in printed
