"""What the rest of the package may ask of a back end, and the types that they share.

Each back end's module defines the functions of `Required`, and may replace the defaults
of `Backend`. They are documented here, and not again in each back end. A function whose
name ends in `_` may overwrite its first argument, so use only what it returns.

A `Runner` ties a program to the variables of a store. For a model of two variables, the
store of Adam's update looks like this:

    [
        {"rate": ..., "calls": ..., "term_sums": ...},         # the shared group
        {"weight": kernel, "momentum": ..., <the rule's state>},
        {"weight": bias, "momentum": ..., <the rule's state>},
    ]

A runner relies on two of these names. "rate" gives it the optimizer's device and float
type, and "weight" gives it the shape and layout of a model variable.
"""

import contextlib
import enum
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

# Their classes depend on the back end.
Tensor = Any
Variable = Any
# Named variables, or their values: one model variable's state, or the shared state.
Group = dict[str, Any]
# All that an update reads and writes: the shared group, then one per model variable.
Store = list[Group]
# For each stack, the groups of its members. A program sees them joined into one group,
# which follows the groups of the store.
Stacks = Sequence[Store]
# A program: (store, inputs) -> (new store, outputs), all as tensors.
StoreFunction = Callable[[Store, Any], tuple[Store, Any]]
# Values to add up. A pair stands for its product, which then need not be stored.
Summand = Tensor | tuple[Tensor, Tensor]
# A block is a group that may be cut down to some of its coordinates, the same ones in
# each tensor. A measure maps a block to (values to add up, values to minimize).
Measure = Callable[[Group], tuple[list[Summand], list[Tensor]]]
# A move maps a block, with its "gradient", to the new values of its weight and state.
Move = Callable[[Group], Group]
# A model's `train_step` or `train_function`, whose arguments depend on the back end.
Step = Callable[..., Any]
# Is given the (gradient, variable) pairs of an update, and its learning rate.
GradientObserver = Callable[[list[Any], Any], None]
Context = contextlib.AbstractContextManager[Any]
T = TypeVar("T")


class Sparse(enum.Enum):
    """The cheapest form in which an update can take a sparse gradient."""

    DENSE = enum.auto()  # rows without a gradient change too, as under momentum
    DISTINCT_ROWS = enum.auto()  # the gradients of a repeated row are summed first
    REPEATED_ROWS = enum.auto()  # no need to sum: the step is linear in the gradient


