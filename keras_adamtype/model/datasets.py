"""Keeps a reading of a dataset from changing what `fit` will get of it."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import isolation, keras_private
from keras_adamtype.failsafe import warn
from keras_adamtype.model import arrays, state


@contextlib.contextmanager
def left_as_it_was(dataset: Any) -> Iterator[None]:
    """Undo what reading does to the global seeds, its own seeds, and its order."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(isolation.rewinding_generators())
        undo.enter_context(isolation.keeping_dataset(dataset))
        for _, function in keras_private.pipeline_steps(dataset):
            for variable in function.variables:
                undo.callback(variable.assign, variable.numpy())
        for layer in (
            vars(dataset).values() if isinstance(dataset, keras.utils.PyDataset) else ()
        ):
            if isinstance(layer, keras.Layer):
                undo.callback(state.Snapshot(state.of_a_pass(layer)).restore)
        yield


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
    with isolation.rewinding_generators(), isolation.keeping_dataset(source):
        found = arrays.leaves(arrays.copied([*itertools.islice(source, 1)]))
    return [np.nan_to_num(x) if arrays.is_dense(x) else 0 for x in found]
