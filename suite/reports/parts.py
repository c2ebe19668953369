"""Models, losses and data that the programs of several modules share."""

import keras
import numpy as np
from keras import layers, ops

from suite.reports import program as p
from suite.reports.program import SPARSE, program

TRIPLETS = "github.com/omoindrot/tensorflow-triplet-loss/issues/"


def unet(*before_the_output):
    """Return a U-Net of two levels, with any given layers before its output."""
    inputs = keras.Input((14, 14, 1))
    near = layers.Conv2D(8, 3, padding="same", activation="relu")(inputs)
    far = layers.Conv2D(8, 3, padding="same", activation="relu")(
        layers.MaxPooling2D()(near)
    )
    x = layers.Concatenate()([near, layers.UpSampling2D()(far)])
    for layer in (
        layers.Conv2D(8, 3, padding="same", activation="relu"),
        *before_the_output,
    ):
        x = layer(x)
    return keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(x))


def siamese(floor, dropout=0.0, width=16):
    """Return a model of the distance of two inputs. `floor` goes under the root."""
    tower = p.mlp(196, width, "relu", dropout=dropout)
    pair = keras.Input((196,)), keras.Input((196,))
    squares = ops.sum(ops.square(tower(pair[0]) - tower(pair[1])), 1, keepdims=True)
    return keras.Model(pair, ops.sqrt(squares + floor))


def contrastive(y, distance):
    """The contrastive loss with a margin of 1. `y` is 1 for a matching pair."""
    y = ops.cast(y, distance.dtype)
    return y * distance**2 + (1 - y) * ops.relu(1 - distance) ** 2


def pairs(own_share):
    """Return pairs of digits, and whether the two are of one class, as half are.

    `own_share` of the digits are paired with themselves.
    """
    (x, y), random = p.flat(), np.random.default_rng(0)
    others = random.permutation(len(x))
    for i in range(0, len(x), 2):
        others[i] = random.choice(np.flatnonzero(y == y[i]))
    others = np.where(random.random(len(x)) < own_share, np.arange(len(x)), others)
    return (x, x[others]), (y == y[others])[:, None] * 1.0


