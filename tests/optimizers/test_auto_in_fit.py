"""The automatic rate in `fit`: the run's length, resuming, and the monitor."""

import keras
import numpy as np
import pytest

from keras_adamtype import (
    AdamW,
    AMSGrad,
    ConvergenceMonitor,
    cyclic_batches,
    find_learning_rate,
    preflight,
)
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from suite.reports import of_data
from suite.reports.running import train
from tests import helpers as h
from tests.diagnosis.recovery import runs
from tests.logs import Logs

pytestmark = pytest.mark.filterwarnings("error:.*does not know")
X, Y = h.regression_data()


def rates_of(model, into):
    """Return a callback that appends each epoch's last learning rate to `into`."""

    def note(*_):
        into.append(float(h.numpy(model.optimizer.learning_rate)))

    return keras.callbacks.LambdaCallback(on_epoch_end=note)


def stop_after(epochs):
    def stop(epoch, _):
        if epoch + 1 == epochs:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_end=stop)


def stream():
    """Eight batches that do not say how many they are."""
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda *_: True).batch(4)


@pytest.fixture(scope="module")
def told():
    """The end of four epochs, of which the optimizer was told the length."""
    model = h.small_model(AMSGrad("auto", total_steps=32))
    h.fit(model, epochs=4)
    return h.flat(model.weights)


@pytest.mark.each_backend
def test_fit_gives_the_optimizer_the_length_of_the_run(told):
    model = h.small_model(AMSGrad("auto"), steps_per_execution=4)
    h.fit(model, epochs=4)
    np.testing.assert_allclose(h.flat(model.weights), told, atol=1e-5)


def test_the_run_length_counts_updates_under_gradient_accumulation(told):
    model = h.small_model(AMSGrad("auto", gradient_accumulation_steps=2))
    h.fit(model, epochs=4, batch_size=2)
    np.testing.assert_allclose(h.flat(model.weights), told, atol=1e-4)


@h.only_on("tensorflow")
@pytest.mark.slow
def test_two_replicas_equal_one(told):
    with h.two_replicas().scope():
        model = h.small_model(AMSGrad("auto"))
    h.fit(model, epochs=4)
    np.testing.assert_allclose(h.flat(model.weights), told, atol=1e-4)


@pytest.mark.keras_behaviour
@pytest.mark.parametrize("way", ["model", "weights", "backup"])
@pytest.mark.matrix
def test_a_resumed_run_equals_an_unbroken_one(told, way, tmp_path):
    path = tmp_path / ("last.keras" if way == "model" else "last.weights.h5")
    saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=way != "model")
    if way == "backup":
        saver = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    with pytest.raises(KeyboardInterrupt):
        h.fit(h.small_model(AMSGrad("auto")), saver, stop_after(2), epochs=4)
    model = h.small_model(AMSGrad("auto"))
    if way == "model":
        h.fit(model := keras.saving.load_model(path), epochs=4, initial_epoch=2)
    elif way == "weights":
        model.load_weights(path)
        h.fit(model, epochs=2)
    else:
        h.fit(model, saver, epochs=4)
    np.testing.assert_allclose(h.flat(model.weights), told, atol=1e-6)


def test_a_further_fit_has_a_decay_of_its_own():
    model, rates = h.small_model(AdamW("auto")), []
    for _ in range(2):
        h.fit(model, rates_of(model, rates), epochs=4)
    first, second = np.reshape(rates, (2, 4))
    assert second[0] > max(2 * first[-1], 10 * second[-1]) > 0


@h.only_on("tensorflow")
def test_a_stream_is_measured_in_its_first_epoch():
    model, rates = h.small_model(AMSGrad("auto")), []
    model.fit(stream(), epochs=4, verbose=0, callbacks=[rates_of(model, rates)])
    assert rates[1] > 10 * rates[-1] > 0
    with pytest.warns(RuntimeWarning, match="total_steps"):
        model.fit(stream(), verbose=0)


@h.once
def test_the_run_is_measured_with_the_users_own_callback_list():
    model, rates = h.small_model(AMSGrad("auto")), []
    callbacks = keras.callbacks.CallbackList(
        [rates_of(model, rates)], True, model=model
    )
    model.fit(X, Y, 4, 4, verbose=0, callbacks=callbacks)
    assert rates[1] > 10 * rates[-1] > 0
    assert len(callbacks.callbacks) == 2


@h.once
def test_the_rate_falls_before_early_stopping_ends_the_run():
    found = []
    for patience in 4, 10**9:
        model, rates = h.small_model(AdamW("auto")), []
        stopper = keras.callbacks.EarlyStopping("loss", 99, patience)
        with pytest.raises(KeyboardInterrupt):
            h.fit(model, rates_of(model, rates), stop_after(5), stopper, epochs=1000)
        found.append(rates[-1])
    assert found[0] / found[1] == pytest.approx(3 ** (-3 / 4), 1e-3)


