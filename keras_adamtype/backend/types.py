"""The shapes of data that pass between the update and a back end."""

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
Program = Callable[[Store, Any], tuple[Store, Any]]

# A block of coordinates -> (values to add up, values to take the minimum of)
Measure = Callable[[Group], tuple[list[Tensor], list[Tensor]]]

# (weights, other inputs) -> a scalar
Loss = Callable[[list[Tensor], Any], Tensor]

# A block of coordinates -> its new values
Move = Callable[[Group], Group]
