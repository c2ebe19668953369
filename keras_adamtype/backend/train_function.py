"""Wraps a model's training step for a while, to see its batches and its loss."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import NAME, ops
from keras_adamtype.backend.fit_hook import FitStart, has_own_step, inner_optimizers_of
from keras_adamtype.backend.patches import intercepted, model_cache
from keras_adamtype.backend.protocol import Buffer, Step

_KEPT_FUNCTIONS = 4
# Called as a training step begins, and returns what to call with that step's loss.
LossListener = Callable[[], Callable[[Any], None]]
_USUAL_NAMES = ("loss", "total_loss")


class StepLeftAlone(Exception):
    """Tracing the step again would change what it does."""


@dataclass(frozen=True)
class StepWrapper:
    """Code around each step. Wrappers with the same `key` are interchangeable."""

    key: Hashable
    around: Callable[..., Any]  # (model, step, *its arguments) -> what the step returns
    buffers: Sequence[Buffer] = ()  # that it writes to


@dataclass
class StepWrapping:
    wrappers: list[StepWrapper] = field(default_factory=list)
    # Sees the arguments of each call of the train function, and returns those to use.
    before_call: Callable[..., Any] | None = None
    installed: Any = None  # our function, while it replaces the model's
    plain: Any = None  # the model's own, to which the rest belongs
    # The ids of the variables that it trains, if it may have been traced.
    trained: set[int] = field(default_factory=set)
    compiled: dict[Hashable, Any] = field(default_factory=dict)  # by the wrappers
    is_running: bool = False


@contextlib.contextmanager
def wrapping_the_step(model: Any, wrapper: StepWrapper) -> Iterator[None]:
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
    """Make the next step use the settings as they are now. Return whether it will."""
    state = model_cache(model, StepWrapping)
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


def _uninstall(model: Any, state: StepWrapping) -> None:
    # Otherwise `compile` or the user has replaced it since.
    if state.installed is not None and model.train_function is state.installed:
        model.train_function = state.plain
    state.installed = None


def _install(model: Any, state: StepWrapping) -> None:
    _uninstall(model, state)
    if not state.wrappers or model.train_function is None:
        return
    if model.train_function is not state.plain:
        state.plain, state.compiled = model.train_function, {}
        state.trained = set()
    if not state.trained and model_cache(model, FitStart).had_train_function:
        state.trained = _ids(_optimized(model))
    wrappers = {each.key: each for each in state.wrappers}
    buffers = [*{id(b): b for i in wrappers.values() for b in i.buffers}.values()]

    def compile_step(step: Step, extra_metrics: int) -> Step:
        if (ours := state.compiled.pop(key := (*wrappers,), None)) is None:
            ours = keras_private.new_train_function(model, step, extra_metrics)
            _check_replaceable(model, state, ours)
        state.compiled = dict([*state.compiled.items(), (key, ours)][-_KEPT_FUNCTIONS:])
        found: Step = ours
        return found

    step = _step_of(model, [*wrappers.values()])
    function = ops.with_buffers(buffers, step, compile_step)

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


def _step_of(model: Any, wrappers: list[StepWrapper]) -> Step:
    # An old trace would pass the wrappers by, and a new one must not outlast them.
    train_step = ops.without_traces(model.train_step)

    def step(*arguments: Any, depth: int = 0) -> Any:
        if depth == len(wrappers):
            return train_step(*arguments)
        return wrappers[depth].around(
            model, lambda *inner: step(*inner, depth=depth + 1), *arguments
        )

    return lambda *arguments: step(*arguments)


def loss_name(model: Any, logged: Iterable[str], wanted: str | None) -> str | None:
    """Return which of a step's logs is its loss: by default, the first so named."""
    names = {name for name in logged if not name.startswith("val_")}
    in_order = [*_USUAL_NAMES, *(m.name for m in model.metrics), *sorted(names)]
    candidates = [wanted] if wanted else [x for x in in_order if "loss" in x]
    return next((name for name in candidates if name in names), None)


class LossObserver:
    """Reports the loss of each training step, and not that of evaluation.

    It reads what the loss's metric is given, since the logs hold a running mean.
    """

    def __init__(self, model: Any, listener: LossListener, wanted: str | None) -> None:
        self._listener, self._wanted = listener, wanted
        self._certain = (wanted,) if wanted else _USUAL_NAMES
        self._trackers = [
            m
            for m in model.metrics
            if ("loss" in m.name or m.name == wanted)
            # One that compares targets with predictions is given no loss.
            and not isinstance(m, keras.metrics.MeanMetricWrapper)
        ]
        # By thread, as TensorFlow traces each replica in its own.
        self._open: dict[int, tuple[Callable[[Any], None], dict[str, Any]]] = {}
        self._undo = contextlib.ExitStack()

    def __call__(self, model: Any, step: Any, *arguments: Any) -> Any:
        if not self._open:
            observer = intercepted(self._trackers, "update_state", self._observe)
            self._undo.enter_context(observer)
        observed: dict[str, Any] = {}
        report = self._listener()
        self._open[threading.get_ident()] = report, observed
        try:
            result = step(*arguments)
        finally:
            del self._open[threading.get_ident()]
            if not self._open:
                self._undo.close()
        logs = result[0] if isinstance(result, tuple) else result
        is_open = observed.keys().isdisjoint(self._certain) and isinstance(logs, dict)
        if is_open and (name := loss_name(model, logs, self._wanted)):
            # A step may log a metric under another name, or a value with no metric.
            others = [x for k, x in observed.items() if k not in logs]
            report(observed.get(name, (others or [logs[name]])[0]))
        return result

    def _observe(
        self, tracker: Any, update: Any, values: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if opened := self._open.get(threading.get_ident()):
            report, observed = opened
            if tracker.name in self._certain and observed.keys().isdisjoint(
                self._certain
            ):
                report(values)
            observed.setdefault(tracker.name, values)
        return update(values, *args, **kwargs)
