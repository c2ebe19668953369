"""The shapes of data that pass between the update and a back end."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

Tensor = Any
Variable = Any

# Named tensors, or the variables that hold them.
Group = dict[str, Any]

# What an update reads and writes: the shared group, then one per model variable.
Store = list[Group]

# Stores of variables that a program sees as one more group each, stacked.
Stacks = Sequence[Store]

# (store, inputs) -> (new store, outputs)
StoreFunction = Callable[[Store, Any], tuple[Store, Any]]

# Values to add up. A pair stands for its product, which then need not be stored.
Summand = Tensor | tuple[Tensor, Tensor]

# A block of coordinates -> (values to add up, values to take the minimum of)
Measure = Callable[[Group], tuple[list[Summand], list[Tensor]]]

# (weights, other inputs) -> a scalar
Loss = Callable[[list[Tensor], Any], Tensor]

# A block of coordinates -> its new values
Move = Callable[[Group], Group]


class Sparse(enum.Enum):
    """The cheapest form in which an update can take a sparse gradient."""

    DENSE = enum.auto()
    DISTINCT_ROWS = enum.auto()
    REPEATED_ROWS = enum.auto()  # the step is linear in it
