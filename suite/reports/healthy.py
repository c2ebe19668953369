"""Working programs, in the style of Keras' own examples."""

import keras
import numpy as np
from keras import layers, losses, ops, optimizers

from suite import data
from suite.reports import program as p
from suite.reports.parts import contrastive, encoder, pairs, siamese, unet
from suite.reports.program import BINARY, ONE_HOT, SPARSE, program

HEALTHY = []
LOGITS = {"from_logits": True}


def healthy(build):
    """Add a function that builds a working program to `HEALTHY`."""
    HEALTHY.append(build)
    return build


def digits(model, loss=SPARSE, x=lambda x: x, y=lambda y: y, optimizer="adam", **more):
    """Return a program on the digits. `x` and `y` transform the inputs and targets."""
    inputs, targets = p.images() if len(model.input_shape) > 2 else p.flat()
    arguments = {"epochs": 6, "validation_split": 0.1} | more
    return program(model, optimizer, loss, x(inputs), y(targets), **arguments)


@healthy
def rescaling_inside():
    model = p.cnn(10, "softmax", [layers.Rescaling(1 / 255)])
    return digits(model, x=lambda x: (255 * x).astype("uint8"))


@healthy
def normalization_inside():
    x, y = p.table()
    x, scaling = (x + 3) * np.geomspace(0.01, 1e4, 8), layers.Normalization()
    scaling.adapt(x)
    model = p.stack((8,), scaling, layers.Dense(64, "relu"), layers.Dense(1))
    return program(model, "adam", "mae", x, y, epochs=20, validation_split=0.2)


@healthy
def batch_norm_first():
    first = layers.BatchNormalization()
    return digits(p.cnn(10, "softmax", [first]), x=lambda x: 255 * x, epochs=10)


@healthy
def batch_norm():
    return digits(p.cnn(10, "softmax", momentum=0.99), epochs=8)


@healthy
def token_ids():
    x, y = data.documents()
    model = p.stack(
        (12,),
        layers.Embedding(20_000, 16),
        layers.GlobalAveragePooling1D(),
        layers.Dense(1, "sigmoid"),
    )
    return program(model, "adam", BINARY, x * 1.0, y, epochs=4, validation_split=0.2)


@healthy
def from_logits():
    return digits(p.mlp(196, 10, None), losses.SparseCategoricalCrossentropy(**LOGITS))


@healthy
def label_smoothing():
    loss = losses.CategoricalCrossentropy(label_smoothing=0.2)
    return digits(p.mlp(196, 10, "softmax"), loss, y=p.one_hot)


@healthy
def distilled():
    return digits(
        p.mlp(196, 10, "softmax"),
        "kl_divergence",
        y=lambda y: 0.8 * p.one_hot(y) + 0.02,
    )


@healthy
def several_labels():
    return digits(
        p.mlp(196, 3, "sigmoid"),
        BINARY,
        y=lambda y: np.stack([y % 2, y > 4, y == 0], 1),
    )


@healthy
def class_weights():
    weights = {0: 0.55, 1: 5.0}
    return digits(
        p.mlp(196, 1, "sigmoid"), BINARY, y=lambda y: 1 * (y == 8), class_weight=weights
    )


@healthy
def focal_loss():
    return digits(
        p.mlp(196, 1, None),
        losses.BinaryFocalCrossentropy(**LOGITS),
        y=lambda y: 1 * (y == 3),
    )


def padded(filler):
    """Return padded texts, their targets padded with `filler`, and the mask."""
    x, y = (each[:4000] for each in data.text(12))
    is_real = np.arange(12) < np.random.default_rng(0).integers(4, 13, (4000, 1))
    return np.where(is_real, x + 1, 0), np.where(is_real, y, filler), is_real


def tagger(mask_zero):
    return p.stack(
        (12,),
        layers.Embedding(30, 16, mask_zero=mask_zero),
        layers.GRU(32, return_sequences=True),
        layers.Dense(29),
    )


@healthy
def ignore_class():
    loss = losses.SparseCategoricalCrossentropy(ignore_class=-1, **LOGITS)
    return program(
        tagger(False), optimizers.Adam(0.005), loss, *padded(-1)[:2], epochs=6
    )


@healthy
def masked():
    loss = losses.SparseCategoricalCrossentropy(**LOGITS)
    return program(tagger(True), optimizers.Adam(0.005), loss, *padded(0)[:2], epochs=6)


