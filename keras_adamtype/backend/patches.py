"""What is replaced for a while on the objects of a user's program."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

Context = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def patched(owner: Any, **overrides: Any) -> Iterator[None]:
    """Set attributes for a while, unseen by Keras' tracking of them."""
    own = {name: x for name, x in vars(owner).items() if name in overrides}
    vars(owner).update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del vars(owner)[name]
        vars(owner).update(own)


@contextlib.contextmanager
def intercepted(
    owners: list[Any], name: str, around: Callable[..., Any]
) -> Iterator[None]:
    """Have `around(owner, method, *arguments)` stand in for a method of each owner."""
    with contextlib.ExitStack() as undo:
        for owner in owners:
            method = getattr(owner, name)
            stand_in = functools.wraps(method)(functools.partial(around, owner, method))
            undo.enter_context(patched(owner, **{name: stand_in}))
        yield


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
