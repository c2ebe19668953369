"""The models. Each has a place, `middle`, where a fault can be built in."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers, losses, ops

from suite import data


@dataclass(frozen=True)
class Family:
    build: Callable  # (x, middle) -> output
    data: Callable
    loss: Callable  # -> a new loss
    updates: int
    sgd_rate: float = 0.03  # near which a good rate with momentum is sought
    hides_targets: bool = False  # `fit` gets a dataset, not arrays
    score: Callable | None = None  # where the training loss says nothing of quality
    pretraining: int = 0  # updates on other labels, after which the body is frozen


def orthogonal(shape, dtype=None):
    """Keras' own has no bfloat16."""
    return ops.cast(
        keras.initializers.Orthogonal()(shape, "float32"), dtype or "float32"
    )


def dense(x, *widths, activation="relu"):
    for width in widths:
        x = layers.Dense(width, activation)(x)
    return x


def relu(x, width):
    """The layer that the fault `dead_layer` kills."""
    return layers.Dense(width, "relu", name="gate")(x)


def mlp(x, middle):
    return layers.Dense(10)(dense(middle(relu(x, 64)), 32))


def regression(x, middle):
    return layers.Dense(1)(dense(middle(relu(x, 32)), 32))


def cnn(x, middle):
    x = layers.Conv2D(6, 4, 2, activation="relu")(x[..., None])
    x = layers.Flatten()(layers.Conv2D(12, 3, 2, activation="relu")(x))
    return layers.Dense(10, "softmax")(middle(relu(x, 32)))


def gru(x, middle):
    x = layers.GRU(24, return_sequences=True, recurrent_initializer=orthogonal)(
        layers.Embedding(len(data.ALPHABET), 12)(x)
    )
    return layers.Dense(len(data.ALPHABET))(middle(relu(x, 32)))


def deep_and_narrow(x, middle):
    x = middle(relu(x, 16))
    for _ in range(9):
        x = layers.Dense(12, "tanh", kernel_initializer=orthogonal)(x)
    return layers.Dense(1, "sigmoid")(x)


def recommender(x, middle):
    x = layers.Flatten()(layers.Embedding(3300, 8)(x))
    return layers.Dense(1)(middle(relu(x, 32)))


def likelihood(x, middle):
    return layers.Dense(2)(middle(relu(dense(x, 24, activation="tanh"), 24)))


def gaussian_loss(y, output):
    mean, log_sigma = output[:, :1], output[:, 1:]
    return log_sigma + 0.5 * ops.square((y - mean) * ops.exp(-log_sigma))


def gan(x, middle):
    """Both players in one model: the generator gets the critic's gradient reversed."""
    real, noise = x[:, :-4], x[:, -4:]
    fake = layers.Dense(real.shape[1], name="fake")(middle(relu(noise, 24)))
    fake = layers.Lambda(lambda v: 2 * ops.stop_gradient(v) - v, fake.shape[1:])(fake)
    both = dense(ops.stack([real, fake], 1), 32, 32, activation="leaky_relu")
    return layers.Dense(1)(both)[..., 0]


def gan_loss(_, logits):
    return ops.softplus(-logits[:, 0]) + ops.softplus(logits[:, 1])


def gan_score(model, x):
    """How far the quantiles of the generated columns are from the real ones."""
    fake = keras.Model(model.input, model.get_layer("fake").output)(x[:1000])
    fake = np.sort(ops.convert_to_numpy(fake).astype("float64"), 0)
    return np.abs(fake - np.sort(x[:1000, :-4], 0)).mean()


def transformer(x, middle):
    x = layers.Embedding(len(data.ALPHABET), 24)(x)
    x = (
        x
        + np.sin(np.arange(x.shape[1])[:, None] / 1.3 ** np.arange(24)).astype(
            "float32"
        )
        / 8
    )
    x = x + layers.MultiHeadAttention(2, 12)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(x)
    x = layers.LayerNormalization()(
        x + layers.Dense(24)(dense(x, 48, activation="gelu"))
    )
    return layers.Dense(len(data.ALPHABET))(middle(relu(x, 32)))


def autoencoder(x, middle):
    code = layers.Dense(12)(middle(relu(x, 48)))
    return layers.Dense(196, "sigmoid")(dense(code, 48))


def batch_norm(x, middle):
    for _ in range(2):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Dense(40)(x)))
    return layers.Dense(10, "softmax")(layers.Dropout(0.1)(middle(relu(x, 32))))