@healthy
def weighted_padding():
    x, y, is_real = padded(0)
    loss = losses.SparseCategoricalCrossentropy(**LOGITS)
    return program(
        tagger(False),
        optimizers.Adam(0.005),
        loss,
        x,
        y,
        sample_weight=1.0 * is_real,
        epochs=6,
    )


@healthy
def masked_sentinel():
    x, y = (each[:3000].copy() for each in data.waves())
    x[::3, :4] = -9999
    model = p.stack((12, 1), layers.Masking(-9999), layers.GRU(16), layers.Dense(1))
    return program(model, optimizers.Adam(0.005), "mse", x, y, epochs=8)


@healthy
def imputed_inside():
    x, y = p.table()
    x[::7, 2] = np.nan
    model = p.stack(
        (8,), layers.Lambda(ops.nan_to_num), layers.Dense(64, "relu"), layers.Dense(1)
    )
    return program(model, "adam", "huber", x, y, epochs=20)


@healthy
def segmentation():
    x, _ = p.images(1000)
    return program(unet(), "adam", BINARY, x, x > 0.3, epochs=8, validation_split=0.1)


@healthy
def dice():
    x, _ = p.images(1000)
    return program(unet(), "adam", losses.Dice(), x, 1.0 * (x > 0.3), epochs=8)


@healthy
def autoencoder():
    x, _ = p.flat()
    return program(
        p.mlp(196, 196, "sigmoid", (32,)),
        "adam",
        BINARY,
        x,
        x,
        epochs=15,
        validation_split=0.1,
    )


@healthy
def several_outputs():
    (x, y), inputs = p.flat(), keras.Input((196,))
    hidden = layers.Dense(64, "relu")(inputs)
    heads = {"digit": (10, "softmax"), "odd": (1, None), "ink": (1, None)}
    model = keras.Model(
        inputs, {k: layers.Dense(*h, name=k)(hidden) for k, h in heads.items()}
    )
    each = {"digit": SPARSE, "odd": losses.BinaryCrossentropy(**LOGITS), "ink": "mse"}
    targets = {"digit": y, "odd": y % 2, "ink": 10 * x.mean(1)}
    return program(model, "adam", each, x, targets, epochs=6, validation_split=0.1)


@healthy
def two_towers():
    x, y = data.ratings(300, 100)
    ids = {name: keras.Input((), dtype="int32", name=name) for name in ("user", "item")}
    user, item = (layers.Embedding(400, 8)(each) for each in ids.values())
    model = keras.Model(ids, layers.Dense(1)(user * item))
    x = {"user": x[:, 0], "item": x[:, 1]}
    return program(
        model,
        optimizers.Adam(0.01),
        "mse",
        x,
        y,
        batch_size=128,
        epochs=4,
        validation_split=0.1,
    )


@healthy
def strings():
    if keras.backend.backend() != "tensorflow":
        return None
    x, y = data.documents(2000)
    x = np.array([" ".join(f"w{i}" for i in row) for row in x[:8000]], object)
    words = layers.TextVectorization(output_sequence_length=12)
    words.adapt(x)
    model = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            words,
            layers.Embedding(2002, 16),
            layers.GlobalAveragePooling1D(),
            layers.Dense(1, "sigmoid"),
        ]
    )
    return program(model, "adam", BINARY, x, y[:8000], epochs=6)


