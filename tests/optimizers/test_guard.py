"""`guard=True`: skipping, clipping and the floor under D."""

import re

import keras
import numpy as np
import pytest

from keras_adamtype import SGD, Adam, ConvergenceMonitor, NormalizedSGD, from_keras
from tests import helpers as h
from tests.logs import Logs
from tests.optimizers.test_custom_rule import LayerWise

STACKED = [(2, 3), (5,), (2, 3), (2, 3)]


def steady_gradients(steps, shapes=h.SHAPES, seed=1):
    """Return each step's gradients, of about size 1, on which the guard never acts."""
    rng = np.random.default_rng(seed)
    return [
        [np.array(rng.uniform(0.5, 1.5, s) * rng.choice([-1, 1], s)) for s in shapes]
        for _ in range(steps)
    ]


def scaled(factor, steps):
    return [[factor * g for g in step] for step in steps]


def skipped_clipped_floored(optimizer):
    return [optimizer.guard_counts()[k] for k in ("skipped", "clipped", "floored")]


def unguarded_state(optimizer):
    return h.flat(v for v in optimizer.variables if "guard" not in v.name)


@h.every_rule
@pytest.mark.each_backend
def test_a_bad_update_is_skipped_whole_and_the_rest_is_the_plain_rule(rule):
    weights, optimizer = h.variables(), h.make(rule, guard=True, weight_decay=0.1)
    reference, steps = (
        h.reference_for(rule, weights, weight_decay=0.1),
        steady_gradients(9),
    )
    for start, value in [(0, np.nan), (3, np.inf), (6, -np.inf)]:
        bad = steady_gradients(1)
        bad[0][1][2] = value
        h.train(optimizer, weights, bad)
        h.train(optimizer, weights, steps[start : start + 3], reference)
    h.assert_matches(optimizer, weights, reference)
    assert skipped_clipped_floored(optimizer) == [3, 0, 0]
    assert h.numpy(optimizer.iterations) == 9


@pytest.mark.default_xla
@pytest.mark.parametrize("rule", ["Adam", "HeavyBall", "AdaGradNorm"])
def test_a_guard_that_never_acts_leaves_the_weights_unchanged(rule):
    def run(guard):
        weights = h.variables(STACKED)
        optimizer = h.make(rule, False, guard=guard, jit_compile="auto")
        h.train(optimizer, weights, steady_gradients(30, STACKED))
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
@pytest.mark.each_backend
def test_a_skip_leaves_no_trace_whatever_else_is_on(options):
    def run(steps, guard):
        weights, optimizer = (
            h.variables(STACKED),
            h.make("Adam", guard=guard, **options),
        )
        h.train(optimizer, weights, steps)
        return np.concatenate([h.flat(weights), unguarded_state(optimizer)])

    steps, period = (
        steady_gradients(8, STACKED),
        options.get("gradient_accumulation_steps", 1),
    )
    bad = scaled(np.inf, steps[:1]) + steps[: period - 1]
    expected = run(steps, False)
    actual = run(steps[: 3 * period] + bad + steps[3 * period :], True)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("size", [1e6, 1e30])
@pytest.mark.each_backend
def test_a_corrupt_gradient_is_scaled_to_the_usual_size(size):
    weights, optimizer = h.variables(STACKED), h.make("Adam", guard=True)
    reference, steps = h.reference_for("Adam", weights), steady_gradients(12, STACKED)
    h.train(optimizer, weights, steps[:8], reference)
    norms = np.array([[np.linalg.norm(g) for g in step] for step in steps[:9]])
    usual = np.exp(np.log(norms[:8]).mean(0)).max()
    h.train(optimizer, weights, scaled(size, steps[8:9]))
    reference.step(h.flat(steps[8]) * usual / norms[8].max())
    h.train(optimizer, weights, steps[9:], reference)
    h.assert_matches(optimizer, weights, reference)
    assert skipped_clipped_floored(optimizer) == [0, 1, 0]


def test_a_recurring_huge_gradient_stops_being_clipped_unless_it_is_vast():
    for size, clipped in [(5e4, 3), (1e12, 12)]:
        weights, optimizer = h.variables([(2,)]), SGD(1e-9, guard=True)
        h.train(optimizer, weights, ([[[1.0, 1.0]]] * 20 + [[[size, size]]]) * 12)
        assert skipped_clipped_floored(optimizer) == [0, clipped, 0]


