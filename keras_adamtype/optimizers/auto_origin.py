"""Tells kernels that an initializer drew from kernels that were loaded or trained.

Keras keeps no record of an assignment, so each kernel is compared with a new draw from
its layer's initializers.
"""

import enum
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import is_kernel
from keras_adamtype.backend.protocol import Variable

# For n values, two draws' sizes differ by about 1/√n, and two uniform draws' largest
# values by about 1/n. These multiples make a false alarm very rare.
_SIZE_MARGIN = 5.0
_LARGEST_MARGIN = 15.0
# Added to both, for weights that are stored in 16 bits.
_ROUNDING = 0.005


class Origin(enum.Enum):
    """Where the kernels that an optimizer trains have come from."""

    FRESH = enum.auto()  # all of them from their initializers
    LOADED = enum.auto()  # at least one from elsewhere, or it adapts a loaded one
    UNKNOWN = enum.auto()  # none is known to be loaded, but a layer has no initializer


def origin_of_kernels(model: Any, variables: list[Variable]) -> Origin:
    """Return the origin of the kernels among `variables`, which belong to `model`."""
    owners = {
        id(value): layer
        for layer in keras_private.all_layers(model)
        if _initializers(layer)
        for value in vars(layer).values()
        if isinstance(value, keras.Variable)
    }
    has_frozen_kernels = any(map(is_kernel, model.non_trainable_weights))
    draws = _Draws()
    origin = Origin.FRESH
    for kernel in filter(is_kernel, variables):
        values = _on_host(kernel)
        is_constant = not values.size or values.min() == values.max()
        # LoRA and other adapters start one factor at zero, beside a frozen kernel.
        if kernel.name.startswith("lora_") or (is_constant and has_frozen_kernels):
            return Origin.LOADED
        if is_constant:
            continue
        layer = owners.get(id(kernel))
        if layer is None:
            origin = Origin.UNKNOWN
        elif _has_trained_bias(layer) or not draws.could_give(layer, values):
            return Origin.LOADED
    return origin


def _initializers(layer: Any) -> list[Any]:
    """Return the layer's attributes whose names end in "initializer"."""
    return [x for name, x in vars(layer).items() if name.endswith("initializer")]


def _on_host(tensor: Any) -> np.ndarray:
    return np.asarray(ops.to_host(tensor), "float32")


def _has_trained_bias(layer: Any) -> bool:
    """Whether the layer's bias was initialized to zeros, and has changed since."""
    bias = getattr(layer, "bias", None)
    initializer = getattr(layer, "bias_initializer", None)
    if bias is None or not isinstance(initializer, keras.initializers.Zeros):
        return False
    # A new LSTM's bias holds two values.
    return len(np.unique(_on_host(bias))) > 2


def _norm_and_largest(values: np.ndarray) -> tuple[float, float]:
    """Return the norm, and the largest absolute value."""
    return float(np.linalg.norm(values)), float(max(values.max(), -values.min()))


class _Draws:
    """Draws from initializers, once for each configuration and shape."""

    def __init__(self) -> None:
        self._measures: dict[str, tuple[float, float]] = {}

    def could_give(self, layer: Any, values: np.ndarray) -> bool:
        """Whether one of the layer's random initializers may have drawn `values`."""
        norm, largest = _norm_and_largest(values)
        norm_tolerance = math.exp(_SIZE_MARGIN / math.sqrt(values.size) + _ROUNDING)
        largest_tolerance = 1 + _LARGEST_MARGIN / values.size + _ROUNDING
        for initializer in filter(_is_safe_to_draw_from, _initializers(layer)):
            for shape in _shapes_to_try(values.shape):
                drawn_norm, drawn_largest = self._measure_draw(initializer, shape)
                is_alike = (
                    drawn_norm / norm_tolerance <= norm <= drawn_norm * norm_tolerance
                )
                if _is_uniform(initializer):
                    is_alike = is_alike and largest <= drawn_largest * largest_tolerance
                if is_alike:
                    return True
        return False

    def _measure_draw(
        self, initializer: Any, shape: tuple[int, ...]
    ) -> tuple[float, float]:
        """Return the norm and the largest absolute value of one draw."""
        # With a seed of its own, the copy leaves the user's random state alone.
        config = initializer.get_config() | {"seed": 1}
        key = repr((type(initializer), config, shape))
        if key not in self._measures:
            drawn = type(initializer).from_config(config)(shape, "float32")
            self._measures[key] = _norm_and_largest(_on_host(drawn))
        return self._measures[key]


def _is_safe_to_draw_from(initializer: Any) -> bool:
    """Whether it is one of Keras' random initializers, and so runs no user's code."""
    is_built_in = type(initializer).__module__.startswith("keras.")
    return is_built_in and hasattr(initializer, "seed")


def _is_uniform(initializer: Any) -> bool:
    is_scaled_uniform = getattr(initializer, "distribution", None) == "uniform"
    return is_scaled_uniform or isinstance(
        initializer, keras.initializers.RandomUniform
    )


def _shapes_to_try(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Yield the shapes in which a kernel may have been drawn.

    `EinsumDense` scales its draw as that of a matrix, of inputs by outputs.
    """
    yield shape
    if len(shape) > 2:
        for axis in range(1, len(shape)):
            yield math.prod(shape[:axis]), math.prod(shape[axis:])
