"""The workloads on which SOAP is judged. It was not tuned on `HELD_OUT`."""

import dataclasses
import importlib
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

from suite import data
from suite.outlook.families import LOGITS, MSE

# A run is cut short in these sixths of its length.
PARTS = 6


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and its data.

    Attributes:
        build: Maps a `keras.Input` to the output.
        load: Returns all samples. The last `tested` give the held-out loss.
        updates: Of a whole run.
        rates: The peak rates that each rival is tried at.
    """

    build: Callable
    load: Callable
    loss: Callable
    updates: int = 600
    batch_size: int = 32
    tested: int = 1000
    rates: tuple[float, ...] = (1e-3, 3e-3, 1e-2, 2e-2, 5e-2, 0.1)

    def samples(self):
        """Return the samples to train on, and those to test on."""
        x, y = (
            a.astype("float32" if a.dtype.kind == "f" else "int32") for a in self.load()
        )
        end = len(x) - self.tested
        return (x[:end], y[:end]), (x[end:], y[end:])

    def model(self, x):
        inputs = keras.Input(x.shape[1:], dtype=str(x.dtype))
        return keras.Model(inputs, self.build(inputs))


def whole_digits():
    with np.load(data.MNIST) as sample:
        return sample["x_train"][..., None] / 255, sample["y_train"]


def mnist_cnn(x):
    for filters, size, stride in (6, 6, 1), (12, 5, 2), (24, 6, 2):
        x = layers.Conv2D(filters, size, stride, "same", activation="relu")(x)
    return layers.Dense(10)(layers.Dense(200, "relu")(layers.Flatten()(x)))


def resnet(x):
    def convolved(x, filters, stride=1):
        x = layers.Conv2D(filters, 3, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    x = x[..., None]
    for filters in 16, 32:
        x = layers.ReLU()(convolved(x, filters, 2))
        x = layers.ReLU()(x + convolved(layers.ReLU()(convolved(x, filters)), filters))
    return layers.Dense(10)(layers.GlobalAveragePooling2D()(x))


def transformer(ids, width=64):
    x = layers.Embedding(len(data.ALPHABET), width)(ids)
    # The convolution tells the positions apart.
    x = layers.Conv1D(width, 2, padding="causal")(x)
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(4, width // 4)
        x += attention(normal, normal, use_causal_mask=True)
        hidden = layers.Dense(2 * width, "relu")(layers.LayerNormalization()(x))
        x += layers.Dense(width)(hidden)
    return layers.Dense(len(data.ALPHABET))(x)


def lstm(ids):
    x = layers.Embedding(len(data.ALPHABET), 32)(ids)
    return layers.Dense(len(data.ALPHABET))(layers.LSTM(64, return_sequences=True)(x))


def recommender(ids):
    vectors = layers.Embedding(3300, 32)(ids)
    both = layers.Concatenate()(
        [layers.Flatten()(vectors), vectors[:, 0] * vectors[:, 1]]
    )
    return layers.Dense(1)(layers.Dense(64, "relu")(both))


def _pretrained():
    # It needs KerasHub, which only this workload does.
    return importlib.import_module("suite.outlook.pretrained")


TUNING = {
    "mnist_cnn": Workload(mnist_cnn, whole_digits, LOGITS, updates=360),
    "transformer": Workload(transformer, lambda: data.text(16), LOGITS, 480),
    "recommender": Workload(recommender, data.ratings, MSE, 600, 64, 4000),
}
HELD_OUT = {
    "resnet": Workload(resnet, data.digits, LOGITS, updates=360),
    "lstm": Workload(lstm, lambda: data.text(16), LOGITS, updates=540),
    "fine_tuning": Workload(
        lambda ids: _pretrained().build(ids),
        lambda: _pretrained().load(),
        LOGITS,
        updates=72,
        batch_size=16,
        tested=400,
        rates=(3e-5, 1e-4, 3e-4, 1e-3, 3e-3),
    ),
}
WORKLOADS = TUNING | HELD_OUT