def cut_of(model):
    return h.numpy(model.optimizer._runtime.store[0]["auto_limits"])[0]


@h.once
@pytest.mark.filterwarnings("ignore:Early stopping conditioned")
@pytest.mark.parametrize(
    ("options", "period", "cuts"), [({"min_delta": 99}, 5, 2), ({"baseline": 0}, 1, 0)]
)
def test_only_a_validation_without_a_gain_cuts_the_rate(options, period, cuts):
    model = h.small_model(AMSGrad("auto"))
    stopper = keras.callbacks.EarlyStopping(patience=20, **options)
    h.fit(model, stopper, epochs=19, validation_data=(X, Y), validation_freq=period)
    assert cut_of(model) == pytest.approx(3 ** (-cuts / 20))


@h.once
def test_a_gain_takes_back_half_of_the_cut():
    model, cuts, scores = h.small_model(AMSGrad("auto")), [], [3, 4, 4, 2, 1, 1]
    script = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch and cuts.append(cut_of(model)),
        on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch]),
    )
    stopper = keras.callbacks.EarlyStopping("score", patience=4, mode="min")
    h.fit(model, script, stopper, epochs=6)
    assert cuts == pytest.approx(3 ** -np.array([0, 1 / 4, 1 / 2, 1 / 4, 1 / 8]))


@h.once
def test_after_an_early_stop_comes_a_new_run():
    model = h.small_model(AMSGrad("auto"))
    done = len(
        h.fit(model, keras.callbacks.EarlyStopping("loss", 99, 2), epochs=50).epoch
    )
    assert cut_of(model) < 1
    h.fit(model, initial_epoch=done, epochs=done + 2)
    assert cut_of(model) == 1
    assert auto_rate_of(model.optimizer).span == (8 * done, 8 * done + 16)


def last_planned(model, plans):
    def note(*_):
        plans.append(auto_rate_of(model.optimizer).span[1])

    model.optimizer.build(model.trainable_variables)
    return keras.callbacks.LambdaCallback(on_epoch_begin=note)


@pytest.mark.filterwarnings("ignore:Your input ran out", "ignore:Limiting epochs")
@pytest.mark.parametrize(
    ("steps", "per_call", "most_epochs"),
    [(7, 1, None), (100, 1, None), (3, 2, None), (None, 3, None), (None, 1, 2)],
)
def test_the_decay_ends_with_the_run(steps, per_call, most_epochs):
    model, plans = h.small_model(AMSGrad("auto"), steps_per_execution=per_call), []
    keras.config.set_max_epochs(most_epochs)
    try:
        callbacks = [last_planned(model, plans)]
        batches = cyclic_batches(X, Y, 4)
        model.fit(
            batches, epochs=4, steps_per_epoch=steps, callbacks=callbacks, verbose=0
        )
    finally:
        keras.config.set_max_epochs(None)
    assert set(plans) == {int(h.numpy(model.optimizer.iterations))}


@h.only_on("tensorflow")
def test_the_decay_ends_with_a_stream_resumed_for_fewer_epochs():
    model, plans = h.small_model(AMSGrad("auto")), []
    with pytest.raises(KeyboardInterrupt):
        model.fit(stream(), epochs=20, verbose=0, callbacks=[stop_after(3)])
    callbacks = [last_planned(model, plans)]
    model.fit(stream(), initial_epoch=3, epochs=4, verbose=0, callbacks=callbacks)
    assert plans == [32]


def weights_after_a_resume(tmp_path, fit, saved_after, **resume):
    """Return the last weights of `fit(model, callbacks)`, unbroken and then resumed."""
    path = tmp_path / "last.weights.h5"
    unbroken, broken, resumed = (h.small_model(AMSGrad("auto")) for _ in range(3))
    fit(unbroken, [])
    saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    with pytest.raises(KeyboardInterrupt):
        fit(broken, [saver, stop_after(saved_after)])
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(path)
    fit(resumed, [], **resume)
    return h.flat(unbroken.weights), h.flat(resumed.weights), resumed


@pytest.mark.each_backend
@pytest.mark.keras_behaviour
def test_a_resume_under_early_stopping_and_decay_equals_an_unbroken_run(tmp_path):
    def fit(model, callbacks, **options):
        stopper = keras.callbacks.EarlyStopping(patience=8)
        # The better the model fits the training data, the worse it does on these.
        options["validation_data"] = X, -Y
        h.fit(model, *callbacks, stopper, epochs=7, **options)

    unbroken, resumed, model = weights_after_a_resume(tmp_path, fit, 4, initial_epoch=4)
    assert cut_of(model) < 1
    assert auto_rate_of(model.optimizer).weight_decay > 0
    np.testing.assert_allclose(resumed, unbroken, atol=1e-6)


