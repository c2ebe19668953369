"""Rows of the user's data, as NumPy arrays."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_adamtype.backend.active import ops


class Batch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None


def as_batch(data: Any) -> Batch:
    parts = keras.utils.unpack_x_y_sample_weight(data)
    return Batch(*(keras.tree.map_structure(as_array, part) for part in parts))


def as_array(values: Any) -> Any:
    """Return them as `fit` would convert them."""
    if values is None:
        return None
    is_tensor = keras.ops.is_tensor(values)
    array = np.asarray(ops.to_host(values) if is_tensor else values)
    if hasattr(values, "iloc") and array.ndim == 1:
        array = array[:, None]
    if array.dtype.kind in "OSU":
        is_text = array.size and isinstance(array.flat[0], str | bytes)
        return array.astype(object if is_text else keras.config.floatx())
    is_float = array.dtype.kind not in "iub"
    return array.astype(keras.config.floatx(), copy=False) if is_float else array


def leaves(arrays: Any) -> list[Any]:
    return [each for each in keras.tree.flatten(arrays) if each is not None]


def are_arrays(x: Any) -> bool:
    return bool(leaves(x)) and all(getattr(each, "shape", None) for each in leaves(x))


def rows_of(arrays: Any, rows: np.ndarray | slice) -> Any:
    def take(array: Any) -> Any:
        if array is None:
            return None
        if keras.ops.is_tensor(array) and not isinstance(rows, slice):
            return as_array(keras.ops.take(array, rows, 0))
        taken = getattr(array, "iloc", array)[rows]
        return as_array(taken.toarray() if hasattr(taken, "toarray") else taken)

    return keras.tree.map_structure(take, arrays)


def length(arrays: Any) -> int:
    return int(leaves(arrays)[0].shape[0])


def row_size(arrays: Any) -> int:
    return max(sum(math.prod(each.shape[1:]) for each in leaves(arrays)), 1)


def spread_over(start: int, stop: int, count: int) -> np.ndarray:
    """Return so many rows at most, in order, and the same ones each time."""
    count = min(count, stop - start)
    return start + np.sort(np.random.default_rng(0).choice(stop - start, count, False))


def with_class_weight(batch: Batch, class_weight: dict[int, float] | None) -> Batch:
    if not class_weight:
        return batch
    y = np.asarray(batch.y)
    if y.ndim > 1:
        y = y.argmax(-1) if y.shape[-1] > 1 else y[..., 0]
    weights = np.ones(y.shape, "float32")
    for label, weight in class_weight.items():
        weights[np.round(y) == int(label)] = weight
    return Batch(batch.x, batch.y, weights)
