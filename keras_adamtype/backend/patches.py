"""Temporary changes to the objects of a user's program, and a cache on its model.

`patched` sets an attribute for a while, and `intercepted` builds on it to wrap a
method. Only the back end folders may call those two. The rest of the package uses the
named patches below, so that every patch is easy to find.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_adamtype.backend.protocol import Context, GradientObserver, T

# Replaces a method: `around(owner, method, *arguments, **keywords)`.
Around = Callable[..., Any]
CACHE_ATTRIBUTE = "_keras_adamtype"
_ABSENT = object()  # stands for an attribute that the object itself did not have
_lock = threading.RLock()
# (id of the owner, attribute) -> {patch: the value that it hides}, oldest patch first.
_hidden: dict[tuple[int, str], dict[object, Any]] = {}


@contextlib.contextmanager
def patched(owner: Any, /, **overrides: Any) -> Iterator[None]:
    """Set attributes of `owner` within this context, unseen by Keras' tracking.

    Several patches of one attribute may end in any order.
    """
    patch = object()  # identifies this patch among others of the same attribute
    attributes = vars(owner)
    with _lock:
        for name, value in overrides.items():
            hidden = _hidden.setdefault((id(owner), name), {})
            hidden[patch] = attributes.get(name, _ABSENT)
            attributes[name] = value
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
    """End one patch of an attribute, and leave any later patches of it in force."""
    hidden = _hidden[id(owner), name]
    patches = list(hidden)
    later = patches[patches.index(patch) + 1 :]
    value = hidden.pop(patch)
    if later:
        # The next patch must not bring this one's value back when it ends.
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
    """Route a method of each owner through `around`, within this context.

    Args:
        owners: The objects to patch.
        name: The name of the method.
        around: Called as `around(owner, method, *arguments, **keywords)`.
        in_all_threads: If False, calls from other threads go straight to the method.
    """
    thread = threading.get_ident()
    is_active = True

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
    """Call `action` just after the optimizer is first built."""

    def build(_: Any, method: Any, variables: Any) -> None:
        was_built = optimizer.built
        method(variables)
        if not was_built:
            action()

    return intercepted([optimizer], "build", build)


@contextlib.contextmanager
def before_each_save(model: Any, action: Callable[[], None]) -> Iterator[None]:
    """Call `action` before each `model.save` and `model.save_weights`."""

    def save(_: Any, method: Any, *arguments: Any, **keywords: Any) -> Any:
        action()
        return method(*arguments, **keywords)

    with intercepted([model], "save", save), intercepted([model], "save_weights", save):
        yield


def around_assign(variables: list[Any], around: Around) -> Context:
    """Route `assign` of these variables through `around`."""
    return intercepted(variables, "assign", around)


def around_schedule(schedulers: list[Any], around: Around) -> Context:
    """Route `schedule` of these `LearningRateScheduler`s through `around`."""
    return intercepted(schedulers, "schedule", around)


class _ModelCache:
    """Holds our objects on a model. Keras would search a plain dict when it saves."""

    def __init__(self) -> None:
        self.by_kind: dict[Any, Any] = {}


def model_cache(model: Any, kind: Callable[[], T]) -> T:
    """Return the model's one instance of the class `kind`, created on first use."""
    if vars(model).get(CACHE_ATTRIBUTE) is None:
        vars(model)[CACHE_ATTRIBUTE] = _ModelCache()
    by_kind = vars(model)[CACHE_ATTRIBUTE].by_kind
    if kind not in by_kind:
        by_kind[kind] = kind()
    instance: T = by_kind[kind]
    return instance


def observing_gradients(optimizer: Any, observe: GradientObserver) -> Context:
    """Call `observe` before each update of a Keras optimizer, on JAX or PyTorch."""
    step = optimizer._backend_update_step

    def observed_step(grads: Any, variables: Any, learning_rate: Any) -> Any:
        observe(list(zip(grads, variables, strict=True)), learning_rate)
        return step(grads, variables, learning_rate)

    return patched(optimizer, _backend_update_step=observed_step)
