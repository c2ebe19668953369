import csv
import signal

import keras
import numpy as np
import pytest
from keras import callbacks

from keras_adamtype import AssumptionProbe
from tests import helpers as h
from tests.diagnosis.recovery.runs import X, Y, fit, model_with, recovering, spoilt

pytestmark = [
    pytest.mark.keras_behaviour,
    pytest.mark.filterwarnings("error:ConvergenceMonitor"),
]
both_orders = pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])


def fit_beside(other, order, folder, rate=0.05, x=None, **options):
    """Fit with recovery and the `other` callback, listed in this `order`.

    By default the last batch of each epoch is NaN, just before the other one runs.
    """
    model, monitor = model_with(keras.optimizers.SGD(rate), False), recovering(folder)
    x = spoilt(X, [40]) if x is None else x
    history = fit(model, x, Y, *[monitor, other][::order], **{"epochs": 3, **options})
    assert monitor.recoveries
    assert np.isfinite(h.flat(model.weights)).all()
    return model, monitor, history


@both_orders
@pytest.mark.parametrize("frequency", ["epoch", 10])
@pytest.mark.matrix
def test_no_checkpoint_holds_nan_weights(order, frequency, tmp_path):
    path = tmp_path / (
        "{epoch}.weights.h5" if frequency == "epoch" else "{epoch}_{batch}.weights.h5"
    )
    saver = callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=frequency)
    model, _, _ = fit_beside(saver, order, tmp_path)
    assert "save_weights" not in vars(model)
    saved = [*tmp_path.glob("*.h5")]
    assert len(saved) == (3 if frequency == "epoch" else 12)
    for each in saved:
        model.load_weights(each)
        assert np.isfinite(h.flat(model.weights)).all()


@both_orders
@pytest.mark.matrix
def test_early_stopping_sees_the_run_improve(order, tmp_path):
    stopper = callbacks.EarlyStopping(restore_best_weights=True)
    *_, history = fit_beside(stopper, order, tmp_path, 0.003, validation_data=(X, Y))
    assert len(history["loss"]) == 3
    assert (np.diff([history["loss"], history["val_loss"]]) < 0).all()


@both_orders
@pytest.mark.matrix
def test_csv_logger_gets_the_restored_metrics(order, tmp_path):
    *_, history = fit_beside(callbacks.CSVLogger(tmp_path / "a.csv"), order, tmp_path)
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [float(row["loss"]) for row in rows] == history["loss"]
    assert np.isfinite(history["loss"]).all()


@both_orders
@pytest.mark.matrix
def test_a_rollback_keeps_the_cuts_of_reduce_lr_on_plateau(order, tmp_path):
    cutter = callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=9)
    *_, history = fit_beside(cutter, order, tmp_path, x=spoilt(X, [1]), epochs=4)
    assert history["learning_rate"] == pytest.approx([0.05, 0.05, 0.025, 0.0125])


@both_orders
@pytest.mark.parametrize(
    "schedule",
    [lambda epoch: 10 * 0.9**epoch, lambda epoch, rate: rate * 0.9 ** bool(epoch)],
    ids=["absolute", "relative"],
)
@pytest.mark.matrix
def test_a_scheduler_goes_on_from_the_lowered_rate(order, schedule, tmp_path):
    scheduler = callbacks.LearningRateScheduler(schedule)
    _, monitor, history = fit_beside(scheduler, order, tmp_path, 10.0, X)
    lowered = monitor.recoveries[-1].learning_rate
    assert history["learning_rate"] == pytest.approx(lowered * 0.9 ** np.arange(3))
    assert scheduler.schedule is schedule


@both_orders
@pytest.mark.filterwarnings("error:AssumptionProbe")
@pytest.mark.matrix
def test_the_assumption_probe_goes_on_measuring_after_a_rollback(order, tmp_path):
    probe = AssumptionProbe(X, Y, 8, tmp_path, update_freq=10, probe_size=16)
    model, _, _ = fit_beside(probe, order, tmp_path)
    assert probe.measurements[-1].step > int(model.optimizer.iterations) - 20
    assert np.isfinite([probe.estimate.L0, probe.estimate.sigma0]).all()


@h.only_on("torch")
@pytest.mark.parametrize(("order", "rate"), [(1, "schedule"), (-1, "scheduler")])
def test_a_killed_run_resumes_at_the_lowered_rate(order, rate, tmp_path):
    def start(name, last_epoch):
        script = h.ROOT / "tests/scripts/killed_recovery.py"
        return h.start_python(script, tmp_path / name, order, rate, last_epoch)

    h.finish(start("broken", 2), -signal.SIGKILL)
    resumed, whole = h.last_lines([start("broken", 9), start("whole", 9)])
    assert (resumed["now"], resumed["folder"]) == (0, "logs")
    assert resumed["ever"] == whole["now"] > 0
    assert resumed["weights"] == pytest.approx(whole["weights"], abs=1e-6)
