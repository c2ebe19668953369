"""Families whose validation loss, or first weights, can mislead the automatic rate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from keras import layers

from keras_adamtype import AdamW, AMSGrad
from suite import data
from suite.rates.demanding import MSE, plain
from suite.rates.everyday import bits

TRAINED, VALIDATED, TESTED = 1600, 2000, 2000
WORDS, WIDTH = 2000, 16


@dataclass(frozen=True)
class MisleadingFamily:
    """`split` takes a seed, and returns the training, validation and test data."""

    build: Callable
    split: Callable
    loss: Callable = MSE
    epochs: int = 30
    rule: type = AMSGrad


def _cut(x, y, trained=TRAINED):
    ends = np.cumsum([trained, VALIDATED, TESTED])
    return [*zip(np.split(x, ends), np.split(y, ends), strict=True)][:3]


def _table(seed, noise=0.2, trained=TRAINED):
    return _cut(*data.table(8, noise, 40 + seed), trained)


def weights_that_sum_to_one(seed):
    (x, y), validation, test = _table(seed)
    weights = np.random.default_rng(seed).uniform(0.5, 1.5, len(x))
    return (x, y, weights / weights.sum()), validation, test


def weights_by_class(seed):
    """The weights of `class_weight={k: 1 / count}`."""
    x, y = data.table(8, 0.2, 40 + seed)
    (x, labels), validation, test = _cut(x, (y > 0.2) * 1.0)
    classes = labels[:, 0].astype(int)
    return (x, labels, 1 / np.bincount(classes)[classes]), validation, test


def one_odd_target(seed):
    train, (x, y), test = _table(seed)
    y[0] = -999
    return train, (x, y), test


def series_with_a_trend(seed):
    """Validation takes the series' end. The test repeats its start with new inputs."""
    x, y = data.table(8, 0.2, 40 + seed)
    time = np.r_[np.arange(2000), np.arange(TRAINED)][:, None] / 2000
    x, y = np.hstack([x[: len(time)], time]), y[: len(time)] + 0.1 * np.exp(4.5 * time)
    return [*zip(*(np.split(a, [TRAINED, 2000]) for a in (x, y)), strict=True)]


def drifting_targets(seed):
    train, (x, y), test = _table(seed)
    return train, (x, y + 1 + 0.5 * x[:, :1]), test


def _word_vectors():
    return 0.3 * np.random.default_rng(0).normal(size=(WORDS, WIDTH))


def unseen_words(seed):
    """The test's sentences use words that the training data lacks."""
    random = np.random.default_rng(seed)
    x = random.integers(WORDS // 2, size=(TRAINED + VALIDATED + TESTED, 6))
    x[-TESTED:] += WORDS // 2
    score = _word_vectors()[x].mean(1) @ random.normal(size=(WIDTH, 1))
    return _cut(
        x, (score / score.std() + 0.4 * random.normal(size=score.shape) > 0) * 1.0
    )


def on_loaded_vectors(x, middle):
    embedding = layers.Embedding(WORDS, WIDTH)
    x = layers.GlobalAveragePooling1D()(embedding(x))
    embedding.set_weights([_word_vectors()])
    return layers.Dense(1)(layers.Dense(32, "relu")(x))


def _base_kernels():
    random = np.random.default_rng(0)
    shapes = (16, 64), (64, 64), (64, 1)
    return [random.normal(size=shape) * 1.3 / shape[0] ** 0.5 for shape in shapes]


def near_the_base_model(seed):
    """Noisy targets from the base model, with a change of rank 1 to its first layer."""
    random, (first, second, last) = np.random.default_rng(seed), _base_kernels()
    x = random.normal(size=(320 + VALIDATED + TESTED, 16))
    first = first + 0.1 * np.outer(random.normal(size=16), random.normal(size=64))
    y = np.tanh(np.tanh(x @ first) @ second) @ last
    return _cut(x, y + 0.4 * random.normal(size=y.shape), 320)


def with_lora(x, middle):
    for kernel in _base_kernels():
        width = kernel.shape[1]
        layer = layers.Dense(width, "tanh" if width > 1 else None, use_bias=False)
        layer.build(x.shape)
        layer.set_weights([kernel])
        layer.enable_lora(4)
        x = layer(x)
    return x


def noisy_rows(seed):
    return _table(seed, noise=0.65, trained=1056)


_MLP = plain(1, 64, 64)
FAMILIES = {
    "sample_weights": MisleadingFamily(_MLP, weights_that_sum_to_one),
    "class_weights": MisleadingFamily(_MLP, weights_by_class, bits),
    "odd_target": MisleadingFamily(_MLP, one_odd_target),
    "trend": MisleadingFamily(_MLP, series_with_a_trend),
    "drift": MisleadingFamily(_MLP, drifting_targets),
    "loaded_vectors": MisleadingFamily(on_loaded_vectors, unseen_words, bits),
    "lora": MisleadingFamily(with_lora, near_the_base_model),
    "noisy_adamw": MisleadingFamily(_MLP, noisy_rows, rule=AdamW),
}
