"""State outside Keras' variables, which no saved file holds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from keras_adamtype.backend.torch import shards
from keras_adamtype.backend.types import Tensor, Variable


class Buffer:
    def __init__(
        self, initial: np.ndarray, beside: Variable, per_replica: bool = False
    ) -> None:
        self.value = torch.tensor(initial, device=beside.value.device)

    def assign(self, value: Tensor) -> None:
        self.value.copy_(torch.as_tensor(value))

    def numpy(self) -> np.ndarray:
        return np.array(self.value.cpu().numpy())


def carrying(buffers: Any, step: Any, compile_step: Callable[[Any, int], Any]) -> Any:
    return compile_step(step, 0)


@torch.compiler.disable
def add_to_row(buffer: Buffer, clock: Buffer, shift: int, row: Tensor) -> None:
    position = (clock.value + shift).clamp_min(0) if shift else clock.value
    position = position.int() % len(buffer.value)
    buffer.value.index_add_(0, position, shards.whole(row.detach())[None])
