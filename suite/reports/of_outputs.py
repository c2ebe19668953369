"""Reports whose cause was an output layer unsuited to the loss or the targets."""

import keras
import numpy as np
from keras import layers, losses, ops, optimizers

from suite import data
from suite.reports import program as p
from suite.reports.parts import (
    autoencoder,
    dice_coefficient,
    digits_and_masks,
    lstm_classifier,
    on_digits,
    segmentation_program,
    topic_texts,
    unet_ending_with,
)
from suite.reports.program import BINARY, ONE_HOT, SPARSE, program
from suite.reports.registry import BY_CAUSE, BY_DOMAIN, FRESH, KERAS, TENSORFLOW, report


@report(BY_CAUSE, "github.com/tensorflow/docs/pull/2102", "output_mismatch")
def logits_read_as_probabilities(is_fixed):
    x, y = p.flat()
    loss = losses.SparseCategoricalCrossentropy(from_logits=is_fixed)
    return program(p.mlp(196, 10, None), "adam", loss, x, y, p.wrong(x, y), epochs=8)


@report(BY_CAUSE, TENSORFLOW + "issues/14405", "output_mismatch")
def softmax_twice(is_fixed):
    def loss(y, logits):
        return -ops.sum(y * ops.log_softmax(logits), -1)

    x, y = p.images()
    model = p.cnn(10, None if is_fixed else "softmax")
    return program(
        model,
        keras.optimizers.SGD(0.05),
        loss,
        x,
        p.one_hot(y),
        p.wrong(x, y),
        epochs=6,
    )


@report(BY_CAUSE, "github.com/zzh8829/yolov3-tf2/issues/91", "output_mismatch")
def binary_logits_read_as_probabilities(is_fixed):
    x, y = p.images()
    y, loss = p.one_hot(y), losses.BinaryCrossentropy(from_logits=is_fixed)
    return program(
        p.cnn(10, None), "adam", loss, x, y, p.wrong(x, y.argmax(1)), epochs=6
    )


@report(BY_CAUSE, KERAS + "issues/1917", "output_mismatch")
def divergence_without_a_softmax(is_fixed):
    x, y = p.flat()
    model = p.mlp(196, 10, "softmax" if is_fixed else "sigmoid")
    return program(
        model,
        "adam",
        "kl_divergence",
        x,
        0.9 * p.one_hot(y) + 0.01,
        p.wrong(x, y),
        epochs=4,
    )


@report(BY_CAUSE, KERAS + "issues/108", "output_mismatch")
def regression_through_tanh(is_fixed):
    x, y = p.table()
    y = 5 + 2 * y
    model = p.mlp(8, 1, None if is_fixed else "tanh", activation="tanh")
    return program(model, "sgd", "mse", x, y, p.miss(x, y), epochs=30)


@report(BY_CAUSE, "github.com/keras-team/keras-hub/pull/1008", "output_mismatch")
def logits_under_a_loss_given_by_name(is_fixed):
    x, y = data.text(12)
    x, y = x[:4000], y[:4000, -1]
    model = p.stack(
        (12,),
        layers.Embedding(29, 16),
        layers.Flatten(),
        layers.Dense(64, "gelu"),
        layers.Dense(29),
    )
    loss = (
        losses.SparseCategoricalCrossentropy(from_logits=True) if is_fixed else SPARSE
    )
    return program(model, "adam", loss, x, y, p.wrong(x, y), epochs=8)


@report(BY_CAUSE, KERAS + "issues/741", "output_mismatch")
def several_labels_under_a_softmax(is_fixed):
    x, y = p.flat()
    y = np.stack([y % 2, y > 4, y % 3 == 0, y > 1], 1).astype("float32")
    model = p.mlp(196, 4, "sigmoid" if is_fixed else "softmax")
    return program(
        model, "adam", BINARY if is_fixed else ONE_HOT, x, y, p.wrong(x, y), epochs=6
    )


