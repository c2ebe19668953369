"""Keras' own optimizers and a user's, watched as they are."""

import csv
import threading
import time

import keras
import numpy as np
import pytest
from keras import ops

from keras_adamtype import ConvergenceMonitor, cli
from keras_adamtype.backend import keras_private
from keras_adamtype.records import event_log
from keras_adamtype.records.events import EventWriter
from tests import helpers as h
from tests.logs import Logs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
builtin = keras.optimizers


class SignDescent(keras.Optimizer):
    def __init__(self, learning_rate=0.01, **kwargs):
        super().__init__(learning_rate, **kwargs)

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, learning_rate * ops.sign(gradient))


WITH_STEPSIZE = {"Adam", "AdamW", "Nadam", "Adamax", "RMSprop", "Adagrad", "SGD"}
EVERY = {
    name: cls
    for name, cls in vars(builtin).items()
    if isinstance(cls, type)
    and issubclass(cls, keras.Optimizer)
    and not name.endswith("Optimizer")
} | {"SignDescent": SignDescent}


@pytest.mark.default_xla
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.matrix
@pytest.mark.each_backend
def test_the_run_is_the_users(name, tmp_path):
    if name == "Muon" and h.IS_OLD_KERAS:
        pytest.skip("Keras' own Muon fails there on TensorFlow, watched or not")
    plain, watched = (h.small_model(EVERY[name]()) for _ in range(2))
    monitor = ConvergenceMonitor(tmp_path, 4)
    h.fit(plain, epochs=2)
    h.fit(watched, monitor, epochs=2)
    actual, expected = (h.flat(m.weights) for m in (watched, plain))
    # XLA may fuse a multiplication and an addition in only one of two programs.
    atol = 2e-7 if h.BACKEND == "jax" else 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)
    assert vars(watched.optimizer).keys() == vars(plain.optimizer).keys()
    assert len(watched.optimizer.variables) == len(plain.optimizer.variables)

    logs, has_stepsize = Logs(tmp_path), name in WITH_STEPSIZE
    assert logs.steps("2 Update over weight/net/out/kernel") == [4, 8, 12, 16]
    assert ("sum/oscillation" in logs.tags) == has_stepsize
    assert (monitor.diagnosis.status != "not_applicable") == has_stepsize
    assert (monitor.diagnosis.examined, monitor.diagnosis.findings) == (16, [])


def stepsizes(name, options, g):
    """Return e for each row of gradients `g`, from Keras' documented formulas."""
    v = mean = peak = 0
    for t, row in enumerate(g, 1):
        v, mean = 0.9 * v + 0.1 * row**2, 0.9 * mean + 0.1 * row
        correction = np.sqrt(1 - 0.9**t) / (1 - 0.8**t)
        summed = 1 - options.get("momentum", 0)
        match name:
            case "SGD":
                yield np.full_like(row, 1 / summed)
            case "Adagrad":
                yield 1 / np.sqrt(0.1 + np.sum(g[:t] ** 2, 0) + 0.01)
            case "RMSprop":
                spread = v - mean**2 * options.get("centered", 0)
                yield 1 / np.sqrt(spread + 0.01) / summed
            case "Adam" | "AdamW":
                peak = np.maximum(peak, v) if options.get("amsgrad") else v
                yield correction / (np.sqrt(peak) + 0.01)
            case "Nadam":
                yield 1 / (np.sqrt(v / (1 - 0.9**t)) + 0.01)
            case "Adamax":
                peak = np.maximum(0.9 * peak, np.abs(row))
                yield 1 / (1 - 0.8**t) / (peak + 0.01)


