"""The lowest loss and a constant guess's, against Keras' own losses."""

import keras
import numpy as np
import pytest
from keras import losses

from keras_adamtype.monitor.targets import describe_task

random = np.random.default_rng(0)
NUMBERS = random.normal(1, 2, (500, 3))
SHARES = random.beta(0.5, 2, (500, 3))
BITS = (SHARES > 0.3) * 1.0
ONE_HOT = np.eye(3)[SHARES.argmax(1)]
COUNTS = random.poisson([0.5, 3, 20], (500, 3)) * 1.0

# The loss, its targets, and the predictions that it likes best.
CASES = {
    "squared": (losses.MeanSquaredError(), NUMBERS, NUMBERS),
    "absolute": (losses.MeanAbsoluteError(), NUMBERS, NUMBERS),
    "hinge": (losses.Hinge(), BITS, 2 * BITS - 1),
    "squared hinge": (losses.SquaredHinge(), 2 * BITS - 1, 2 * BITS - 1),
    "counts": (losses.Poisson(), COUNTS, COUNTS),
    "cosine": (losses.CosineSimilarity(), NUMBERS, NUMBERS),
    "pixels": (losses.BinaryCrossentropy(), SHARES, SHARES),
    "smoothed bits": (
        losses.BinaryCrossentropy(label_smoothing=0.2),
        BITS,
        0.8 * BITS + 0.1,
    ),
    "classes": (losses.CategoricalCrossentropy(), ONE_HOT, ONE_HOT),
    "smoothed classes": (
        losses.CategoricalCrossentropy(label_smoothing=0.3),
        ONE_HOT,
        0.7 * ONE_HOT + 0.1,
    ),
}


def task_of(loss, y):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    model.compile("sgd", loss)
    return describe_task(model, {"y": y})


@pytest.mark.parametrize("name", CASES)
def test_the_span_is_what_the_loss_gives(name):
    loss, y, best = CASES[name]
    task = task_of(loss, y)
    assert task.lowest_loss == pytest.approx(float(loss(y, best)), abs=1e-4)
    unit = best / np.linalg.norm(best, axis=1, keepdims=True).clip(1e-9)
    constants = [best.mean(0), np.median(best, 0), unit.mean(0)]
    found = min(float(loss(y, np.tile(c, (len(y), 1)))) for c in constants)
    assert task.constant_loss == pytest.approx(found, abs=1e-4)


def test_without_the_targets_the_classes_count_as_equal():
    loss, y, best = CASES["smoothed classes"]
    task = task_of(loss, None)
    assert task.lowest_loss == pytest.approx(float(loss(y, best)), abs=1e-4)
    assert task.constant_loss == pytest.approx(np.log(3))


@pytest.mark.parametrize("name", ["squared", "counts", "pixels", "cosine"])
def test_equal_targets_give_no_guess(name):
    assert task_of(CASES[name][0], np.full((50, 3), 0.3)).constant_loss is None
