"""`Snapshot`: the values of some variables, kept off the accelerator."""

from collections.abc import Callable, Iterable

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Variable


class Snapshot:
    """If processes share the variables, each must take it and restore it."""

    def __init__(
        self, variables: Iterable[Variable], earlier: "Snapshot | None" = None
    ) -> None:
        """It is quicker with an `earlier` one of the same variables."""
        distinct = {id(v): v for v in variables}
        self._read: Callable[[], list[np.ndarray]]
        if earlier and [*distinct] == [id(v) for v, _ in earlier._pairs]:
            self._read = earlier._read
        else:
            self._read = ops.reader([*distinct.values()])
        self._pairs: list[tuple[Variable, np.ndarray]] = [
            *zip(distinct.values(), self._read(), strict=True)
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