def rare_class():
    x = np.random.default_rng(0).normal(size=(16_000, 3)).astype("float32")
    y = x[:, :1] > np.quantile(x[:, 0], 0.999)
    return x, y * 1.0, "sigmoid", "binary_crossentropy", {0: 0.5, 1: 500.0}


def rare_amount():
    x, y, *_ = rare_class()
    return x * 0, 1 + 1000 * y, None, "mse", None


@pytest.mark.parametrize("problem", [rare_class, rare_amount])
@pytest.mark.slow
def test_rare_rows_are_learnt_as_without_the_guard(problem):
    def run(guard):
        x, y, activation, loss, class_weight = problem()
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, activation)])
        model.compile(Adam(0.02, guard=guard), loss)
        model.fit(x, y, 32, 2, 0, shuffle=False, class_weight=class_weight)
        return h.flat(model.weights)

    np.testing.assert_allclose(run(True), run(False), atol=1e-4)


@pytest.mark.parametrize("make", [Adam, NormalizedSGD])
@pytest.mark.matrix
def test_after_a_phase_of_huge_gradients_the_steps_are_the_unguarded_ones(make):
    def run(guard):
        weights = h.variables()
        options = {"beta_2": 0.9} if make is Adam else {}
        h.train(
            make(guard=guard, **options),
            weights,
            scaled(1e5, steady_gradients(100)) + steady_gradients(400),
        )
        return h.flat(weights)

    np.testing.assert_allclose(run(True), run(False), atol=1e-5)


@pytest.mark.parametrize(
    ("before", "most_clipped"), [(1e-2, 15), (1e-9, 20), (0, 0)], ids=str
)
def test_gradients_that_rise_and_stay_are_followed(before, most_clipped):
    weights, optimizer = h.variables([(2,)]), SGD(1.0, guard=True)
    h.train(optimizer, weights, [[[before, before]]] * 30 + [[[1.0, 1.0]]] * 25)
    start = h.flat(weights)
    h.train(optimizer, weights, [[[1.0, 1.0]]])
    assert start - h.flat(weights) == pytest.approx([1, 1], abs=1e-5)
    assert skipped_clipped_floored(optimizer)[1] <= most_clipped


def test_many_zero_gradients_do_not_make_the_next_one_an_outlier():
    weights, optimizer = h.variables([(2,)]), SGD(1.0, guard=True)
    h.train(optimizer, weights, ([[[1.0, 1.0]]] * 3 + [[[0.0, 0.0]]] * 300) * 2)
    assert skipped_clipped_floored(optimizer) == [0, 0, 0]


@pytest.mark.parametrize(("options", "peak"), [({}, 1), ({"clipvalue": 0.5}, 0.5)])
@pytest.mark.matrix
def test_the_floor_bounds_the_stepsize_as_gradients_fade(options, peak, tmp_path):
    weights = h.variables(STACKED)
    optimizer = Adam(1.0, 0, 0.5, 0, False, guard=True, **options)
    ones, floor = [[np.ones(shape) for shape in STACKED]], 1e-3 * peak
    with ConvergenceMonitor(tmp_path, optimizer=optimizer, verbose=False) as monitor:
        for t in range(-25, 500):
            h.train(optimizer, weights, scaled(min(0.98**t, 1), ones))
            monitor.step()
        weights[0].assign(np.zeros((2, 3)))
        h.train(optimizer, weights, scaled(1e-5, ones))
    assert h.flat(weights[:1]) == pytest.approx(-1e-5 / floor, rel=1e-3)
    logs = Logs(tmp_path)
    largest = logs.last(f"layer_stepsize_max/{weights[0].path}")
    assert largest == pytest.approx(1 / floor, rel=1e-3)
    assert 50 < logs.last("guard/floored") == monitor.diagnosis.guard["floored"] < 150

    h.train(optimizer, weights, ones * 150)
    floored = skipped_clipped_floored(optimizer)[2]
    h.train(optimizer, weights, ones)
    assert skipped_clipped_floored(optimizer)[2] == floored


def test_a_custom_rule_is_guarded():
    def run(steps, guard):
        weights = h.variables()
        h.train(LayerWise(guard=guard), weights, steps)
        return h.flat(weights)

    steps = steady_gradients(6)
    spoilt = steps[:3] + scaled(np.nan, steps[:1]) + steps[3:]
    np.testing.assert_allclose(run(spoilt, True), run(steps, False), atol=1e-6)


