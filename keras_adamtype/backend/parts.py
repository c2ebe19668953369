"""Divides a model's variables into the units that an update works on.

A part is one variable, or a stack of small ones. A small variable costs more to hand to
a kernel than to update, so the runner joins a stack's members into one tensor, which
holds their coordinates end to end, and separates them after the update. On an
accelerator, PyTorch's stacks are lists instead, which need no copy. A back end may also
work through a large variable in blocks, or through only the rows of a sparse gradient.
The methods of `Part` hide all these cases from the update rule.

A bundle joins small variables that are in no stack, and only to measure them: it exists
inside the program, and nothing is written back.

    variables   kernel1  bias1  kernel2  bias2  kernel3  bias3
    parts       kernel2  kernel3  kernel1  (bias1 bias2 bias3)    the last is a stack
    bundles     [kernel2  kernel3]  [kernel1]  [the stack]        if kernel1 is large

So results come in the order of the parts. `positions` and `spreader` put them back in
the model's order.
"""

import collections
import math
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras

from keras_adamtype.backend import xla
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import (
    Group,
    Measure,
    Move,
    Store,
    Tensor,
    Variable,
)

_FEWEST_TO_STACK = 3  # variables
# In coordinates. These limits bound the memory of an update's temporary copies.
_LARGEST_STACK = 2**22
_LARGEST_LIST = 2**25
# Variables that are no kernels, though attention or normalization gives them two axes.
_NO_KERNEL = re.compile(r"(bias|beta|gamma)(:\d+)?$")


class Treatment(NamedTuple):
    """How an update treats a variable. Only variables that agree in it are stacked.

    Attributes:
        decays: Whether weight decay applies.
        multiplier: The factor on its learning rate.
        keeps_shape: Whether the update needs it as a tensor of its own, in no stack.
    """

    decays: bool = False
    multiplier: float = 1.0
    keeps_shape: bool = False


@dataclass(frozen=True)
class Part:
    """One variable, or a stack of variables, that an update treats as one tensor.

    Attributes:
        positions: The index of each member among the optimizer's variables.
        sizes: Each member's count of coordinates. Equal sizes are side by side.
        dtype: The type in which the update computes.
        decays: Whether weight decay applies.
        multiplier: The factor on its learning rate.
        is_divisible: Whether the rule is elementwise, and so may be given any block of
            coordinates. Otherwise it sees the variable whole, in its own shape.
        is_bundled: Whether the part may be measured in a bundle with its neighbours.
        is_list: Whether the part is a stack whose members stay separate tensors.
    """

    positions: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: str
    decays: bool = False
    multiplier: float = 1.0
    is_divisible: bool = True
    is_bundled: bool = False
    is_list: bool = False

    @property
    def size(self) -> int:
        """The count of coordinates in the part's first variable."""
        return self.sizes[0]

    @property
    def is_stack(self) -> bool:
        return len(self.positions) > 1

    def pick(self, per_variable: list[Any]) -> Any:
        """Return this part's item of `per_variable`, or a list of items for a stack."""
        if self.is_stack:
            return [per_variable[i] for i in self.positions]
        return per_variable[self.positions[0]]

    def squared_norms(self, x: Tensor) -> Tensor:
        """Return one squared norm per variable."""
        if self.is_list:
            return ops.squared_norm(x)
        if self.is_stack:
            return self._by_variable(ops.sum, [x * x])[:, 0]
        return ops.squared_norm(x)[None]

    def scale(self, x: Tensor, factors: Tensor) -> Tensor:
        """Return `x` times one factor per variable."""
        factors = ops.cast(factors, x.dtype)
        if not self.is_stack:
            return x * factors[0]
        if self.is_list:
            tensor_list = type(x)
            return x * tensor_list(ops.unstack(factors))
        scaled = []
        start = 0
        for rows in self._by_size(ops.reshape(x, [1, -1])):
            end = start + rows.shape[1]
            scaled.append(ops.reshape(rows * factors[start:end, None], [-1]))
            start = end
        return ops.reshape(joined(scaled), x.shape)

    def map(self, move: Move, group: Group, gradient: Tensor, rows: Any) -> Group:
        """Apply `move` to the part's group, and return the values to be stored.

        `rows` holds the indices of the rows in `gradient`, or None if that is dense.
        """
        if rows is not None:
            return ops.map_rows(move, group, gradient, rows)
        group = {**group, "gradient": gradient}
        return ops.map_blocks(move, group) if self.is_divisible else move(group)

    def reduce(self, measure: Measure, group: Group) -> tuple[Tensor, Tensor]:
        """Return the sums and the minima of `measure`, in one row per variable."""
        if self.is_list:
            return ops.reduce_blocks(measure, group)
        if not self.is_stack:
            if self.is_divisible:
                sums, minima = ops.reduce_blocks(measure, group)
            else:
                sums, minima = xla.reduce_whole(ops, measure, group)
            return sums[None], minima[None]
        to_add, to_minimize = measure(group)
        return (
            self._by_variable(ops.sum, [xla.product(x) for x in to_add]),
            self._by_variable(ops.min, to_minimize),
        )

    def _by_variable(
        self, reduce: Callable[..., Tensor], tensors: list[Tensor]
    ) -> Tensor:
        """Reduce a stack's tensors to one row per variable and one column per tensor.

        All variables of one size share a single call of `reduce`.
        """
        has_one_size = self.sizes[0] == self.sizes[-1]
        if has_one_size:
            shape = [len(self.sizes), self.size]
            return ops.stack([reduce(ops.reshape(x, shape), 1) for x in tensors], 1)
        together = ops.stack(tensors) if len(tensors) > 1 else tensors[0][None]
        reduced = [reduce(rows, 2) for rows in self._by_size(together)]
        return ops.transpose(ops.concatenate(reduced, 1))

    def _by_size(self, x: Tensor) -> list[Tensor]:
        """Split (rows, all coordinates) into one (rows, variables, size) per size."""
        counts = {size: self.sizes.count(size) for size in dict.fromkeys(self.sizes)}
        pieces = ops.split(x, [size * n for size, n in counts.items()], 1)
        return [
            ops.reshape(piece, [-1, n, size])
            for piece, (size, n) in zip(pieces, counts.items(), strict=True)
        ]


