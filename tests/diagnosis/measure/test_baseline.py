"""The lowest loss and the baseline, against Keras' own losses."""

import keras
import numpy as np
import pytest
from keras import losses

from keras_adamtype.diagnosis.measure.inspector import Inspector
from keras_adamtype.diagnosis.model.batches import Batches
from keras_adamtype.failsafe import Failsafe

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


def inspector_of(model, arguments):
    return Inspector(model, Batches(arguments), Failsafe("The test"))


def setup_of(loss, y, is_hidden=False):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    model.compile("sgd", loss)
    if is_hidden:
        inspector = inspector_of(model, {})
        inspector.take((np.ones((4, 2)), y[:4]))
    else:
        inspector = inspector_of(model, {"x": np.ones((len(y), 2)), "y": y})
        inspector.take_arrays()
    return inspector.setup


@pytest.mark.parametrize("name", CASES)
def test_the_loss_range_matches_keras_own_loss(name):
    loss, y, best = CASES[name]
    setup = setup_of(loss, y)
    assert setup.lowest_loss == pytest.approx(float(loss(y, best)), abs=1e-4)
    unit = best / np.linalg.norm(best, axis=1, keepdims=True).clip(1e-9)
    constants = [best.mean(0), np.median(best, 0), unit.mean(0)]
    found = min(float(loss(y, np.tile(c, (len(y), 1)))) for c in constants)
    assert setup.baseline_loss == pytest.approx(found, abs=1e-4)


def test_the_baseline_assumes_equal_classes_until_enough_targets_are_seen():
    loss, y, best = CASES["smoothed classes"]
    setup = setup_of(loss, y, is_hidden=True)
    assert setup.lowest_loss == pytest.approx(float(loss(y, best)), abs=1e-4)
    assert setup.baseline_loss == pytest.approx(np.log(3))


@pytest.mark.parametrize("name", ["squared", "counts", "pixels", "cosine"])
def test_equal_targets_give_no_baseline(name):
    assert setup_of(CASES[name][0], np.full((50, 3), 0.3)).baseline_loss is None


SKEWED = (random.lognormal(5, 2, (500, 3)) * (random.random((500, 3)) < 0.4)).astype(
    "f"
)


@pytest.mark.parametrize("loss", ["msle", "huber", losses.Huber(300.0), "log_cosh"])
def test_the_baseline_is_the_best_constant_of_a_search(loss):
    y, function = SKEWED.clip(max=5000), losses.get(loss)
    grid = np.r_[0, np.geomspace(0.01, 1000, 150)]
    best = [
        min(float(keras.ops.mean(function(c, np.full_like(c, x)))) for x in grid)
        for c in y.T[..., None]
    ]
    assert setup_of(loss, y).baseline_loss == pytest.approx(np.mean(best), rel=1e-3)


@pytest.mark.parametrize("y", [ONE_HOT, ONE_HOT.argmax(1)], ids=["one_hot", "sparse"])
def test_a_loss_that_keras_chooses_by_shape_gets_a_baseline(y):
    shares = ONE_HOT.mean(0)
    expected = -shares @ np.log(shares)
    assert setup_of("crossentropy", y).baseline_loss == pytest.approx(expected)


def quantile(y, guess):
    return keras.ops.maximum(0.9 * (y - guess), 0.1 * (guess - y)) + 5


@pytest.mark.each_backend
def test_a_custom_loss_gets_its_baseline_by_search():
    setup, best = setup_of(quantile, NUMBERS), np.quantile(NUMBERS, 0.9, 0)
    miss = NUMBERS - best
    expected = np.maximum(0.9 * miss, -0.1 * miss).mean() + 5
    assert (setup.lowest_loss, setup.baseline_loss) == pytest.approx(
        (5, expected), 1e-3
    )


def test_class_weights_enter_the_baseline():
    y, weights = ONE_HOT.argmax(1), np.array([5, 1, 0.2])
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    arguments = {"x": NUMBERS, "y": y, "class_weight": dict(enumerate(weights))}
    inspector, shares = inspector_of(model, arguments), weights * ONE_HOT.mean(0)
    inspector.take_arrays()
    expected = -shares @ np.log(shares / shares.sum())
    assert inspector.setup.baseline_loss == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("activation", ["sigmoid", "softplus"])
def test_a_users_loss_is_searched_within_the_outputs_range(activation):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, activation)])
    model.compile("sgd", lambda y, output: keras.ops.mean((y - output) ** 2, -1))
    inspector = inspector_of(model, {"x": NUMBERS[:, :2], "y": SHARES})
    inspector.take_arrays()
    assert inspector.setup.baseline_loss == pytest.approx(
        SHARES.var(0).mean(), rel=0.01
    )
    assert inspector.setup.lowest_loss == pytest.approx(0, abs=1e-4)
