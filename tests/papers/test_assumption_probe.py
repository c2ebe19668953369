import keras
import numpy as np
import pytest

from keras_adamtype import SGD, AMSGrad, AssumptionProbe, ConvergenceMonitor
from keras_adamtype.papers.assumptions import Measurement, estimate
from keras_adamtype.papers.probe_set import ProbeSet
from tests import helpers as h
from tests.logs import Logs


def probed_linear_model(x, y, loss, optimizer, start, batch_size, epochs, folder):
    """Train a linear model whose weights all begin at `start`. Return its probe."""
    layer = keras.layers.Dense(1, use_bias=False)
    model = keras.Sequential([keras.Input(x.shape[1:]), layer])
    model.set_weights([np.full((x.shape[1], 1), start)])
    model.compile(optimizer, loss)
    probe = AssumptionProbe(x, y, batch_size, folder, update_freq=4)
    model.fit(x, y, batch_size, epochs, verbose=0, shuffle=False, callbacks=[probe])
    return probe


@pytest.mark.each_backend
def test_the_probe_recovers_the_constants_of_least_squares(tmp_path):
    # For x ~ N(0, I) in n dimensions, noise s, the squared error and batches of b:
    # L0 = 2, L1 = 0, σ0² = 4·n·s²/b and σ1² = (n + 1)/b.
    rng, n, s, b = np.random.default_rng(0), 10, 0.5, 4
    x = rng.normal(size=(1000, n))
    y = s * rng.normal(size=(1000, 1))
    probe = probed_linear_model(
        x, y, "mse", keras.optimizers.SGD(0.01), 3, b, 1, tmp_path
    )
    fitted = probe.estimate
    assert fitted.reliable
    expected = 2, np.sqrt(4 * n * s**2 / b), np.sqrt((n + 1) / b)
    assert (fitted.L0, fitted.sigma0, fitted.sigma1) == pytest.approx(
        expected, rel=0.15
    )
    assert fitted.L1 * probe.measurements[0].grad_norm < 0.25 * fitted.L0
    text = Logs(tmp_path / "probe").last("assumptions").decode()
    assert f"can fail; a batch size of {fitted.min_batch_size} " in text


def test_the_probe_recovers_the_constants_of_an_exponential_loss(tmp_path):
    # F = mean(y)·exp(2w): L0 = 0, L1 = 2, σ0 = 0 and σ1² = var(y)/(mean(y)²·b).
    y = np.random.default_rng(0).exponential(size=(640, 1))

    def loss(y, output):
        return y * keras.ops.exp(2 * output)

    probe = probed_linear_model(
        np.ones((640, 1)), y, loss, AMSGrad(0.05), 1, 4, 1, tmp_path
    )
    fitted, smallest = probe.estimate, probe.measurements[-1].grad_norm
    assert fitted.reliable
    assert (fitted.L1, fitted.sigma1) == pytest.approx((2, 0.5), rel=0.15)
    assert 0.25 * smallest > fitted.L0
    assert fitted.sigma0 < 0.05 * probe.measurements[0].grad_norm
    assert fitted.max_learning_rate == pytest.approx(1 / 2.5, rel=0.15)


def test_smoothness_is_measured_along_the_update_and_logged(tmp_path):
    x, y = np.tile(np.diag([1.0, 3.0]), (8, 1)), np.zeros((16, 1))
    probe = probed_linear_model(x, y, "mse", SGD(0.01), 1, 16, 8, tmp_path)
    curvature, logs = np.array([1, 9]), Logs(tmp_path / "probe")
    assert (
        logs.steps("probe/variance")
        == [m.step for m in probe.measurements]
        == [1, 4, 8]
    )
    direction = curvature * (1 - 0.01 * curvature) ** 7
    norm = np.linalg.norm
    assert logs.last("probe/smoothness") == pytest.approx(
        norm(curvature * direction) / norm(direction), rel=1e-3
    )
    assert logs.last("probe/grad_norm") == pytest.approx(
        norm(direction * (1 - 0.01 * curvature)), rel=1e-5
    )
    assert not probe.estimate.reliable


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.matrix
@pytest.mark.each_backend
def test_training_is_exactly_as_without_the_probe(seed, tmp_path):
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((3,))
        hidden = keras.layers.Dense(8, activity_regularizer="l2")(inputs)
        hidden = keras.layers.BatchNormalization()(hidden)
        hidden = keras.layers.Dropout(0.3, seed=seed)(hidden)
        # Keras sorts the logs by name, and would put dense_10 before dense_9.
        outputs = [keras.layers.Dense(2, name=name)(hidden) for name in "ab"]
        model = keras.Model(inputs, outputs)
        model.compile(AMSGrad(0.05), ["mse", "mae"], metrics=["mae", "mse"])
        monitor = ConvergenceMonitor(tmp_path / str(len(callbacks)))
        history = model.fit(x, [y, y], 4, 2, 0, [monitor, *callbacks], shuffle=False)
        state = model.variables + model.optimizer.variables
        return h.flat([*state, *map(np.array, history.history.values())])

    x, y = h.regression_data()
    probe = AssumptionProbe(x, [y, y], 4, tmp_path / "1", 3)
    np.testing.assert_array_equal(train(probe), train())
    # Other dropout masks on the two sides would make this many times larger.
    assert len(probe.measurements) == 6
    assert max(m.smoothness for m in probe.measurements) < 40


