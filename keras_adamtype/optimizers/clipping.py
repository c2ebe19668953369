"""Gradient norms, and Keras' three kinds of gradient clipping.

The gradients have already been summed over the replicas.
"""

from typing import Any

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Gradient, squared_norms
from keras_adamtype.backend.protocol import Tensor
from keras_adamtype.optimizers.interface import Rule

# Brings the square of any float32 norm back into range. A power of 2 rounds nothing.
_RESCALE = 2.0**70
# A squared norm below this may have lost digits to underflow.
_UNDERFLOWING = 1e-30


class Norms:
    """The norms of some gradients, computed in one pass when first asked for.

    They are those of the gradients as given, even if these are clipped afterwards.
    """

    def __init__(self, gradients: list[Gradient], dtype: Any) -> None:
        self._gradients = [
            Gradient(g.part, g.index, g.value, g.rows) for g in gradients
        ]
        self._dtype = dtype
        self._squares: Tensor | None = None
        self._total_sq: Tensor | None = None

    @property
    def are_computed(self) -> bool:
        """Whether the pass has been made, so that `each_sq` costs nothing more."""
        return self._squares is not None

    def each_sq(self) -> Tensor:
        """Return the squared norm of each variable's gradient."""
        if self._squares is None:
            self._squares = squared_norms(self._gradients, self._dtype)
        return self._squares

    @property
    def total_sq(self) -> Tensor:
        """The squared norm of all gradients together."""
        # `torch.compile` cannot trace `functools.cached_property`.
        if self._total_sq is None:
            self._total_sq = ops.sum(self.each_sq())
        return self._total_sq

    def each(self) -> Tensor:
        """Return the norm of each variable's gradient, even if its square overflows."""
        squares = self.each_sq()
        plain = ops.sqrt(squares)
        overflows = squares == float("inf")

        def rescaled() -> Tensor:
            scale = ops.constant_like(1 / _RESCALE, squares)
            safe = ops.sqrt(self._scaled_squares(scale)) / scale
            return ops.where(overflows, safe, plain)

        return ops.cond_rarely(ops.sum(squares) == float("inf"), rescaled, plain)

    def total(self) -> Tensor:
        """Return the global norm, even if its square overflows or underflows."""
        square = self.total_sq
        overflows = square == float("inf")

        def rescaled() -> Tensor:
            scale = ops.where(
                overflows, 1 / _RESCALE, ops.constant_like(_RESCALE, square)
            )
            return ops.sqrt(ops.sum(self._scaled_squares(scale))) / scale

        is_out_of_range = overflows | (square < _UNDERFLOWING)
        return ops.cond_rarely(is_out_of_range, rescaled, ops.sqrt(square))

    def _scaled_squares(self, scale: Tensor) -> Tensor:
        """Return the squared norm of `scale` times each gradient, by a second pass."""
        return squared_norms(self._gradients, self._dtype, scale)


def clips(rule: Rule) -> bool:
    """Return whether any kind of gradient clipping is switched on."""
    return bool(rule.clipvalue or rule.clipnorm or rule.global_clipnorm)


def clip(rule: Rule, gradients: list[Gradient], norms: Norms) -> None:
    """Replace the value of each of `gradients` by its clipped value."""
    if limit := rule.clipvalue:
        for g in gradients:
            # min(x, a) is written −max(−x, −a), as only `maximum` takes a number.
            g.value = -ops.maximum(-ops.maximum(g.value, -limit), -limit)
    elif limit := rule.clipnorm:
        _scale_each(gradients, limit / ops.maximum(norms.each(), limit))
    elif limit := rule.global_clipnorm:
        factor = limit / ops.maximum(norms.total(), limit)
        for g in gradients:
            g.value = g.value * ops.cast(factor, g.value.dtype)


def rms_after_clipping(rule: Rule, norms: Tensor, rms_per_norm: Tensor) -> Tensor:
    """Return the root mean square that each gradient will have once it is clipped.

    With `clipvalue`, the result is an upper bound.

    Args:
        norms: The norm of each variable's gradient.
        rms_per_norm: 1/√size for each variable.
    """
    if limit := rule.clipvalue:
        # The smaller of the root mean square and the limit.
        return -ops.maximum(-norms * rms_per_norm, -limit)
    if limit := rule.clipnorm or rule.global_clipnorm:
        measured = norms if rule.clipnorm else ops.sqrt(ops.sum(norms * norms))
        norms = norms * (limit / ops.maximum(measured, limit))
    return norms * rms_per_norm


def _scale_each(gradients: list[Gradient], factors: Tensor) -> None:
    """Multiply each variable's gradient by its own factor."""
    start = 0
    for g in gradients:
        end = start + len(g.part.positions)
        g.value = g.part.scale(g.value, factors[start:end])
        start = end