class Runner(Protocol):
    """Runs a program on a store of variables, and writes back what it returns."""

    def update(
        self, gradients: list[Any], rates: Group, sparse: list[Sparse], is_summed: bool
    ) -> None:
        """Call the program with `(gradients, rows, rates)`, and store its results.

        A sparse gradient may reach the program as some of its rows, with their indices
        in `rows`. For a dense gradient, the entry in `rows` is None.

        Args:
            gradients: One gradient, or None, per group after the shared one. Then a
                list of gradients per stack.
            rates: The values that vary between updates, such as "learning_rate".
            sparse: For each entry of `gradients`, the form that the program accepts.
            is_summed: Whether the gradients are already summed over the replicas.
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
    def zero_if_nan(self, x: Tensor, /) -> Tensor:
        """Replace NaN by 0, and keep infinities."""

    # Making and arranging tensors
    def concatenate(self, tensors: Sequence[Tensor], axis: int = 0, /) -> Tensor: ...
    def constant_like(self, values: Any, like: Tensor, /) -> Tensor:
        """Return `values` as a tensor with the type and device of `like`."""

    def dense(self, gradient: Any, /) -> Tensor:
        """Return a gradient, which may be sparse, as a dense tensor."""

    def put_row_(self, ring: Tensor, position: Tensor, row: Tensor, /) -> Tensor:
        """Return `ring` with `row` written at `position`, modulo its length."""

    def reshape(self, x: Tensor, shape: Sequence[int], /) -> Tensor: ...
    def split(self, x: Tensor, sizes: list[int], axis: int, /) -> Sequence[Tensor]: ...
    def stack(self, tensors: Sequence[Tensor], axis: int = 0, /) -> Tensor: ...
    def take_rows(self, x: Tensor, indices: Any, /) -> Tensor:
        """Return `x[indices]`, for indices that are known on the host."""

    def transpose(self, x: Tensor, /) -> Tensor: ...
    def unstack(self, x: Tensor, axis: int = 0, /) -> Sequence[Tensor]: ...
    def zeros_like(self, x: Tensor, /) -> Tensor: ...
    def coordinates(self, like: Tensor, /) -> Tensor:
        """Return each coordinate's index in the flattened tensor, as int32."""

    def take(self, x: Tensor, flat_indices: Any, /) -> Tensor:
        """Return some coordinates. Of a sharded `x`, only these leave their shards."""

    # Reductions, whose results every device holds
    def max(self, x: Tensor, axis: int = ..., /) -> Tensor: ...
    def min(self, x: Tensor, axis: int = ..., /) -> Tensor: ...
    def sum(self, x: Tensor, axis: int = ..., /) -> Tensor: ...
    def is_worth_bundling(self, variable: Variable, /) -> bool:
        """Whether the variable is so small that copying it beats its own kernel."""

    def reduce_blocks(self, measure: Measure, group: Group, /) -> tuple[Tensor, Tensor]:
        """Return a vector of the sums, and one of the minima, that `measure` names.

        The back end may call `measure` block by block, to keep temporaries in cache.
        """

    def orthonormalized(self, matrices: Tensor, priorities: Tensor, /) -> Tensor:
        """Return the Q of a QR of each matrix, with its columns in falling priority."""

    # Control flow
    def cond(
        self, predicate: Tensor, if_true: Callable[[], T], if_false: Callable[[], T], /
    ) -> T: ...
    def cond_rarely(
        self, predicate: Tensor, rare: Callable[[], Tensor], usual: Tensor, /
    ) -> Tensor:
        """Return `rare()` if `predicate` holds, and else `usual`.

        An accelerator computes both, since a branch would make it wait for the host.
        """

    # Training steps
    def add_to_row(self, buffer: Any, clock: Any, shift: int, row: Tensor, /) -> None:
        """Add `row` to row `clock + shift` of a ring buffer, outside any program."""

    def observing_gradients(
        self, optimizer: Any, observe: GradientObserver, /
    ) -> Context:
        """Call `observe` before each update of one of Keras' own optimizers.

        The gradients that it gets are already summed over the replicas.
        """

    def updater(
        self, optimizer: Any, weights: list[Variable], gradients: list[Tensor], /
    ) -> Callable[[], Any]:
        """Return a function that calls `optimizer.apply`, for timing an update.

        The call is compiled as it would be on a GPU, and may leave the variables
        unusable. Reading the value that it returns waits for the update to finish.
        """

    # Compiling, devices and processes
    def compiled(self, function: Callable[..., T], /) -> Callable[..., T]:
        """Return `function` traced, or on PyTorch run without recording gradients."""

    def device_name(self, x: Tensor, /) -> str:
        """Describe the device that holds `x`, and the framework's version."""

    def is_on_cpu(self, x: Tensor, /) -> bool: ...
    def is_chief(self, strategy: Any, /) -> bool:
        """Whether this is the process that writes logs."""

    def has_peers(self, strategy: Any, /) -> bool:
        """Whether other processes take part in each step."""

    def all_reduce_max(self, values: np.ndarray, strategy: Any, /) -> np.ndarray:
        """Return the maximum over all processes, each of which must call this."""

    def to_host(self, x: Any, /) -> np.ndarray:
        """Return all of `x` in NumPy. If processes share `x`, each must call this."""

    def Buffer(
        self, initial: np.ndarray, beside: Variable, per_replica: bool = False
    ) -> Buffer:
        """Create a buffer.

        Args:
            initial: Its first value.
            beside: A variable whose device, or distribution strategy, it shares.
            per_replica: Whether each of TensorFlow's replicas writes a copy of its own.
                Reading the buffer then gives their mean.
        """

    def Runner(
        self,
        program: StoreFunction,
        store: Store,
        jit_compile: bool | str,
        strategy: Any,
        stacks: Stacks = (),
        are_lists: bool = False,
        is_slow_to_compile: bool = True,
        added_to: Collection[str] = (),
    ) -> Runner:
        """Create a runner.

        Args:
            program: The function to run.
            store: The shared group, and the groups of the variables in no stack.
            jit_compile: True, False, or "auto" to compile where that pays.
            strategy: TensorFlow's distribution strategy. None on other back ends.
            stacks: For each stack, the groups of its members.
            are_lists: Whether the stacks are lists. See `Backend.listing_key`.
            is_slow_to_compile: Whether the program does more than step, such as sum
                the terms or multiply matrices.
            added_to: Names of the state that accumulates. Where workers write at the
                same time, each adds its change to these, so that none is lost.
        """