class Variational(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = p.mlp(196, 8, None), p.mlp(4, 196, "sigmoid")
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        mean, log_variance = ops.split(self.encoder(x), 2, 1)
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        guess = self.decoder(mean + ops.exp(log_variance / 2) * noise)
        divergence = mean**2 + ops.exp(log_variance) - log_variance - 1
        self.add_loss(
            ops.mean(
                196 * losses.binary_crossentropy(x, guess) + ops.sum(divergence, 1) / 2
            )
        )
        return guess


@healthy
def add_loss_alone():
    return program(Variational(), "adam", None, p.flat()[0], epochs=8)


class Preparing(keras.Sequential):
    """Its step scales the pixels, and counts the classes from 0."""

    def train_step(self, *arguments):
        *state, (x, y) = arguments
        return super().train_step(*state, (x / 255, y - 1))


@healthy
def custom_train_step():
    model = Preparing(
        [keras.Input((196,)), layers.Dense(64, "relu"), layers.Dense(10, "softmax")]
    )
    return digits(model, x=lambda x: 255 * x, y=lambda y: y + 1, validation_split=0)


@healthy
def frozen_base():
    taught = digits(
        p.cnn(10, "softmax", [layers.Rescaling(1 / 255)]), x=lambda x: 255 * x
    )
    taught.model.fit(**taught.arguments, verbose=0)
    base = keras.Sequential(taught.model.layers[:-1])
    base.trainable = False
    model = p.stack((14, 14, 1), base, layers.Dense(1, "sigmoid"))
    return digits(model, BINARY, lambda x: 255 * x, lambda y: y % 2, epochs=10)


@healthy
def heavy_dropout():
    return digits(p.mlp(196, 10, "softmax", (128, 128), dropout=0.6), epochs=10)


@healthy
def augmented():
    return digits(p.cnn(10, "softmax", [layers.GaussianNoise(0.2)]))


@healthy
def early_stopping():
    stop = keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)
    model = p.mlp(196, 10, "softmax", (256, 256))
    return digits(model, optimizer=optimizers.Adam(0.005), epochs=40, callbacks=[stop])


@healthy
def transformer():
    x, y = p.flat(3200)
    rate = optimizers.schedules.CosineDecay(
        0.0, 360, warmup_target=2e-3, warmup_steps=40
    )
    model = p.stack((14, 14), encoder(2), layers.Dense(10, "softmax"))
    return program(
        model, optimizers.AdamW(rate), SPARSE, x.reshape(-1, 14, 14), y, epochs=4
    )


@healthy
def house_prices():
    x, y = p.table(400)
    model = p.mlp(8, 1, None, (64, 64))
    return program(
        model,
        "rmsprop",
        "mse",
        x,
        22 + 9 * y,
        batch_size=16,
        epochs=60,
        validation_split=0.2,
    )


@healthy
def forecast_in_order():
    t = np.arange(3000)
    series = (
        np.sin(t / 9)
        + 0.5 * np.sin(t / 31)
        + np.random.default_rng(0).normal(0, 0.1, 3000)
    )
    windows = np.lib.stride_tricks.sliding_window_view(series, 13)
    model = p.stack((12, 1), layers.LSTM(16), layers.Dense(1))
    return program(
        model,
        "adam",
        "mse",
        windows[:, :-1, None],
        windows[:, -1],
        epochs=6,
        shuffle=False,
        validation_split=0.2,
    )


@healthy
def counts():
    x, y = p.table()
    y = np.random.default_rng(0).poisson(np.exp(0.7 * y))
    return program(p.mlp(8, 1, "exponential"), "adam", "poisson", x, y, epochs=20)


@healthy
def likelihood():
    def loss(y, guess):
        mean, log_spread = ops.split(guess, 2, 1)
        return ((y - mean) * ops.exp(-log_spread)) ** 2 / 2 + log_spread

    return program(p.mlp(8, 2, None), "adam", loss, *p.table(), epochs=20)


@healthy
def quantile():
    def loss(y, guess):
        return ops.maximum(0.9 * (y - guess), 0.1 * (guess - y))

    return program(p.mlp(8, 1, None), "adam", loss, *p.table(), epochs=20)


@healthy
def hand_written_cross_entropy():
    def loss(y, guess):
        return -ops.sum(y * ops.log(guess + 1e-7), -1)

    return digits(p.mlp(196, 10, "softmax"), loss, y=p.one_hot)


@healthy
def twins():
    return program(siamese(1e-7), "rmsprop", contrastive, *pairs(0.0), epochs=5)


@healthy
def sparse_counts():
    x, y = data.documents(500)
    bags = np.zeros((6000, 500), "float32")
    np.add.at(bags, (np.arange(6000)[:, None], x[:6000]), 1)
    return program(
        p.mlp(500, 1, "sigmoid", (16,)),
        "rmsprop",
        BINARY,
        bags,
        y[:6000],
        epochs=6,
        validation_split=0.2,
    )


class Shuffled(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 32

    def __getitem__(self, i):
        return self.x[32 * i :][:32], self.y[32 * i :][:32]


@healthy
def from_a_dataset():
    x, y = p.images()
    y = p.one_hot(y)
    return program(
        p.cnn(10, "softmax"),
        "adam",
        ONE_HOT,
        Shuffled(x[400:], y[400:]),
        validation_data=Shuffled(x[:400], y[:400]),
        epochs=6,
    )