def encoder(blocks=4, width=32):
    """A transformer that normalizes after each sum, as BERT does."""
    inputs = keras.Input((14, 14))
    x = layers.EinsumDense("abc,bcd->abd", (14, width), bias_axes="bd")(inputs)
    for _ in range(blocks):
        x = layers.LayerNormalization()(
            x + layers.MultiHeadAttention(2, width // 2)(x, x)
        )
        wide = layers.Dense(2 * width, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(width)(wide))
    return keras.Model(inputs, layers.GlobalAveragePooling1D()(x))


def pretrained_encoder(x, y):
    """Return an `encoder` that has learnt to classify `x` for two epochs."""
    base = encoder()
    model = p.stack((14, 14), base, layers.Dense(10, "softmax"))
    model.compile("adam", SPARSE)
    model.fit(x, y, epochs=2, verbose=0)
    return base


def autoencoder(last, *middle):
    """Return a dense autoencoder, with the layers `middle` after its code."""
    code = layers.Dense(64, "relu"), layers.Dense(16), *middle, layers.Dense(64, "relu")
    return p.stack((196,), *code, layers.Dense(196, last))


def digits_and_masks():
    x, _ = p.images(1000)
    return x, 1.0 * (x > 0.3)


def unet_ending_with(units, activation):
    body = unet()
    last = layers.Conv2D(units, 1, activation=activation)
    return keras.Model(body.input, last(body.layers[-2].output))


def dice_coefficient(y, guess):
    return (2 * ops.sum(y * guess) + 1) / (ops.sum(y) + ops.sum(guess) + 1)


def segmentation_program(model, loss, x, masks, truth, **more):
    """Train on `masks`, and measure the error against the masks in `truth`."""
    error = p.overlap_missed(x, truth)
    return program(
        model, "adam", loss, x, masks, error, batch_size=16, epochs=5, **more
    )


def _distances_and_matches(y, points):
    """Return the distance of each two points, and whether they share a class."""
    y = ops.reshape(y, (-1, 1))
    squares = ops.sum(ops.square(points[:, None] - points[None]), -1)
    return ops.sqrt(squares + 1e-12), ops.cast(y == ops.transpose(y), "float32")


def wrong_neighbour(x, y):
    """Return an error: the share of nearest neighbours that have another class."""

    def error(model):
        points = p.predictions(model, x[:1000]).astype("float64")
        distances = np.square(points[:, None] - points).sum(-1) + 1e9 * np.eye(1000)
        return np.mean(y[distances.argmin(1)] != y[:1000])

    return error


def topic_texts(classes, count=3000, length=16, share=0.3):
    """Return token ids and classes. `share` of the tokens tell the class."""
    random = np.random.default_rng(0)
    y = random.integers(classes, size=count)
    x = random.integers(5 * classes + 1, 300, (count, length))
    own = 1 + 5 * y[:, None] + random.integers(5, size=x.shape)
    return np.where(random.random(x.shape) < share, own, x).astype("int32"), y


def lstm_classifier(*head, length=16):
    return p.stack((length,), layers.Embedding(300, 16), layers.LSTM(24), *head)


def text_cnn(length=16):
    return p.stack(
        (length,),
        layers.Embedding(300, 16),
        layers.Conv1D(16, 3, padding="same", activation="relu"),
        layers.GlobalMaxPooling1D(),
        layers.Dense(1, "sigmoid"),
    )


def base_for_bytes(classes=(0, 1, 2, 3, 4), momentum=None):
    """A convnet that rescales its inputs itself, trained on other classes."""
    x, y = p.images(5000)
    rows = (y[:, None] == classes).any(1)
    model = p.cnn(10, "softmax", [layers.Rescaling(1 / 255)], momentum)
    model.compile("adam", SPARSE)
    model.fit(255 * x[rows], y[rows], epochs=5, verbose=0)
    return keras.Sequential([keras.Input((14, 14, 1)), *model.layers[:-1]])


def transfer_program(base, scale, epochs=5):
    """Train a new head on `base`, with the pixels multiplied by `scale`."""
    x, y = p.images(3000)
    model = p.stack((14, 14, 1), base, layers.Dense(10, "softmax"))
    error = p.wrong(scale * x[2700:], y[2700:])
    return program(
        model, "adam", SPARSE, scale * x, y, error, validation_split=0.1, epochs=epochs
    )


def on_digits(model, optimizer="adam", scale=1, epochs=6):
    """Return a program that trains `model` on 2,000 digits, times `scale`."""
    x, y = (p.images if len(model.input_shape) > 2 else p.flat)(2000)
    x = x * scale
    return program(model, optimizer, SPARSE, x, y, p.wrong(x, y), epochs=epochs)


def image_to_image(last, depth=2, normalized=False, **options):
    """Return a convnet that keeps the image's size. `last` is its final activation."""
    parts = []
    for _ in range(depth):
        parts += [layers.Conv2D(8, 3, padding="same", **options)]
        parts += [layers.BatchNormalization(momentum=0.9)] * normalized
        parts += [layers.ReLU()]
    return p.stack((14, 14, 1), *parts, layers.Conv2D(1, 1, activation=last, **options))


def uniform_inputs(low, high, count=1000):
    return np.random.default_rng(0).uniform(low, high, (count, 1)).astype("float32")


def texts(count=2000, longest=150, in_front=False, words=200):
    """Return padded texts of 12 to 36 tokens, and classes, which a fifth reveal."""
    random = np.random.default_rng(0)
    y, x = random.integers(2, size=count), np.zeros((count, longest), "int32")
    for row, label in zip(x, y, strict=True):
        tokens = random.integers(21, words, random.integers(12, 37))
        telling = random.random(len(tokens)) < 0.2
        tokens[telling] = 1 + 10 * label + random.integers(10, size=telling.sum())
        row[slice(-len(tokens), None) if in_front else slice(len(tokens))] = tokens
    return x, y
