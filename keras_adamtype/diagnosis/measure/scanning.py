"""Cheap passes over arrays: their extremes, missing values, and rows that recur."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.diagnosis.facts.setup import Flaw, Overlap, Repeats
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import is_dense, rows_of

_SCANNED_VALUES = 2**21  # values
_HUGE = 1e20
_NINES = [10.0**digits - 1 for digits in range(3, 8)]
_APART = 20  # times the range of a column's other values
_HASHED_VALUES = 4096  # of a row
# Measurements in so many columns, of so many values each, never agree by chance.
_RICH_COLUMNS, _RICH_VALUES = 4, 12


@dataclass(frozen=True)
class Scan:
    rows: int
    low: float  # of the finite values
    high: float
    is_constant: bool
    flaw: Flaw | None


def named(arrays: Any, root: str) -> Iterator[tuple[str, Any]]:
    """Yield each array with the code that would name it."""
    for path, array in keras.tree.flatten_with_path(arrays):
        if array is not None:
            yield root + "".join(f"[{key!r}]" for key in path), array


def scan(name: str, array: Any, rows: int, first_row: int = 0) -> Scan | None:
    """Return what the first `rows` hold, or None for text and sparse matrices."""
    if hasattr(array, "toarray") or not is_dense(array):
        return None
    lows: Any = None
    highs: Any = None
    flaw = None
    for start, chunk in _chunks(array, rows):
        if chunk.dtype.kind not in "fiub" or not chunk.size:
            return None
        low, high = chunk.min(0).astype("float64"), chunk.max(0).astype("float64")
        if not np.isfinite(high - low).all():
            is_bad = ~np.isfinite(chunk)
            flaw = flaw or _first(name, array, chunk, is_bad, first_row + start)
            chunk = np.where(is_bad, np.nan, chunk)
            low, high = np.fmin.reduce(chunk), np.fmax.reduce(chunk)
        elif not flaw and (is_bad := _sentinels(chunk, low, high)) is not None:
            flaw = _first(name, array, chunk, is_bad, first_row + start)
        lows = low if lows is None else np.fmin(lows, low)
        highs = high if highs is None else np.fmax(highs, high)
    if lows is None:
        return None
    low, high = np.fmin.reduce(lows, None), np.fmax.reduce(highs, None)
    return Scan(rows, float(low), float(high), bool(np.all(lows == highs)), flaw)


def joined(first: Scan | None, second: Scan | None) -> Scan | None:
    if not (first and second):
        return first or second
    is_same = (first.low, first.high) == (second.low, second.high)
    return Scan(
        first.rows + second.rows,
        float(np.fmin(first.low, second.low)),
        float(np.fmax(first.high, second.high)),
        # Rows are compared only within a batch.
        first.is_constant and second.is_constant and is_same and second.rows > 1,
        first.flaw or second.flaw,
    )


def _chunks(array: Any, rows: int) -> Iterator[tuple[int, np.ndarray]]:
    size = max(_SCANNED_VALUES // max(math.prod(array.shape[1:]), 1), 1)
    for start in range(0, rows, size):
        yield start, rows_of(array, slice(start, min(start + size, rows)))


def _sentinels(chunk: np.ndarray, low: Any, high: Any) -> np.ndarray | None:
    for extremes in np.atleast_1d(low), np.atleast_1d(high):
        is_marker = np.isin(np.abs(extremes), _NINES) | (np.abs(extremes) > _HUGE)
        if not is_marker.any():
            continue
        at = np.unravel_index(np.argmax(is_marker), is_marker.shape)
        column = chunk[:, at[0]] if chunk.ndim == 2 else chunk
        others = column[column != extremes[at]].astype("float64")
        if others.size and 0 < _APART * np.ptp(others) < abs(extremes[at] - others[0]):
            is_bad: np.ndarray = chunk == extremes[at]
            return is_bad & is_marker if chunk.ndim == 2 else is_bad
    return None


def _first(
    name: str, array: Any, chunk: np.ndarray, is_bad: np.ndarray, start: int
) -> Flaw:
    at, column = np.unravel_index(np.argmax(is_bad), is_bad.shape), ""
    if chunk.ndim == 2 and chunk.shape[1] > 1:
        column = str(getattr(array, "columns", range(chunk.shape[1]))[int(at[1])])
    return Flaw(name, float(chunk[at]), start + int(at[0]), column)


def of_rows(x: Any) -> np.ndarray:
    parts = [each.reshape(len(each), -1) for each in arrays.leaves(x)]
    rows = zip(*map(_thinned, parts), strict=True)
    return np.array([hash(tuple(map(_content, row))) for row in rows], "int64")


def _thinned(part: np.ndarray) -> np.ndarray:
    # An odd stride visits each channel and each column of an image.
    return part[:, :: part.shape[1] // _HASHED_VALUES | 1]


def _content(values: np.ndarray) -> Any:
    return tuple(values) if values.dtype == object else values.tobytes()


class Fingerprints:
    """Those of the rows of some batches, in their order."""

    def __init__(self) -> None:
        self._batches: list[np.ndarray] = []
        self.is_rich = False

    def __len__(self) -> int:
        return sum(map(len, self._batches))

    def add(self, x: Any) -> None:
        if arrays.are_dense(x):
            if not self._batches:
                self.is_rich = any(map(_is_rich, arrays.leaves(x)))
            self._batches.append(of_rows(x))

    def repeats(self, are_batches: bool) -> Repeats | None:
        if not (each := self._batches):
            return None
        echo = 0.0
        if are_batches and len(each) > 1:
            pairs = zip(each[1:], each, strict=False)
            echo = float(np.mean([np.isin(*pair).mean() for pair in pairs]))
            echo -= float(np.mean([*map(self._natural_share, each)]))
        distinct = len(np.unique(np.concatenate(each)))
        return Repeats(len(self), distinct, echo, self.is_rich)

    def overlap(self, validation: "Fingerprints", *about: Any) -> Overlap | None:
        if not (self._batches and validation._batches):
            return None
        ours = np.concatenate(self._batches)
        found = int(np.isin(np.concatenate(validation._batches), ours).sum())
        chance = self._natural_share(ours)
        return Overlap(len(validation), found, chance, len(ours), *about)

    def _natural_share(self, prints: np.ndarray) -> float:
        """Return how often a row has a twin among the others, unless none should."""
        counts = np.unique(prints, return_counts=True)[1]
        return 0.0 if self.is_rich else float(counts[counts > 1].sum() / len(prints))


def _is_rich(x: np.ndarray) -> bool:
    """Whether these are images or measurements, and not ids, counts or categories."""
    if x.dtype.kind not in "fiu" or not (x.ndim > 3 or (x % 1).any()):
        return False
    ordered = np.sort(_thinned(x.reshape(len(x), -1))[:128], 0)
    distinct = 1 + (np.diff(ordered, axis=0) != 0).sum(0)
    return bool(np.sum(distinct >= _RICH_VALUES) >= _RICH_COLUMNS)
