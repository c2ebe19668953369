"""`report` shows the metrics of the epoch whose weights a callback has kept."""

import keras
import pytest
from keras.callbacks import EarlyStopping, ModelCheckpoint

from keras_adamtype import Adam, ConvergenceMonitor
from keras_adamtype.report.runs import find_runs
from tests import helpers as h

pytestmark = h.only_on("torch")
VALUES = [0.6, 0.5, 0.8, 0.85, 0.7]


def fit(model, folder, callbacks, values=VALUES):
    """Log these values as `val_auc`, and return the run as `report` reads it."""
    scripted = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(val_auc=values[epoch])
    )
    monitor = ConvergenceMonitor(folder, verbose=False)
    h.fit(model, scripted, monitor, *callbacks, epochs=len(values), batch_size=32)
    (run,) = find_runs(folder, pytest.fail)
    return run


def stopping(**options):
    return EarlyStopping("val_auc", patience=9, restore_best_weights=True, **options)


def saving(folder, **options):
    path = folder / "best.keras"
    return ModelCheckpoint(path, "val_auc", save_best_only=True, **options)


@pytest.mark.parametrize(
    ("make_callbacks", "kept_value"),
    [
        (lambda _: [stopping(mode="min")], 0.5),
        (lambda _: [stopping(mode="max", min_delta=0.1)], 0.8),
        (lambda _: [stopping(mode="min", start_from_epoch=2)], 0.7),
        (lambda folder: [saving(folder, mode="min")], 0.5),
        (lambda folder: [saving(folder, mode="min"), stopping(mode="max")], 0.85),
        (lambda folder: [saving(folder, mode="max", initial_value_threshold=1)], None),
    ],
    ids=["mode", "min_delta", "start", "checkpoint", "both", "nothing_saved"],
)
def test_the_reported_epoch_is_the_callbacks_choice(
    make_callbacks, kept_value, tmp_path
):
    model = h.small_model(Adam())
    run = fit(model, tmp_path, make_callbacks(tmp_path))
    epoch = VALUES.index(kept_value or VALUES[-1])
    assert run.is_best_epoch == bool(kept_value)
    assert run.figures["val_auc"] == VALUES[epoch]
    assert run.figures["loss"] == model.history.history["loss"][epoch]


def test_a_checkpoint_outlasts_a_fit_and_restored_weights_do_not(tmp_path):
    model, checkpoint = h.small_model(Adam()), saving(tmp_path, mode="max")
    fit(model, tmp_path, [checkpoint])
    assert fit(model, tmp_path, [checkpoint], [0.3, 0.2]).figures["val_auc"] == 0.85
    run = fit(model, tmp_path, [stopping(mode="max")], [0.3, 0.2])
    assert run.figures["val_auc"] == 0.3
