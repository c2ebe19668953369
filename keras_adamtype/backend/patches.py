"""Temporary changes to the objects of a user's program, and a cache on its model."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_adamtype.backend.protocol import Context, T

# Replaces a method: `around(owner, method, *arguments, **keywords)`.
Around = Callable[..., Any]
CACHE_ATTRIBUTE = "_keras_adamtype"
_ABSENT = object()
_lock = threading.RLock()
# For each patched attribute, the value that each of its patches hides, oldest first.
_hidden: dict[tuple[int, str], dict[object, Any]] = {}


@contextlib.contextmanager
def patched(owner: Any, /, **overrides: Any) -> Iterator[None]:
    """Set attributes, unseen by Keras' tracking. Patches may end in any order."""
    patch, attributes = object(), vars(owner)
    with _lock:
        for name, value in overrides.items():
            hidden = _hidden.setdefault((id(owner), name), {})
            hidden[patch], attributes[name] = attributes.get(name, _ABSENT), value
    try:
        yield
    finally:
        with _lock:
            for name in overrides:
                _remove(patch, owner, name)


def unpatched_attributes(owner: Any) -> dict[str, Any]:
    """Return the object's attributes as they would be without any of our patches."""
    with _lock:
        attributes = dict(vars(owner))
        for name in attributes:
            if hidden := _hidden.get((id(owner), name)):
                attributes[name] = next(iter(hidden.values()))
    return {k: x for k, x in attributes.items() if x is not _ABSENT}


def _remove(patch: object, owner: Any, name: str) -> None:
    hidden = _hidden[id(owner), name]
    later = [*hidden][[*hidden].index(patch) + 1 :]
    value = hidden.pop(patch)
    if later:
        hidden[later[0]] = value
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
    if not hidden:
        del _hidden[id(owner), name]


@contextlib.contextmanager
def intercepted(
    owners: Iterable[Any], name: str, around: Around, in_all_threads: bool = True
) -> Iterator[None]:
    """Replace a method of each owner by `around`."""
    thread, is_active = threading.get_ident(), True

    def replacement(
        owner: Any, method: Any, /, *arguments: Any, **keywords: Any
    ) -> Any:
        # A later patch that outlives this one still calls it.
        if is_active and (in_all_threads or threading.get_ident() == thread):
            return around(owner, method, *arguments, **keywords)
        return method(*arguments, **keywords)

    with contextlib.ExitStack() as undo:
        for owner in owners:
            method = getattr(owner, name)
            wrapper = functools.wraps(method)(
                functools.partial(replacement, owner, method)
            )
            undo.enter_context(patched(owner, **{name: wrapper}))
        try:
            yield
        finally:
            is_active = False


def after_build(optimizer: Any, action: Callable[[], None]) -> Context:
    def build(_: Any, method: Any, variables: Any) -> None:
        was_built = optimizer.built
        method(variables)
        if not was_built:
            action()

    return intercepted([optimizer], "build", build)


@contextlib.contextmanager
def before_each_save(model: Any, action: Callable[[], None]) -> Iterator[None]:
    def save(_: Any, method: Any, *arguments: Any, **keywords: Any) -> Any:
        action()
        return method(*arguments, **keywords)

    with intercepted([model], "save", save), intercepted([model], "save_weights", save):
        yield


def around_assign(variables: list[Any], around: Around) -> Context:
    return intercepted(variables, "assign", around)


def around_schedule(schedulers: list[Any], around: Around) -> Context:
    return intercepted(schedulers, "schedule", around)


class _ModelCache:
    """No container, so that Keras does not search it when it saves."""

    def __init__(self) -> None:
        self.by_kind: dict[Any, Any] = {}


def model_cache(model: Any, kind: Callable[[], T]) -> T:
    """Return the model's one instance of `kind`."""
    if vars(model).get(CACHE_ATTRIBUTE) is None:
        vars(model)[CACHE_ATTRIBUTE] = _ModelCache()
    by_kind = vars(model)[CACHE_ATTRIBUTE].by_kind
    if kind not in by_kind:
        by_kind[kind] = kind()
    found: T = by_kind[kind]
    return found


def observing_gradients(
    optimizer: Any, observe: Callable[[list[Any], Any], None]
) -> Context:
    """Before each step, give `observe` the (gradient, variable) pairs and the rate."""
    step = optimizer._backend_update_step

    def observed_step(grads: Any, variables: Any, learning_rate: Any) -> Any:
        observe(list(zip(grads, variables, strict=True)), learning_rate)
        return step(grads, variables, learning_rate)

    return patched(optimizer, _backend_update_step=observed_step)
