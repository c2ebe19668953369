"""A run continues a log only if it is shown to be the same run."""

import shutil
import threading

import keras
import numpy as np
import pytest

from keras_adamtype import Adam, AssumptionProbe, ConvergenceMonitor
from keras_adamtype.report.runs import find_runs, in_order
from tests import helpers as h
from tests.logs import Logs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
either = pytest.mark.parametrize(
    "make", [Adam, keras.optimizers.Adam], ids=["ours", "keras"]
)


def watch(model, folder, *callbacks, **options):
    monitor = ConvergenceMonitor(folder, "epoch", verbose=False, stop_on="non_finite")
    h.fit(model, monitor, *callbacks, **options)
    return monitor


def spoil(model, folder):
    monitor = ConvergenceMonitor(folder, verbose=False, ignore="bad_labels")
    x, y = h.regression_data()
    y[5] = np.nan
    model.fit(x, y, 4, verbose=0, shuffle=False, callbacks=[monitor])


def reported(folder):
    runs = in_order(find_runs(folder, pytest.fail))
    return [(run.step, *(f.kind for f in run.diagnosis.findings)) for run in runs]


@either
@pytest.mark.matrix
def test_a_resumed_run_finds_its_own_log(make, tmp_path):
    first, path = h.small_model(make(0.01)), tmp_path / "a.keras"
    watch(first, tmp_path)
    first.save(path)
    watch(h.small_model(make(0.02)), tmp_path, epochs=3)
    assert watch(keras.saving.load_model(path), tmp_path).history[-1]["steps"] == 16
    assert Logs(tmp_path).steps() == [8, 16]
    assert Logs(tmp_path / "run_2").steps() == [8, 16, 24]


@either
@pytest.mark.matrix
def test_models_that_began_unwatched_are_apart_and_inherit_nothing(make, tmp_path):
    spoil(h.small_model(make()), tmp_path)
    for rate in (0.01, 0.02):
        h.fit(model := h.small_model(make(rate)))
        monitor = watch(model, tmp_path, epochs=2)
        assert np.isfinite([*monitor.history[-1].values()]).all()
    assert reported(tmp_path) == [(8, "non_finite"), (24,), (24,)]


@either
@pytest.mark.matrix
def test_both_branches_from_a_checkpoint_keep_their_findings(make, tmp_path):
    model, path = h.small_model(make()), tmp_path / "m.weights.h5"
    watch(model, tmp_path)
    model.save_weights(path)
    spoil(model, tmp_path)
    model.load_weights(path)
    monitor = watch(model, tmp_path, epochs=2)
    assert reported(tmp_path) == [(16, "non_finite"), (24,)]
    assert [terms["steps"] for terms in monitor.history] == [8, 16, 24]
    assert find_runs(tmp_path / "run_2", pytest.fail)[0].history == monitor.history
    assert "NaN" not in Logs(tmp_path / "run_2").last("Findings").decode()


def test_new_weights_under_the_old_optimizer_inherit_no_nan(tmp_path):
    model = h.small_model(h.make("SGD"))
    weights = model.get_weights()
    spoil(model, tmp_path)
    model.set_weights(weights)
    assert watch(model, tmp_path).diagnosis.status != "diverged"
    assert reported(tmp_path) == [(8, "non_finite"), (16,)]


def test_a_fit_within_a_fit_has_its_own_folder(tmp_path):
    outer, path = h.small_model("adam"), tmp_path / "m.keras"

    def fork(epoch, logs):
        if not epoch:
            outer.save(path)
            watch(keras.saving.load_model(path), tmp_path, epochs=2)

    watch(outer, tmp_path, keras.callbacks.LambdaCallback(on_epoch_end=fork), epochs=2)
    assert reported(tmp_path) == [(16,), (24,)]


@h.once
def test_threads_that_start_together(tmp_path):
    barrier = threading.Barrier(3, timeout=100)
    waits = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: barrier.wait())
    threads = [
        threading.Thread(target=watch, args=(h.small_model("sgd"), tmp_path, waits))
        for _ in range(3)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert reported(tmp_path) == [(8,)] * 3


@h.only_on("jax")
def test_processes_that_start_together(tmp_path):
    code = f"""
import os, time, keras
from tests.terms.test_folders import h, watch
def wait(*_):
    open("{tmp_path}/" + str(os.getpid()) + ".ready", "w").close()
    while sum(name.endswith("ready") for name in os.listdir("{tmp_path}")) < 3:
        time.sleep(0.001)
waits = keras.callbacks.LambdaCallback(on_epoch_begin=wait)
watch(h.small_model("sgd"), "{tmp_path}", waits)
"""
    for process in [h.start_python("-c", code) for _ in range(3)]:
        h.finish(process)
    assert reported(tmp_path) == [(8,)] * 3


def test_logging_resumes_in_a_deleted_folder(tmp_path):
    def delete(epoch, logs):
        if epoch == 1:
            shutil.rmtree(tmp_path / "logs")

    deletes = keras.callbacks.LambdaCallback(on_epoch_end=delete)
    watch(h.small_model("sgd"), tmp_path / "logs", deletes, epochs=4)
    assert Logs(tmp_path / "logs").steps() == [24, 32]


@pytest.mark.parametrize("with_monitor", [False, True])
@pytest.mark.matrix
def test_the_probe_hides_nothing_either(with_monitor, tmp_path):
    for rate in (0.01, 0.02):
        h.fit(model := h.small_model(keras.optimizers.SGD(rate)))
        probe = AssumptionProbe(*h.regression_data(), 4, tmp_path, 4)
        h.fit(model, probe, *[ConvergenceMonitor(tmp_path)] * with_monitor)
    runs = find_runs(tmp_path, pytest.fail)
    assert [(len(r.measurements), bool(r.diagnosis)) for r in runs] == [
        (3, with_monitor)
    ] * 2