@report(BY_CAUSE, KERAS + "issues/500", "output_mismatch")
def softmax_over_one_unit(is_fixed):
    x, y = p.flat()
    model = p.mlp(196, 1, "sigmoid" if is_fixed else "softmax")
    return program(model, "adam", BINARY, x, y % 2, p.wrong(x, y % 2), epochs=4)


@report(BY_CAUSE, KERAS + "issues/1261", "output_mismatch")
def one_unit_for_six_classes(is_fixed):
    x, y = p.flat()
    x, y = x[y < 6], y[y < 6]
    model = p.mlp(196, 6 if is_fixed else 1, "softmax")
    return program(
        model,
        "rmsprop",
        ONE_HOT,
        x,
        p.one_hot(y, 6) if is_fixed else y[:, None],
        p.wrong(x, y),
        epochs=5,
    )


@report(BY_CAUSE, KERAS + "issues/2711 (qianzzzz)", "output_mismatch")
def softmax_on_a_binary_cnn(is_fixed):
    x, y = p.two_classes(*p.images(5000))
    model = p.cnn(1, "sigmoid" if is_fixed else "softmax")
    return program(model, "rmsprop", BINARY, x, y, p.wrong(x, y), epochs=8)


@report(
    BY_CAUSE,
    "github.com/ilivans/tf-rnn-attention/issues/10",
    "output_mismatch",
    "bad_labels",
)
def many_classes_under_a_binary_loss(is_fixed):
    x, _ = data.documents(2000)
    x, y = x[:4000], x[:4000, 0] % 5
    model = p.stack(
        (12,),
        layers.Embedding(2000, 8),
        layers.Flatten(),
        layers.Dense(5, "softmax") if is_fixed else layers.Dense(1, "sigmoid"),
    )
    return program(
        model, "adam", SPARSE if is_fixed else BINARY, x, y, p.wrong(x, y), epochs=6
    )


@report(
    BY_DOMAIN,
    "github.com/AliJalalifar/Character_Animation/issues/3",
    "output_mismatch",
    place="loss",
)
def relu_for_centred_data(is_fixed):
    random = np.random.default_rng(0)
    x = np.tanh(random.normal(size=(2000, 6)) @ random.normal(size=(6, 196)) / 3)
    model = autoencoder(None if is_fixed else "relu")
    return program(model, "adam", "mse", x, x, p.miss(x, x), epochs=8)


@report(
    BY_DOMAIN,
    "github.com/milesial/Pytorch-UNet/issues/271",
    "output_mismatch",
    place="loss",
)
def dice_without_a_sigmoid(is_fixed):
    x, masks = digits_and_masks()
    model = unet_ending_with(1, "sigmoid" if is_fixed else None)
    return segmentation_program(
        model, lambda y, guess: 1 - dice_coefficient(y, guess), x, masks, masks
    )


@report(BY_DOMAIN, KERAS + "issues/321", "output_mismatch", place="loss")
def saw_through_a_softmax(is_fixed):
    steps = (np.arange(3000)[:, None] + np.arange(6)) % 10 + 1.0
    steps = np.stack([steps, 11 - steps], -1)
    x, y = steps[:, :-1], steps[:, -1]
    model = p.stack(
        (5, 2), layers.LSTM(32), layers.Dense(2, None if is_fixed else "softmax")
    )
    return program(
        model, "rmsprop", "mse", x, y, p.miss(x, y), validation_split=0.05, epochs=8
    )


@report(
    BY_DOMAIN,
    "getcodesolution.com/python/why-are-neural-networks-not-learning",
    "output_mismatch",
    place="loss",
)
def one_unit_under_a_categorical_loss(is_fixed):
    x, y = p.table()
    y, loss = 1.0 * (y > 0), "mse" if is_fixed else ONE_HOT
    return program(p.mlp(8, 1, "sigmoid"), "adam", loss, x, y, p.wrong(x, y), epochs=6)


