import pickle

import keras
import numpy as np
import pytest

from keras_adamtype import Adam, AMSGrad, TrainingWarning, cli
from keras_adamtype.backend import keras_private
from tests import helpers as h
from tests.diagnosis.recovery.runs import (
    X,
    Y,
    fit,
    model_with,
    recovering,
    spoilt,
    state_of,
    without,
)
from tests.logs import Logs

pytestmark = pytest.mark.filterwarnings("error:ConvergenceMonitor")


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (AMSGrad, {}),
        (lambda: keras.optimizers.Adam(use_ema=True), {"steps_per_execution": 2}),
        (lambda: Adam(gradient_accumulation_steps=2), {}),
    ],
    ids=["ours", "averaged", "accumulated"],
)
@pytest.mark.matrix
@pytest.mark.each_backend
def test_a_recovered_run_equals_one_without_the_lost_batches(make, options, tmp_path):
    model, monitor = model_with(make(), **options), recovering(tmp_path)
    history = fit(model, spoilt(X, [23]), Y, monitor)
    (done,) = monitor.recoveries
    period = model.optimizer.gradient_accumulation_steps or 1
    assert (done.kind, done.action) == ("non_finite", "skipped")
    assert done.step == pytest.approx(23 / period, abs=0.5)
    assert (done.epoch, done.batch) == ((1, 23) if period == 1 else (None, None))
    assert done.back_to < done.step - 1
    lost = np.arange(done.lost * period) + done.back_to * period + 1
    twin, other = model_with(make(), **options), recovering(tmp_path)
    expected = fit(twin, *without(lost), other)
    assert state_of(model).tolist() == state_of(twin).tolist()
    assert history == expected
    assert monitor.history[-1] == other.history[-1]
    assert not other.recoveries


def test_recovery_does_not_change_a_healthy_run(tmp_path):
    watched, plain = (model_with(keras.optimizers.Adam(0.01)) for _ in range(2))
    fit(watched, X, Y, monitor := recovering(tmp_path), epochs=3, validation_split=0.1)
    fit(plain, X, Y, epochs=3, validation_split=0.1)
    assert not monitor.recoveries
    np.testing.assert_allclose(
        state_of(watched), state_of(plain), atol=1e-6 * (h.BACKEND == "jax"), rtol=0
    )


