import random

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, losses, ops

from keras_adamtype import preflight
from suite.reports.program import BINARY, ONE_HOT, SPARSE
from tests import helpers as h

pytestmark = [pytest.mark.keras_behaviour, pytest.mark.filterwarnings("ignore")]
X = np.random.default_rng(0).normal(size=(400, 4)).astype("float32")
CLASSES, BITS = X[:, :3].argmax(1), 1.0 * (X[:, :1] > 0)
HOT, LOGITS = np.eye(3)[CLASSES], {"from_logits": True}


def model_of(units, last, loss, *first):
    keras.utils.set_random_seed(0)
    parts = (
        *first,
        layers.Dense(8, "tanh"),
        layers.Dense(units),
        layers.Activation(last),
    )
    model = keras.Sequential([keras.Input((4,)), *parts])
    model.compile("adam", loss)
    return model


def said(findings):
    return [f"({f.kind})" if f.is_hint else f.kind for f in findings]


def with_value(array, value, at=(311, 2)):
    array = array.astype("float32")
    array[at] = value
    return array


def on_logits(y, logits):
    return -ops.sum(y * ops.log_softmax(logits), -1)


def on_probabilities(y, p):
    return -ops.sum(y * ops.log(p + 1e-7), -1)


def own_softmax(x):
    return ops.exp(x - ops.logsumexp(x, -1, keepdims=True))


class Squares(losses.Loss):
    def call(self, y, guess):
        return ops.mean((y - guess) ** 2, -1)


MISMATCH, LABELS = "output_mismatch", "bad_labels"
# The units, the activation, the loss and the targets; the finding, and words of it.
HEADS = {
    "own softmax": (3, own_softmax, SPARSE, CLASSES, None, ""),
    "own softmax as logits": (
        3,
        own_softmax,
        losses.SparseCategoricalCrossentropy(**LOGITS),
        CLASSES,
        MISMATCH,
        "from_logits=False",
    ),
    "log-probabilities": (
        3,
        "log_softmax",
        losses.CategoricalCrossentropy(**LOGITS),
        HOT,
        None,
        "",
    ),
    "relu as probabilities": (3, "relu", ONE_HOT, HOT, MISMATCH, "softmax"),
    "sigmoids as a distribution": (
        3,
        "sigmoid",
        ONE_HOT,
        HOT,
        f"({MISMATCH})",
        "sum to 1",
    ),
    "own loss on logits": (3, None, on_logits, HOT, None, ""),
    "own loss on probabilities": (3, "softmax", on_probabilities, HOT, None, ""),
    "softmax twice": (3, "softmax", on_logits, HOT, MISMATCH, "`Dense(3)`"),
    "one-hot for sparse": (3, "softmax", SPARSE, HOT, MISMATCH, ONE_HOT),
    "sparse for one-hot": (3, "softmax", ONE_HOT, CLASSES, MISMATCH, SPARSE),
    "several labels": (3, "softmax", ONE_HOT, X[:, :3] > 0, MISMATCH, BINARY),
    "classes for bits": (1, "sigmoid", BINARY, CLASSES, MISMATCH, "Dense(3,"),
    "scaled sigmoid": (1, lambda x: 9 * ops.sigmoid(x), "mse", 9 * BITS, None, ""),
    "relu for negatives": (1, "relu", "mae", X[:, 0], MISMATCH, "below 0"),
    "unit vectors": (
        4,
        lambda x: ops.normalize(x),
        "mse",
        X / np.linalg.norm(X, axis=1, keepdims=True),
        None,
        "",
    ),
    "too many units": (3, None, "mse", X[:, :1], MISMATCH, "`Dense(1)`"),
    "broadcast": (1, None, Squares(), X[:, 0], MISMATCH, "reshape(-1, 1)"),
    "no broadcast": (1, None, Squares(), X[:, :1], None, ""),
    "from one": (3, "softmax", SPARSE, CLASSES + 1, LABELS, "y = y - 1"),
    "padding": (
        3,
        "softmax",
        SPARSE,
        with_value(CLASSES, -100, 7),
        LABELS,
        "ignore_class=-100",
    ),
    "ignored": (
        3,
        "softmax",
        losses.SparseCategoricalCrossentropy(ignore_class=-100),
        with_value(CLASSES, -100, 7),
        None,
        "",
    ),
    "fractions": (3, "softmax", SPARSE, np.abs(X[:, 0]) / 2, LABELS, "fractions"),
    "signs": (1, "sigmoid", BINARY, 2 * BITS - 1, LABELS, "y == 1"),
    "all alike": (1, "sigmoid", BINARY, 0 * BITS, LABELS, "the same"),
    "empty rows": (3, "softmax", ONE_HOT, HOT * BITS, LABELS, "all zero"),
    "missing target": (1, None, "mse", with_value(BITS, np.nan, 9), LABELS, "row 9"),
    "prices": (1, None, "mse", 3e5 + 1e5 * X[:, 0], "(unscaled_targets)", "e+05"),
}


@pytest.mark.parametrize("name", HEADS)
def test_an_output_is_judged_by_what_it_computes(name):
    *head, y, kind, words = HEADS[name]
    findings = preflight(model_of(*head), X, y)
    assert said(findings) == [kind] * bool(kind)
    assert words in str(findings)