ADAM = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.01}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.5, "nesterov": True}),
        ("Adagrad", {"epsilon": 0.01}),
        ("RMSprop", {"epsilon": 0.01}),
        ("RMSprop", {"epsilon": 0.01, "centered": True, "momentum": 0.5}),
        ("Adam", ADAM),
        ("Adam", {name: np.float32(x) for name, x in ADAM.items()}),
        ("RMSprop", {"epsilon": np.float32(0.01), "centered": np.True_}),
        ("AdamW", {**ADAM, "amsgrad": True}),
        ("Nadam", ADAM),
        ("Adamax", ADAM),
    ],
)
@pytest.mark.each_backend
def test_terms_follow_that_optimizers_formula(name, options, tmp_path):
    optimizer, steps = EVERY[name](0.05, **options), h.gradients(8)
    with ConvergenceMonitor(tmp_path, optimizer=optimizer) as monitor:
        h.train(optimizer, h.variables(), steps)
    g = np.array([h.flat(step) for step in steps])
    e = 0.05 * np.array([*stepsizes(name, options, g)])
    change = np.abs(np.diff(e, axis=0))
    expected = {
        "steps": 8,
        "step_energy": np.sum((e * g) ** 2),
        "oscillation": change.sum(),
        "oscillation_sq": np.sum(change**2),
        "oscillation_l2": np.linalg.norm(change, axis=1).sum(),
        "oscillation_weighted": np.sum(change * g[1:] ** 2),
        "stepsize_min": e.min(1).sum(),
        "grad_norm_sq": np.sum(g**2),
    }
    assert monitor.history[-1] == pytest.approx(expected, rel=1e-4)
    assert Logs(tmp_path).last("effective_stepsize/median") == pytest.approx(
        np.median(e[-1]), rel=1e-4
    )


def logged_terms(model, folder, **options):
    monitor = ConvergenceMonitor(folder, 4, verbose=False)
    h.fit(model, monitor, **options)
    return monitor.history[-1]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return logged_terms(h.small_model("adam"), tmp_path_factory.mktemp("x"), epochs=2)


@pytest.mark.each_backend
def test_with_accumulation_a_step_is_an_update(unbroken, tmp_path):
    model = h.small_model(builtin.Adam(gradient_accumulation_steps=2))
    terms = logged_terms(model, tmp_path, epochs=2, batch_size=2)
    assert terms == pytest.approx(unbroken, rel=1e-3)
    assert Logs(tmp_path).steps() == [4, 8, 12, 16]


@pytest.mark.each_backend
def test_inside_a_loss_scale(unbroken, tmp_path):
    model = h.small_model(builtin.LossScaleOptimizer(builtin.Adam()))
    assert logged_terms(model, tmp_path, epochs=2) == pytest.approx(unbroken, rel=1e-4)


@h.only_on("tensorflow")
def test_two_replicas_log_what_one_does(unbroken, tmp_path):
    with h.two_replicas().scope():
        model = h.small_model("adam")
    assert logged_terms(model, tmp_path, epochs=2) == pytest.approx(unbroken, rel=1e-3)


@h.only_on("tensorflow")
@pytest.mark.parametrize("name", ["keras", "ours"])
def test_a_fault_on_one_replica_is_found(name, tmp_path):
    with h.two_replicas().scope():
        model = h.small_model("adam" if name == "keras" else h.make("Adam"))
    monitor, (x, y) = ConvergenceMonitor(tmp_path, verbose=False), h.regression_data()
    y[11] = np.nan
    model.fit(x, y, 4, verbose=0, shuffle=False, callbacks=[monitor])
    cause, finding = monitor.diagnosis.findings
    assert "row 11" in cause.message
    assert (finding.step, finding.figures) == (3, {"loss_was_finite": 0})


def test_a_resumed_run_continues_its_sums(unbroken, tmp_path):
    model, path = h.small_model("adam"), tmp_path / "m.keras"
    saver = keras.callbacks.ModelCheckpoint(path)
    h.fit(model, ConvergenceMonitor(tmp_path, 4), saver)
    terms = logged_terms(keras.saving.load_model(path), tmp_path)
    assert terms == pytest.approx(unbroken, rel=1e-5)
    assert Logs(tmp_path).steps() == [4, 8, 12, 16]
    if h.BACKEND == "jax":
        code = "import sys, keras; sys.modules['keras_adamtype'] = None\n"
        code += (
            f"print(keras.saving.load_model({str(path)!r}).optimizer.iterations.value)"
        )
        assert h.run_python("-c", code).strip() == "8"