@pytest.mark.parametrize(
    ("update_freq", "options", "steps"),
    [("epoch", {}, [1, 9]), (4, {"gradient_accumulation_steps": 2}, [1, 4, 8])],
)
def test_update_freq_counts_updates_or_epochs(update_freq, options, steps, tmp_path):
    probe = AssumptionProbe(*h.regression_data(), 4, tmp_path, update_freq)
    h.fit(h.small_model(keras.optimizers.Adam(**options)), probe, epochs=2)
    assert [m.step for m in probe.measurements] == steps


@pytest.mark.fault("ZeroDivisionError")
def test_a_fault_in_the_probe_warns_and_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(ProbeSet, "measure", lambda *_: 1 / 0)
    model = h.small_model(SGD())
    probe = AssumptionProbe(*h.regression_data(), 4, tmp_path, 2)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        h.fit(model, probe)
    assert h.numpy(model.optimizer.iterations) == 8
    assert probe.estimate is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1.0, 2.0], [1.0], 1), "same number"),
        (([1.0], [1.0], 1), "at least 2"),
        (([1.0, 2.0], None, 0), "batch_size"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        AssumptionProbe(*arguments)


def exact_measurements(norms):
    """Return measurements that fit L0 = 3, L1 = 2, σ0 = 0.5 and σ1 = 2.1 exactly."""
    return [Measurement(1, g, 3 + 2 * g, 0.25 + 4.41 * g**2, g**2, 10) for g in norms]


def test_estimate_finds_exact_constants_and_the_batch_size():
    fitted = estimate(exact_measurements(np.geomspace(0.01, 100, 9)))
    assert (fitted.L0, fitted.L1, fitted.sigma0, fitted.sigma1) == pytest.approx(
        (3, 2, 0.5, 2.1), rel=0.01
    )
    assert max(fitted.smoothness_error, fitted.variance_error) < 0.01
    assert fitted.min_batch_size == pytest.approx(45, abs=1)


@pytest.mark.parametrize("norms", [np.linspace(1, 2, 9), np.zeros(9)])
def test_a_narrow_span_of_gradient_norms_gets_no_advice(norms):
    fitted = estimate(exact_measurements(norms))
    assert not fitted.reliable
    assert "span too little" in fitted.advice


def measurements(model, folder):
    """Train under a probe. Return each point's gradient norm, smoothness, variance."""
    probe = AssumptionProbe(*h.regression_data(), 4, folder, 4)
    h.fit(model, probe)
    return [[m.grad_norm, m.smoothness, m.variance] for m in probe.measurements]


@h.only_on("tensorflow")
def test_the_probe_measures_under_a_strategy_as_on_one_device(tmp_path):
    expected = measurements(h.small_model(SGD()), tmp_path / "one")
    with h.two_replicas().scope():
        replicated = measurements(h.small_model(SGD()), tmp_path / "two")
    assert len(replicated) == 3
    np.testing.assert_allclose(replicated, expected, rtol=2e-3)


@h.only_on("torch")
def test_raw_torch_modules_are_measured_and_left_alone(tmp_path):
    import torch

    def model_with(*modules):
        keras.utils.set_random_seed(0)
        raw = torch.nn.Sequential(torch.nn.Linear(3, 2), *modules)
        model = keras.Sequential(
            [keras.Input((3,)), keras.layers.TorchModuleWrapper(raw)]
        )
        model.compile(SGD(), "mse")
        return model, raw

    wrapped, _ = model_with()
    twin = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    twin.set_weights([w.T for w in wrapped.get_weights()])
    twin.compile(SGD(), "mse")
    np.testing.assert_allclose(
        measurements(wrapped, tmp_path / "a"),
        measurements(twin, tmp_path / "b"),
        rtol=2e-3,
    )

    def state_after(train):
        model, raw = model_with(torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.3))
        train(model)
        return h.flat([*raw.state_dict().values(), torch.get_rng_state()])

    probed = state_after(lambda model: measurements(model, tmp_path / "c"))
    np.testing.assert_array_equal(probed, state_after(h.fit))
