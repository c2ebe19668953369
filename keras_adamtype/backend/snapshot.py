"""`Snapshot`: the values of some variables, kept off the accelerator."""

from collections.abc import Iterable

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Variable


class Snapshot:
    """If processes share the variables, each must take it and restore it."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self._pairs = [
            (v, ops.to_host(v)) for v in {id(v): v for v in variables}.values()
        ]

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for _, value in self._pairs)

    def values_of(self, variables: Iterable[Variable]) -> list[np.ndarray]:
        values = {id(v): value for v, value in self._pairs}
        return [values[id(v)] for v in variables]

    def restore(self) -> None:
        for variable, value in self._pairs:
            # A back end may adopt the array's memory, and then update it in place.
            ops.overwrite(variable, value.copy())