def test_nothing_is_left_after_an_exception(tmp_path):
    model = h.small_model("adam")
    h.fit(model)
    before = vars(model.optimizer).copy().keys(), model.train_function
    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        h.fit(model, ConvergenceMonitor(tmp_path), failing)
    assert (vars(model.optimizer).keys(), model.train_function) == before
    assert Logs(tmp_path).steps() == [16]


@pytest.mark.skipif(not hasattr(builtin, "MultiOptimizer"), reason="Keras has none yet")
def test_inside_a_multi_optimizer(tmp_path):
    choice = builtin.OptimizerMap(builtin.Adam(), {".*bias": builtin.Lion()})
    h.fit(h.small_model(builtin.MultiOptimizer(choice)), ConvergenceMonitor(tmp_path))
    tags = {f.name[2:]: Logs(f).tags for f in tmp_path.iterdir()}
    assert "layer_stepsize_max/net/out/kernel" in tags["Adam"]
    assert "1 Gradient norm/net/out/bias" in tags["Lion"] - tags["Adam"]


class TwoPlayers(keras.Model):
    """Like a GAN, it has optimizers of its own. Their gradients are constant."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (self.add_weight((2, 2), "ones") for _ in range(2))
        self.first, self.second = builtin.SGD(0.1), builtin.Adam()
        self.first.build([self.a])
        self.second.build([self.b])

    def call(self, x):
        return x

    def train_step(self, data):
        self.first.apply([ops.ones((2, 2))])
        self.second.apply([ops.full((2, 2), 3.0)])
        return {"loss": ops.zeros(())}


@pytest.mark.skipif(h.BACKEND == "jax", reason="its `fit` carries only one optimizer")
@pytest.mark.each_backend
def test_a_model_with_two_optimizers(tmp_path):
    model = TwoPlayers()
    model.compile()
    h.fit(model, ConvergenceMonitor(tmp_path))
    sums = {f.name: Logs(f).last("sum/grad_norm_sq") for f in tmp_path.iterdir()}
    assert sums == {"first": 8 * 4, "second": 8 * 36}


@h.only_on("jax")
def test_two_optimizers_in_a_stateless_loop(tmp_path):
    import jax

    a, b = builtin.SGD(0.1), builtin.Adam()
    states = []
    for optimizer in (a, b):
        optimizer.build(weights := h.variables([(2, 2)]))
        states.append([[v.value for v in vs] for vs in (weights, optimizer.variables)])

    @jax.jit
    def step(states):
        return [
            optimizer.stateless_apply(state, [ops.full((2, 2), g)], weights)
            for optimizer, g, (weights, state) in zip(
                (a, b), (1.0, 3.0), states, strict=True
            )
        ]

    with (
        ConvergenceMonitor(tmp_path / "a", optimizer=a) as first,
        ConvergenceMonitor(tmp_path / "b", optimizer=b) as second,
    ):
        for _ in range(8):
            states = step(states)
            first.step(*states[0][::-1])
            second.step(*states[1][::-1])
    assert [m.history[-1]["grad_norm_sq"] for m in (first, second)] == [8 * 4, 8 * 36]


@pytest.mark.parametrize("hook", ["position", "new_train_function"])
@pytest.mark.fault("gone")
@pytest.mark.matrix
def test_without_a_private_hook_it_warns_once_and_training_goes_on(
    hook, tmp_path, monkeypatch
):
    def gone(*arguments):
        raise AttributeError("gone")

    plain, watched = h.small_model("adam"), h.small_model("adam")
    monkeypatch.setattr(keras_private, hook, gone)
    with pytest.warns(RuntimeWarning, match="gone") as caught:
        h.fit(watched, ConvergenceMonitor(tmp_path, 2))
    assert [str(w.message) for w in caught if w.category is RuntimeWarning][1:] == []
    h.fit(plain)
    np.testing.assert_allclose(
        h.flat(watched.weights), h.flat(plain.weights), atol=2e-7
    )


def test_figures_reach_history_csv_and_early_stopping(tmp_path):
    others = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.EarlyStopping("grad_norm", 1e9, patience=2, mode="min"),
    ]
    monitor = ConvergenceMonitor(tmp_path, "epoch", add_to_logs=True)
    history = h.fit(h.small_model("adam"), *others, monitor, epochs=9).history
    logs = Logs(tmp_path)
    assert len(history["grad_norm"]) == 3
    expected = np.sqrt(logs.values("per_step/grad_norm_sq"))
    np.testing.assert_allclose(history["grad_norm"], expected, rtol=1e-5)
    expected = logs.values("effective_stepsize/median")
    np.testing.assert_allclose(history["effective_stepsize"], expected, rtol=1e-5)
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(r["update_to_weight"]) for r in rows] == history["update_to_weight"]


@h.once
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_figures_reach_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    mlflow.set_tracking_uri((tmp_path / "store").as_uri())
    monitor = ConvergenceMonitor(tmp_path, add_to_logs=True)
    with mlflow.start_run() as run:
        tracker = mlflow.keras.MlflowCallback()
        history = h.fit(h.small_model("adam"), tracker, monitor, epochs=2).history
    mlflow.flush_async_logging()
    stored = mlflow.MlflowClient().get_metric_history(run.info.run_id, "grad_norm")
    assert [m.value for m in sorted(stored, key=lambda m: m.step)] == history[
        "grad_norm"
    ]


def test_fine_tuning_in_the_same_folder_hides_nothing(tmp_path, capsys):
    model, monitor = h.small_model("adam"), ConvergenceMonitor(tmp_path, verbose=False)
    h.fit(model, monitor)
    model.compile("sgd", "mse")
    for _ in range(2):
        h.fit(model, monitor)
    assert monitor.run_dir == tmp_path / "run_2"
    assert (Logs(tmp_path).steps(), Logs(monitor.run_dir).steps()) == ([8], [8, 16])
    cli.main(["report", str(tmp_path)])
    rows = capsys.readouterr().out.splitlines()[1:3]
    assert [row.split()[1:3] for row in rows] == [
        ["keras.Adam", "8"],
        ["keras.SGD", "16"],
    ]


@h.once
def test_a_remote_folder(tmp_path):
    from tensorflow.io import gfile

    for _ in range(2):
        monitor = ConvergenceMonitor("ram://logs", 4)
        h.fit(h.small_model("sgd"), monitor)
    assert str(monitor.run_dir) == "ram://logs/run_2"
    (name,) = gfile.listdir("ram://logs/run_2")
    gfile.copy(f"ram://logs/run_2/{name}", str(tmp_path / name))
    assert Logs(tmp_path).steps() == [4, 8]


@pytest.mark.fault("not been written yet")
def test_a_stalled_write_does_not_hold_up_training(tmp_path, monkeypatch):
    released, commit = threading.Event(), EventWriter.commit

    def stall(writer, step):
        assert released.wait(100)
        commit(writer, step)

    monkeypatch.setattr(EventWriter, "commit", stall)
    monkeypatch.setattr(event_log, "_PATIENCE_AT_CLOSE", 0.01)
    model = h.small_model("sgd")
    with pytest.warns(RuntimeWarning, match="not been written yet"):
        h.fit(model, ConvergenceMonitor(tmp_path, 4))
    assert h.numpy(model.optimizer.iterations) == 8
    released.set()
    while any(thread.name == event_log.THREAD for thread in threading.enumerate()):
        time.sleep(0.01)
    assert Logs(tmp_path).steps() == [4, 8]