def joined(tensors: list[Tensor]) -> Tensor:
    """Concatenate tensors, with no copy if there is only one."""
    return ops.concatenate(tensors) if len(tensors) > 1 else tensors[0]


@dataclass
class Gradient:
    """The gradient of one part, on its way through an update."""

    part: Part
    index: int  # of the part's group in the store
    value: Tensor
    rows: Tensor | None = None  # the indices of the rows in a sparse `value`


class Bundle:
    """Neighbouring parts that are joined to be measured, or a single part as it is.

    Attributes:
        members: The gradients of those parts.
        part: Describes the joined tensors, as if the members were a stack.
    """

    def __init__(self, members: list[Gradient]) -> None:
        self.members = members
        self.part = members[0].part
        if len(members) > 1:
            positions = tuple(i for g in members for i in g.part.positions)
            sizes = tuple(g.part.size for g in members)
            dtype, multiplier = self.part.dtype, self.part.multiplier
            self.part = Part(positions, sizes, dtype, multiplier=multiplier)

    def gradient(self) -> Gradient:
        """Return the members' gradients, end to end."""
        value = self._joined([g.value for g in self.members])
        first = self.members[0]
        return Gradient(self.part, first.index, value, first.rows)

    def state(self, store: Store, name: str) -> Tensor:
        """Return the members' state of this name, such as "momentum", end to end."""
        return self._joined([store[g.index][name] for g in self.members])

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        rows = [ops.reshape(x, [-1]) for x in tensors]
        return ops.concatenate([ops.cast(x, self.part.dtype) for x in rows])


def bundles(gradients: list[Gradient]) -> list[Bundle]:
    """Put each gradient in a bundle, with its neighbours where they can be joined."""
    # By hand, as `torch.compile` cannot trace `itertools.groupby`.
    runs: list[list[Gradient]] = []
    open_kind = None  # that of the last bundle, if it can take more members
    for gradient in gradients:
        can_join = gradient.part.is_bundled and gradient.rows is None
        kind = gradient.part.dtype, gradient.part.multiplier
        if not (can_join and kind == open_kind):
            runs.append([])
        runs[-1].append(gradient)
        open_kind = kind if can_join else None
    return [Bundle(members) for members in runs]


def part_of(
    variables: list[Variable],
    positions: list[int],
    treatment: Treatment,
    is_divisible: bool,
) -> Part:
    """Return the part that consists of the `variables` at `positions`."""
    first = variables[positions[0]]
    is_bundled = is_divisible and len(positions) == 1 and ops.is_worth_bundling(first)
    sizes = tuple(math.prod(variables[i].shape) for i in positions)
    dtype = arithmetic_type(first)
    decays, multiplier = treatment.decays, treatment.multiplier
    return Part(
        tuple(positions), sizes, dtype, decays, multiplier, is_divisible, is_bundled
    )


