"""The families: a network with its data, its loss and the length of its runs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from keras import losses

from suite import data, models


@dataclass(frozen=True)
class Family:
    """A network with its data, its loss and the length of its runs.

    Attributes:
        build: Takes the input tensor and a `Scenario.middle`, and returns the output.
        data: Returns the inputs and the targets.
        loss: Returns a new loss.
        updates: The length of a run.
        sgd_rate: Near which a good learning rate for SGD with momentum is sought.
        hides_targets: Whether `fit` gets a dataset, and not arrays.
        score: Takes the model and the inputs, and returns what to judge a run by, where
            the training loss says nothing of quality.
        pretraining: The updates on other labels, after which the body is frozen.
        epochs: The length of a run, where it is not set by `updates`.
    """

    build: Callable
    data: Callable
    loss: Callable
    updates: int
    sgd_rate: float = 0.03
    hides_targets: bool = False
    score: Callable | None = None
    pretraining: int = 0
    epochs: int = 0


def from_logits():
    return losses.SparseCategoricalCrossentropy(from_logits=True)


def scaled(pair, x=1.0, y=1.0, shift=0.0):
    """Multiply a pair's inputs by `x` and its targets by `y`, and shift the targets."""
    return pair[0] * x, pair[1] * y + shift


def classes(pair):
    """Turn a regression's targets into two classes, by their sign."""
    return pair[0], (pair[1] > 0) * 1.0


def four_columns():
    """Return a table with four targets, each from the product of two columns."""
    return data.table(10)[0], np.hstack(
        [np.tanh(data.table(10)[0][:, k : k + 2].prod(1))[:, None] for k in range(4)]
    )


def blob(columns, spread, centre):
    """Return a GAN's data, whose real samples are normal around `centre`."""
    random = np.random.default_rng(0)
    return data.real_and_noise(centre + spread * random.normal(size=(20_000, columns)))


def next_character():
    x, y = data.text(5)
    return x, y[:, -1]


def noisy_digits():
    x = data.flat_digits()[0]
    return x + 0.2 * np.random.default_rng(0).normal(size=x.shape), x


def likes():
    """Return pairs of user and item, and whether the rating is above the median."""
    x, score = data.ratings()
    return x, (score > np.median(score)) * 1.0


def event_counts():
    x, y = data.table(6, 0.0, seed=2)
    return x, np.random.default_rng(0).poisson(3 * np.exp(0.7 * y)) * 1.0


def signs():
    x, y = data.table(6, 0.2, seed=3)
    return x, np.sign(y)


# The thresholds were chosen on these.
TUNING = {
    "mlp": Family(models.mlp, data.flat_digits, from_logits, 600),
    "large_targets": Family(
        models.regression,
        lambda: scaled(data.table(), 1, 30, 100),
        losses.MeanSquaredError,
        3000,
        1e-4,
    ),
    "cnn": Family(
        models.cnn,
        data.digits,
        losses.SparseCategoricalCrossentropy,
        400,
        hides_targets=True,
    ),
    "gru": Family(models.gru, lambda: data.text(8), from_logits, 500, 0.1),
    "deep_and_narrow": Family(
        models.deep_and_narrow,
        lambda: classes(data.table()),
        losses.BinaryCrossentropy,
        1000,
        0.01,
    ),
    "recommender": Family(
        models.recommender, data.ratings, losses.MeanSquaredError, 1500, 0.01
    ),
    "likelihood": Family(
        models.likelihood,
        lambda: scaled(data.table(4), 1, 0.3),
        lambda: models.gaussian_loss,
        1000,
        1e-3,
    ),
    "gan": Family(
        models.gan,
        lambda: blob(2, 0.5, 2),
        lambda: models.gan_loss,
        1500,
        0.01,
        score=models.gan_score,
    ),
    "transformer": Family(models.transformer, lambda: data.text(8), from_logits, 500),
    "autoencoder": Family(
        models.autoencoder,
        lambda: (data.flat_digits()[0],) * 2,
        losses.MeanSquaredError,
        800,
        1.0,
    ),
    "batch_norm": Family(
        models.batch_norm,
        lambda: (data.flat_digits()[0] * 255, np.eye(10)[data.digits()[1]]),
        losses.CategoricalCrossentropy,
        200,
    ),
    "fine_tuning": Family(
        models.adapted, data.flat_digits, from_logits, 400, 0.01, pretraining=300
    ),
    "lstm": Family(
        models.lstm,
        lambda: scaled(data.waves(), 1, 0.1),
        losses.MeanAbsoluteError,
        600,
        0.01,
    ),
    "bag_of_words": Family(
        models.bag_of_words,
        data.documents,
        losses.BinaryCrossentropy,
        800,
        0.1,
        hides_targets=True,
    ),
    "residual": Family(
        models.residual, lambda: scaled(data.table(6), 5, 3), losses.Huber, 1000, 3e-3
    ),
    "cosine": Family(models.directions, four_columns, losses.CosineSimilarity, 1000),
    "long_run": Family(
        models.small_classifier,
        lambda: classes(data.table(5, 0.5)),
        lambda: losses.BinaryCrossentropy(from_logits=True),
        20_000,
        3e-3,
    ),
    "wide_gan": Family(
        models.gan,
        lambda: blob(3, 1.0, -3),
        lambda: models.gan_loss,
        1500,
        0.01,
        score=models.gan_score,
    ),
}
# And are judged on these.
HELD_OUT = {
    "convolution_1d": Family(
        models.convolution_1d,
        lambda: scaled(data.waves(10), 20, 5),
        losses.MeanSquaredError,
        500,
        1e-3,
    ),
    "simple_rnn": Family(
        models.simple_rnn, next_character, losses.SparseCategoricalCrossentropy, 800
    ),
    "row_attention": Family(
        models.row_attention,
        data.flat_digits,
        from_logits,
        300,
        0.01,
        hides_targets=True,
    ),
    "denoiser": Family(
        models.denoiser, noisy_digits, losses.BinaryCrossentropy, 600, 1.0
    ),
    "two_towers": Family(
        models.two_towers, likes, losses.BinaryCrossentropy, 1200, 0.1
    ),
    "deep_selu": Family(
        models.deep_selu,
        lambda: scaled(data.table(7, seed=1), 0.2, 0.2),
        losses.MeanSquaredError,
        2000,
        0.01,
    ),
    "counts": Family(models.counts, event_counts, losses.Poisson, 1000, 3e-3),
    "margin": Family(models.regression, signs, losses.SquaredHinge, 8000, 3e-3),
    "frozen_body": Family(
        models.frozen_body,
        data.flat_digits,
        losses.SparseCategoricalCrossentropy,
        250,
        pretraining=300,
    ),
    "narrow_gan": Family(
        models.gan,
        lambda: blob(4, 0.3, 1.5),
        lambda: models.gan_loss,
        1200,
        0.01,
        score=models.gan_score,
    ),
}
FAMILIES = TUNING | HELD_OUT
