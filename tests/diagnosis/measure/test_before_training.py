"""What `preflight` knows of the pipeline and the metrics."""

import keras
import numpy as np
import pytest
from keras.metrics import Accuracy, BinaryIoU, MeanIoU

from keras_adamtype import ConvergenceMonitor, preflight
from suite.reports import program as p
from tests import helpers as h

RANDOM = np.random.default_rng(0)
X, CLASSES = RANDOM.normal(size=(300, 6)).astype("float32"), np.arange(300) % 3
ANSWERS = RANDOM.integers(2, size=(300, 6)) * 1.0
TWICE = RANDOM.permutation(np.r_[:150, :150])


def kinds(units, last, loss, x, y=None, metrics=None, **arguments):
    model = p.stack((6,), keras.layers.Dense(units, last))
    model.compile("adam", loss, metrics=metrics)
    return [each.kind for each in preflight(model, x, y, **arguments)]


class Sliding(keras.utils.PyDataset):
    def __init__(self, x, stride):
        super().__init__()
        self.x, self.stride = x, stride

    def __len__(self):
        return 9

    def __getitem__(self, i):
        rows = slice(i * self.stride, i * self.stride + 32)
        return self.x[rows], CLASSES[rows]


@pytest.mark.parametrize(
    ("x", "arguments", "expected"),
    [
        (X, {"validation_split": 0.2}, []),
        (X, {"validation_data": (X[:50], CLASSES[:50])}, ["leakage"]),
        (X[TWICE], {"validation_split": 0.2}, ["leakage"]),
        (ANSWERS, {"validation_split": 0.2}, []),
        (X, {"validation_data": Sliding(X, 32)}, ["leakage"]),
        (Sliding(X, 32), {}, []),
        (Sliding(X, 1), {}, ["repeated_data"]),
        (Sliding(ANSWERS, 32), {}, []),
    ],
)
def test_rows_are_reported_only_if_they_recur_beyond_chance(x, arguments, expected):
    y = CLASSES if isinstance(x, np.ndarray) else None
    assert kinds(3, "softmax", p.SPARSE, x, y, **arguments) == expected


def test_a_callback_that_evaluates_the_training_rows_is_no_leak(tmp_path):
    def logs_of(*callbacks):
        keras.utils.set_random_seed(0)
        model = p.stack((6,), keras.layers.Dense(3, "softmax"))
        model.compile("adam", p.SPARSE)
        again = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: model.evaluate(X, CLASSES, verbose=0)
        )
        # A generator's end is known only once it is reached.
        held_out = ((-X[i : i + 20], CLASSES[i : i + 20]) for i in (0, 20, 40))
        given = {"validation_data": held_out, "callbacks": [again, *callbacks]}
        return model.fit(X, CLASSES, verbose=0, shuffle=False, **given).history

    monitor = ConvergenceMonitor(tmp_path, verbose=False)
    assert logs_of(monitor)["val_loss"] == pytest.approx(logs_of()["val_loss"])
    assert monitor.diagnosis.findings == []
    assert "leakage" in monitor.diagnosis.progress


BITS, AMOUNTS = 1.0 * (X[:, :3] > 0), X[:, :1]
METRICS = [
    (1, None, "mse", AMOUNTS, "accuracy", "mae"),
    (3, "sigmoid", p.BINARY, BITS, "accuracy", "binary_accuracy"),
    (3, "softmax", p.SPARSE, CLASSES, "categorical_accuracy", "accuracy"),
    (1, "sigmoid", p.BINARY, BITS[:, 0], Accuracy(), "recall"),
    (1, "sigmoid", p.BINARY, BITS[:, 0], MeanIoU(2), BinaryIoU()),
]


@h.once
@pytest.mark.parametrize(("units", "last", "loss", "y", "blind", "fitting"), METRICS)
def test_a_metric_that_cannot_tell_right_from_wrong_is_reported(
    units, last, loss, y, blind, fitting
):
    assert kinds(units, last, loss, X, y, [blind]) == ["metric_mismatch"]
    assert kinds(units, last, loss, X, y, [fitting]) == []