@h.only_on("torch")
@pytest.mark.default_xla
def test_the_guard_skips_a_nan_under_torch_compile():
    weights = h.variables([(3,)])
    optimizer = h.make("Adam", False, guard=True, jit_compile=True)
    reference, steps = h.reference_for("Adam", weights), steady_gradients(4, [(3,)])
    h.train(optimizer, weights, steps[:2], reference)
    h.train(optimizer, weights, scaled(np.nan, steps[:1]))
    h.train(optimizer, weights, steps[2:], reference)
    np.testing.assert_allclose(h.flat(weights), reference.x, atol=1e-6)


@h.only_on("tensorflow")
def test_sparse_gradients_are_guarded_like_dense_ones():
    import tensorflow as tf

    def run(values, sparse):
        weights, optimizer = h.variables([(5, 2)]), h.make("AdaGrad", False, guard=True)
        for value in values:
            g = tf.IndexedSlices(tf.fill([3, 2], value), tf.constant([1, 3, 1]), [5, 2])
            optimizer.apply([g if sparse else tf.convert_to_tensor(g)], weights)
        return [*h.flat(weights), *skipped_clipped_floored(optimizer)]

    values = [1.0, -1.0, np.nan, 2.0, 1e9, 1.0]
    assert run(values, True) == pytest.approx(run(values, False), abs=1e-6)
    assert run(values, True)[-3:] == [1, 1, 0]


def data_with_bad_rows(bad_rows=(), value=np.nan):
    x, y = h.regression_data()
    x[list(bad_rows)] = value
    return x, y


def fit(model, x, y, *callbacks, epochs=1):
    model.fit(x, y, 4, epochs, verbose=0, shuffle=False, callbacks=list(callbacks))


@h.only_on("tensorflow")
def test_all_replicas_skip_a_batch_that_is_bad_on_one():
    single = h.small_model(Adam(guard=True))
    with h.two_replicas().scope():
        mirrored = h.small_model(Adam())
        mirrored.optimizer.build(mirrored.trainable_variables)
    mirrored.optimizer.guard = True
    for model in (single, mirrored):
        fit(model, *data_with_bad_rows([11]))
    assert skipped_clipped_floored(mirrored.optimizer) == [1, 0, 0]
    for variable in mirrored.weights + mirrored.optimizer.variables:
        np.testing.assert_array_equal(*(v.numpy() for v in variable.value.values))
    np.testing.assert_allclose(
        h.flat(mirrored.weights), h.flat(single.weights), atol=1e-6
    )


def test_a_guarded_run_resumes_exactly(tmp_path):
    x, y = data_with_bad_rows([5])
    y[20] = 1e6
    model = h.small_model(Adam(0.01, guard=True))
    fit(model, x, y)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for each in (model, loaded):
        fit(each, x, y)
    assert skipped_clipped_floored(loaded.optimizer) == [2, 2, 0]
    np.testing.assert_array_equal(
        *(h.flat(m.weights + m.optimizer.variables) for m in (model, loaded))
    )


@pytest.mark.parametrize("way", ["load_weights", "attribute", "from_keras"])
@pytest.mark.matrix
def test_an_unguarded_run_goes_on_with_the_guard(way, tmp_path):
    plain = h.small_model(Adam(0.01))
    fit(plain, *data_with_bad_rows())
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
    fit(model, *data_with_bad_rows([30]))
    fit(plain, *(a[:28] for a in data_with_bad_rows()))
    assert skipped_clipped_floored(model.optimizer) == [1, 0, 0]
    np.testing.assert_allclose(h.flat(model.weights), h.flat(plain.weights), atol=1e-6)

    model.save_weights(tmp_path / "guarded.weights.h5")
    plain.optimizer.variables[0].assign(0)
    plain.load_weights(tmp_path / "guarded.weights.h5")
    assert h.numpy(plain.optimizer.iterations) == 15


def test_keras_own_optimizer_gets_the_guard_inside_a_loss_scale():
    wrapped = keras.optimizers.LossScaleOptimizer(keras.optimizers.get("adamw"))
    model = h.small_model(from_keras(wrapped, guard=True))
    x, y = data_with_bad_rows([9])
    y[20] = 1e6
    fit(model, x, y)
    # The wrapper skips the NaN before the guard sees it.
    assert skipped_clipped_floored(model.optimizer.inner_optimizer) == [0, 1, 0]
    assert np.isfinite(h.flat(model.weights)).all()


def test_the_guard_adds_only_three_small_variables():
    plain, guarded = Adam(), Adam(guard=True)
    for optimizer in (plain, guarded):
        optimizer.build(h.variables())
    shapes = [tuple(v.shape) for v in plain.variables]
    assert [tuple(v.shape) for v in guarded.variables] == [*shapes, (6, 3), (), (5,)]


