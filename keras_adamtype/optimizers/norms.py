"""Norms of an update's gradients, right even where their squares leave float32."""

from typing import Any

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Gradient, squared_norms
from keras_adamtype.backend.types import Tensor

# Brings the square of any float32 norm back into range, and rounds nothing.
_RESCALE = 2.0**70
_UNDERFLOWING = 1e-30


class Norms:
    """Costs one pass over the gradients, and only once it is asked."""

    def __init__(self, gradients: list[Gradient], dtype: Any) -> None:
        self._gradients = [
            Gradient(g.part, g.index, g.value, g.rows) for g in gradients
        ]
        self._dtype = dtype
        self._squares: Tensor | None = None

    @property
    def are_known(self) -> bool:
        return self._squares is not None

    def each_sq(self) -> Tensor:
        if self._squares is None:
            self._squares = squared_norms(self._gradients, self._dtype)
        return self._squares

    def total_sq(self) -> Tensor:
        return ops.sum(self.each_sq())

    def each(self) -> Tensor:
        squares = self.each_sq()
        usual, overflows = ops.sqrt(squares), squares == float("inf")

        def rescaled() -> Tensor:
            scale = ops.constant_like(1 / _RESCALE, squares)
            return ops.where(overflows, ops.sqrt(self._again(scale)) / scale, usual)

        return ops.rarely(ops.sum(squares) == float("inf"), rescaled, usual)

    def total(self) -> Tensor:
        square = self.total_sq()
        overflows = square == float("inf")

        def rescaled() -> Tensor:
            scale = ops.where(
                overflows, 1 / _RESCALE, ops.constant_like(_RESCALE, square)
            )
            return ops.sqrt(ops.sum(self._again(scale))) / scale

        is_out_of_range = overflows | (square < _UNDERFLOWING)
        return ops.rarely(is_out_of_range, rescaled, ops.sqrt(square))

    def _again(self, scale: Tensor) -> Tensor:
        return squared_norms(self._gradients, self._dtype, scale)
