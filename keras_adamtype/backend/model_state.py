"""Finds the variables that a forward pass of a model may change."""

from collections.abc import Iterable
from typing import Any

import keras

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Variable


def variables_changed_by_forward_pass(model: Any) -> list[Variable]:
    """Return what a forward pass may change: statistics, seeds, recurrent states."""
    layers = keras_private.all_layers(model)
    weights = {id(v) for layer in layers for v in optimized_weights(layer)}
    others = [v for v in model.variables if id(v) not in weights and not v.trainable]
    recurrent = [
        x.states for x in layers if isinstance(x, keras.layers.RNN) and x.states
    ]
    return distinct(
        [*others, *keras.tree.flatten(recurrent), *ops.foreign_state(model)]
    )


def optimized_weights(layer: Any) -> list[Variable]:
    """Return the layer's weights that only an optimizer changes, frozen or not."""
    if is_frozen_base(layer) or isinstance(layer, keras.layers.TorchModuleWrapper):
        return list(layer.weights)
    return keras_private.own_weights(layer)


def is_frozen_base(layer: Any) -> bool:
    """Whether LoRA or quantization has frozen weights of a layer without sublayers."""
    is_adapted = getattr(layer, "lora_enabled", False) or layer.quantization_mode
    return bool(is_adapted) and len(keras_private.all_layers(layer)) == 1


def distinct(variables: Iterable[Variable]) -> list[Variable]:
    """Return the variables in order, without repeats."""
    return list({id(v): v for v in variables}.values())