def model_with_batch_norm(optimizer, **options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.2, seed=1)]
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(2)])
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


@pytest.mark.parametrize(
    ("make", "options", "lost"),
    [
        (lambda: Adam(guard=True), {}, range(8, 12)),
        (lambda: Adam(guard=True), {"steps_per_execution": 3}, range(8, 12)),
        (
            lambda: keras.optimizers.LossScaleOptimizer(Adam(guard=True), 4.0),
            {},
            range(8, 12),
        ),
    ],
    ids=["plain", "steps_per_execution", "loss_scale"],
)
@pytest.mark.skipif(h.IS_OLD_KERAS and h.BACKEND == "torch", reason="too old")
@pytest.mark.matrix
@pytest.mark.each_backend
def test_a_skipped_batch_leaves_no_trace_in_state_or_metrics(make, options, lost):
    model, clean = (
        model_with_batch_norm(make(), **options),
        model_with_batch_norm(make()),
    )
    fit(model, *data_with_bad_rows([9]), keras.callbacks.TerminateOnNaN(), epochs=2)
    fit(clean, *(np.delete(a, lost, 0) for a in data_with_bad_rows()), epochs=2)
    np.testing.assert_allclose(
        h.flat(model.variables), h.flat(clean.variables), atol=1e-6
    )
    for name, values in clean.history.history.items():
        assert model.history.history[name] == pytest.approx(values, rel=1e-5)


def test_with_accumulation_a_bad_batch_spoils_nothing():
    model = model_with_batch_norm(Adam(guard=True, gradient_accumulation_steps=2))
    fit(model, *data_with_bad_rows([9]))
    assert np.isfinite([*h.flat(model.weights), *model.history.history["loss"]]).all()


@h.only_on("tensorflow")
def test_on_two_replicas_a_bad_batch_spoils_nothing():
    with h.two_replicas().scope():
        model = model_with_batch_norm(Adam(guard=True))
    fit(model, *data_with_bad_rows([9]))
    assert np.isfinite([*h.flat(model.weights), *model.history.history["loss"]]).all()


@h.only_on("jax")
def test_many_variables_compile_to_few_kernels():
    """XLA compiles alike kernels once, so none may hold its variable's position."""
    import jax

    def kinds(count):
        weights, optimizer = h.variables([(3,)] * count), Adam(guard=True)
        optimizer.build(weights)
        state, values = ([v.value for v in vs] for vs in (optimizer.variables, weights))
        step = jax.jit(optimizer.stateless_apply).lower(state, values, values)
        return len(set(re.findall(r"slice=\{.*?\}", step.compile().as_text())))

    assert kinds(40) <= kinds(4) + 2


@pytest.mark.each_backend
def test_skipping_every_update_warns_in_fit():
    with pytest.warns(RuntimeWarning, match="skipping every update"):
        fit(model := h.small_model(Adam(guard=True)), *data_with_bad_rows(range(32)))
    assert np.isnan(model.history.history["loss"]).all()


def test_skipping_every_update_warns_once_in_an_eager_loop():
    with pytest.warns(RuntimeWarning, match="skipping every update") as caught:
        h.train(Adam(guard=True), h.variables(), scaled(np.nan, steady_gradients(60)))
    assert sum("skipping" in str(w.message) for w in caught) == 1


@h.only_on("tensorflow")
def test_skipping_every_update_prints_once_in_a_traced_loop(capfd):
    import tensorflow as tf

    optimizer, bad = Adam(guard=True), h.tensors(scaled(np.nan, steady_gradients(1))[0])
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
    _, state = optimizer.stateless_apply(
        state, scaled(np.nan, steady_gradients(1))[0], values
    )
    assert optimizer.guard_counts(state)["skipped_in_a_row"] == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_monitor_reports_the_guards_skips_and_clips(tmp_path, capsys):
    x, y = data_with_bad_rows([9])
    y[20] = 1e6
    monitor = ConvergenceMonitor(tmp_path, 5)
    fit(h.small_model(Adam(guard=True)), x, y, monitor, epochs=2)
    logs = Logs(tmp_path)
    assert logs.steps("guard/skipped") == [5, 10, 14]
    assert [logs.last(f"guard/{k}") for k in monitor.diagnosis.guard] == [2, 2, 0]
    printed = capsys.readouterr().out
    assert "No problem found in 14 updates." in printed
    assert "The guard skipped 2, clipped 2." in printed