UNSCALED = "(unscaled_inputs)"
PIXELS = np.random.default_rng(0).integers(256, size=X.shape).astype("uint8")
# The inputs and the model's first layer; the finding, and words of it.
INPUTS = {
    "pixels": (PIXELS, layers.Identity, UNSCALED, "Rescaling(1 / 255)"),
    "rescaled inside": (PIXELS, lambda: layers.Lambda(lambda x: x / 255), None, ""),
    "rescaled twice": (
        PIXELS / 255,
        lambda: layers.Rescaling(1 / 255),
        UNSCALED,
        "drop",
    ),
    "normalized": (PIXELS, layers.BatchNormalization, None, ""),
    "normalized next": (
        PIXELS,
        lambda: keras.Sequential([layers.Dense(4), layers.BatchNormalization()]),
        None,
        "",
    ),
    "uneven": (X * [1, 1, 1e-4, 1], layers.Identity, UNSCALED, "spreads differ"),
    "ids": (
        PIXELS * 1.0,
        lambda: keras.Sequential([layers.Embedding(256, 2), layers.Flatten()]),
        None,
        "",
    ),
    "infinity": (
        with_value(X, np.inf),
        layers.Identity,
        "bad_inputs",
        "row 311, column 2",
    ),
    "imputed": (with_value(X, np.nan), lambda: layers.Lambda(ops.nan_to_num), None, ""),
    "sentinel": (with_value(X, -9999), layers.Identity, "(bad_inputs)", "x == -9999"),
    "named column": (
        pd.DataFrame(with_value(X, np.nan), columns=[*"ab", "<age>", "d"]),
        layers.Identity,
        "bad_inputs",
        "column <age>",
    ),
}


@pytest.mark.parametrize("name", INPUTS)
def test_inputs_are_judged_where_they_meet_a_weight(name):
    x, first, kind, words = INPUTS[name]
    findings = preflight(model_of(1, "sigmoid", BINARY, first()), x, BITS)
    assert said(findings) == [kind] * bool(kind)
    assert words in str(findings)
    assert "<age>" not in findings._repr_html_()


class Branches(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.hidden = layers.Embedding(256, 3), layers.Dense(8)
        self.digit, self.price = layers.Dense(3, "softmax"), layers.Dense(1, "tanh")

    def call(self, x):
        hidden = self.hidden(ops.concatenate([self.table(x["id"]), x["size"]], 1))
        return {"digit": self.digit(hidden), "price": self.price(hidden)}


@pytest.mark.each_backend
def test_each_input_and_output_of_an_unbuilt_subclass_is_judged():
    model = Branches()
    model.compile("adam", {"digit": SPARSE, "price": "mse"})
    x, y = {"id": PIXELS[:, 0], "size": X}, {"digit": CLASSES, "price": BITS}
    assert not preflight(model, x, y)
    (problem,) = preflight(model, x, y | {"price": 9 * BITS})
    assert "The output price can only lie between -1 and 1" in problem.message
    (hint,) = preflight(model, x | {"size": 1e3 * X}, y)
    assert hint.layers[0].endswith(model.hidden.name)


@pytest.mark.each_backend
def test_masked_targets_do_not_count():
    parts = layers.Embedding(4, 4, mask_zero=True), layers.Dense(3, "softmax")
    model, x = keras.Sequential([keras.Input((4,)), *parts]), PIXELS.astype(int) % 4
    model.compile("adam", SPARSE)
    assert not preflight(model, x, x - 1)
    assert said(preflight(model, x, x)) == [LABELS]


def test_preflight_judges_the_order_of_the_rows():
    model, rows = model_of(3, "softmax", SPARSE), np.argsort(CLASSES)
    x, y = X[rows], CLASSES[rows]
    assert not preflight(model, x, y)
    assert said(preflight(model, x, y, shuffle=False)) == ["(ordered_data)"]
    assert said(preflight(model, x, y, validation_split=0.4)) == ["ordered_data"]
    assert not preflight(model, X, CLASSES, shuffle=False, validation_split=0.4)


def test_problems_come_before_hints_in_text_and_html():
    model = model_of(3, None, SPARSE)
    findings = preflight(model, X, CLASSES, validation_data=(255 * X, CLASSES))
    assert said(findings)[0] == MISMATCH
    assert str(findings).startswith("1 problem before training.\nThe output does not")
    assert "<code>loss=keras.losses." in findings._repr_html_()
    model = model_of(3, "softmax", SPARSE)
    (hint,) = preflight(model, X, CLASSES, validation_data=(255 * X, CLASSES))
    assert "x_val / 255" in hint.advice


@pytest.mark.each_backend
def test_preflight_leaves_the_next_fit_unchanged():
    def train(is_checked):
        first = layers.Dropout(0.3, seed=1), layers.BatchNormalization()
        model = model_of(3, "softmax", on_probabilities, *first)
        if is_checked:
            preflight(model, X, HOT)
        model.fit(X, HOT, verbose=0)
        return [*h.flat(model.variables), random.random(), np.random.random()]

    assert train(True) == train(False)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"x": iter([(X, BITS)])}, ValueError, "generator"),
        ({"x": X, "y": BITS[1:]}, ValueError, "same number of rows"),
        ({"x": X.tolist(), "y": BITS}, ValueError, "must be arrays"),
        ({"x": X[:, :3], "y": BITS}, ValueError, "could not be checked"),
        ({"x": X, "y": BITS, "epoch": 3}, TypeError, "epoch"),
    ],
)
@pytest.mark.fault("check the model: ValueError")
def test_preflight_refuses_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        preflight(model_of(1, "sigmoid", BINARY), **arguments)


def test_preflight_refuses_a_model_that_is_not_compiled():
    with pytest.raises(ValueError, match="compiled model"):
        preflight(keras.Sequential([layers.Dense(1)]), X, BITS)