def test_a_batch_that_is_bad_in_each_epoch_costs_little_and_is_reported(
    tmp_path, capsys
):
    model, monitor = model_with(Adam(), False), recovering(tmp_path, verbose=True)
    with pytest.warns(TrainingWarning) as warned:
        fit(model, X, spoilt(Y, [30], 1e9), monitor, epochs=4)
    assert [(x.kind, x.epoch, x.batch) for x in monitor.recoveries] == [
        ("gradient_spike", epoch, 30) for epoch in (1, 2, 3, 4)
    ]
    assert max(x.lost for x in monitor.recoveries[1:]) <= 3
    assert "The same batch did so in epoch 3" in monitor.recoveries[-1].advice
    assert {*map(str, monitor.recoveries)} <= {str(each.message) for each in warned}
    assert float(h.numpy(model.optimizer.learning_rate)) == pytest.approx(1e-3)

    lost, logs = sum(x.lost for x in monitor.recoveries), Logs(tmp_path)
    assert logs.last("recovery/lost_updates") == lost
    assert logs.steps("0 Overview/1 log10 loss") == sorted(
        logs.steps("0 Overview/1 log10 loss")
    )
    assert logs.steps()[-1] == 160
    capsys.readouterr()
    assert cli.main(["report", str(tmp_path)]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert f"Recovery undid {lost} more" in report
    assert "(batch 30 of epoch 4)" in report
    assert pickle.loads(pickle.dumps(monitor)).recoveries == monitor.recoveries
    fit(model, X, Y, later := recovering(tmp_path))
    assert later.run_dir == tmp_path
    assert Logs(tmp_path).steps()[-1] == 200


@pytest.mark.parametrize("batch", [1, 30])
@pytest.mark.matrix
@pytest.mark.each_backend
def test_a_huge_batch_is_kept_out_of_the_statistics(batch, tmp_path):
    model = model_with("adam")
    fit(model, spoilt(X, [batch], 1e6), Y, monitor := recovering(tmp_path))
    assert [x.kind for x in monitor.recoveries] == ["spoilt_statistics"]
    assert h.numpy(model.layers[1].moving_variance).max() < 2


@pytest.mark.parametrize("is_scheduled", [False, True])
@pytest.mark.matrix
@pytest.mark.each_backend
def test_a_rate_that_is_too_high_is_lowered_and_saved(is_scheduled, tmp_path):
    rate = keras.optimizers.schedules.CosineDecay(0.0, 200, 0.0, "", 10.0, 40)
    model = model_with(keras.optimizers.SGD(rate if is_scheduled else 10.0), False)
    history = fit(model, X, Y, monitor := recovering(tmp_path), epochs=5)
    last = monitor.recoveries[-1]
    assert (last.kind, last.action) == ("rate_too_high", "lowered_rate")
    assert 0.003 < last.learning_rate < 1
    assert history["loss"][-1] < 0.25 * Y.var()
    assert not monitor.diagnosis.findings
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    source = keras_private.learning_rate_source(loaded)
    peak = h.numpy(source(40) if is_scheduled else source)
    assert peak == pytest.approx(last.learning_rate, rel=0.02)


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.matrix
def test_an_unrecoverable_run_stops_on_healthy_weights(is_scaled, tmp_path):
    optimizer = keras.optimizers.Adam(use_ema=True)
    model = model_with(
        keras.optimizers.LossScaleOptimizer(optimizer) if is_scaled else optimizer
    )
    before, monitor = h.flat(model.weights), recovering(tmp_path)
    history = fit(model, X, Y * np.nan, monitor, epochs=100)
    assert len(history["loss"]) * 40 < 500
    assert not np.isnan(history["loss"]).any()
    assert h.flat(model.weights).tolist() == before.tolist()
    assert [x.action for x in monitor.recoveries][-2:] == ["skipped", "stopped"]
    assert monitor.diagnosis.findings[0].kind == "bad_labels"


def test_training_gets_past_a_stretch_of_bad_batches(tmp_path):
    model = model_with("sgd", False)
    fit(model, spoilt(X, range(10, 25)), Y, monitor := recovering(tmp_path))
    assert {x.action for x in monitor.recoveries} == {"skipped"}
    assert np.isfinite(state_of(model)).all()
    assert h.numpy(model.optimizer.iterations) >= 8


def test_under_a_loss_scale_the_statistics_still_go_back(tmp_path):
    model = model_with(keras.optimizers.LossScaleOptimizer(Adam(), 4.0))
    fit(model, spoilt(X, [23]), Y, monitor := recovering(tmp_path))
    assert [x.kind for x in monitor.recoveries] == ["spoilt_statistics"]
    assert np.isfinite(state_of(model)).all()


def test_what_the_guard_skips_needs_no_recovery(tmp_path):
    model = model_with(Adam(guard=True))
    fit(model, spoilt(X, [23]), Y, monitor := recovering(tmp_path))
    assert not monitor.recoveries
    assert monitor.diagnosis.guard["skipped"] == 1


@h.only_on("tensorflow")
@pytest.mark.slow
def test_replicas_go_back_together(tmp_path):
    with h.two_replicas().scope():
        model, twin = (model_with(Adam()) for _ in range(2))
    history = fit(model, spoilt(X, [23]), Y, monitor := recovering(tmp_path))
    (done,) = monitor.recoveries
    expected = fit(twin, *without(np.arange(done.lost) + done.back_to + 1))
    np.testing.assert_allclose(h.flat(model.weights), h.flat(twin.weights), atol=2e-3)
    assert history["loss"] == pytest.approx(expected["loss"], rel=1e-4)


@h.only_on("tensorflow")
def test_an_unbuilt_model_on_a_dataset_goes_back_to_its_start(tmp_path):
    import tensorflow as tf

    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile("adagrad", "mse")
    data = tf.data.Dataset.from_tensor_slices((spoilt(X, [1]), Y)).batch(8)
    model.fit(
        data, verbose=0, shuffle=False, callbacks=[monitor := recovering(tmp_path)]
    )
    assert [(x.back_to, x.lost) for x in monitor.recoveries] == [(0, 2)]
    assert np.isfinite(state_of(model)).all()


@h.once
def test_set_ups_in_which_recovery_cannot_work_are_refused_at_once(tmp_path):
    model = model_with("sgd")
    with pytest.raises(ValueError, match="`TerminateOnNaN` would end"):
        fit(model, X, Y, keras.callbacks.TerminateOnNaN(), recovering(tmp_path))
    with pytest.raises(ValueError, match="Only one monitor"):
        fit(model, X, Y, recovering(tmp_path), recovering(tmp_path))
    with pytest.raises(ValueError, match="fit` only"):
        recovering(tmp_path, optimizer=model.optimizer).__enter__()


@pytest.mark.parametrize("batch", [2, 30])
@pytest.mark.matrix
def test_a_whole_batch_of_vast_targets_is_left_out(batch, tmp_path):
    x, y = h.regression_data(1600)
    bad = y.copy()
    bad[32 * batch - 32 : 32 * batch] = -1e7

    def loss_after(targets):
        model = model_with(AMSGrad(0.01), False)
        fit(model, x, targets, recovering(tmp_path), batch_size=32, epochs=4)
        return np.mean((h.numpy(model(x)) - y) ** 2)

    assert loss_after(bad) < 1.2 * loss_after(y)
