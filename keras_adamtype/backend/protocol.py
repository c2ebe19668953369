"""What the rest of the package may ask of a back end, and the types that they share."""

import contextlib
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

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
# A block of coordinates -> its new values
Move = Callable[[Group], Group]
T = TypeVar("T")
Step = Callable[..., Any]
Context = contextlib.AbstractContextManager[Any]


class Sparse(enum.Enum):
    """The cheapest form in which an update can take a sparse gradient."""

    DENSE = enum.auto()
    DISTINCT_ROWS = enum.auto()
    REPEATED_ROWS = enum.auto()  # the step is linear in it


class Runner(Protocol):
    """Runs a program on a store of variables, and writes back what it returns."""

    def update(
        self, gradients: list[Any], rates: Group, sparse: list[Sparse], is_summed: bool
    ) -> None:
        """Call the program with `(gradients, rows, rates)`, summed over replicas.

        There is one gradient, or None, per group after the shared one, then a list of
        them per stack. Where `sparse` allows, one may arrive as some rows and their
        indices. Otherwise it is dense, and its entry in `rows` is None.
        """

    def read(self, inputs: Any = None) -> Any:
        """Return the outputs of a program that writes nothing."""


class Buffer(Protocol):
    """State that an update may write, but that Keras neither tracks nor saves."""

    @property
    def value(self) -> Tensor: ...
    def assign(self, value: Tensor) -> None: ...
    def numpy(self) -> np.ndarray: ...


class Required(Protocol):
    """What each back end's module defines."""

    # Element by element
    def abs(self, x: Tensor, /) -> Tensor: ...
    def bitcast(self, x: Tensor, dtype: str, /) -> Tensor: ...
    def cast(self, x: Tensor, dtype: Any, /) -> Tensor: ...
    def exp(self, x: Tensor, /) -> Tensor: ...
    def expm1(self, x: Tensor, /) -> Tensor: ...
    def is_finite(self, x: Tensor, /) -> Tensor: ...
    def log(self, x: Tensor, /) -> Tensor: ...
    def maximum(self, x: Tensor, y: Any, /) -> Tensor: ...
    def minimum(self, x: Tensor, y: Tensor, /) -> Tensor: ...
    def sqrt(self, x: Tensor, /) -> Tensor: ...
    def where(self, condition: Tensor, x: Any, y: Tensor, /) -> Tensor: ...
    def zero_if_nan(self, x: Tensor, /) -> Tensor: ...

    # Making and arranging tensors
    def concatenate(self, tensors: Sequence[Tensor], axis: int = 0, /) -> Tensor: ...
    def constant_like(self, values: Any, like: Tensor, /) -> Tensor: ...
    def dense(self, gradient: Any, /) -> Tensor: ...
    def put_row_(self, ring: Tensor, position: Tensor, row: Tensor, /) -> Tensor: ...
    def reshape(self, x: Tensor, shape: Sequence[int], /) -> Tensor: ...
    def split(self, x: Tensor, sizes: list[int], axis: int, /) -> Sequence[Tensor]: ...
    def stack(self, tensors: Sequence[Tensor], axis: int = 0, /) -> Tensor: ...
    def take_rows(self, x: Tensor, indices: Any, /) -> Tensor: ...
    def transpose(self, x: Tensor, /) -> Tensor: ...
    def unstack(self, x: Tensor, axis: int = 0, /) -> Sequence[Tensor]: ...
    def zeros_like(self, x: Tensor, /) -> Tensor: ...
    def coordinates(self, like: Tensor, /) -> Tensor:
        """Return each one's place in the flattened tensor, as int32."""

    def take(self, x: Tensor, flat_indices: Any, /) -> Tensor:
        """Return some coordinates. Of a sharded `x`, only these leave their shards."""

    # Reductions, whose results every device holds
    def max(self, x: Tensor, axis: int = ..., /) -> Tensor: ...
    def min(self, x: Tensor, axis: int = ..., /) -> Tensor: ...
    def sum(self, x: Tensor, axis: int = ..., /) -> Tensor: ...
    def is_worth_bundling(self, variable: Variable, /) -> bool: ...
    def reduce_blocks(
        self, measure: Measure, group: Group, /
    ) -> tuple[Tensor, Tensor]: ...

    # Control flow
    def cond(
        self, predicate: Tensor, if_true: Callable[[], T], if_false: Callable[[], T], /
    ) -> T: ...
    def cond_rarely(
        self, predicate: Tensor, rare: Callable[[], Tensor], usual: Tensor, /
    ) -> Tensor:
        """`cond` for one tensor. Off the CPU it computes both, so as not to wait."""

    # Training steps
    def add_to_row(self, buffer: Any, clock: Any, shift: int, row: Tensor, /) -> None:
        """Add to row `clock` + `shift` of a ring, from a training step's own code."""

    def observing_gradients(
        self, optimizer: Any, observe: Callable[[list[Any], Any], None], /
    ) -> Context:
        """Before each step, give `observe` the summed pairs and the rate."""

    def updater(
        self, optimizer: Any, weights: list[Variable], gradients: list[Tensor], /
    ) -> Callable[[], Any]:
        """Return a call of `apply`, compiled as on a GPU. It may use the variables up.

        The call returns a value of which reading waits for the update.
        """

    # Compiling, devices and processes
    def compiled(self, function: Callable[..., T], /) -> Callable[..., T]: ...
    def device_name(self, x: Tensor, /) -> str: ...
    def is_on_cpu(self, x: Tensor, /) -> bool: ...
    def is_chief(self, strategy: Any, /) -> bool: ...
    def has_peers(self, strategy: Any, /) -> bool:
        """Whether other processes take part in each step."""

    def all_reduce_max(self, values: np.ndarray, strategy: Any, /) -> np.ndarray:
        """Return the maximum over all processes, each of which must call this."""

    def to_host(self, x: Any, /) -> np.ndarray:
        """Return a copy of all of it. If processes share it, each must call this."""

    def Buffer(
        self, initial: np.ndarray, beside: Variable, per_replica: bool = False
    ) -> Buffer: ...
    def Runner(
        self,
        program: StoreFunction,
        store: Store,
        jit_compile: bool | str,
        strategy: Any,
        stacks: Stacks = (),
        are_lists: bool = False,
    ) -> Runner: ...


