"""Non-finite batches are reported even when the guard or a loss scale skips them."""

import json

import keras
import numpy as np
import pytest

from keras_adamtype import Adam, ConvergenceMonitor, cli
from tests import helpers as h

each_skipping_optimizer = pytest.mark.parametrize(
    "make",
    [
        lambda: Adam(guard=True),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()),
    ],
    ids=["guard", "loss_scale"],
)


@each_skipping_optimizer
@pytest.mark.parametrize("first_bad", [1, 31])
@pytest.mark.filterwarnings("ignore:The guard is skipping")
@pytest.mark.matrix
def test_a_run_that_skips_everything_is_stopped(make, first_bad, tmp_path, capsys):
    model, (x, y) = h.small_model(make()), h.regression_data(4000)
    x[4 * (first_bad - 1) :] = np.nan
    monitor = ConvergenceMonitor(tmp_path, verbose=False, stop_on="non_finite")
    model.fit(x, y, 4, verbose=0, shuffle=False, callbacks=[monitor])
    cause, finding = monitor.diagnosis.findings
    assert (cause.kind, cause.figures["row"]) == ("bad_inputs", 4 * (first_bad - 1))
    assert (finding.kind, finding.step) == ("non_finite", first_bad)
    assert "skipping every update" in finding.message
    assert model.stop_training
    assert cli.main(["report", str(tmp_path), "--json"]) == 0
    (run,) = json.loads(capsys.readouterr().out)
    assert run["diagnosis"]["findings"][1]["message"] == finding.message


def test_nan_in_batch_normalization_after_a_skipped_batch_is_named(tmp_path):
    normalization = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input((3,)), normalization, keras.layers.Dense(2)])
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse")
    monitor, (x, y) = ConvergenceMonitor(tmp_path, verbose=False), h.regression_data()
    x[9] = np.nan
    model.fit(x, y, 4, verbose=0, shuffle=False, callbacks=[monitor])
    cause, finding = monitor.diagnosis.findings
    assert (cause.kind, finding.kind) == ("bad_inputs", "non_finite")
    assert finding.layers == [normalization.moving_variance.path]
    assert np.isfinite(h.flat(model.trainable_weights)).all()


@pytest.mark.filterwarnings("ignore:The guard is skipping")
def test_skipping_most_batches_is_a_problem(tmp_path):
    model, (x, y) = h.small_model(Adam(0.01, guard=True)), h.regression_data(3200)
    x[np.random.default_rng(0).random(len(x)) < 0.05] = np.nan
    monitor = ConvergenceMonitor(tmp_path, verbose=False)
    model.fit(x, y, 32, verbose=0, shuffle=False, callbacks=[monitor])
    bad = np.isnan(x).reshape(100, -1).any(1).sum()
    finding = monitor.diagnosis.findings[-1]
    assert (finding.kind, finding.figures) == ("non_finite", {"skipped": bad})
    assert f"{bad}% of the data unused" in finding.message