def adapted(x, middle):
    """A body that is frozen after pretraining, with an adapter that starts at zero."""
    down = layers.Dense(4, use_bias=False, name="adapter_down")(x)
    up = layers.Dense(48, use_bias=False, kernel_initializer="zeros", name="adapter_up")
    x = layers.ReLU()(layers.Dense(48, name="body")(x) + up(down))
    return layers.Dense(10)(middle(relu(x, 24)))


def lstm(x, middle):
    return layers.Dense(1)(
        middle(relu(layers.LSTM(16, recurrent_initializer=orthogonal)(x), 16))
    )


def bag_of_words(x, middle):
    x = layers.GlobalAveragePooling1D()(layers.Embedding(20_000, 4)(x))
    return layers.Dense(1, "sigmoid")(middle(relu(x, 16)))


def residual(x, middle):
    x = middle(relu(x, 16))
    x = layers.Dense(16)(x)
    for _ in range(5):
        x = x + layers.Dense(16)(dense(x, 16, activation="silu"))
    return layers.Dense(1)(x)


def directions(x, middle):
    return layers.Dense(4)(middle(relu(dense(x, 32, activation="elu"), 32)))


def small_classifier(x, middle):
    return layers.Dense(1)(middle(relu(x, 12)))


def from_logits():
    return losses.SparseCategoricalCrossentropy(from_logits=True)


def scaled(pair, x=1.0, y=1.0, shift=0.0):
    return pair[0] * x, pair[1] * y + shift


def classes(pair):
    return pair[0], (pair[1] > 0) * 1.0


def four_columns():
    return data.table(10)[0], np.hstack(
        [np.tanh(data.table(10)[0][:, k : k + 2].prod(1))[:, None] for k in range(4)]
    )


def blob(columns, spread, centre):
    random = np.random.default_rng(0)
    return data.real_and_noise(centre + spread * random.normal(size=(20_000, columns)))


# The thresholds were chosen on these.
TUNING = {
    "mlp": Family(mlp, data.flat_digits, from_logits, 600),
    "large_targets": Family(
        regression,
        lambda: scaled(data.table(), 1, 30, 100),
        losses.MeanSquaredError,
        3000,
        1e-4,
    ),
    "cnn": Family(
        cnn, data.digits, losses.SparseCategoricalCrossentropy, 400, hides_targets=True
    ),
    "gru": Family(gru, lambda: data.text(8), from_logits, 500, 0.1),
    "deep_and_narrow": Family(
        deep_and_narrow,
        lambda: classes(data.table()),
        losses.BinaryCrossentropy,
        1000,
        0.01,
    ),
    "recommender": Family(
        recommender, data.ratings, losses.MeanSquaredError, 1500, 0.01
    ),
    "likelihood": Family(
        likelihood,
        lambda: scaled(data.table(4), 1, 0.3),
        lambda: gaussian_loss,
        1000,
        1e-3,
    ),
    "gan": Family(
        gan, lambda: blob(2, 0.5, 2), lambda: gan_loss, 1500, 0.01, score=gan_score
    ),
}
# And are judged on these.
HELD_OUT = {
    "transformer": Family(transformer, lambda: data.text(8), from_logits, 500),
    "autoencoder": Family(
        autoencoder,
        lambda: (data.flat_digits()[0],) * 2,
        losses.MeanSquaredError,
        800,
        1.0,
    ),
    "batch_norm": Family(
        batch_norm,
        lambda: (data.flat_digits()[0] * 255, np.eye(10)[data.digits()[1]]),
        losses.CategoricalCrossentropy,
        200,
    ),
    "fine_tuning": Family(
        adapted, data.flat_digits, from_logits, 400, 0.01, pretraining=300
    ),
    "lstm": Family(
        lstm, lambda: scaled(data.waves(), 1, 0.1), losses.MeanAbsoluteError, 600, 0.01
    ),
    "bag_of_words": Family(
        bag_of_words,
        data.documents,
        losses.BinaryCrossentropy,
        800,
        0.1,
        hides_targets=True,
    ),
    "residual": Family(
        residual, lambda: scaled(data.table(6), 5, 3), losses.Huber, 1000, 3e-3
    ),
    "cosine": Family(directions, four_columns, losses.CosineSimilarity, 1000),
    "long_run": Family(
        small_classifier,
        lambda: classes(data.table(5, 0.5)),
        lambda: losses.BinaryCrossentropy(from_logits=True),
        20_000,
        3e-3,
    ),
    "wide_gan": Family(
        gan, lambda: blob(3, 1.0, -3), lambda: gan_loss, 1500, 0.01, score=gan_score
    ),
}
FAMILIES = TUNING | HELD_OUT