@h.only_on("tensorflow")
@pytest.mark.parametrize("resume", [{"initial_epoch": 2}, {"epochs": 6}])
def test_a_resumed_second_fit_on_a_stream_equals_an_unbroken_one(resume, tmp_path):
    def fit(model, callbacks, **options):
        if not options:
            model.fit(stream(), epochs=3, verbose=0)
        model.fit(stream(), verbose=0, callbacks=callbacks, **{"epochs": 8} | options)

    unbroken, resumed, _ = weights_after_a_resume(tmp_path, fit, 2, **resume)
    np.testing.assert_allclose(resumed, unbroken, atol=1e-6)


@h.once
def test_a_rising_accuracy_counts_as_a_gain_for_early_stopping():
    model = h.small_model(AMSGrad("auto"))
    script = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(score=epoch)
    )
    stopper = keras.callbacks.EarlyStopping("score", patience=4, mode="max")
    h.fit(model, script, stopper, epochs=4)
    assert cut_of(model) == 1


@h.once
@pytest.mark.parametrize(
    ("epochs", "split", "trust"), [(5, 0, 1), (20, 0.25, 1 / 2), (10, 0, 1 / 32)]
)
def test_the_trust_falls_over_many_passes(epochs, split, trust):
    model = h.small_model(AMSGrad("auto"))
    with pytest.raises(KeyboardInterrupt):
        h.fit(model, stop_after(1), epochs=epochs, validation_split=split)
    assert h.numpy(model.optimizer._runtime.store[0]["auto_plan"])[0] == trust


@h.once
def test_callbacks_that_set_the_rate_are_refused_before_training():
    model = h.small_model(AMSGrad("auto"))
    for callback in (
        keras.callbacks.ReduceLROnPlateau(),
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1),
    ):
        with pytest.raises(ValueError, match=type(callback).__name__):
            h.fit(model, callback)
    with pytest.raises(ValueError, match="sets its own rate"):
        find_learning_rate(model, X, Y)
    assert not model.optimizer.built


def test_watching_changes_nothing_and_charts_the_rate(told, tmp_path):
    model, rates = h.small_model(AMSGrad("auto")), []
    assert not [*preflight(model, X, Y)]
    monitor = ConvergenceMonitor(tmp_path, 8, verbose=False, recover=True)
    h.fit(model, monitor, rates_of(model, rates), epochs=4)
    np.testing.assert_allclose(h.flat(model.weights), told, atol=1e-5)
    np.testing.assert_allclose(Logs(tmp_path).values("learning_rate"), rates, 1e-6)


def test_recovery_rolls_the_automatic_rate_back_with_the_weights(tmp_path):
    model = runs.model_with(AMSGrad("auto"))
    monitor = runs.recovering(tmp_path)
    runs.fit(model, runs.spoilt(runs.X, [3]), runs.Y, monitor)
    assert [each.action for each in monitor.recoveries] == ["skipped"]
    state = model.optimizer._runtime.store[0]
    assert np.isfinite(h.flat([*model.weights, state["auto_sample"]])).all()
    assert h.numpy(state["auto_course"]).tolist() == [0, runs.BATCHES - 3]


@h.once
def test_recovery_holds_down_a_rate_that_blows_up(tmp_path, monkeypatch):
    sound = runs.fit(runs.model_with(AMSGrad("auto")), runs.X, runs.Y, epochs=8)["loss"]
    monkeypatch.setattr("keras_adamtype.optimizers.auto_rate._FRESH_STEP", 1e3)
    model, monitor = runs.model_with(AMSGrad("auto")), runs.recovering(tmp_path)
    losses = runs.fit(model, runs.X, runs.Y, monitor, epochs=8)["loss"]
    lowered = [each for each in monitor.recoveries if each.learning_rate]
    assert "held below" in lowered[-1].message
    assert losses[-1] < 1.3 * sound[-1]


@h.once
@pytest.mark.slow
def test_units_that_die_for_lack_of_a_signal_are_not_blamed():
    def build():
        program = of_data.features_shuffled_without_their_labels(False)
        program.model.compile(AMSGrad("auto"), program.model.loss)
        return program

    assert train(build).problems == ["not_learning"]


@h.once
@pytest.mark.parametrize("step", [1e-9, 1e3])
@pytest.mark.matrix
def test_no_advice_suggests_changing_an_automatic_rate(step, tmp_path, monkeypatch):
    monkeypatch.setattr("keras_adamtype.optimizers.auto_rate._FRESH_STEP", step)
    model = runs.model_with(AMSGrad("auto"), is_normalized=False)
    runs.fit(model, runs.X, runs.Y, m := ConvergenceMonitor(tmp_path), epochs=3)
    said = m.diagnosis
    assert said.findings
    for advice in said.advice, *(x.advice for x in said.findings + said.hints):
        assert "rate" not in advice
