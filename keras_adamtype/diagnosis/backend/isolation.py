"""Protects what no copy can cover: global random generators, and a dataset's state."""

import contextlib
import copy
import numbers
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.patches import Around, intercepted, patched
from keras_adamtype.diagnosis.backend.active import model_ops

_MOST_COPIED = 2**26  # bytes
# A loader's sampler's generator, or that of a transform of a subset of its dataset.
_SEARCH_DEPTH = 5
_VALUES = np.ndarray, np.generic, numbers.Number, str, bytes, type(None)


@contextlib.contextmanager
def _around_global_draws(around: Around, in_all_threads: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module, kind in (random, random.Random), (np.random, np.random.RandomState):
            for name in filter(vars(module).__contains__, dir(kind)):
                if not name.startswith("_"):
                    undo.enter_context(
                        intercepted([module], name, around, in_all_threads)
                    )
        yield


@contextlib.contextmanager
def private_generators() -> Iterator[None]:
    """Have this thread draw from copies of the global generators.

    The originals are never rewound, since a data loader's thread may be using them.
    """
    bits = copy.deepcopy(np.random.get_bit_generator())  # type: ignore[attr-defined]
    copies: dict[Any, Any] = {
        random: random.Random(),
        np.random: np.random.RandomState(bits),
    }
    copies[random].setstate(random.getstate())

    def draw(module: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return getattr(copies[module], function.__name__)(*arguments, **keywords)

    with _around_global_draws(draw, in_all_threads=False):
        yield


@contextlib.contextmanager
def rewinding_generators(may_draw: bool = True) -> Iterator[Callable[[], None]]:
    """Put the global generators back at the end, and yield what does so sooner.

    This is for work that starts threads of its own. If a thread that was already
    running draws meanwhile, nothing is rewound: it would draw the same numbers again.
    Unless the work `may_draw` from them, Python's and NumPy's are left alone.
    """
    others = {x.ident for x in threading.enumerate() if _is_the_users(x)}
    others.discard(threading.get_ident())
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    is_shared = not may_draw

    def draw(_: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal is_shared
        is_shared |= threading.get_ident() in others
        return function(*arguments, **keywords)

    def rewind() -> None:
        rewind_the_framework()
        if not is_shared:
            random.setstate(python)
            np.random.set_state(numpy)

    with contextlib.ExitStack() as undo:
        rewind_the_framework = undo.enter_context(model_ops.rewinding_generator())
        if others and may_draw:
            undo.enter_context(_around_global_draws(draw, in_all_threads=True))
        try:
            yield rewind
        finally:
            rewind()


def _is_the_users(thread: threading.Thread) -> bool:
    """Python lists `tf.data`'s threads too, once they have run a generator."""
    return not thread.name.startswith("Dummy")


@contextlib.contextmanager
def keeping_dataset(dataset: Any) -> Iterator[None]:
    """Undo what reading does to its generators, and to a `PyDataset`'s order."""
    copies: dict[int, Any] = {}
    with contextlib.ExitStack() as undo:
        if isinstance(dataset, keras.utils.PyDataset):
            undo.enter_context(_on_copied_attributes(vars(dataset)))
        for owner, name, generator in [*_generators_in(dataset, _SEARCH_DEPTH)]:
            undo.enter_context(
                patched(owner, **{name: copy.deepcopy(generator, copies)})
            )
        if getattr(dataset, "persistent_workers", False):
            undo.enter_context(patched(dataset, persistent_workers=False))
        yield


@contextlib.contextmanager
def _on_copied_attributes(attributes: dict[str, Any]) -> Iterator[None]:
    own = dict(attributes)
    data = {k: x for k, x in own.items() if not callable(x)}
    parts = keras.tree.flatten(data)
    # All or none: putting back half of a shuffle would part inputs from their targets.
    is_copied = all(map(_is_plain, parts)) and (
        sum(getattr(x, "nbytes", 0) for x in parts) <= _MOST_COPIED
    )
    attributes.update(copy.deepcopy(data) if is_copied else {})
    try:
        yield
    finally:
        if is_copied:
            attributes.clear()
        # An epoch's number can always go back.
        attributes.update({k: x for k, x in own.items() if is_copied or type(x) is int})


def _generators_in(owner: Any, depth: int) -> Iterator[tuple[Any, str, Any]]:
    """Yield each random generator among its attributes, and among theirs."""
    if not depth or isinstance(owner, type | type(random) | keras.Layer):
        return
    if isinstance(owner, list | tuple):
        # Of a list of transforms or datasets, and not of every row.
        for each in owner[:100]:
            yield from _generators_in(each, depth - 1)
    for name, value in [*getattr(owner, "__dict__", {}).items()]:
        if _is_a_generator(value):
            yield owner, name, value
        else:
            yield from _generators_in(value, depth - 1)


def _is_a_generator(x: Any) -> bool:
    kinds = np.random.Generator, np.random.RandomState
    is_torchs = hasattr(type(x), "manual_seed")
    return isinstance(x, kinds) or type(x) is random.Random or is_torchs


def _is_plain(x: Any) -> bool:
    return isinstance(x, _VALUES) or _is_a_generator(x)
