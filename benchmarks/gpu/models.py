"""The networks whose steps are counted, each with one batch."""

import keras
import numpy as np
from keras import layers

from benchmarks import models
from keras_adamtype.selftest import reference

RULES = [*reference.ALL_RULES, "SOAP"]
KERNEL = 2048, 2048


def residual(optimizer, blocks=8, width=256):
    """It has six variables in each block."""
    x = inputs = keras.Input((width,))
    for _ in range(blocks):
        wide = layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(wide)
    return _with_a_batch(keras.Model(inputs, x), optimizer)


def dense(optimizer, depth=100, width=64):
    stack = [layers.Dense(width, "relu") for _ in range(depth)]
    return _with_a_batch(keras.Sequential([keras.Input((width,)), *stack]), optimizer)


def kernel(optimizer):
    stack = [keras.Input(KERNEL[:1]), layers.Dense(KERNEL[1], use_bias=False)]
    return _with_a_batch(keras.Sequential(stack), optimizer)


def cnn(optimizer):
    return models.cnn(optimizer, 1)[:2]


def _with_a_batch(model, optimizer):
    model.compile(optimizer, "mse")
    shape = 2, 32, model.input_shape[1]
    return model, np.random.default_rng(0).standard_normal(shape, "float32")
