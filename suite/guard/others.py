"""The families that recovery is judged on. Nothing was chosen on them."""

import numpy as np
from keras import layers, losses

from suite import data, families, models
from suite.families import Family


def character_convolution(x, middle):
    x = layers.Conv1D(24, 3, activation="relu")(layers.Embedding(30, 12)(x))
    return layers.Dense(len(data.ALPHABET))(layers.Flatten()(x))


def pooled_cnn(x, middle):
    x = layers.MaxPooling2D(3)(layers.Conv2D(8, 3, activation="relu")(x[..., None]))
    return layers.Dense(10, "softmax")(layers.Dropout(0.2)(layers.Flatten()(x)))


def gated(x, middle):
    for _ in range(2):
        x = layers.Dense(32)(x) * layers.Dense(32, "sigmoid")(x)
    return layers.Dense(1)(x)


def wide_and_deep(x, middle):
    deep = models.dense(x, 48, 24, activation="leaky_relu")
    return layers.Dense(1, "sigmoid")(layers.Concatenate()([x, deep]))


def normalized(x, middle):
    for _ in range(3):
        x = layers.LayerNormalization()(layers.Dense(32, "gelu")(x))
    return layers.Dense(10)(x)


def forecaster(x, middle):
    x = layers.Conv1D(12, 4, 2, activation="tanh")(x)
    return layers.Dense(1)(models.dense(layers.Flatten()(x), 24))


def tagger(x, middle):
    return layers.Dense(4, "sigmoid")(models.dense(x, 40, 40, activation="elu"))


def inpainter(x, middle):
    return layers.Dense(98)(models.dense(x, 64, 32))


def halves():
    return np.split(data.flat_digits()[0], 2, 1)


OTHERS = {
    "character_convolution": Family(
        character_convolution, families.next_character, families.from_logits, 800
    ),
    "pooled_cnn": Family(
        pooled_cnn, data.digits, losses.SparseCategoricalCrossentropy, 600
    ),
    "gated": Family(
        gated, lambda: data.table(7, seed=7), losses.MeanSquaredError, 800, 0.01
    ),
    "wide_and_deep": Family(
        wide_and_deep,
        lambda: families.classes(data.table(9, seed=8)),
        losses.BinaryCrossentropy,
        800,
    ),
    "normalized": Family(normalized, data.flat_digits, families.from_logits, 600, 0.01),
    "forecaster": Family(forecaster, lambda: data.waves(16), losses.LogCosh, 800),
    "tagger": Family(
        tagger,
        lambda: families.classes(families.four_columns()),
        losses.BinaryCrossentropy,
        800,
        0.1,
    ),
    "inpainter": Family(inpainter, halves, losses.MeanSquaredError, 800, 0.3),
}
