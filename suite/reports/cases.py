"""One small program for each common fault, broken and cured."""

import itertools

import keras
import numpy as np
from keras import layers, losses, ops, optimizers

from suite import data
from suite.reports import program as p
from suite.reports.parts import pretrained_encoder, texts, unet
from suite.reports.program import BINARY, ONE_HOT, SPARSE, program


def padded_behind(is_cured):
    x, y = texts()
    model = p.stack(
        (150,),
        layers.Embedding(200, 16, mask_zero=is_cured),
        layers.LSTM(16, name="reader"),
        layers.Dense(1, "sigmoid"),
    )
    return program(model, "adam", BINARY, x, y, p.wrong(x, y), epochs=3)


def first_batch_for_ever(is_cured):
    x, y = p.flat(5000)
    starts = itertools.cycle(range(0, 4000, 100) if is_cured else [0])
    return program(
        p.mlp(196, 10, "softmax"),
        "rmsprop",
        SPARSE,
        ((x[i : i + 100], y[i : i + 100]) for i in starts),
        error=p.wrong(x[4000:], y[4000:]),
        validation_data=(x[4000:], y[4000:]),
        steps_per_epoch=40,
        epochs=10,
    )


def masks_divided_twice(is_cured):
    x, _ = p.images(1000)
    masks = 1.0 * (x > 0.3)
    given = masks if is_cured else 1.0 * (masks / 255 > 0.5)
    batches = p.batches(x, given, 16)
    error = p.overlap_missed(x, masks)
    return program(
        unet(), "adam", BINARY, batches, None, error, steps_per_epoch=60, epochs=5
    )


def mispaired_masks(is_cured):
    x, _ = p.images(1000)
    masks = 1.0 * (x > 0.3)
    given = masks if is_cured else masks[::-1]
    error = p.overlap_missed(x, masks)
    return program(unet(), "adam", BINARY, x, given, error, batch_size=16, epochs=5)


def rate_scheduled_to_zero(is_cured):
    x, y = p.images(2000)
    scheduler = keras.callbacks.LearningRateScheduler(
        lambda epoch, rate: rate * (is_cured or epoch < 1)
    )
    model, error = p.cnn(10, "softmax"), p.wrong(x, y)
    return program(model, "adam", SPARSE, x, y, error, epochs=8, callbacks=[scheduler])


def split_after_reshuffling(is_cured):
    import tensorflow as tf

    x, y = p.flat(3000)
    rows = tf.data.Dataset.from_tensor_slices((x[:1500], y[:1500]))
    rows = rows.shuffle(1500, seed=0, reshuffle_each_iteration=not is_cured)
    return program(
        p.mlp(196, 10, "softmax", (128,)),
        "adam",
        SPARSE,
        rows.skip(300).batch(32),
        error=p.flattery(x[1500:], y[1500:]),
        validation_data=rows.take(300).batch(32),
        epochs=15,
    )


def accuracy_of_prices(is_cured):
    x, y = p.table(500)
    y, model = 22 + 9 * y, p.mlp(8, 1, None, (64, 64))
    metrics = ["mae" if is_cured else "accuracy"]
    return program(model, "adam", "mse", x, y, p.miss(x, y), metrics=metrics, epochs=40)


def rare_classes(is_cured, strength=0.11):
    random = np.random.default_rng(0)
    y = random.choice(5, 4000, p=[0.47, 0.35, 0.06, 0.06, 0.06])
    x = random.normal(size=(4000, 12)) + strength * random.normal(size=(5, 12))[y]
    weights = dict(enumerate(len(y) / 5 / np.bincount(y))) if is_cured else None
    model, error = p.mlp(12, 5, "softmax", (16,)), p.recall_missed(x, y)
    return program(
        model, "rmsprop", SPARSE, x, y, error, class_weight=weights, epochs=6
    )


def fine_tuned(rate):
    """A stand-in for a downloaded transformer. Its weights are ten times as large."""
    x, y = p.flat(3200)
    x = x.reshape(-1, 14, 14)
    model = p.stack((14, 14), pretrained_encoder(x, y), layers.Dense(4, "softmax"))
    x, y = x[:1600], y[:1600] % 4
    return program(
        model, optimizers.Adam(rate), SPARSE, x, y, p.wrong(x, y), batch_size=16
    )


def loss_upside_down(is_cured):
    def loss(y, guess):
        right = ops.sum(y * guess, -1)
        return -ops.log(right) if is_cured else right

    x, y = p.flat(2000)
    model = p.mlp(196, 10, "softmax")
    return program(model, "adam", loss, x, p.one_hot(y), p.wrong(x, y), epochs=4)


def brightness_for_bytes(is_cured):
    x, y = p.images(2000)
    brighter = layers.RandomBrightness(0.2, (0, 1) if is_cured else (0, 255))
    model = p.cnn(10, "softmax", [brighter])
    return program(model, "adam", SPARSE, x, y, p.wrong(x, y), epochs=5)


