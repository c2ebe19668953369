"""Kinds of model whose state or step is unusual. Each maps rows of 3 to rows of 2."""

import keras
import numpy as np
from keras import layers

from suite.generated.forms import BATCH
from suite.generated.own_step import OwnTrainStep
from tests import helpers as h


def _stack(*middle, batch_size=None):
    first = keras.Input((3,), batch_size)
    return keras.Sequential([first, layers.Dense(4), *middle, layers.Dense(2)])


def _stateful():
    lstm = layers.LSTM(3, stateful=True, dropout=0.2)
    return _stack(layers.Reshape((2, 2)), lstm, batch_size=BATCH)


def _wrapped():
    import torch

    raw = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.1))
    return _stack(layers.TorchModuleWrapper(raw))


def _lora(mode=None):
    model = _stack(layers.Dense(4), layers.BatchNormalization())
    if mode:
        model.layers[1].quantize(mode)
    model.layers[0].trainable = False
    model.layers[1].enable_lora(2)
    return model


class OwnStep(OwnTrainStep, keras.Model):
    """As in Keras' guides: `x, y = data`, and metrics of its own."""

    def __init__(self, logged=("n_loss", "i_loss")):
        super().__init__()
        self.net = _stack(layers.Dropout(0.1, seed=1))
        self.trackers = [keras.metrics.Mean(name=name) for name in logged]
        self(np.zeros((1, 3), "float32"))

    @property
    def metrics(self):
        return self.trackers

    def call(self, x, training=False):
        return self.net(x, training=training)

    def error(self, y, guess):
        return keras.ops.mean((y - guess) ** 2)

    def log(self, loss):
        """The k-th metric is k times the loss."""
        for k, each in enumerate(self.trackers, 1):
            each.update_state(k * loss)
        return {m.name: m.result() for m in self.trackers} or {"raw_loss": loss}

    def test_step(self, *arguments):
        logs = {"zero": keras.ops.zeros(())}
        return (logs, arguments[0]) if h.BACKEND == "jax" else logs


KINDS = {
    "normalized": lambda: _stack(layers.BatchNormalization(), layers.Dropout(0.1)),
    "stateful": _stateful,
    "own step": OwnStep,
    "LoRA": _lora,
    "LoRA on int8": lambda: _lora("int8"),
    **({"wrapped": _wrapped} if h.BACKEND == "torch" else {}),
}


def compiled(kind, optimizer):
    keras.utils.set_random_seed(0)
    model = KINDS[kind]()
    model.compile(optimizer, None if kind == "own step" else "mse")
    return model


def state_of(model):
    """Listed by other means than the package's."""
    found = [*model.variables, *model.optimizer.variables]
    for layer in model.layers:
        found += getattr(layer, "states", None) or []
        found += layer.module.buffers() if hasattr(layer, "module") else []
    return h.flat([v for v in found if "term_sums" not in getattr(v, "path", "")])
