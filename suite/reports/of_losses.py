"""Reports whose cause was a custom loss, or a penalty added to the loss."""

import keras
import numpy as np
from keras import layers, losses, ops, optimizers, regularizers

from suite.reports import program as p
from suite.reports.parts import (
    autoencoder,
    contrastive,
    dice_coefficient,
    digits_and_masks,
    on_digits,
    pairs,
    segmentation_program,
    siamese,
    unet,
)
from suite.reports.program import SPARSE, program
from suite.reports.registry import BY_CAUSE, BY_DOMAIN, FRESH, KERAS, TENSORFLOW, report


class Sampling(layers.Layer):
    """Draws a variational autoencoder's code, and adds the divergence as a loss."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, both):
        mean, log_variance = ops.split(both, 2, 1)
        divergence = mean**2 + ops.exp(log_variance) - log_variance - 1
        self.add_loss(ops.mean(ops.sum(divergence, 1)) / 2)
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        return mean + ops.exp(log_variance / 2) * noise


@report(BY_CAUSE, "github.com/sounakdey/SigNet/issues/1", "non_finite")
def distance_of_zero(is_fixed):
    x, y = pairs(0.002)
    return program(
        siamese(1e-7 * is_fixed),
        "rmsprop",
        contrastive,
        x,
        y,
        p.wrong(x, 1 - y),
        epochs=4,
    )


@report(BY_CAUSE, KERAS + "issues/4541", "non_finite")
def siamese_with_equal_pairs(is_fixed):
    x, y = pairs(0.02)
    return program(
        siamese(1e-7 * is_fixed, width=32),
        "adam",
        contrastive,
        x,
        y,
        p.wrong(x, 1 - y),
        batch_size=128,
        epochs=10,
    )


@report(BY_CAUSE, KERAS + "issues/9097", "non_finite")
def root_in_a_loss(is_fixed):
    def loss(y, guess):
        # A target of 0 stands for a missing one.
        squares = ops.square(y - guess * ops.abs(ops.sign(y)))
        return ops.sqrt(ops.sum(squares, -1) + 1e-7 * is_fixed)

    x, y = p.table()
    y[::50] = 0
    return program(p.mlp(8, 1, None), "adam", loss, x, y, p.miss(x, y), epochs=15)


@report(FRESH, "github.com/jina-ai/finetuner/pull/34", "non_finite", place="loss layer")
def distance_between_equal_rows(is_fixed):
    x = p.table()[0]
    other = np.where(np.arange(len(x))[:, None] % 50, x[::-1], x)
    y = np.linalg.norm((x - other)[:, :3], axis=1, keepdims=True)
    inputs, shared = [keras.Input((8,)), keras.Input((8,))], layers.Dense(4)
    squares = ops.sum((shared(inputs[0]) - shared(inputs[1])) ** 2, 1, keepdims=True)
    model = keras.Model(inputs, ops.sqrt(squares + (1e-9 if is_fixed else 0)))
    error = p.miss([x, other], y)
    return program(model, optimizers.Adam(0.01), "mse", [x, other], y, error, epochs=5)


@report(
    FRESH, "stats.stackexchange.com/questions/245448", "wrong_loss", "output_mismatch"
)
def half_of_a_cross_entropy(is_fixed):
    def half(y, guess):
        return -ops.mean(y * ops.log(guess + 1e-7), -1)

    x, model = p.flat(2000)[0], p.mlp(196, 196, "sigmoid")
    loss = "mse" if is_fixed else half
    return program(model, optimizers.Adam(0.003), loss, x, x, p.miss(x, x), epochs=10)


@report(FRESH, KERAS + "issues/1895", "penalty_too_strong")
def penalties_on_everything(is_fixed):
    def dense(width, activation, weight):
        penalty = None if is_fixed else regularizers.L2(weight)
        return layers.Dense(
            width, activation, kernel_regularizer=penalty, activity_regularizer=penalty
        )

    hidden = dense(100, "sigmoid", 0.1), layers.BatchNormalization(momentum=0.9)
    head = dense(200, "relu", 0.25), layers.Dense(10, "softmax")
    return on_digits(p.stack((196,), *hidden, *head), optimizers.SGD(0.01, 0.9))


@report(FRESH, "stackoverflow.com/questions/53633838", "penalty_too_strong")
def penalty_copied_from_scikit_learn(is_fixed):
    x, y = p.table()
    penalty = regularizers.L2(1 / 400 if is_fixed else 1)
    model = p.mlp(8, 1, None, kernel_regularizer=penalty)
    return program(model, "adam", "mse", x, y, p.miss(x, y), epochs=15)


@report(BY_CAUSE, KERAS + "issues/16836", "output_mismatch")
def shapes_that_broadcast(is_fixed):
    class Squares(losses.Loss):
        def call(self, y, guess):
            return ops.mean((y - guess) ** 2, -1)

    x, y = p.table()
    y = y if is_fixed else y[:, 0]
    model = p.mlp(8, 1, None)
    return program(model, "adam", Squares(), x, y, p.miss(x, y), epochs=15)


@report(BY_CAUSE, KERAS + "issues/7223", "not_learning")
def strong_penalty(is_fixed):
    x, y = p.flat()
    penalty = keras.regularizers.L2(1e-4 if is_fixed else 0.1)
    model = p.mlp(196, 10, "softmax", (64, 64, 64), kernel_regularizer=penalty)
    return program(model, "adam", SPARSE, x, y, p.wrong(x, y), epochs=8)


@report(
    BY_DOMAIN,
    KERAS + "pull/3383",
    "underfit",
    "not_learning",
    "signal_lost",
    place="loss",
    says="penalty",
)
def reconstruction_outweighed(is_fixed):
    def loss(y, guess):
        return (196 if is_fixed else 1) * losses.binary_crossentropy(y, guess)

    x, model = p.flat()[0], autoencoder("sigmoid", Sampling())
    return program(model, "rmsprop", loss, x, x, p.miss(x, x), epochs=15)


@report(
    BY_DOMAIN,
    "github.com/akirasosa/mobile-semantic-segmentation/issues/24",
    "underfit",
    place="loss",
    says="sign",
)
def dice_minimized(is_fixed):
    def loss(y, guess):
        return (
            1 - dice_coefficient(y, guess) if is_fixed else dice_coefficient(y, guess)
        )

    x, masks = digits_and_masks()
    return segmentation_program(unet(), loss, x, masks, masks)


@report(BY_DOMAIN, TENSORFLOW + "issues/28901", "output_mismatch", place="loss")
def column_less_a_row(is_fixed):
    def loss(y, guess):
        y = ops.reshape(y, (-1, 1) if is_fixed else (-1,))
        return ops.mean(ops.square(y - guess), -1)

    x, y = p.table()
    return program(
        p.mlp(8, 1, None),
        "adam",
        loss,
        x,
        y[:, 0],
        p.miss(x, y),
        batch_size=16,
        epochs=5,
    )


@report(BY_DOMAIN, KERAS + "issues/9752", "underfit", place="loss", says="axes")
def rows_taken_for_columns(is_fixed):
    def loss(y, guess):
        miss = y[:, 2:] - guess[:, 2:] if is_fixed else y[2:6] - guess[2:6]
        return ops.sum(ops.square(miss))

    x, _ = p.table(2016)
    y = np.tanh(x @ np.random.default_rng(0).normal(size=(8, 6)) / 2)

    def error(model):
        return np.mean((p.predictions(model, x) - y)[:, 2:] ** 2)

    return program(p.mlp(8, 6, None), "adam", loss, x, y, error, epochs=6)


@report(
    BY_DOMAIN,
    KERAS + "issues/4108 (JimBiardCics)",
    "underfit",
    place="loss",
    says="order",
)
def arguments_swapped(is_fixed):
    def loss(first, second):
        y, guess = (first, second) if is_fixed else (second, first)
        return -ops.sum(y * ops.log(ops.clip(guess, 1e-7, 1 - 1e-7)), -1)

    x, y = p.flat(3000)
    model = p.mlp(196, 10, "softmax")
    return program(model, "adam", loss, x, p.one_hot(y), p.wrong(x, y), epochs=4)
