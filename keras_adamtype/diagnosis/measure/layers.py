"""Finds and classifies the layers of a model, without calling them."""

import math
import re
from typing import Any

import keras
from keras import layers

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.protocol import Tensor, Variable
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.model.arrays import is_dense

# Their inner layers run inside a loop, from which no tensor can be taken.
_LOOPS = layers.RNN, layers.Bidirectional, layers.Wrapper
_LARGEST_COPIED = 2**20  # values of a variable


def outside_loops(model: keras.Model) -> list[Any]:
    """Return a model's layers, except those inside a recurrent layer or a wrapper."""
    all_layers = keras_private.all_layers(model)
    loops = [layer for layer in all_layers if isinstance(layer, _LOOPS)]
    inner = {id(x) for loop in loops for x in keras_private.all_layers(loop)[1:]}
    return [layer for layer in all_layers if id(layer) not in inner]


def layers_with_weights(model: keras.Model) -> list[keras.Layer]:
    """Return the layers that have weights. A recurrent layer stands for its cell."""
    return [layer for layer in outside_loops(model) if weights_of(layer)]


def noise_layers(model: keras.Model) -> list[Any]:
    """Return the layers that drop, disturb or augment their inputs in training."""
    return [
        layer
        for layer in keras_private.all_layers(model)
        if re.search("Dropout|^Random|^GaussianNoise", type(layer).__name__)
        and model_private.takes_training(layer)
        and getattr(layer, "rate", True)
    ]


def weights_of(layer: keras.Layer) -> list[Variable]:
    """Return a layer's own weights, frozen or not, without its running statistics."""
    parts = keras_private.all_layers(layer) if isinstance(layer, _LOOPS) else [layer]
    return [v for part in parts for v in keras_private.own_weights(part)]


def role_of(layer: keras.Layer) -> str:
    """Return the kind of a layer, as one of the words of `LayerScore.role`."""
    name = type(layer).__name__
    roles = {
        "recurrent": isinstance(layer, layers.RNN | layers.Bidirectional),
        "embedding": isinstance(layer, layers.Embedding),
        "pooling": "Pool" in name,
        "normalization": "Normalization" in name,
        "dropout": "Dropout" in name,
        "random": name.startswith(("Random", "GaussianNoise")),
        "weighted": bool(layer.quantization_mode)
        or any(map(keras_private.own_weights, keras_private.all_layers(layer))),
    }
    return next((role for role, applies in roles.items() if applies), "other")


def activation_of(layer: keras.Layer) -> str:
    """Return the name of a layer's activation function, or "" if it has none."""
    if isinstance(layer, layers.ReLU | layers.Softmax):
        return type(layer).__name__.lower()
    return str(getattr(getattr(layer, "activation", None), "__name__", ""))


def is_small(variable: Variable) -> bool:
    """Whether a forward pass can afford a second value for this variable."""
    return math.prod(variable.shape) <= _LARGEST_COPIED


def is_dense_float(x: Tensor) -> bool:
    """Whether `x` is a dense tensor of floats, with a batch axis and a feature axis."""
    is_float = "float" in keras.backend.standardize_dtype(x.dtype)
    return is_float and len(x.shape) > 1 and is_dense(x)
