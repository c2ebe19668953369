"""The models, data and optimizers on which the outlook's forecast is judged."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import layers, losses

import keras_adamtype as ours
from suite import data

LOGITS = functools.partial(losses.SparseCategoricalCrossentropy, from_logits=True)
BITS = functools.partial(losses.BinaryCrossentropy, from_logits=True)
MSE = losses.MeanSquaredError


@dataclasses.dataclass(frozen=True)
class Setting:
    """One way to train a family, at a steady learning rate."""

    optimizer: str
    rate: float
    batch_size: int = 32
    updates: int = 1500

    def __str__(self):
        return f"{self.optimizer} at {self.rate:g}, batches of {self.batch_size}"


@dataclasses.dataclass(frozen=True)
class Family:
    """`build` maps a `keras.Input` to the output, and `load` returns the samples."""

    build: Callable
    load: Callable
    loss: Callable
    settings: tuple[Setting, ...]
    ranks_variables: bool = True


OPTIMIZERS = {
    "AMSGrad": ours.AMSGrad,
    "Adam": ours.Adam,
    "HeavyBall": ours.HeavyBall,
    "AdamW": functools.partial(ours.AdamW, weight_decay=0.1),
    "keras.Adam": keras.optimizers.Adam,
    "keras.AdamW": functools.partial(keras.optimizers.AdamW, weight_decay=0.1),
    "keras.SGD": functools.partial(keras.optimizers.SGD, momentum=0.9),
    "keras.RMSprop": keras.optimizers.RMSprop,
}


def stack(make_layers):
    return lambda x: keras.Sequential(make_layers())(x)


def mlp(*widths, activation="relu", between=lambda: [], **options):
    def make_layers():
        hidden = [
            [layers.Dense(width, activation, **options), *between()]
            for width in widths[:-1]
        ]
        return [*keras.tree.flatten(hidden), layers.Dense(widths[-1])]

    return stack(make_layers)


def cnn(between=lambda: []):
    def make_layers():
        first = layers.Conv2D(8, 3, activation="relu")
        second = layers.Conv2D(12, 3, 2, activation="relu")
        head = [layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(10)]
        return [layers.Reshape((14, 14, 1)), first, *between(), second, *head]

    return stack(make_layers)


def recurrent(kind, width, outputs, embeds=False):
    def make_layers():
        front = [layers.Embedding(len(data.ALPHABET), 16)] if embeds else []
        return [*front, kind(width, return_sequences=embeds), layers.Dense(outputs)]

    return stack(make_layers)


def transformer(width, dropout=0.0):
    def build(ids):
        x = layers.Embedding(len(data.ALPHABET), width)(ids)
        x = layers.Conv1D(width, 2, padding="causal")(x)
        attention = layers.MultiHeadAttention(2, width // 2, use_bias=False)
        normal = layers.LayerNormalization(center=False)(x)
        x += layers.Dropout(dropout)(attention(normal, normal, use_causal_mask=True))
        hidden = layers.Dense(2 * width, "gelu")(x)
        x += layers.Dropout(dropout)(layers.Dense(width)(hidden))
        return layers.Dense(len(data.ALPHABET))(x)

    return build


def two_towers(ids):
    vectors = layers.Embedding(3300, 8)(ids)
    return layers.Dense(1)(vectors[:, 0] * vectors[:, 1])


def residual_with_layer_norm(x):
    x = layers.Dense(48)(x)
    for _ in range(2):
        hidden = layers.Dense(48, "swish")(layers.LayerNormalization(center=False)(x))
        x += layers.Dense(48, use_bias=False)(hidden)
    return layers.Dense(1)(x)


def bag_of_words():
    embedding, pooling = layers.Embedding(2000, 16), layers.GlobalAveragePooling1D()
    return [embedding, pooling, layers.Dense(16, "relu"), layers.Dense(1)]


def wave_cnn():
    first = layers.Conv1D(16, 3, activation="relu")
    second = layers.Conv1D(16, 3, use_bias=False)
    rest = [layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
    return [first, second, *rest, layers.Dense(1)]


def noisy_classes(seed):
    x, y = data.table(12, 0.5, seed)
    return x, np.digitize(y[:, 0], [-0.8, 0, 0.8])


def autoencoded_digits():
    return (data.flat_digits()[0],) * 2


def first_rows(load, count):
    return lambda: [part[:count] for part in load()]


def _pretrained(name):
    """Import KerasHub only for the family that needs it."""

    def call(*arguments):
        from suite.outlook import pretrained

        return getattr(pretrained, name)(*arguments)

    return call


def _family(build, load, loss, *settings, **options):
    return Family(build, load, loss, tuple(Setting(*x) for x in settings), **options)


# The forecast's constants were chosen on these.
TUNING = {
    "table": _family(
        mlp(64, 64, 1),
        data.table,
        MSE,
        ("AMSGrad", 1e-3),
        ("Adam", 1e-2),
        ("keras.SGD", 1e-2, 8, 3000),
        ("keras.RMSprop", 1e-3),
    ),
    "digits": _family(
        mlp(64, 10),
        data.flat_digits,
        LOGITS,
        ("AMSGrad", 1e-3),
        ("keras.Adam", 1e-2),
        ("HeavyBall", 0.3),
    ),
    "digits_dropout": _family(
        mlp(96, 64, 10, between=lambda: [layers.Dropout(0.3)]),
        data.flat_digits,
        LOGITS,
        ("AMSGrad", 1e-3),
        ("Adam", 1e-2),
        ("keras.SGD", 0.05),
    ),
    "classes_batch_norm": _family(
        mlp(64, 64, 4, between=lambda: [layers.BatchNormalization()]),
        lambda: noisy_classes(1),
        LOGITS,
        ("AMSGrad", 1e-3),
        ("keras.Adam", 1e-2),
        ("keras.SGD", 0.03),
    ),
    "cnn": _family(
        cnn(),
        data.digits,
        LOGITS,
        ("AMSGrad", 1e-3, 50, 600),
        ("Adam", 3e-3, 50, 600),
        ("keras.AdamW", 1e-2, 32, 1000),
    ),
    "autoencoder": _family(
        mlp(64, 12, 64, 196),
        autoencoded_digits,
        MSE,
        ("AMSGrad", 1e-3),
        ("Adam", 1e-2),
        ("Adam", 3e-3, 512, 1000),
    ),
    "ratings": _family(
        two_towers,
        data.ratings,
        MSE,
        ("keras.Adam", 1e-2, 64),
        ("AMSGrad", 3e-2, 64),
    ),
    "lstm": _family(
        recurrent(layers.LSTM, 24, 1),
        data.waves,
        MSE,
        ("AMSGrad", 1e-2),
        ("keras.Adam", 1e-3),
        ("keras.RMSprop", 3e-3),
    ),
    "text_gru": _family(
        recurrent(layers.GRU, 32, len(data.ALPHABET), embeds=True),
        lambda: data.text(8),
        LOGITS,
        ("Adam", 1e-3),
        ("AMSGrad", 1e-2),
        ("keras.SGD", 0.3),
    ),
    "transformer": _family(
        transformer(24),
        lambda: data.text(8),
        LOGITS,
        ("AdamW", 1e-2, 32, 1000),
        ("AMSGrad", 1e-3, 32, 1000),
    ),
    "full_batch": _family(
        mlp(32, 32, 1, activation="tanh"),
        first_rows(lambda: data.table(6, 0.1, 2), 512),
        MSE,
        ("Adam", 1e-3, 512),
        ("Adam", 3e-2, 512),
        ("keras.SGD", 3e-2, 512),
        ("keras.RMSprop", 1e-2, 512),
    ),
    "deep_sigmoid": _family(
        mlp(24, 24, 24, 24, 10, activation="sigmoid"),
        data.flat_digits,
        LOGITS,
        ("keras.SGD", 3e-2, 32, 600),
        ("Adam", 1e-2),
    ),
}
# Written before the constants were chosen, and run once after that.
HELD_OUT = {
    "residual_layer_norm": _family(
        residual_with_layer_norm,
        lambda: data.table(16, 0.2, 3),
        MSE,
        ("AMSGrad", 3e-3),
        ("keras.AdamW", 1e-2),
        ("Adam", 1e-3, 16, 2000),
        ("keras.SGD", 3e-3),
    ),
    "wave_cnn_batch_norm": _family(
        stack(wave_cnn),
        lambda: data.waves(16),
        MSE,
        ("keras.Adam", 1e-3),
        ("AMSGrad", 1e-2, 64),
        ("HeavyBall", 3e-2),
        ("keras.RMSprop", 1e-3),
    ),
    "cnn_dropout": _family(
        cnn(lambda: [layers.Dropout(0.25)]),
        data.digits,
        LOGITS,
        ("AMSGrad", 3e-3, 32, 1000),
        ("keras.Adam", 1e-2, 32, 1000),
        ("keras.SGD", 3e-2, 32, 1000),
    ),
    "transformer_dropout": _family(
        transformer(32, 0.1),
        lambda: data.text(12),
        LOGITS,
        ("keras.AdamW", 3e-3, 32, 1000),
        ("Adam", 1e-2, 16, 1000),
        ("AMSGrad", 1e-2, 128, 600),
    ),
    "bag_of_words": _family(
        stack(bag_of_words),
        lambda: data.documents(2000),
        BITS,
        ("keras.Adam", 1e-2),
        ("AMSGrad", 3e-3),
        ("AdamW", 3e-2, 256, 1000),
    ),
    "large_batches_l2": _family(
        mlp(96, 96, 4, kernel_regularizer=keras.regularizers.L2(1e-4)),
        lambda: noisy_classes(4),
        LOGITS,
        ("Adam", 1e-2, 1024, 1000),
        ("AMSGrad", 3e-2, 512, 1000),
        ("keras.SGD", 0.3, 512, 1000),
    ),
    "pretrained_minilm": _family(
        _pretrained("build"),
        _pretrained("load"),
        LOGITS,
        ("keras.AdamW", 1e-4, 16, 300),
        ("AMSGrad", 3e-4, 16, 300),
        ranks_variables=False,
    ),
}
FAMILIES = TUNING | HELD_OUT
