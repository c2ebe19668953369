"""The models that `fit` is timed on."""

import sys
from pathlib import Path

import keras
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import mnist

_VOCABULARY, _LENGTH, _WIDTH = 2000, 32, 64


def cnn(optimizer: keras.Optimizer, steps: int):
    """Return the MNIST example's model, `steps` batches of data, and their size."""
    (x, y), _ = mnist.mnist_data.read(mnist.mnist_data.SAMPLE)
    rows = np.arange(steps * mnist.BATCH_SIZE) % len(x)
    return mnist.build_model(optimizer), (x[rows], y[rows]), mnist.BATCH_SIZE


def tiny_mlp(optimizer: keras.Optimizer, steps: int):
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((8,)), *layers])
    model.compile(optimizer, "mse")
    x = np.random.default_rng(0).normal(size=(32 * steps, 8)).astype("float32")
    return model, (x, x[:, :1] * x[:, 1:2]), 32


def transformer(optimizer: keras.Optimizer, steps: int):
    layers, tokens = keras.layers, keras.Input((_LENGTH,), dtype="int32")
    x = layers.Embedding(_VOCABULARY, _WIDTH)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        wide = layers.Dense(4 * _WIDTH, activation="relu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(_WIDTH)(wide))
    model = keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True))
    random, samples = np.random.default_rng(0), 16 * steps
    ids = random.integers(_VOCABULARY, size=(samples, _LENGTH), dtype="int32")
    return model, (ids, random.integers(2, size=samples)), 16
