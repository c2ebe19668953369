"""A run stays whole when its model is compiled again."""

import keras
import numpy as np
import pytest

from keras_adamtype import Adam, AssumptionProbe, ConvergenceMonitor
from keras_adamtype.report.runs import find_runs, in_order
from tests import helpers as h
from tests.logs import Logs

either_optimizer = pytest.mark.parametrize(
    "make", [Adam, keras.optimizers.Adam], ids=["ours", "keras"]
)


def monitored(folder):
    return ConvergenceMonitor(folder, 4, verbose=False)


def fit_frozen(folder, make=Adam, *callbacks):
    """Train only the last layer, for 16 updates."""
    model, monitor = h.small_model(make(0.01)), monitored(folder)
    model.layers[0].trainable = False
    model.compile(make(0.01), "mse")
    h.fit(model, monitor, *callbacks, epochs=2)
    return model, monitor


def unfreeze(model, make=Adam):
    model.layers[0].trainable = True
    model.compile(make(0.001), "mse")


def steps_of_runs(folder):
    return [run.step for run in in_order(find_runs(folder, pytest.fail))]


@either_optimizer
@pytest.mark.each_backend
@pytest.mark.matrix
def test_checks_see_every_update_after_steps_per_execution_grows(make, tmp_path):
    model, (x, y) = h.small_model(make(0.01)), h.regression_data(320)
    monitor = ConvergenceMonitor(tmp_path, 160, verbose=False)
    model.fit(x[:160], y[:160], 1, verbose=0, callbacks=[monitor])
    model.compile(model.optimizer, "mse", steps_per_execution=160)
    history = model.fit(x, y, 1, verbose=0, callbacks=[monitor]).history
    assert (monitor.diagnosis.examined, monitor.diagnosis.unchecked) == (480, [])
    _, *losses = 10 ** np.array(Logs(tmp_path).values("0 Overview/1 log10 loss"))
    assert np.mean(losses) == pytest.approx(history["loss"][0], rel=1e-4)


@h.only_on("torch")
def test_updates_that_the_checks_missed_are_not_counted_as_examined(tmp_path):
    weights, optimizer = h.variables([(2,)]), Adam()
    with ConvergenceMonitor(tmp_path, optimizer=optimizer, verbose=False) as monitor:
        h.train(optimizer, weights, h.gradients(150, [(2,)]))
        monitor.step()
    assert monitor.diagnosis.examined == 130
    assert "Not checked: 20 updates" in str(monitor.diagnosis)


@either_optimizer
@pytest.mark.each_backend
@pytest.mark.matrix
def test_fine_tuning_with_initial_epoch_continues_the_run(make, tmp_path):
    model, monitor = fit_frozen(tmp_path, make)
    losses = model.history.history["loss"]
    unfreeze(model, make)
    losses += h.fit(model, monitor, initial_epoch=2, epochs=3).history["loss"]
    losses += h.fit(model, monitor, initial_epoch=3, epochs=4).history["loss"]
    assert Logs(tmp_path).steps() == [4, 8, 12, 16, 20, 24, 28, 32]
    assert Logs(tmp_path).steps("1 Gradient norm/net/hidden/kernel")[0] == 20
    (run,) = find_runs(tmp_path, pytest.fail)
    assert (run.step, run.history) == (32, monitor.history)
    assert run.history[-1]["steps"] == 16
    assert [(step, logs["loss"]) for step, logs in run.epochs] == [
        *zip([8, 16, 24, 32], losses, strict=True)
    ]


@h.only_on("torch")
def test_stages_are_found_from_saved_files_and_can_branch(tmp_path):
    logs, path = tmp_path / "logs", tmp_path / "model.keras"
    stopping = keras.callbacks.EarlyStopping(
        "loss", mode="max", patience=9, restore_best_weights=True
    )
    fit_frozen(logs, Adam, stopping)[0].save(path)
    unfreeze(model := keras.saving.load_model(path))
    h.fit(model, monitored(logs), initial_epoch=2, epochs=3)
    model.save(path)
    for _ in range(2):
        model = keras.saving.load_model(path)
        h.fit(model, monitor := monitored(logs), initial_epoch=3, epochs=4)
        assert [terms["steps"] for terms in monitor.history] == [4, 8, 12, 16]
    assert steps_of_runs(logs) == [32, 32]
    assert Logs(logs / "run_2").steps() == [28, 32]


@h.only_on("torch")
@pytest.mark.parametrize("difference", ["other weights", "no initial_epoch"])
def test_a_new_optimizer_otherwise_starts_a_new_run(difference, tmp_path):
    model, monitor = fit_frozen(tmp_path)
    unfreeze(model)
    if difference == "other weights":
        model.set_weights([w + 1 for w in model.get_weights()])
        h.fit(model, monitor, initial_epoch=2, epochs=3)
    else:
        h.fit(model, monitor)
    assert steps_of_runs(tmp_path) == [16, 8]


@h.only_on("torch")
def test_report_keeps_the_problems_of_an_earlier_stage(tmp_path):
    model, monitor = h.small_model(keras.optimizers.SGD(50.0)), monitored(tmp_path)
    h.fit(model, monitor, epochs=4)
    kinds = [finding.kind for finding in monitor.diagnosis.findings]
    assert "rate_too_high" in kinds
    model.compile(Adam(), "mse")
    h.fit(model, monitor, initial_epoch=4, epochs=5)
    (run,) = find_runs(tmp_path, pytest.fail)
    earlier = [f for f in run.diagnosis.findings if f.message.startswith("In stage 1")]
    assert [finding.kind for finding in earlier] == kinds


@h.only_on("torch")
def test_a_probe_goes_on_counting_in_a_later_stage(tmp_path):
    def probe():
        return AssumptionProbe(*h.regression_data(), 4, tmp_path, 8, probe_size=8)

    model, monitor = fit_frozen(tmp_path, Adam, probe())
    unfreeze(model)
    h.fit(model, monitor, probe(), initial_epoch=2, epochs=3)
    assert Logs(tmp_path / "probe").steps("probe/grad_norm") == [1, 8, 16, 17, 24]
