"""The suite's families with rows held out, two more kinds, and the optimizers."""

import functools
import math

import keras
import numpy as np
from keras import layers, losses

from keras_adamtype import AMSGrad
from suite import data, families, models
from suite.families import Family
from suite.guard.genuine import GENUINE
from suite.guard.others import OTHERS
from suite.rates import demanding
from suite.training import BATCH, pretrained_body

JUDGED_ROWS = 2000


def post_norm(blocks):
    def build(x, middle):
        x = layers.Embedding(len(data.ALPHABET), 16, "normal")(x)
        for _ in range(blocks):
            attended = layers.MultiHeadAttention(1, 16)(x, x, use_causal_mask=True)
            x = layers.LayerNormalization()(x + attended)
            x = layers.LayerNormalization()(x + layers.Dense(16)(models.dense(x, 32)))
        return layers.Dense(len(data.ALPHABET))(x)

    return build


def wide(depth):
    return lambda x, middle: layers.Dense(1)(models.dense(x, *[96] * depth))


def related_task(seed, rows):
    """Few noisy rows of a function near the one that was learnt, then rows to judge."""
    x, y = data.table(6, 0.0, seed)
    noise = 0.3 * np.random.default_rng(seed).normal(size=y.shape)
    noise[rows:] /= 3
    return x[: rows + JUDGED_ROWS], (0.9 * y + 0.3 + noise)[: rows + JUDGED_ROWS]


def relu_lstm(width):
    return lambda x, middle: layers.Dense(1)(layers.LSTM(width, activation="relu")(x))


def relu_rnn(x, middle):
    return layers.Dense(1)(layers.SimpleRNN(32, activation="relu")(x))


def large_waves(length, scale):
    return lambda: families.scaled(data.waves(length), scale, scale, 3 * scale)


UNSTABLE = {
    "relu_lstm": Family(
        relu_lstm(16), large_waves(20, 10), losses.MeanSquaredError, 600, 1e-5
    ),
    "long_relu_lstm": Family(
        relu_lstm(24), large_waves(30, 30), losses.MeanSquaredError, 600, 1e-6
    ),
    "relu_rnn": Family(
        relu_rnn, large_waves(40, 20), losses.MeanSquaredError, 600, 1e-5
    ),
}
# By name: the seed of the table on which the whole network is pretrained.
PRETRAINED = {"retuning": 4, "deep_retuning": 5}
TUNING = {k: f for k, f in families.TUNING.items() if not f.score} | {
    "post_norm": Family(post_norm(3), lambda: data.text(4), families.from_logits, 500),
    "retuning": Family(
        wide(2), lambda: related_task(4, 256), losses.MeanSquaredError, 400, 1e-3
    ),
}
HELD_OUT = {k: f for k, f in families.HELD_OUT.items() if not f.score} | {
    "deep_post_norm": Family(
        post_norm(6), lambda: data.text(6), families.from_logits, 600
    ),
    "deep_retuning": Family(
        wide(3), lambda: related_task(5, 192), losses.MeanSquaredError, 300, 1e-3
    ),
}


def sums():
    """Two numbers below 100 as one-hot digits, and the digits of their sum."""
    a, b = np.random.default_rng(0).permutation(np.mgrid[:100, :100].reshape(2, -1).T).T
    total = a + b
    x = np.stack([a % 10, a // 10, b % 10, b // 10], 1)
    y = np.stack([total // 100, total // 10 % 10, total % 10], 1)
    return np.eye(10, dtype="float32")[x[:6600]], y[:6600].astype("int32")


def adder(x, middle):
    thought = layers.RepeatVector(3)(layers.LSTM(48)(x))
    return layers.Dense(10)(layers.LSTM(48, return_sequences=True)(thought))


def part_trained(problems, *names):
    """Return copies of problems that start a third of the way through training."""
    return {PART_TRAINED + name: problems[name] for name in names}


PART_TRAINED = "part_trained_"
TUNING |= part_trained(
    {"adder": Family(adder, sums, families.from_logits, 2300)}, "adder"
)
TUNING |= part_trained(TUNING, "mlp", "gru", "autoencoder", "bag_of_words")
HELD_OUT |= part_trained(
    HELD_OUT, "simple_rnn", "row_attention", "denoiser", "two_towers"
)
PROBLEMS = TUNING | HELD_OUT
KNOWN = PROBLEMS | GENUINE | UNSTABLE | OTHERS | demanding.TUNING | demanding.HELD_OUT


def warm_cosine(peak, updates):
    rise = updates // 10
    return keras.optimizers.schedules.CosineDecay(
        0.0, updates - rise, 0.0, "", peak, rise
    )


# Each takes a rate or a schedule. The second is Keras' default rate.
OPTIMIZERS = {
    "AMSGrad": (AMSGrad, 1e-3),
    "Adam": (keras.optimizers.Adam, 1e-3),
    "AdamW": (keras.optimizers.AdamW, 1e-3),
    "SGD": (functools.partial(keras.optimizers.SGD, momentum=0.9), 1e-2),
}


def rate_of(optimizer, peak, updates):
    """Return the learning rate to compile with. Only AdamW gets a schedule."""
    return warm_cosine(peak, updates) if optimizer == "AdamW" else peak


@functools.cache
def split(name):
    """Return the rows to train on, in whole batches, and those to judge by."""
    x, y = (
        a.astype("float32") if a.dtype.kind == "f" else a for a in KNOWN[name].data()
    )
    if name in PRETRAINED:
        kept = len(x) - JUDGED_ROWS
    else:
        rows = np.random.default_rng(0).permutation(len(x))
        x, y = x[rows], y[rows]
        kept = (len(x) - min(JUDGED_ROWS, len(x) // 4)) // BATCH * BATCH
    return (x[:kept], y[:kept]), (x[kept:], y[kept:])


def build(name):
    """Return the problem's model, seeded, and pretrained if the problem says so."""
    family, x = KNOWN[name], split(name)[0][0]
    keras.utils.set_random_seed(0)
    inputs = keras.Input(x.shape[1:], dtype=str(x.dtype))
    model = keras.Model(inputs, family.build(inputs, lambda same: same))
    if family.pretraining:
        model.get_layer("body").set_weights(pretrained_body(name))
        model.get_layer("body").trainable = False
    if name.startswith(PART_TRAINED):
        model.compile("adam", family.loss())
        epochs = max(round(family.updates / 3 * BATCH / len(x)), 1)
        model.fit(*split(name)[0], batch_size=BATCH, epochs=epochs, verbose=0)
    if name in PRETRAINED:
        model.compile(keras.optimizers.Adam(warm_cosine(5e-3, 1875)), "mse")
        rows = (a[3000:] for a in data.table(6, 0.0, PRETRAINED[name]))
        model.fit(*rows, batch_size=64, epochs=7, verbose=0)
    return model


def excess(name, loss):
    """Return a loss whose floor is zero, so that its ratios mean something."""
    y = split(name)[1][1]
    if name == "counts":
        return loss - np.mean(y - y * np.log(np.maximum(y, 1)))
    return {"cosine": loss + 1, "likelihood": np.exp(min(loss, 99))}.get(name, loss)


def best_of_grid(loss_at, near):
    """Widen a grid of half decades until its best has two on each side; return it."""
    wanted, losses = [round(2 * math.log10(near))], {}
    while wanted:
        losses |= {k: loss_at(10 ** (k / 2)) for k in wanted}
        best = min(losses, key=lambda k: (losses[k], k))
        wanted = [k for k in range(best - 2, best + 3) if k not in losses]
    return 10 ** (best / 2)