class Backend(Required):
    """The functions of one back end's module, with defaults for the optional ones."""

    def __init__(self, module: Required | None) -> None:
        """Take over each public name of `module`, which hides any default below."""
        for name, value in (vars(module) if module else {}).items():
            if not name.startswith("_"):
                setattr(self, name, value)

    # Arithmetic
    def matmul(self, a: Tensor, b: Tensor, transposes: str | None = None) -> Tensor:
        """Return a·b, after transposing the `"first"` or the `"second"` if asked."""
        a = self.transpose(a) if transposes == "first" else a
        return a @ (self.transpose(b) if transposes == "second" else b)

    def move_towards(self, x: Tensor, target: Tensor, share: Any) -> Tensor:
        """Interpolate from `x`, at a `share` of 0, to `target`, at 1."""
        return x + (target - x) * share

    move_towards_ = move_towards

    def subtract_product_(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return x - a * b

    def squared_norm(self, x: Tensor) -> Tensor:
        return self.sum(x * x)

    def unaliased(self, x: Tensor) -> Tensor:
        """Return the value of `x` in a tensor that later writes to `x` leave alone."""
        return x

    # Passes over a variable and its state
    def stacking_key(self, variable: Variable) -> Hashable | None:
        """Return a key that the members of a stack must share, or None for no stack."""
        return None

    def listing_key(self, variable: Variable) -> Hashable | None:
        """Return a key that the members of a list must share, or None for no list.

        A list is a stack whose members are not copied: PyTorch's `foreach` kernels work
        on them where they are.
        """
        return None

    def fused(self, step: Callable[[], T]) -> T:
        """Call `step`, compiled by itself if the program around it is not compiled."""
        return step()

    def map_blocks(self, move: Move, group: Group) -> Group:
        """Apply `move` to a group. Return the new values not yet written in place."""
        return move(group)

    # Only TensorFlow gives gradients by rows. See `tensorflow/arithmetic.py`.
    take_from_rows: Callable[[Tensor, Tensor, Any, Any], Tensor]
    map_rows: Callable[[Move, Group, Tensor, Tensor], Group]

    # Control flow
    def in_order(
        self, first: Tensor, later: list[Tensor], may_fuse: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """Return `first` and `later`, such that any use of `later` waits for `first`.

        XLA copies state that one operation reads and another overwrites, unless their
        order is forced. With `may_fuse`, a GPU's compiler may join the two instead.
        """
        return first, later

    def materialize(self, scalars: list[Tensor]) -> list[Tensor]:
        """Return `scalars`, computed once and not in each kernel that uses them.

        The first of them must not be negative.
        """
        return scalars

    def eager_value(self, predicate: Tensor) -> bool | None:
        """Return the predicate's value if the update runs eagerly, and else None."""
        return None

    def eager_value_on_cpu(self, predicate: Tensor) -> bool | None:
        """Return `eager_value`, or None if reading it would wait for a device."""
        return None

    def print_if(self, predicate: Tensor, message: str) -> None:
        """Print to stderr from a traced step. Only TensorFlow can do so cheaply."""

    # Around a training step
    def with_buffers(
        self, buffers: Any, step: Step, compile_step: Callable[[Step, int], Step]
    ) -> Step:
        """Return the train function of a `step` that writes to `buffers`.

        `compile_step(step, count)` compiles a step as Keras would, where `count` is the
        number of values that the step's state holds after the model's metrics.
        """
        return compile_step(step, 0)

    def around_step(
        self, model: Any, first: Any, step: Step, last: Any, *arguments: Any
    ) -> Any:
        """Return `last(first(), logs)`, with `step(*arguments)` run between the two.

        `first` and `last` read current values from the model's variables, even on JAX.
        There the result includes the new state, as that of a `train_step` does.
        """
        return last(first(), step(*arguments))

    # A model's state
    def foreign_state(self, model: Any) -> list[Variable]:
        """Return state that a forward pass may change, and Keras does not track."""
        return []

    def overwrite(self, variable: Variable, value: Tensor) -> None:
        """Assign to a Keras variable, or to an item of `foreign_state`."""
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
        """Return a context in which to create variables that outlive a trace."""
        return contextlib.nullcontext()

    def run_once(self, action: Callable[[], T]) -> T:
        """Run `action` now, outside any trace and any strategy's scope."""
        return action()
