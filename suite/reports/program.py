"""`Program`, a call of `fit`, with the errors, models and data to build one from."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers

from suite import data

SPARSE = "sparse_categorical_crossentropy"
ONE_HOT = "categorical_crossentropy"
BINARY = "binary_crossentropy"


@dataclass
class Program:
    """A compiled model, and how to train and judge it.

    Attributes:
        arguments: The keyword arguments of `fit`.
        error: Takes the trained model, and returns a score. Lower is better.
    """

    model: keras.Model
    arguments: dict
    error: Callable[[keras.Model], float] | None = None


def program(model, optimizer, loss, x, y=None, error=None, metrics=None, **arguments):
    """Compile `model`, and return a `Program`. `arguments` go to `fit`."""
    model.compile(optimizer=optimizer, loss=loss, metrics=metrics)
    return Program(model, {"x": x, "y": y, **arguments}, error)


def predictions(model, x):
    return model.predict(x, batch_size=1000, verbose=0)


def wrong(x, classes, threshold=0.5):
    """Return an error: the share of wrong classes, or NaN for non-finite outputs."""

    def error(model):
        p = predictions(model, x)
        is_bit = p.shape[-1] == 1 or p.shape == classes.shape
        guess = p > threshold if is_bit else p.argmax(-1)
        is_wrong = np.mean(guess.reshape(classes.shape) != classes)
        return is_wrong if np.isfinite(p).all() else np.nan

    return error


def miss(x, y):
    """Return an error: the squared error, over that of predicting the mean."""
    return lambda model: (
        np.mean((predictions(model, x).reshape(y.shape) - y) ** 2) / y.var(0).mean()
    )


def overlap_missed(x, masks):
    """Return an error: one minus the intersection over the union."""

    def error(model):
        guess, truth = predictions(model, x) > 0.5, masks > 0.5
        return 1 - np.sum(guess & truth) / np.sum(guess | truth)

    return error


def recall_missed(x, y):
    """Return an error: the share of wrong classes, with all classes weighted alike."""

    def error(model):
        p = predictions(model, x)
        guess = p[..., 0] > 0.5 if p.shape[-1] == 1 else p.argmax(-1)
        return np.mean([np.mean(guess[y == each] != each) for each in np.unique(y)])

    return error


def flattery(x, y):
    """Return an error: the loss on new samples, over the last validation loss."""

    def error(model):
        held_out = last_validation_loss(model)
        return model.evaluate(x, y, verbose=0) / held_out

    return error


def metric_missed(name):
    """Return an error: one minus the last epoch's value of the metric `name`."""
    return lambda model: 1 - model.history.history[name][-1]


def batches(x, y, size):
    """Yield full batches in order, and start again at the end, for ever."""
    for start in itertools.cycle(range(0, len(x) - size + 1, size)):
        yield x[start : start + size], y[start : start + size]


def last_validation_loss(model):
    return model.history.history["val_loss"][-1]


def stack(shape, *parts):
    """Return a `Sequential` of the layers `parts`, for inputs of `shape`."""
    return keras.Sequential([keras.Input(shape), *parts])


def mlp(inputs, outputs, last, widths=(64,), activation="relu", dropout=0, **options):
    """Return a dense network. `last` is the output's activation.

    `options` go to each hidden layer.
    """
    parts = []
    for width in widths:
        parts += [layers.Dense(width, activation, **options)]
        if dropout:
            parts.append(layers.Dropout(dropout))
    return stack((inputs,), *parts, layers.Dense(outputs, last))


def cnn(outputs, last, first=(), momentum=None):
    """Return a convnet for 14×14 images. `last` is the output's activation.

    The layers `first` come before it. A `momentum` adds batch normalization.
    """
    parts = [*first]
    for filters in 8, 16:
        parts += [layers.Conv2D(filters, 3, activation="relu")]
        parts += [layers.BatchNormalization(momentum=momentum)] if momentum else []
        parts += [layers.MaxPooling2D()]
    head = layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(outputs, last)
    return stack((14, 14, 1), *parts, *head)


def flat(count=4000):
    """Return shuffled digits as 196 pixels between 0 and 1, and their classes."""
    x, y = data.flat_digits()
    rows = np.random.default_rng(0).permutation(len(x))[:count]
    return x[rows].astype("float32"), y[rows]


def images(count=4000):
    """Return the digits of `flat` as 14×14×1 images, and their classes."""
    x, y = flat(count)
    return x.reshape(-1, 14, 14, 1), y


def two_classes(x, y, first=3, second=7):
    """Keep the samples of two classes, and label them 0 and 1."""
    rows = np.isin(y, (first, second))
    return x[rows], (y[rows] == second).astype("int32")


def table(count=2000, columns=8, **options):
    """Return the inputs and targets of a synthetic regression."""
    x, y = data.table(columns, **options)
    return x[:count].astype("float32"), y[:count].astype("float32")


def one_hot(y, classes=10):
    return np.eye(classes, dtype="float32")[y]


def standardized(x):
    return (x - x.mean(0)) / x.std(0)
