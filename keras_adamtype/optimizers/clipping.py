"""Keras' three kinds of clipping, on gradients that are already summed."""

from typing import Any

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Tensor
from keras_adamtype.optimizers.parts import Part, squared_norms


def clip(
    optimizer: Any, parts: list[Part], gradients: list[Tensor], dtype: Any
) -> tuple[list[Tensor], Any]:
    """Return the clipped gradients, and their squared norms before, if computed.

    Those norms show where a NaN arose, after a global norm has spread it to all.
    """
    if limit := optimizer.clipvalue:
        return [-ops.maximum(-ops.maximum(g, -limit), -limit) for g in gradients], None
    limit = optimizer.clipnorm or optimizer.global_clipnorm
    if not limit:
        return gradients, None
    norms = squared_norms(parts, gradients, dtype)
    measured = norms if optimizer.clipnorm else ops.sum(norms) + ops.zeros_like(norms)
    scales = limit / ops.maximum(ops.sqrt(measured), limit)
    clipped, start = [], 0
    for part, gradient in zip(parts, gradients, strict=True):
        end = start + len(part.positions)
        clipped.append(part.scale(gradient, scales[start:end]))
        start = end
    return clipped, norms
