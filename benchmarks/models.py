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


def wide_cnn(optimizer: keras.Optimizer, steps: int):
    """Its step is heavy beside its 110,000 parameters."""
    layers, shape = keras.layers, (32, 32, 3)
    stack = [layers.Conv2D(64, 3, stride, activation="relu") for stride in (1, 1, 2, 1)]
    last = [layers.GlobalAveragePooling2D(), layers.Dense(2)]
    model = keras.Sequential([keras.Input(shape), *stack, *last])
    x = np.random.default_rng(0).random((32 * steps, *shape), "float32")
    return _as_classifier(model, optimizer), (x, _labels(x)), 32


def lstm(optimizer: keras.Optimizer, steps: int):
    return _text_model(_VOCABULARY, keras.layers.LSTM(_WIDTH), optimizer, steps)


def large_embedding(optimizer: keras.Optimizer, steps: int):
    """It has 6.4M parameters, of which a batch uses under one in a hundred."""
    pooling = keras.layers.GlobalAveragePooling1D()
    return _text_model(100_000, pooling, optimizer, steps)


def _text_model(words: int, layer: keras.Layer, optimizer: keras.Optimizer, steps: int):
    stack = [keras.layers.Embedding(words, _WIDTH), layer, keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((_LENGTH,), dtype="int32"), *stack])
    random = np.random.default_rng(0)
    ids = random.integers(words, size=(16 * steps, _LENGTH), dtype="int32")
    return _as_classifier(model, optimizer), (ids, _labels(ids)), 16


def _as_classifier(model: keras.Model, optimizer: keras.Optimizer) -> keras.Model:
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True))
    return model


def _labels(x: np.ndarray) -> np.ndarray:
    return np.random.default_rng(1).integers(2, size=len(x))


def small_variables(optimizer: keras.Optimizer, steps: int):
    """It has 200 variables, of at most 1,024 coordinates."""
    return _mlp(99, optimizer, steps)


def tiny_mlp(optimizer: keras.Optimizer, steps: int):
    return _mlp(1, optimizer, steps)


def _mlp(depth: int, optimizer: keras.Optimizer, steps: int):
    hidden = [keras.layers.Dense(32, "selu") for _ in range(depth)]
    model = keras.Sequential([keras.Input((8,)), *hidden, keras.layers.Dense(1)])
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


def language_model(optimizer: keras.Optimizer, steps: int):
    """One batch's logits take 100 MB."""
    layers, words = keras.layers, 50_000
    stack = [layers.Embedding(words, 32), layers.Dense(32, "relu"), layers.Dense(words)]
    model = keras.Sequential([keras.Input((_LENGTH,), dtype="int32"), *stack])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True))
    shape = 16 * steps, _LENGTH + 1
    ids = np.random.default_rng(0).integers(words, size=shape, dtype="int32")
    return model, (ids[:, :-1], ids[:, 1:]), 16


def long_inputs(optimizer: keras.Optimizer, steps: int):
    """Twenty seconds of audio, with labels that it cannot learn: the run is probed."""
    layers, shape = keras.layers, (320_000, 1)
    stack = [layers.Conv1D(4, 9, 8), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    model = keras.Sequential([keras.Input(shape), *stack])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True))
    random = np.random.default_rng(0)
    x = random.standard_normal((steps, *shape), "float32")
    return model, (x, random.integers(2, size=steps)), 1


def large_model(optimizer: keras.Optimizer, steps: int):
    """It has 101M parameters."""
    stack = [keras.layers.Dense(4096, "relu") for _ in range(6)]
    model = keras.Sequential([keras.Input((4096,)), *stack, keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    x = np.random.default_rng(0).standard_normal((2 * steps, 4096), "float32")
    return model, (x, x[:, :1]), 2


def segmentation(optimizer: keras.Optimizer, steps: int):
    layers, shape = keras.layers, (384, 384, 1)
    stack = [
        layers.Conv2D(4, 3, padding="same", activation="relu"),
        layers.Conv2D(1, 1),
    ]
    model = keras.Sequential([keras.Input(shape), *stack])
    model.compile(optimizer, keras.losses.BinaryCrossentropy(True))
    x = np.random.default_rng(0).random((4 * steps, *shape), "float32")
    return model, (x, (x > 0.7).astype("float32")), 4
