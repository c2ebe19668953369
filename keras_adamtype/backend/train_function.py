"""Runs our code around each of a model's training steps, for a while.

Keras compiles `model.train_step` into `model.train_function`, which `fit` calls. While
any `StepWrapper` is in use, we replace that function by one that Keras compiles from
the wrapped step. The model's own function is kept, and put back afterwards.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import NAME, ops
from keras_adamtype.backend.fit_hook import FitStart, has_own_step, inner_optimizers_of
from keras_adamtype.backend.patches import model_cache
from keras_adamtype.backend.protocol import Buffer, Step

# Per model, so that a later `fit` with the same wrappers does not compile again.
_KEPT_FUNCTIONS = 4


class StepLeftAlone(Exception):
    """The step was not wrapped, since tracing it again would change what it does."""


@dataclass(frozen=True)
class StepWrapper:
    """Code to run around each training step.

    Attributes:
        key: Wrappers with equal keys do the same, so they share a compiled function.
        around: Called as `around(model, step, *arguments)`. Returns what `step` does.
        buffers: The buffers that `around` writes to.
    """

    key: Hashable
    around: Callable[..., Any]
    buffers: Sequence[Buffer] = ()


@dataclass
class StepWrapping:
    """What we know of one model's train function. It lives in the model's cache.

    Attributes:
        wrappers: The wrappers in use, outermost first.
        before_call: Sees the arguments of each call of the train function, outside any
            trace, and returns the arguments to use.
        installed: Our train function, while it replaces the model's.
        original: The model's own train function. The next two fields belong to it.
        trained_ids: The ids of the variables it trains, if it may have been traced.
        compiled: Our functions by their wrappers' keys, least recently used first.
        is_running: Whether a call of our train function is under way.
    """

    wrappers: list[StepWrapper] = field(default_factory=list)
    before_call: Callable[..., Any] | None = None
    installed: Step | None = None
    original: Step | None = None
    trained_ids: set[int] = field(default_factory=set)
    compiled: dict[Hashable, Step] = field(default_factory=dict)
    is_running: bool = False


@contextlib.contextmanager
def wrapping_the_step(model: Any, wrapper: StepWrapper) -> Iterator[None]:
    """Run `wrapper` around each training step of `model`, within this context.

    Raises:
        StepLeftAlone: If the model's train function cannot safely be replaced.
    """
    state = model_cache(model, StepWrapping)
    state.wrappers.append(wrapper)
    try:
        _install(model, state)
        yield
    finally:
        state.wrappers.remove(wrapper)
        with contextlib.suppress(StepLeftAlone):
            _install(model, state)


def retrace(model: Any) -> bool:
    """Give the model a new train function, which sees the settings as they are now.

    Return False if that is impossible, because the user has replaced the function.
    """
    state = model_cache(model, StepWrapping)
    _uninstall(model, state)
    if model.train_function is None:
        return True
    fresh = keras_private.new_train_function(model, _wrapped_step(model, []))
    if _is_replaced(model.train_function, fresh):
        return False
    model.train_function = state.original = fresh
    state.trained_ids = _ids(model.trainable_variables)
    state.compiled = {}
    _install(model, state)
    return True


def _uninstall(model: Any, state: StepWrapping) -> None:
    """Put the original train function back, unless ours has been replaced since."""
    if state.installed is not None and model.train_function is state.installed:
        model.train_function = state.original
    state.installed = None


def _install(model: Any, state: StepWrapping) -> None:
    """Make `model.train_function` run the wrappers that are now in use, if any."""
    _uninstall(model, state)
    if not state.wrappers or model.train_function is None:
        return
    if model.train_function is not state.original:
        state.original = model.train_function
        state.compiled = {}
        state.trained_ids = set()
    if not state.trained_ids and model_cache(model, FitStart).had_train_function:
        state.trained_ids = _ids(_optimized_variables(model))
    wrappers = {wrapper.key: wrapper for wrapper in state.wrappers}
    buffers = {id(b): b for wrapper in wrappers.values() for b in wrapper.buffers}

    def compile_step(step: Step, extra_metrics: int) -> Step:
        """Return the train function of `step`, from the cache if it is there."""
        key = tuple(wrappers)
        ours = state.compiled.pop(key, None)
        if ours is None:
            ours = keras_private.new_train_function(model, step, extra_metrics)
            _check_replaceable(model, state, ours)
        state.compiled[key] = ours
        state.compiled = dict(list(state.compiled.items())[-_KEPT_FUNCTIONS:])
        return ours

    step = _wrapped_step(model, list(wrappers.values()))
    function = ops.with_buffers(list(buffers.values()), step, compile_step)

    def train_function(*arguments: Any) -> Any:
        state.is_running = True
        try:
            if state.before_call:
                arguments = state.before_call(*arguments)
            return function(*arguments)
        finally:
            state.is_running = False

    model.train_function = state.installed = train_function


def _check_replaceable(model: Any, state: StepWrapping, ours: Any) -> None:
    """Raise `StepLeftAlone` unless `ours` will train just as the original does."""
    if _is_replaced(state.original, ours):
        raise StepLeftAlone(
            "`model.train_function` has been replaced, so it runs as it is."
        )
    keeps_a_trace = NAME == "tensorflow" and state.trained_ids and not model.run_eagerly
    if keeps_a_trace and state.trained_ids != _ids(model.trainable_variables):
        cause = "may have" if has_own_step(model) else "has"
        raise StepLeftAlone(
            f"`trainable` {cause} changed since the step was traced, which Keras "
            "ignores, so the step runs as it is. Call `compile` again."
        )


def _is_replaced(function: Any, fresh: Any) -> bool:
    """Whether `function` is other code than the `fresh` one that Keras has made."""

    def code_of(f: Any) -> Any:
        return getattr(f, "__code__", type(f))

    return code_of(function) is not code_of(fresh)


def _optimized_variables(model: Any) -> list[Any]:
    """Return the variables for which the model's optimizers have been built."""
    built = [optimizer for optimizer in inner_optimizers_of(model) if optimizer.built]
    return [v for optimizer in built for v in keras_private.model_variables(optimizer)]


def _ids(variables: list[Any]) -> set[int]:
    return set(map(id, variables))


def _wrapped_step(model: Any, wrappers: list[StepWrapper]) -> Step:
    """Return the model's `train_step` inside the wrappers, the first one outermost."""
    # If the user has compiled `train_step`, its old trace would bypass the wrappers,
    # and a new trace in its cache would outlast them.
    train_step = ops.without_traces(model.train_step)

    def step(*arguments: Any, depth: int = 0) -> Any:
        if depth == len(wrappers):
            return train_step(*arguments)
        return wrappers[depth].around(
            model, lambda *inner: step(*inner, depth=depth + 1), *arguments
        )

    return lambda *arguments: step(*arguments)
