"""Protects what no copy of a model covers: global random generators, and datasets.

A forward pass uses `private_generators`. A trial or a reading of a dataset, which may
start threads, uses `rewinding_generators`. A reading also uses `keeping_dataset`.
"""

import contextlib
import copy
import numbers
import random
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.patches import Around, intercepted, patched
from keras_adamtype.diagnosis.backend.active import model_ops

_MOST_COPIED_BYTES = 2**26
# Deep enough for the generator of a transform of a subset of a loader's dataset.
_SEARCH_DEPTH = 5
# Enough for a list of transforms or datasets, without visiting a list of rows.
_MOST_ITEMS_SEARCHED = 100
_PLAIN_TYPES = np.ndarray, np.generic, numbers.Number, str, bytes, type(None)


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

    with _intercepting_global_draws(draw, in_all_threads=False):
        yield


@contextlib.contextmanager
def rewinding_generators(may_draw: bool = True) -> Iterator[Callable[[], None]]:
    """Rewind the global generators on exit. Yield a function that does so sooner.

    This is for work that starts threads of its own. If a thread that was already
    running draws meanwhile, Python's and NumPy's generators are not rewound: that
    thread would draw the same numbers again.

    Args:
        may_draw: Whether the work may draw from those two. If not, they are left alone.
    """
    other_threads = {x.ident for x in threading.enumerate() if _is_a_python_thread(x)}
    other_threads.discard(threading.get_ident())
    python_state = random.getstate()
    numpy_state = np.random.get_state(legacy=False)
    must_not_rewind = not may_draw

    def draw(_: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal must_not_rewind
        must_not_rewind |= threading.get_ident() in other_threads
        return function(*arguments, **keywords)

    def rewind() -> None:
        rewind_framework()
        if not must_not_rewind:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    with contextlib.ExitStack() as undo:
        rewind_framework = undo.enter_context(model_ops.rewinding_generator())
        if other_threads and may_draw:
            undo.enter_context(_intercepting_global_draws(draw, in_all_threads=True))
        try:
            yield rewind
        finally:
            rewind()


@contextlib.contextmanager
def keeping_dataset(dataset: Any) -> Iterator[None]:
    """Undo what reading does to a dataset's random generators and to its order."""
    copies: dict[int, Any] = {}
    with contextlib.ExitStack() as undo:
        if isinstance(dataset, keras.utils.PyDataset):
            undo.enter_context(_restoring_attributes(vars(dataset)))
        for owner, name, generator in [*_generators_in(dataset, _SEARCH_DEPTH)]:
            undo.enter_context(
                patched(owner, **{name: copy.deepcopy(generator, copies)})
            )
        if getattr(dataset, "persistent_workers", False):
            undo.enter_context(patched(dataset, persistent_workers=False))
        yield


@contextlib.contextmanager
def _intercepting_global_draws(around: Around, in_all_threads: bool) -> Iterator[None]:
    """Route the drawing functions of `random` and `np.random` through `around`."""
    with contextlib.ExitStack() as undo:
        for module, kind in (random, random.Random), (np.random, np.random.RandomState):
            for name in filter(vars(module).__contains__, dir(kind)):
                if not name.startswith("_"):
                    undo.enter_context(
                        intercepted([module], name, around, in_all_threads)
                    )
        yield


def _is_a_python_thread(thread: threading.Thread) -> bool:
    """Whether Python started a thread. It lists those of `tf.data` as "Dummy"."""
    return not thread.name.startswith("Dummy")


@contextlib.contextmanager
def _restoring_attributes(attributes: dict[str, Any]) -> Iterator[None]:
    """Let a `PyDataset` work on copies of its `attributes`, and restore them on exit.

    If they are too large or are not plain data, only the integers are restored.
    """
    originals = dict(attributes)
    data = {k: x for k, x in originals.items() if not callable(x)}
    parts = keras.tree.flatten(data)
    # All or none: putting back half of a shuffle would part inputs from their targets.
    is_copied = all(map(_is_plain_data, parts)) and (
        sum(getattr(x, "nbytes", 0) for x in parts) <= _MOST_COPIED_BYTES
    )
    attributes.update(copy.deepcopy(data) if is_copied else {})
    try:
        yield
    finally:
        if is_copied:
            attributes.clear()
        # An epoch's number can always go back.
        attributes.update(
            {k: x for k, x in originals.items() if is_copied or type(x) is int}
        )


def _generators_in(owner: Any, depth: int) -> Iterator[tuple[Any, str, Any]]:
    """Yield (owner, attribute name, generator) for each one within `depth` levels."""
    if not depth or isinstance(owner, type | types.ModuleType | keras.Layer):
        return
    if isinstance(owner, list | tuple):
        for item in owner[:_MOST_ITEMS_SEARCHED]:
            yield from _generators_in(item, depth - 1)
    for name, value in [*getattr(owner, "__dict__", {}).items()]:
        if _is_random_generator(value):
            yield owner, name, value
        else:
            yield from _generators_in(value, depth - 1)


def _is_random_generator(x: Any) -> bool:
    """Whether `x` is a random generator of Python, NumPy or PyTorch."""
    kinds = np.random.Generator, np.random.RandomState
    is_torchs = hasattr(type(x), "manual_seed")
    return isinstance(x, kinds) or type(x) is random.Random or is_torchs


def _is_plain_data(x: Any) -> bool:
    """Whether `x` is an array, a scalar or a generator, and so is safe to copy."""
    return isinstance(x, _PLAIN_TYPES) or _is_random_generator(x)