def in_bundling_order(parts: list[Part]) -> list[Part]:
    """Sort parts: unbundled variables, then bundled ones by size, then stacks."""

    def place(part: Part) -> tuple[bool, bool, float, int]:
        if not part.is_bundled:
            return part.is_stack, False, 0, 0
        return False, True, part.multiplier, part.size

    return sorted(parts, key=place)


def is_kernel(variable: Variable) -> bool:
    """Whether the variable is a kernel or an embedding, and no bias or scale."""
    return len(variable.shape) > 1 and not _NO_KERNEL.search(variable.name)


def arithmetic_type(variable: Variable) -> str:
    """Return the type in which to update a variable: never half precision."""
    is_double = keras.backend.standardize_dtype(variable.dtype) == "float64"
    return "float64" if is_double else "float32"


def divide(
    variables: list[Variable],
    treatments: list[Treatment],
    missing: tuple[bool, ...],
    is_divisible: bool,
    as_lists: bool,
) -> list[Part]:
    """Divide the variables into parts, in bundling order.

    Args:
        variables: All that the optimizer trains.
        treatments: One for each variable.
        missing: For each variable, whether its gradient is None.
        is_divisible: Whether the rule is elementwise. If not, nothing is stacked.
        as_lists: Whether the stacks are to be lists.
    """
    stacks = []
    if is_divisible:
        stacks = _find_stacks(variables, treatments, missing, as_lists)
    stacked = {i for stack in stacks for i in stack}
    singles = [[i] for i in range(len(variables)) if i not in stacked]
    parts = [
        part_of(variables, members, treatments[members[0]], is_divisible)
        for members in singles + stacks
    ]
    return in_bundling_order(
        [replace(part, is_list=as_lists and part.is_stack) for part in parts]
    )


def _find_stacks(
    variables: list[Variable],
    treatments: list[Treatment],
    missing: tuple[bool, ...],
    as_lists: bool,
) -> list[list[int]]:
    """Return the positions of each stack's members, smallest variable first."""
    key_of = ops.listing_key if as_lists else ops.stacking_key
    largest = _LARGEST_LIST if as_lists else _LARGEST_STACK
    sizes = [math.prod(v.shape) for v in variables]
    candidates: dict[Hashable, list[int]] = collections.defaultdict(list)
    size_so_far = collections.Counter[Hashable]()
    for i in sorted(range(len(variables)), key=lambda i: sizes[i]):
        if sizes[i] == 0 or missing[i] or treatments[i].keeps_shape:
            continue
        if (key := key_of(variables[i])) is not None:
            kind = key, str(variables[i].dtype), treatments[i]
            size_so_far[kind] += sizes[i]
            # Each `largest` coordinates of one kind begin a new stack.
            candidates[kind, size_so_far[kind] // largest].append(i)
    return [stack for stack in candidates.values() if len(stack) >= _FEWEST_TO_STACK]


def positions(gradients: list[Gradient]) -> list[int]:
    """Return the model's index of each variable, in the order of the parts."""
    return [i for gradient in gradients for i in gradient.part.positions]


def sizes(gradients: list[Gradient]) -> list[int]:
    """Return the size of each variable, in the order of the parts."""
    return [size for gradient in gradients for size in gradient.part.sizes]


def spreader(positions: list[int], count: int) -> Callable[[Tensor], Tensor]:
    """Return a function that reorders rows from the parts' order to the model's.

    Row k goes to `positions[k]` of `count` rows. Rows that get nothing are zero.
    """
    if positions == list(range(count)):
        return lambda rows: rows
    row_at = {position: row for row, position in enumerate(positions)}
    zero_row = len(positions)
    source = [row_at.get(i, zero_row) for i in range(count)]
    if len(positions) == count:
        return lambda rows: ops.take_rows(rows, source)
    return lambda rows: ops.take_rows(
        ops.concatenate([rows, ops.zeros_like(rows[:1])]), source
    )


def squared_norms(gradients: list[Gradient], dtype: Any, scale: Any = None) -> Tensor:
    """Return each gradient's squared norm, after any `scale`, in the parts' order."""

    def norms_of(gradient: Gradient) -> Tensor:
        g = gradient.value
        g = g if scale is None else g * ops.cast(scale, g.dtype)
        return ops.cast(gradient.part.squared_norms(g), dtype)

    return joined([norms_of(bundle.gradient()) for bundle in bundles(gradients)])


def path_of(variable: Variable) -> str:
    """Return a Keras variable's path, or the name of a plain `tf.Variable`."""
    return str(getattr(variable, "path", None) or variable.name)
