"""Layers and losses that keep state or draw random numbers, as users' own do.

Each one's result depends on its state, so one extra call changes the whole run.
`visible_state` returns whatever state is not among the model's variables.
"""

import random
import types

import keras
import numpy as np
from keras import layers, ops

from suite.generated.forms import BACKEND

_PER_CALL = 0.01


class _SameShape(layers.Layer):
    def compute_output_shape(self, input_shape):
        return input_shape


class VariableCounter(_SameShape):
    def build(self, input_shape):
        self.calls = self.add_weight((), "zeros", trainable=False, autocast=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return x + ops.cast(_PER_CALL * self.calls, x.dtype)


class PythonCounter(_SameShape):
    """Counts its calls in an attribute, a dict, a list or a plain object."""

    def __init__(self, place):
        super().__init__()
        self.place = place
        self.calls = 0
        self.counts = {"calls": 0}
        self.seen = []
        self.tally = types.SimpleNamespace(calls=0)

    def visible_state(self):
        return [self.calls, self.counts["calls"], len(self.seen), self.tally.calls]

    def call(self, x):
        if self.place == "attribute":
            self.calls += 1
        elif self.place == "dict":
            self.counts["calls"] += 1
        elif self.place == "list":
            self.seen.append(len(self.seen))
        else:
            self.tally.calls += 1
        return x + _PER_CALL * sum(self.visible_state())


class Noise(_SameShape):
    """Adds a number from one of the random streams."""

    def __init__(self, stream):
        super().__init__()
        self.stream = stream
        self.generator = np.random.default_rng(0)

    def call(self, x):
        if self.stream == "generator":
            noise = self.generator.random()
        else:
            noise = GLOBAL_STREAMS[self.stream]()
        return x + 0.1 * ops.cast(noise, x.dtype)


def _draw_from_the_backend():
    if BACKEND == "torch":
        import torch

        return torch.rand(())
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.random.uniform(())
    return 0.0  # JAX has no global stream.


# The lambdas look each function up at the call, as a user's code does.
GLOBAL_STREAMS = {
    "python": lambda: random.random(),
    "numpy": lambda: np.random.random(),
    "keras": lambda: keras.random.uniform(()),
    "backend": _draw_from_the_backend,
}


class Padding(layers.Layer):
    """Pads ragged rows of tokens with zeros."""

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape, x.dtype)

    def call(self, x):
        return x.to_tensor() if hasattr(x, "to_tensor") else x


def torch_module():
    import torch

    raw = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.1))
    return layers.TorchModuleWrapper(raw)


class StatefulLoss(keras.losses.Loss):
    """Scales another loss by a count in a variable or a list, or by a random number."""

    def __init__(self, function, kind):
        super().__init__(name="stateful")
        self.function, self.kind = function, kind
        self.seen = []
        if kind == "variable_loss":
            self.calls = keras.Variable(0.0, dtype="float32", trainable=False)

    def visible_state(self):
        return self.calls if self.kind == "variable_loss" else len(self.seen)

    def call(self, y_true, y_pred):
        if self.kind == "variable_loss":
            self.calls.assign_add(1.0)
            scale = 1 + _PER_CALL * self.calls
        elif self.kind == "counting_loss":
            self.seen.append(len(self.seen))
            scale = 1 + _PER_CALL * len(self.seen)
        else:
            scale = 1 + 0.1 * np.random.random()
        return scale * self.function(y_true, y_pred)
