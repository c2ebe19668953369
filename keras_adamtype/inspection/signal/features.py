"""Boils a tensor of any size down to a few hundred columns.

`xp` is `keras.ops` for a layer's output, on the device, and NumPy for the inputs.
"""

import math
from typing import Any

import numpy as np

from keras_adamtype.model import arrays

WIDTH = 256
# Places along an axis are whole numbers below this, whatever the axis' length.
PLACES = 2**13
_FEWEST_CELLS = {1: 4, 2: 4}  # along each axis, by the count of axes


def at_places(xp: Any, x: Any, places: Any) -> Any:
    """Return one line for each of the places (rows, count, axes) in each row."""
    lines, sizes = xp.reshape(x, (-1, x.shape[-1])), tuple(x.shape[1:-1])
    index = xp.arange(x.shape[0])[:, None]
    for axis, size in enumerate(sizes):
        index = index * size + places[..., axis] * size // PLACES
    return xp.take(lines, xp.reshape(index, (-1,)), axis=0) if sizes else lines


def views(xp: Any, x: Any, places: Any, width: int = WIDTH) -> list[Any]:
    """Return ways to look at it. A word counts anywhere, and a stroke where it is."""
    x = xp.expand_dims(x, -1) if len(x.shape) == 1 else x
    sizes = tuple(x.shape[1:-1])
    if axes := places.shape[-1]:
        is_aligned = len(sizes) == axes
        return [_folded(xp, at_places(xp, x, places), width)] if is_aligned else []
    if not sizes:
        return [_folded(xp, x, width)]
    fitting = int((width / x.shape[-1]) ** (1 / len(sizes)))
    cells, coarse = max(fitting, _FEWEST_CELLS.get(len(sizes), 2)), x
    for axis, size in enumerate(sizes, 1):
        if size > cells:
            coarse = _pooled(xp, coarse, axis, cells)
    found = [
        xp.mean(x, axis=tuple(range(1, len(sizes) + 1))),
        xp.reshape(coarse, (x.shape[0], -1)),
    ]
    found += [x[:, -1]] if len(sizes) == 1 else []
    return [_folded(xp, each, width) for each in found]


def of_inputs(x: Any, places: np.ndarray) -> list[np.ndarray]:
    """Return the views of all inputs side by side. Whole numbers may be ids."""
    numbers = [each for each in arrays.leaves(x) if each.dtype.kind in "fiub"]
    for each in filter(np.iscomplexobj, arrays.leaves(x)):
        numbers += [each.real, each.imag]
    seen = [views(np, each.astype("float32"), places, 2 * WIDTH) for each in numbers]
    seen = [each for each in seen if each]
    found = [
        _folded(np, np.hstack([each[i % len(each)] for each in seen]), 2 * WIDTH)
        for i in range(max(map(len, seen), default=0))
    ]
    bags = [_bag(each, places, i) for i, each in enumerate(numbers) if each.ndim <= 2]
    return found + ([np.sum(bags, 0)] if bags and places.shape[-1] < 2 else [])


def padding(x: Any) -> float:
    """Return the share of the longest input's steps that only repeat its last."""
    longest = max(arrays.leaves(x), key=lambda each: (*each.shape, 0)[1])
    if longest.ndim < 2:
        return 0.0
    steps = longest.reshape(*longest.shape[:2], -1)
    is_same = (steps == steps[:, -1:]).all(-1)[:, -2::-1]
    return float(np.cumprod(is_same, 1).sum(1).mean() / steps.shape[1])


def _bag(ids: np.ndarray, places: np.ndarray, salt: int) -> np.ndarray:
    ids = ids.reshape(len(ids), -1)
    ids = at_places(np, ids[..., None], places) if places.shape[-1] else ids
    bag = np.zeros((len(ids), 2 * WIDTH), "float32")
    if not (ids % 1).any():
        # Filler would swamp a count.
        columns = (ids.astype("int64") + 37 * salt) % bag.shape[1]
        np.put_along_axis(bag, columns, 1, 1)
    return bag


def _pooled(xp: Any, x: Any, axis: int, cells: int) -> Any:
    """Return the means of so many equal stretches along an axis."""
    x = xp.swapaxes(x, axis, -1)
    # The matrix below grows with the axis, so a long one is shortened first.
    if (stride := x.shape[-1] // (4 * cells)) > 1:
        size = x.shape[-1] // stride
        x = xp.reshape(x[..., : size * stride], (*x.shape[:-1], size, stride))
        x = xp.mean(x, axis=-1)
    size = x.shape[-1]
    members = np.arange(size)[:, None] * cells // size == np.arange(cells)
    means = xp.matmul(x, np.asarray(members / members.sum(0), "float32"))
    return xp.swapaxes(means, axis, -1)


def _folded(xp: Any, x: Any, width: int) -> Any:
    """A random projection that needs no matrix: add columns up, under random signs."""
    if (count := x.shape[-1]) <= width:
        return x
    signs = np.random.default_rng(0).choice(np.array([-1, 1], "float32"), count)
    turns = math.ceil(count / width)
    padded = xp.pad(xp.multiply(x, signs), ((0, 0), (0, turns * width - count)))
    return xp.sum(xp.reshape(padded, (-1, turns, width)), axis=1)