class Backend(Required):
    """The rest, which a module defines only if it needs more than these defaults.

    A function whose name ends in `_` may overwrite its first argument.
    """

    def __init__(self, module: Required | None) -> None:
        own = vars(module) if module else {}
        vars(self).update({k: x for k, x in own.items() if not k.startswith("_")})

    # Arithmetic
    def move_towards(self, x: Tensor, target: Tensor, share: Any) -> Tensor:
        return x + (target - x) * share

    move_towards_ = move_towards

    def subtract_product_(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return x - a * b

    def squared_norm(self, x: Tensor) -> Tensor:
        return self.sum(x * x)

    def unaliased(self, x: Tensor) -> Tensor:
        """Return `x` such that writing to one leaves the other alone."""
        return x

    # Passes over a variable and its state
    def stacking_key(self, variable: Variable) -> Hashable | None:
        """Variables with one key are worth stacking, and those with None are not."""
        return None

    # Likewise for a list, whose members stay in place and act as one tensor.
    listing_key = stacking_key

    def fused(self, step: Callable[[], T]) -> T:
        """Call the part of an update that is worth compiling by itself."""
        return step()

    def map_blocks(self, move: Move, group: Group) -> Group:
        """Return what `move` changes, less what has been written in place."""
        return move(group)

    # Only TensorFlow gives gradients by rows.
    take_from_rows: Callable[[Tensor, Tensor, Any, Any], Tensor]
    map_rows: Callable[[Move, Group, Tensor, Tensor], Group]

    # Control flow
    def in_order(
        self, first: Tensor, later: list[Tensor], may_fuse: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """Return them such that what uses `later` waits for all of `first`.

        With `may_fuse`, a GPU's compiler is left to join the two in its own way.
        """
        return first, later

    def materialize(self, scalars: list[Tensor]) -> list[Tensor]:
        """Return them such that no kernel that uses them computes them again."""
        return scalars

    def eager_value(self, predicate: Tensor) -> bool | None:
        """Return the value where the update runs eagerly, and else None."""
        return None

    # Likewise, but None too where the host would wait for a device.
    eager_value_on_cpu = eager_value

    def print_if(self, predicate: Tensor, message: str) -> None:
        """Print to stderr from a traced step. On JAX, that would slow every step."""

    # Around a training step
    def with_buffers(
        self, buffers: Any, step: Step, compile_step: Callable[[Step, int], Step]
    ) -> Step:
        """Return the train function of a `step` that writes to `buffers`."""
        return compile_step(step, 0)

    def around_step(
        self, model: Any, first: Any, step: Step, last: Any, *arguments: Any
    ) -> Any:
        """Run `step` between `first` and `last`, which see the current values."""
        return last(first(), step(*arguments))

    # A model's state
    def foreign_state(self, model: Any) -> list[Variable]:
        """Return what a forward pass may change outside Keras' variables."""
        return []

    def overwrite(self, variable: Variable, value: Tensor) -> None:
        variable.assign(value)

    # Tracing
    def may_compile(self, model: Any) -> bool:
        """Whether the monitor's own passes over this model may use XLA."""
        return True

    def without_traces(self, function: Callable[..., T]) -> Callable[..., T]:
        """Return the function, with an empty cache if the user has compiled it."""
        return function

    def is_traced(self, gradient: Any) -> bool:
        """Whether the caller compiles this update into a step of its own."""
        return False

    def outside_trace(self) -> Context:
        return contextlib.nullcontext()

    def run_once(self, action: Callable[[], T]) -> T:
        """Run `action` now, outside any trace and any strategy's scope."""
        return action()
