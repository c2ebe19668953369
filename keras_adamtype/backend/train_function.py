"""Puts instruments around a model's training step for a while, and takes them off."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import NAME, ops
from keras_adamtype.backend.fit_hook import FitStart, has_own_step, inner_optimizers_of
from keras_adamtype.backend.kept import kept
from keras_adamtype.backend.protocol import Buffer, Step

_KEPT_FUNCTIONS = 4


class StepLeftAlone(Exception):
    """A new trace would not do what the user's does."""


@dataclass(frozen=True)
class Instrument:
    """Two of one `key` do the same."""

    key: Hashable
    around: Callable[..., Any]  # (model, step, *its arguments) -> what the step returns
    buffers: Sequence[Buffer] = ()  # that it writes to


@dataclass
class _Instrumentation:
    instruments: list[Instrument] = field(default_factory=list)
    peekers: list[Callable[[Any], bool]] = field(default_factory=list)
    installed: Any = None  # our function, while it stands in
    plain: Any = None  # the model's own, to which the rest belongs
    # The ids of the variables that it trains, if it may have been traced.
    trained: set[int] = field(default_factory=set)
    compiled: dict[Hashable, Any] = field(default_factory=dict)  # by the instruments
    is_running: bool = False


@contextlib.contextmanager
def instrumented(model: Any, instrument: Instrument) -> Iterator[None]:
    state = kept(model, _Instrumentation)
    state.instruments.append(instrument)
    try:
        _install(model, state)
        yield
    finally:
        state.instruments.remove(instrument)
        with contextlib.suppress(StepLeftAlone):
            _install(model, state)


@contextlib.contextmanager
def peeking(model: Any, hear: Callable[[Any], bool]) -> Iterator[None]:
    """Show `hear` an instrumented model's batches, for as long as it returns True."""
    peekers = kept(model, _Instrumentation).peekers
    peekers.append(hear)
    try:
        yield
    finally:
        peekers[:] = [each for each in peekers if each is not hear]


def is_between_steps(model: Any) -> bool:
    """Whether it is neither a step nor Keras that would now be setting a variable."""
    state = kept(model, _Instrumentation)
    is_busy = (
        state.is_running or state.installed is None or keras_private.is_stateless()
    )
    return not is_busy and keras_private.is_synced(model)


@contextlib.contextmanager
def peeking_at_tests(model: Any, hear: Callable[[Any], bool]) -> Iterator[None]:
    """Show `hear` the test function's batches, for as long as it returns True."""
    plain = model.test_function

    def hear_one(batch: Any) -> bool:
        if not (wants_more := hear(batch)):
            model.test_function = plain
        return wants_more

    def test_function(*arguments: Any) -> Any:
        return plain(*ops.peek(model, hear_one, *arguments))

    model.test_function = test_function
    try:
        yield
    finally:
        if model.test_function is test_function:
            model.test_function = plain


def retrace(model: Any) -> bool:
    """Make the next step use the settings as they are now. Return whether it will."""
    state = kept(model, _Instrumentation)
    _uninstall(model, state)
    if model.train_function is None:
        return True
    fresh = keras_private.new_train_function(model, _step_of(model, []))
    if _is_wrapped(model.train_function, fresh):
        return False
    model.train_function = state.plain = fresh
    state.trained, state.compiled = _ids(model.trainable_variables), {}
    _install(model, state)
    return True


def _uninstall(model: Any, state: _Instrumentation) -> None:
    # Otherwise `compile` or the user has replaced it since.
    if state.installed is not None and model.train_function is state.installed:
        model.train_function = state.plain
    state.installed = None


def _install(model: Any, state: _Instrumentation) -> None:
    _uninstall(model, state)
    if not state.instruments or model.train_function is None:
        return
    if model.train_function is not state.plain:
        state.plain, state.compiled = model.train_function, {}
        state.trained = set()
    if not state.trained and kept(model, FitStart).had_train_function:
        state.trained = _ids(_optimized(model))
    instruments = {each.key: each for each in state.instruments}
    buffers = [*{id(b): b for i in instruments.values() for b in i.buffers}.values()]

    def compile_step(step: Step, extra_metrics: int) -> Step:
        if (ours := state.compiled.pop(key := (*instruments,), None)) is None:
            ours = keras_private.new_train_function(model, step, extra_metrics)
            _check_that_it_can_stand_in(model, state, ours)
        state.compiled = dict([*state.compiled.items(), (key, ours)][-_KEPT_FUNCTIONS:])
        found: Step = ours
        return found

    step = _step_of(model, [*instruments.values()])
    function = ops.carrying(buffers, step, compile_step)

    def show(batch: Any) -> bool:
        state.peekers[:] = [hear for hear in state.peekers if hear(batch)]
        return bool(state.peekers)

    def train_function(*arguments: Any) -> Any:
        state.is_running = True
        try:
            if state.peekers:
                arguments = ops.peek(model, show, *arguments)
            return function(*arguments)
        finally:
            state.is_running = False

    model.train_function = state.installed = train_function


def _check_that_it_can_stand_in(model: Any, state: _Instrumentation, ours: Any) -> None:
    if _is_wrapped(state.plain, ours):
        raise StepLeftAlone(
            "`model.train_function` has been replaced, so it runs as it is."
        )
    keeps_a_trace = NAME == "tensorflow" and state.trained and not model.run_eagerly
    if keeps_a_trace and state.trained != _ids(model.trainable_variables):
        cause = "may have" if has_own_step(model) else "has"
        raise StepLeftAlone(
            f"`trainable` {cause} changed since the step was traced, which Keras "
            "ignores, so the step runs as it is. Call `compile` again."
        )


def _is_wrapped(function: Any, fresh: Any) -> bool:
    own, made = (getattr(each, "__code__", type(each)) for each in (function, fresh))
    return own is not made


def _optimized(model: Any) -> list[Any]:
    built = [each for each in inner_optimizers_of(model) if each.built]
    return [v for each in built for v in keras_private.model_variables(each)]


def _ids(variables: list[Any]) -> set[int]:
    return set(map(id, variables))


def _step_of(model: Any, instruments: list[Instrument]) -> Step:
    def step(*arguments: Any, depth: int = 0) -> Any:
        if depth == len(instruments):
            return model.train_step(*arguments)
        return instruments[depth].around(
            model, lambda *inner: step(*inner, depth=depth + 1), *arguments
        )

    return lambda *arguments: step(*arguments)
