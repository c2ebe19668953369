"""Keeps a reading of a dataset from changing what `fit` will get of it."""

import contextlib
import copy
import itertools
import numbers
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.failsafe import warn
from keras_adamtype.model import arrays, state

_MOST_COPIED = 2**26  # bytes
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_PLAIN = (np.ndarray, np.generic, numbers.Number, str, bytes, type(None), *_GENERATORS)


@contextlib.contextmanager
def left_as_it_was(dataset: Any) -> Iterator[None]:
    """Undo what reading does to the global seeds, its layers' seeds, and its order."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(state.keeping_randomness())
        for _, function in keras_private.pipeline_steps(dataset):
            for variable in function.variables:
                undo.callback(variable.assign, variable.numpy())
        if isinstance(dataset, keras.utils.PyDataset):
            undo.enter_context(_on_copies(vars(dataset)))
        yield


@contextlib.contextmanager
def _on_copies(attributes: dict[str, Any]) -> Iterator[None]:
    layers = [x for x in attributes.values() if isinstance(x, keras.Layer)]
    seeds = state.Snapshot(v for layer in layers for v in state.of_a_pass(layer))
    own, data = (
        dict(attributes),
        {k: x for k, x in attributes.items() if not callable(x)},
    )
    parts = keras.tree.flatten(data)
    # All or none: putting back half of a shuffle would part inputs from their targets.
    is_copied = all(isinstance(x, _PLAIN) for x in parts) and (
        arrays.size_in_bytes(parts) <= _MOST_COPIED
    )
    attributes.update(copy.deepcopy(data) if is_copied else {})
    try:
        yield
    finally:
        seeds.restore()
        if is_copied:
            attributes.clear()
        # An epoch's number can always go back.
        attributes.update({k: x for k, x in own.items() if is_copied or type(x) is int})


def check_that_it_starts_again(dataset: Any, read: int) -> None:
    """A dataset around a generator object goes on from where it was left."""
    for source in _python_sources(dataset):
        first, second = _first_of(source), _first_of(source)
        cure = "Make the generator anew for `fit`, or pass the function that makes it."
        if not second:
            raise ValueError(
                f"`x` can be read only once, and reading it has used it up. {cure}"
            )
        if not all(map(np.array_equal, first, second)):
            warn(
                "`x` gave other data when it was started again. If it draws on a "
                f"generator object, about {read} batches of that are gone. {cure}"
            )


def _python_sources(dataset: Any) -> list[Any]:
    """Return the parts of a dataset that only an iterator of the user's can read."""
    inner = getattr(dataset, "dataset", None)
    if hasattr(dataset, "collate_fn") and hasattr(inner, "__iter__"):
        return [inner]
    return [
        stage
        for stage, function in keras_private.pipeline_steps(dataset)
        if any(op.type == "GeneratorDataset" for op in function.graph.get_operations())
    ]


def _first_of(source: Any) -> list[Any]:
    with state.keeping_randomness():
        found = arrays.leaves(arrays.copied([*itertools.islice(source, 1)]))
    return [np.nan_to_num(x) if arrays.is_dense(x) else 0 for x in found]
