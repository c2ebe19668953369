"""The networks. Each has a place, `middle`, where a fault can be built in."""

import keras
import numpy as np
from keras import layers, ops

from suite import data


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


def convolution_1d(x, middle):
    for filters in (8, 12):
        x = layers.Conv1D(filters, 3, use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
    return layers.Dense(1)(middle(relu(layers.Flatten()(x), 24)))


def simple_rnn(x, middle):
    x = layers.Embedding(len(data.ALPHABET), 16)(x)
    x = layers.SimpleRNN(32, recurrent_initializer=orthogonal)(x)
    return layers.Dense(len(data.ALPHABET), "softmax")(middle(relu(x, 48)))


def row_attention(x, middle):
    """A pre-norm transformer block over four strips of an image."""
    x = layers.Dense(24)(layers.Reshape((4, -1))(x))
    normal = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, 8)(normal, normal)
    return layers.Dense(10)(middle(relu(layers.Flatten()(x), 32)))


def denoiser(x, middle):
    return layers.Dense(196, "sigmoid")(dense(middle(relu(x, 40)), 40))


def two_towers(x, middle):
    x = layers.Embedding(3300, 12)(x)
    x = layers.Concatenate()([x[:, 0] * x[:, 1], x[:, 0], x[:, 1]])
    return layers.Dense(1, "sigmoid")(middle(relu(x, 24)))


def deep_selu(x, middle):
    x = middle(relu(x, 20))
    for _ in range(7):
        x = layers.Dense(10, "selu", kernel_initializer="lecun_normal")(x)
    return layers.Dense(1)(x)


def counts(x, middle):
    return layers.Dense(1, "softplus")(middle(relu(dense(x, 24), 24)))


def frozen_body(x, middle):
    x = layers.Dense(48, "relu", name="body")(x)
    return layers.Dense(10, "softmax")(middle(relu(x, 48)))