@report(
    BY_DOMAIN,
    "stats.stackexchange.com/revisions/2bda6552-783b-4fb7-ba2b-a03d2266e69b",
    "output_mismatch",
    place="loss",
)
def majority_through_a_softmax(is_fixed):
    x = np.random.default_rng(0).integers(2, size=(100, 3)) * 1.0
    y, model = (
        1 * (x.sum(1) > 1),
        p.mlp(3, 1, "sigmoid" if is_fixed else "softmax", (10,)),
    )
    return program(
        model, "rmsprop", BINARY, x, y, p.wrong(x, y), batch_size=19, epochs=150
    )


@report(
    BY_DOMAIN,
    "datascience.stackexchange.com/questions/38604",
    "output_mismatch",
    place="loss",
)
def digits_under_a_binary_loss(is_fixed):
    x, y = p.flat(3000)
    model = p.mlp(196, 10, "softmax") if is_fixed else p.mlp(196, 1, "sigmoid")
    loss = SPARSE if is_fixed else BINARY
    return program(
        model, "adam", loss, x, y, p.wrong(x, y), validation_split=0.33, epochs=5
    )


@report(BY_DOMAIN, TENSORFLOW + "issues/36998", "output_mismatch", place="loss")
def softmax_before_a_loss_of_logits(is_fixed):
    def loss(y, logits):
        return losses.categorical_crossentropy(y, ops.softmax(logits + 0))

    x, y = p.flat(3000)
    model = p.mlp(196, 10, None if is_fixed else "softmax")
    return program(model, "sgd", loss, x, p.one_hot(y), p.wrong(x, y), epochs=8)


@report(BY_DOMAIN, KERAS + "issues/2172", "output_mismatch", place="loss")
def three_labels_under_a_sigmoid(is_fixed):
    x, y = topic_texts(3)
    last = layers.Dense(3, "softmax") if is_fixed else layers.Dense(1, "sigmoid")
    model, loss = (
        lstm_classifier(layers.Dropout(0.5), last),
        SPARSE if is_fixed else BINARY,
    )
    return program(model, "adam", loss, x, y, p.wrong(x, y), epochs=3)


@report(FRESH, "geek-tips.imtqy.com/articles/557592", "output_mismatch")
def two_classes_from_one_softmax(is_fixed):
    x, y = p.two_classes(*p.flat())
    model = p.mlp(196, 1, "sigmoid" if is_fixed else "softmax")
    return program(model, "adam", BINARY, x, y, p.wrong(x, y), epochs=6)


@report(FRESH, "community.deeplearning.ai/t/436298", "output_mismatch", "bad_labels")
def three_outputs_for_many_classes(is_fixed):
    return on_digits(p.cnn(10 if is_fixed else 3, "softmax"), epochs=4)


@report(FRESH, "community.deeplearning.ai/t/324182", "output_mismatch")
def line_through_a_last_relu(is_fixed):
    x = np.arange(-1.0, 6)[:, None]
    model, y = p.mlp(1, 1, None if is_fixed else "relu", (16, 8)), 2 * x - 1
    return program(model, optimizers.Adam(0.01), "mse", x, y, p.miss(x, y), epochs=150)


@report(FRESH, "stackguides.com/questions/46620813", "output_mismatch")
def number_from_a_softmax(is_fixed):
    x, y = p.table()
    model = p.mlp(8, 1, None if is_fixed else "softmax")
    return program(model, "adam", "mse", x, y, p.miss(x, y), epochs=8)


@report(FRESH, "stackoverflow.com/questions/44601367", "output_mismatch")
def grades_from_a_sigmoid(is_fixed):
    x, y = p.table()
    y, model = np.digitize(y, (-0.4, 0.4)) + 1.0, p.mlp(8, 1, "sigmoid")
    model = p.mlp(8, 1, None) if is_fixed else model
    return program(model, "adam", "mse", x, y, p.miss(x, y), epochs=8)
