"""Working programs that a linear probe or a fingerprint could take for broken."""

import keras
import numpy as np
from keras import layers, ops, optimizers

from suite import data
from suite.reports import program as p
from suite.reports.healthy import healthy
from suite.reports.parts import texts
from suite.reports.program import BINARY, SPARSE, program


@healthy
def parity():
    x = np.random.default_rng(0).integers(2, size=(3000, 4)) * 1.0
    model = p.mlp(4, 1, "sigmoid", (32, 32))
    return program(
        model,
        optimizers.Adam(0.01),
        BINARY,
        x,
        x.sum(1) % 2,
        epochs=8,
        validation_split=0.2,
    )


@healthy
def noisy_product():
    x = np.random.default_rng(0).normal(size=(4000, 6))
    y = x[:, :1] * x[:, 1:2] + 1.2 * np.random.default_rng(1).normal(size=(4000, 1))
    return program(
        p.mlp(6, 1, None), "adam", "mse", x, y, epochs=12, validation_split=0.2
    )


@healthy
def spirals():
    random = np.random.default_rng(0)
    turn, y = random.uniform(0.5, 9, 3000), random.integers(2, size=3000)
    x = (
        np.stack([np.sin(turn + np.pi * y), np.cos(turn + np.pi * y)], 1)
        * turn[:, None]
        / 4
    )
    model = p.mlp(2, 1, "sigmoid", (64, 64))
    return program(
        model, optimizers.Adam(0.005), BINARY, x, y, epochs=15, validation_split=0.2
    )


@healthy
def weak_signal():
    x, y = p.table(6000, noise=3.0)
    model = p.mlp(8, 1, "sigmoid", (16,))
    return program(model, "adam", BINARY, x, y > 0, epochs=6, validation_split=0.2)


def survey_answers():
    random = np.random.default_rng(0)
    x = random.integers(3, size=(3000, 4))
    y = x[:, 0] + x[:, 1] * x[:, 2] + random.normal(size=3000) > 2
    return np.eye(3, dtype="float32")[x].reshape(-1, 12), y * 1.0


@healthy
def natural_duplicates():
    x, y = survey_answers()
    return program(
        p.mlp(12, 1, "sigmoid"), "adam", BINARY, x, y, epochs=8, validation_split=0.2
    )


@healthy
def natural_duplicates_streamed():
    x, y = survey_answers()
    x = (x - x.mean(0)) / x.std(0)
    return program(
        p.mlp(12, 1, "sigmoid"),
        "adam",
        BINARY,
        p.batches(x[:2400], y[:2400], 200),
        validation_data=(x[2400:], y[2400:]),
        steps_per_epoch=12,
        epochs=20,
    )


@healthy
def small_set_cycled():
    x, y = p.flat(2000)
    return program(
        p.mlp(196, 10, "softmax"),
        "adam",
        SPARSE,
        p.batches(x[:1500], y[:1500], 32),
        validation_data=(x[1500:], y[1500:]),
        steps_per_epoch=150,
        epochs=3,
    )


@healthy
def rightly_never_predicted():
    x, y = p.table(8000, noise=1.5)
    y = 1.0 * (y > np.quantile(y, 0.98))
    model = p.mlp(8, 1, "sigmoid", (16,))
    return program(model, "adam", BINARY, x, y, metrics=["accuracy", "auc"], epochs=8)


def tower(width=16, axis=-1):
    parts = (
        layers.Dense(64, "relu"),
        layers.Dense(width),
        layers.UnitNormalization(axis),
    )
    return p.stack((196,), *parts)


def triplet_loss(y, points):
    y = ops.reshape(y, (-1, 1))
    is_same = ops.cast(y == ops.transpose(y), "float32")
    distances = 2 - 2 * ops.matmul(points, ops.transpose(points))
    gaps = ops.relu(distances[:, :, None] - distances[:, None, :] + 0.5)
    counts = is_same[:, :, None] * (1 - is_same[:, None, :])
    return ops.sum(gaps * counts, (1, 2)) / (ops.sum(counts, (1, 2)) + 1e-6)


@healthy
def triplets():
    return program(tower(), "adam", triplet_loss, *p.flat(3200), epochs=5)


@healthy
def two_views_with_dummy_targets():
    def loss(_, pair):
        first, second = ops.split(pair, 2, 1)
        scores = 5 * ops.matmul(first, ops.transpose(second))
        return ops.logsumexp(scores, 1) - ops.diagonal(scores)

    rows, encoder = keras.Input((196,)), tower()
    views = [encoder(layers.Dropout(0.3)(rows)) for _ in range(2)]
    model, x = keras.Model(rows, layers.Concatenate()(views)), p.flat(3200)[0]
    return program(model, "adam", loss, x, np.zeros(len(x)), epochs=4)


@healthy
def noise_predicted():
    x, random = p.flat()[0], np.random.default_rng(0)
    noise, level = random.normal(size=x.shape), random.uniform(0.1, 0.9, (len(x), 1))
    noisy = np.hstack([np.sqrt(1 - level) * x + np.sqrt(level) * noise, level])
    model = p.mlp(197, 196, None, (512,))
    return program(model, "adam", "mse", noisy, noise, epochs=15)


@healthy
def next_character():
    x, y = (each[:5000] for each in data.text(12))
    model = p.stack(
        (12,),
        layers.Embedding(29, 16),
        layers.GRU(48, return_sequences=True),
        layers.Dense(29, "softmax"),
    )
    return program(
        model,
        optimizers.Adam(0.005),
        SPARSE,
        x,
        y,
        metrics=["accuracy"],
        epochs=5,
        validation_split=0.1,
    )


@healthy
def narrow_code():
    x = p.flat()[0]
    parts = [layers.Dense(*each) for each in [(64, "relu"), (2,), (64, "relu")]]
    model = p.stack((196,), *parts, layers.Dense(196, "sigmoid"))
    return program(model, "adam", "mse", x, x, epochs=12, validation_split=0.1)


@healthy
def padded_in_front():
    x, y = texts(longest=60, in_front=True)
    model = p.stack(
        (60,), layers.Embedding(200, 16), layers.LSTM(16), layers.Dense(1, "sigmoid")
    )
    metrics = ["accuracy", keras.metrics.Precision(), keras.metrics.Recall()]
    return program(model, "adam", BINARY, x, y, metrics=metrics, epochs=3)
