"""Reduces the inputs, or a layer's output, to a few hundred features for a probe.

The argument `xp` is `keras.ops` for a layer's output, which stays on the device, and
NumPy for the inputs.

Where the targets are sequences or masks, features are taken at sampled `positions`: an
integer array of shape (rows, samples per row, spatial axes). Otherwise that array has
no spatial axes, and each row gives one sample.
"""

import math
from typing import Any

import numpy as np

from keras_adamtype.diagnosis.model import arrays

# The most features of a layer, and of the inputs.
WIDTH = 256
_INPUT_WIDTH = 2 * WIDTH
# A position is a fraction of its axis with this denominator, so that it means the same
# place in a mask and in a feature map of another size.
POSITION_SCALE = 2**13
# The coarse grid's fewest cells along each axis, by the count of spatial axes.
_FEWEST_CELLS = {1: 4, 2: 4}
# Shifts the ids of each further input, so that equal ids fall in other columns.
_ID_OFFSET = 37


def at_positions(xp: Any, x: Any, positions: Any) -> Any:
    """Gather the last axis of `x` at the positions, as a table of samples."""
    vectors = xp.reshape(x, (-1, x.shape[-1]))
    sizes = tuple(x.shape[1:-1])
    index = xp.arange(x.shape[0])[:, None]
    for axis, size in enumerate(sizes):
        index = index * size + positions[..., axis] * size // POSITION_SCALE
    return xp.take(vectors, xp.reshape(index, (-1,)), axis=0) if sizes else vectors


def feature_sets(xp: Any, x: Any, positions: Any, width: int = WIDTH) -> list[Any]:
    """Return tables of at most `width` features of `x`. Each gets its own probe.

    With spatial positions, the one table is `x` at those, if it has the same axes.
    Otherwise an image or a sequence gives its mean and a coarse grid, and a sequence
    its last step too.
    """
    x = xp.expand_dims(x, -1) if len(x.shape) == 1 else x
    sizes = tuple(x.shape[1:-1])
    if axes := positions.shape[-1]:
        if len(sizes) != axes:
            return []
        return [_project(xp, at_positions(xp, x, positions), width)]
    if not sizes:
        return [_project(xp, x, width)]
    cells_that_fit = int((width / x.shape[-1]) ** (1 / len(sizes)))
    cells = max(cells_that_fit, _FEWEST_CELLS.get(len(sizes), 2))
    grid = x
    for axis, size in enumerate(sizes, 1):
        if size > cells:
            grid = _average_pool(xp, grid, axis, cells)
    tables = [
        xp.mean(x, axis=tuple(range(1, len(sizes) + 1))),
        xp.reshape(grid, (x.shape[0], -1)),
    ]
    if len(sizes) == 1:
        tables.append(x[:, -1])
    return [_project(xp, table, width) for table in tables]


def input_feature_sets(x: Any, positions: np.ndarray) -> list[np.ndarray]:
    """Return the feature sets of all inputs side by side, and a bag of their ids."""
    numeric = [array for array in arrays.leaves(x) if array.dtype.kind in "fiub"]
    for array in filter(np.iscomplexobj, arrays.leaves(x)):
        numeric += [array.real, array.imag]
    by_input = [
        sets
        for array in numeric
        if (sets := feature_sets(np, array.astype("float32"), positions, _INPUT_WIDTH))
    ]
    tables = []
    for i in range(max(map(len, by_input), default=0)):
        # An input with fewer sets repeats them.
        side_by_side = np.hstack([sets[i % len(sets)] for sets in by_input])
        tables.append(_project(np, side_by_side, _INPUT_WIDTH))
    bags = [
        _bag_of_ids(array, positions, i)
        for i, array in enumerate(numeric)
        if array.ndim <= 2
    ]
    if bags and positions.shape[-1] < 2:
        tables.append(np.sum(bags, 0))
    return tables


def concatenate_batches(*batches: np.ndarray) -> np.ndarray:
    """Join batches of features, padding those of short sequences, which have fewer."""
    if batches[0].ndim != 2:
        return np.concatenate(batches)
    width = max(batch.shape[1] for batch in batches)
    padded = [np.pad(x, ((0, 0), (0, width - x.shape[1]))) for x in batches]
    return np.concatenate(padded)


def padding_share(x: Any) -> float:
    """Return the share of the longest input's steps that only repeat its last step."""
    longest = max(arrays.leaves(x), key=lambda a: a.shape[1] if a.ndim > 1 else 0)
    if longest.ndim < 2:
        return 0.0
    steps = longest.reshape(*longest.shape[:2], -1)
    equals_last = (steps == steps[:, -1:]).all(-1)
    # Count backwards from the last step but one, until a step differs.
    repeats = np.cumprod(equals_last[:, -2::-1], 1).sum(1)
    return float(repeats.mean() / steps.shape[1])


def _bag_of_ids(ids: np.ndarray, positions: np.ndarray, input_index: int) -> np.ndarray:
    """Mark which ids each sample holds. All is 0 unless they are whole numbers."""
    ids = ids.reshape(len(ids), -1)
    if positions.shape[-1]:
        ids = at_positions(np, ids[..., None], positions)
    bag = np.zeros((len(ids), _INPUT_WIDTH), "float32")
    if not (ids % 1).any():
        # Presence, since padding would dominate a count.
        columns = (ids.astype("int64") + _ID_OFFSET * input_index) % _INPUT_WIDTH
        np.put_along_axis(bag, columns, values=1, axis=1)
    return bag


def _average_pool(xp: Any, x: Any, axis: int, cells: int) -> Any:
    """Shorten an axis of `x` to the means of `cells` equal stretches."""
    x = xp.swapaxes(x, axis, -1)
    # The matrix below grows with the axis, so a long one is shortened first.
    if (stride := x.shape[-1] // (4 * cells)) > 1:
        size = x.shape[-1] // stride
        x = xp.reshape(x[..., : size * stride], (*x.shape[:-1], size, stride))
        x = xp.mean(x, axis=-1)
    size = x.shape[-1]
    is_in_cell = np.arange(size)[:, None] * cells // size == np.arange(cells)
    means = xp.matmul(x, np.asarray(is_in_cell / is_in_cell.sum(0), "float32"))
    return xp.swapaxes(means, axis, -1)


def _project(xp: Any, table: Any, width: int) -> Any:
    """Narrow a table to `width` columns, by adding columns up under random signs."""
    if (count := table.shape[-1]) <= width:
        return table
    signs = np.random.default_rng(0).choice(np.array([-1, 1], "float32"), count)
    blocks = math.ceil(count / width)
    padded = xp.pad(xp.multiply(table, signs), ((0, 0), (0, blocks * width - count)))
    return xp.sum(xp.reshape(padded, (-1, blocks, width)), axis=1)
