"""What outlasts a `fit` of one model, so that the next compiles nothing.

It sits on the model, since it refers to it: a weak map would keep both alive.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class _Kept:
    """No container, so that Keras does not search it when it saves."""

    def __init__(self) -> None:
        self.by_kind: dict[Any, Any] = {}


def kept(model: Any, kind: Callable[[], T]) -> T:
    """Return the model's one instance of `kind`."""
    by_kind = vars(model).setdefault("_keras_adamtype", _Kept()).by_kind
    if kind not in by_kind:
        by_kind[kind] = kind()
    found: T = by_kind[kind]
    return found
