"""Runs as users reported them: the cause comes first, and its advice cures the run."""

import keras
import numpy as np
import pytest
from keras import layers, losses

from keras_adamtype import ConvergenceMonitor
from suite.reports import program as p
from suite.reports.of_training import fine_tuned_too_fast
from suite.reports.program import BINARY, ONE_HOT, SPARSE, program
from tests import helpers as h

pytestmark = pytest.mark.filterwarnings("ignore")


def raw_pixels(is_cured):
    x, y = p.flat(5000)
    model = p.mlp(196, 10, "softmax", (256, 256), dropout=0.2)
    if is_cured:
        model = p.stack((196,), layers.Rescaling(1 / 255), model)
    error = p.wrong(255 * x, y)
    return program(
        model,
        "rmsprop",
        ONE_HOT,
        255 * x,
        p.one_hot(y),
        error,
        batch_size=128,
        epochs=17,
    )


def sorted_classes(is_cured):
    x, y = p.flat(5000)
    rows = np.concatenate([np.flatnonzero(y == each)[:400] for each in range(5)])
    rows = np.random.permutation(rows) if is_cured else rows
    error = p.wrong(x[rows[1600:]], y[rows[1600:]])
    model = p.mlp(196, 5, "softmax")
    return program(
        model, "adam", SPARSE, x[rows], y[rows], error, validation_split=0.2, epochs=6
    )


def logits(is_cured):
    (x, y), loss = p.flat(), losses.SparseCategoricalCrossentropy(from_logits=is_cured)
    return program(p.mlp(196, 10, None), "adam", loss, x, y, p.wrong(x, y), epochs=3)


def softmax_over_one(is_cured):
    (x, y), model = p.flat(), p.mlp(196, 1, "sigmoid" if is_cured else "softmax")
    return program(model, "adam", BINARY, x, y % 2, p.wrong(x, y % 2), epochs=3)


def integer_array(is_cured):
    x, y = p.two_classes(*p.images(5000))
    pixels = (254 * x).astype("uint8")
    x = pixels.astype("float32") / 255 if is_cured else pixels // 255
    return program(p.cnn(1, "sigmoid"), "adam", BINARY, x, y, p.wrong(x, y), epochs=5)


def squares(is_cured):
    y = np.arange(100.0)[:, None] ** 2
    x, y = p.standardized(y**0.5), (y - y.mean(0)) / y.std(0) if is_cured else y
    model = p.mlp(1, 1, None, (1,), None)
    return program(model, "sgd", "mse", x, y, p.miss(x, y), epochs=40)


def noisy_labels(is_cured):
    (x, y), random = p.flat(1000), np.random.default_rng(0)
    y = np.where(random.random(1000) < 0.2, random.integers(10, size=1000), y)
    stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    return program(
        p.mlp(196, 10, "softmax", (128, 128)),
        "adam",
        SPARSE,
        x,
        y,
        lambda model: model.evaluate(x[800:], y[800:], verbose=0),
        epochs=50,
        validation_split=0.2,
        callbacks=[stop] * is_cured,
    )


def sigmoid_on_a_regression(is_cured):
    x, y = p.table(440, 10)
    y, model = (
        (150 + 75 * y).clip(25, 346),
        p.mlp(10, 1, None if is_cured else "sigmoid"),
    )
    return program(
        model, "adam", "mse", x, y, p.miss(x, y), epochs=120 if is_cured else 3
    )


def one_unit_under_a_categorical_loss(is_cured):
    x, y = p.two_classes(*p.flat(5000))
    loss, model = BINARY if is_cured else ONE_HOT, p.mlp(196, 1, "sigmoid")
    return program(model, "adam", loss, x, y[:, None], p.wrong(x, y), epochs=4)


def stale_statistics(is_cured):
    x, y = p.flat()
    norm = layers.BatchNormalization(momentum=0.8 if is_cured else 0.99)
    model = p.stack(
        (196,), layers.Dense(64), norm, layers.ReLU(), layers.Dense(10, "softmax")
    )
    return program(
        model,
        "adam",
        SPARSE,
        3 * x + 4,
        y,
        p.wrong(3 * x + 4, y),
        batch_size=500,
        epochs=10,
    )


def short(is_cured):
    (x, y), epochs = p.flat(320), 25 if is_cured else 5
    return program(
        p.mlp(196, 10, "softmax"), "adam", SPARSE, x, y, p.wrong(x, y), epochs=epochs
    )


# The kind, and what its finding says. The cure above is that advice, followed.
CASES = {
    raw_pixels: ("unscaled_inputs", "Rescaling(1 / 255)"),
    sorted_classes: ("ordered_data", "np.random.permutation"),
    logits: ("output_mismatch", "SparseCategoricalCrossentropy(from_logits=True)"),
    softmax_over_one: ("output_mismatch", 'Dense(1, activation="sigmoid")'),
    integer_array: ("bad_inputs", 'x.astype("float32") / 255'),
    squares: ("unscaled_targets", "(y - y.mean(0)) / y.std(0)"),
    noisy_labels: ("overfitting", "best at epoch"),
    sigmoid_on_a_regression: ("output_mismatch", "`Dense(1)`"),
    one_unit_under_a_categorical_loss: ("output_mismatch", BINARY),
    stale_statistics: ("evaluation_mismatch", "momentum=0.8"),
    short: ("stopped_early", "epochs=25"),
}


def watch(build, is_cured, folder):
    keras.utils.set_random_seed(0)
    run, monitor = build(is_cured), ConvergenceMonitor(folder, verbose=False)
    callbacks = [*run.arguments.pop("callbacks", []), monitor]
    run.model.fit(**run.arguments, verbose=0, callbacks=callbacks)
    return monitor.diagnosis.findings, np.nan_to_num(run.error(run.model), nan=np.inf)


@pytest.mark.parametrize("build", CASES, ids=lambda build: build.__name__)
@pytest.mark.slow
def test_the_cause_comes_first_and_its_advice_cures(build, tmp_path):
    kind, words = CASES[build]
    if build is raw_pixels and h.BACKEND == "tensorflow":
        pytest.skip("the next test has it")
    (first, *effects), error = watch(build, False, tmp_path)
    assert first.kind == kind
    assert words in str(first)
    assert all("effect of the first" in each.advice for each in effects)
    if kind == "output_mismatch":
        assert first.step == 0
    findings, cured = watch(build, True, tmp_path)
    assert findings == []
    assert cured < 0.7 * error


@h.only_on("tensorflow")
@pytest.mark.slow
def test_raw_pixels_that_do_no_harm_stay_a_hint(tmp_path):
    """Here the loss gets the softmax's logits, and so clips no gradient away."""
    keras.utils.set_random_seed(0)
    run, monitor = raw_pixels(False), ConvergenceMonitor(tmp_path, verbose=False)
    run.model.fit(**run.arguments, verbose=0, callbacks=[monitor])
    assert run.error(run.model) < 0.02
    assert monitor.diagnosis.findings == []
    assert [each.kind for each in monitor.diagnosis.hints] == ["unscaled_inputs"]


@h.only_on("jax")
def test_a_pretrained_transformer_that_falls_back_to_the_baseline(tmp_path):
    (finding,), error = watch(fine_tuned_too_fast, False, tmp_path)
    assert finding.kind == "rate_too_high"

    def followed(is_cured):
        run = fine_tuned_too_fast(is_cured)
        run.model.optimizer.learning_rate = finding.figures["suggested_learning_rate"]
        return run

    findings, cured = watch(followed, True, tmp_path)
    assert (findings, cured < 0.3 * error) == ([], True)