def classes_renumbered_for_validation(is_cured):
    x, y = p.flat(3000)
    held_out = x[2500:], y[2500:] if is_cured else (y[2500:] + 1) % 10
    return program(
        p.mlp(196, 10, "softmax"),
        "adam",
        SPARSE,
        x[:2500],
        y[:2500],
        p.last_validation_loss,
        validation_data=held_out,
        epochs=5,
    )


def parted_and_learnt_by_heart(is_cured):
    x, y = p.flat(600)
    y = y if is_cured else y[::-1]
    model = p.mlp(196, 10, "softmax", (256,))
    error = p.last_validation_loss
    return program(model, "adam", SPARSE, x, y, error, validation_split=0.2, epochs=25)


def labels_for_frozen_noise(is_cured):
    x, y = data.table(8)
    x, y = x[:2000], 3 * x[:2000, :1] + 0.1 * y[:2000]
    base = p.mlp(8, 2, "tanh", (4,))
    base.trainable = is_cured
    model = p.stack((8,), base, layers.Dense(1))
    return program(model, optimizers.Adam(0.01), "mse", x, y, p.miss(x, y), epochs=8)


def raw_pixels(is_cured):
    x, y = p.flat(5000)
    model = p.mlp(196, 10, "softmax", (256, 256), dropout=0.2)
    if is_cured:
        model = p.stack((196,), layers.Rescaling(1 / 255), model)
    error = p.wrong(255 * x, y)
    return program(
        model,
        "rmsprop",
        ONE_HOT,
        255 * x,
        p.one_hot(y),
        error,
        batch_size=128,
        epochs=17,
    )


def sorted_classes(is_cured):
    x, y = p.flat(5000)
    rows = np.concatenate([np.flatnonzero(y == each)[:400] for each in range(5)])
    rows = np.random.permutation(rows) if is_cured else rows
    error = p.wrong(x[rows[1600:]], y[rows[1600:]])
    model = p.mlp(196, 5, "softmax")
    return program(
        model, "adam", SPARSE, x[rows], y[rows], error, validation_split=0.2, epochs=6
    )


def logits(is_cured):
    (x, y), loss = p.flat(), losses.SparseCategoricalCrossentropy(from_logits=is_cured)
    return program(p.mlp(196, 10, None), "adam", loss, x, y, p.wrong(x, y), epochs=3)


def softmax_over_one(is_cured):
    (x, y), model = p.flat(), p.mlp(196, 1, "sigmoid" if is_cured else "softmax")
    return program(model, "adam", BINARY, x, y % 2, p.wrong(x, y % 2), epochs=3)


def integer_array(is_cured):
    x, y = p.two_classes(*p.images(5000))
    pixels = (254 * x).astype("uint8")
    x = pixels.astype("float32") / 255 if is_cured else pixels // 255
    return program(p.cnn(1, "sigmoid"), "adam", BINARY, x, y, p.wrong(x, y), epochs=5)


def squares(is_cured):
    y = np.arange(100.0)[:, None] ** 2
    x, y = p.standardized(y**0.5), (y - y.mean(0)) / y.std(0) if is_cured else y
    model = p.mlp(1, 1, None, (1,), None)
    return program(model, "sgd", "mse", x, y, p.miss(x, y), epochs=40)


def noisy_labels(is_cured):
    (x, y), random = p.flat(1000), np.random.default_rng(0)
    y = np.where(random.random(1000) < 0.2, random.integers(10, size=1000), y)
    stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    return program(
        p.mlp(196, 10, "softmax", (128, 128)),
        "adam",
        SPARSE,
        x,
        y,
        lambda model: model.evaluate(x[800:], y[800:], verbose=0),
        epochs=50,
        validation_split=0.2,
        callbacks=[stop] * is_cured,
    )


def sigmoid_on_a_regression(is_cured):
    x, y = p.table(440, 10)
    y, model = (
        (150 + 75 * y).clip(25, 346),
        p.mlp(10, 1, None if is_cured else "sigmoid"),
    )
    return program(
        model, "adam", "mse", x, y, p.miss(x, y), epochs=120 if is_cured else 3
    )


def one_unit_under_a_categorical_loss(is_cured):
    x, y = p.two_classes(*p.flat(5000))
    loss, model = BINARY if is_cured else ONE_HOT, p.mlp(196, 1, "sigmoid")
    return program(model, "adam", loss, x, y[:, None], p.wrong(x, y), epochs=4)


def stale_statistics(is_cured):
    x, y = p.flat()
    norm = layers.BatchNormalization(momentum=0.8 if is_cured else 0.99)
    model = p.stack(
        (196,), layers.Dense(64), norm, layers.ReLU(), layers.Dense(10, "softmax")
    )
    return program(
        model,
        "adam",
        SPARSE,
        3 * x + 4,
        y,
        p.wrong(3 * x + 4, y),
        batch_size=500,
        epochs=10,
    )


def short(is_cured):
    (x, y), epochs = p.flat(320), 25 if is_cured else 5
    return program(
        p.mlp(196, 10, "softmax"), "adam", SPARSE, x, y, p.wrong(x, y), epochs=epochs
    )
