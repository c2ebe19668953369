"""A bounded view of the data: of arrays at once, or of batches as they pass."""

import functools
import hashlib
import math
from typing import Any

import keras
import numpy as np

from keras_adamtype.diagnosis.facts.setup import FEWEST_ROWS
from keras_adamtype.diagnosis.measure import scanning
from keras_adamtype.diagnosis.measure.scanning import Fingerprints, Scan
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.batches import Batches

PASSING_BATCHES = 100
# What goes through the model: so many rows, in so many batches, of so many values.
_ROWS, _MOST_BATCHES, _INPUT_VALUES = 128, 4, 2**22
TARGET_VALUES = 200_000
# Where fewer whole targets fit, as of masks, some lines of many stand in for them.
_ROWS_OF_LINES = 256
# What probes get: rows, batches and bytes. And how many rows get a fingerprint.
_PROBED_ROWS, _PROBED_BATCHES, _PROBED_BYTES = 2048, 128, 2**25
_PRINTED_ROWS, _PRINTED_VALUES = 100_000, 2**27
VALIDATION_ROWS = 512
_GOLDEN = (math.sqrt(5) - 1) / 2


class View:
    """A bounded sample of the training data.

    Attributes:
        batches: A few, for forward passes.
        labelled: More rows, of the targets and weights alone, in their order.
        held_out: The same, of the rows that `validation_split` cuts off.
        scans: By the name of each array, such as `x[0]` or `y`.
        flawed: A batch with the first flaw of the inputs.
        sequence: The targets in training order, unless that is random.
        prints: Hashes of the first epoch's first rows.
    """

    def __init__(self, has_fixed_batch: bool) -> None:
        self._has_fixed_batch = has_fixed_batch
        self.batches: list[Batch] = []
        self.labelled = self.held_out = Batch(None)
        self.scans: dict[str, Scan | None] = {}
        self.flawed: Batch | None = None
        self.sequence: Any = None
        self.is_complete = False
        self.rows = self.batch_size = 0
        self.prints = Fingerprints()

    def for_probes(self) -> list[Batch]:
        raise NotImplementedError

    def _sample_shape(self, like: Any, size: int) -> tuple[int, int]:
        """Return how many batches to keep, of how many rows."""
        most = max(min(_ROWS, _INPUT_VALUES // arrays.row_size(like)), 2)
        size = size if self._has_fixed_batch else min(size, most)
        return min(math.ceil(most / size), _MOST_BATCHES), size


class Arrays(View):
    """Only `read_all` takes a pass over them."""

    def __init__(self, data: Batches, has_fixed_batch: bool, replicas: int) -> None:
        super().__init__(has_fixed_batch)
        self._data, self.is_complete = data, True
        self.rows, self.batch_size = data.rows, data.size
        count, size = self._sample_shape(data.arrays, max(data.size // replicas, 1))
        shape = min(count, self.rows // size), size
        self._picked = np.random.default_rng(0).choice(self.rows, shape, replace=False)
        self.batches = [data.of_rows(np.sort(each)) for each in self._picked]

    def for_probes(self) -> list[Batch]:
        size = arrays.length(self.batches[0].x)
        weight = arrays.size_in_bytes(tuple(self.batches[0]))
        count = min(min(_PROBED_ROWS, self.rows) // size, _PROBED_BATCHES)
        shape = max(min(count, 2 * _PROBED_BYTES // weight), 1), size
        picked = np.random.default_rng(0).choice(self.rows, shape, replace=False)
        return [self._data.of_rows(np.sort(each)) for each in picked]

    def take_prints(self) -> None:
        assert self._data.arrays
        x = self._data.arrays.x
        count = min(self.rows, _PRINTED_ROWS, _PRINTED_VALUES // arrays.row_size(x))
        self.prints = prints_of(x, np.arange(count))

    @functools.cached_property
    def identity(self) -> Any:
        """Equal for the same arrays, unless their sampled rows have changed."""
        arguments, digest = self._data.arguments, hashlib.sha256()
        for each in arrays.leaves([*map(tuple, self.batches)]):
            digest.update(
                repr(each).encode() if each.dtype == object else each.tobytes()
            )
        given = arrays.leaves([*map(arguments.get, arrays.PARTS)])
        sizes = self.rows, self.batch_size, arguments.get("shuffle", True)
        return [*map(id, given)], sizes, digest.digest()

    def read_all(self) -> None:
        data, rows = self._data, self.rows
        assert data.arrays
        for root, each in ("x", data.arrays.x), ("y", data.arrays.y):
            for name, array in scanning.named(each, root):
                self.scans[name] = found = scanning.scan(name, array, rows)
                if root == "x" and found and found.flaw and not self.flawed:
                    around = np.r_[found.flaw.row, self._picked[0, 1:]]
                    self.flawed = data.of_rows(around)
        most = _most_targets(data.arrays.y)
        self.labelled = self._targets(_spread_over(0, rows, most))
        if rows < data.total:
            self.held_out = self._targets(_spread_over(rows, data.total, most))
        if data.arguments.get("shuffle", True) is not True:
            self.sequence = self._targets(np.arange(min(rows, most))).y

    def _targets(self, rows: np.ndarray) -> Batch:
        assert self._data.arrays
        size = max(_INPUT_VALUES // arrays.row_size(self._data.arrays.y), 1)
        parts = [
            _thinned(self._data.of_rows(rows[i : i + size], False), i, len(rows))
            for i in range(0, len(rows), size)
        ]
        joined: Batch = keras.tree.map_structure(_joined, *parts)
        return joined


class Stream(View):
    def __init__(self, has_fixed_batch: bool) -> None:
        super().__init__(has_fixed_batch)
        self._count = self._bytes = 0
        self._shapes: Any = None
        self._kept: list[Batch] = []
        self.is_in_first_epoch = True

    def for_probes(self) -> list[Batch]:
        return self._kept

    @property
    def wants_more(self) -> bool:
        return self._count < PASSING_BATCHES

    def add(self, batch: Batch) -> None:
        size = arrays.length(batch.x)
        self._shapes = self._shapes or _shapes(batch, 0)
        self.batch_size, self._count = self.batch_size or size, self._count + 1
        count, kept = self._sample_shape(batch, size)
        if len(self.batches) < count and _shapes(batch, 0) == self._shapes:
            self.batches.append(_some(batch, 0, kept))
        if self.is_in_first_epoch:
            self.prints.add(batch.x)
        self._keep(batch, kept)
        for root, each in ("x", batch.x), ("y", batch.y):
            for name, array in scanning.named(each, root):
                found = scanning.scan(name, array, size, self.rows)
                self.scans[name] = scanning.joined(self.scans.get(name), found)
                if root == "x" and found and found.flaw and not self.flawed:
                    start = min(found.flaw.row - self.rows, size - kept)
                    self.flawed = _some(batch, start, kept)
        has = arrays.length(self.labelled.y) if self.labelled.y is not None else 0
        has_targets = arrays.leaves(batch.y) and arrays.are_dense(batch[1:])
        if has_targets and (room := _most_targets(batch.y) - has) > 0:
            more = _some(batch.without_inputs, 0, room)
            more = _thinned(more, self.rows, _ROWS_OF_LINES)
            if not has:
                self.labelled = more
            elif _shapes(more, 1) == _shapes(self.labelled, 1):
                self.labelled = keras.tree.map_structure(_joined, self.labelled, more)
        self.rows, self.sequence = self.rows + size, self.labelled.y

    def _keep(self, batch: Batch, size: int) -> None:
        """Keep it for the probes, in parts of the size that the model is called on."""
        if batch.y is None or not arrays.are_dense(tuple(batch)):
            return
        for start in range(0, arrays.length(batch.x) - size + 1, size):
            if self._bytes > _PROBED_BYTES or len(self._kept) * size >= _PROBED_ROWS:
                return
            self._kept.append(_some(batch, start, size))
            self._bytes += arrays.size_in_bytes(tuple(self._kept[-1]))


def validation_prints(data: Batches) -> Fingerprints:
    """Return those of some validation rows, if they are in arrays."""
    given, start = data.validation or data, 0 if data.validation else data.rows
    if not given.arrays:
        return Fingerprints()
    return prints_of(given.arrays.x, _spread_over(start, given.total, VALIDATION_ROWS))


def prints_of(x: Any, rows: np.ndarray) -> Fingerprints:
    prints, size = Fingerprints(), max(_INPUT_VALUES // arrays.row_size(x), 1)
    for start in range(0, len(rows), size):
        prints.add(arrays.rows_of(x, rows[start : start + size]))
    return prints


def validation_inputs(data: Batches) -> Any:
    """Return a sample of them, if they are given as arrays."""
    if not ((given := data.validation) and given.arrays):
        return None
    count = min(_ROWS, max(_INPUT_VALUES // arrays.row_size(given.arrays.x), 2))
    return arrays.rows_of(given.arrays.x, _spread_over(0, given.total, count))


def _spread_over(start: int, stop: int, count: int) -> np.ndarray:
    """Return so many rows at most, in order, and the same ones each time."""
    if count >= stop - start:
        return np.arange(start, stop)
    return start + np.sort(np.random.default_rng(0).choice(stop - start, count, False))


def _some(batch: Batch, start: int, count: int) -> Batch:
    if count < arrays.length(tuple(batch)) and arrays.are_dense(tuple(batch)):
        batch = Batch(*arrays.rows_of(tuple(batch), slice(start, start + count)))
    return Batch(*arrays.copied(tuple(batch)))


def _has_lines(y: Any) -> bool:
    is_large = FEWEST_ROWS * arrays.row_size(y) > TARGET_VALUES
    return len(y.shape) > 2 and is_large


def _most_targets(y: Any) -> int:
    size = sum(
        arrays.row_size(each) // (each.shape[1] if _has_lines(each) else 1)
        for each in arrays.leaves(y)
    )
    most = max(TARGET_VALUES // max(size, 1), 1)
    return min(most, _ROWS_OF_LINES) if any(map(_has_lines, arrays.leaves(y))) else most


def _thinned(batch: Batch, first_row: int, rows: int) -> Batch:
    """Keep some lines of large targets, and of their weights: other lines in each."""
    heights = {y.shape[1] for y in arrays.leaves(batch.y) if _has_lines(y)}
    share = TARGET_VALUES / (rows * arrays.row_size(batch.y))

    def thin(array: np.ndarray) -> np.ndarray:
        if array.ndim < 2 or (height := array.shape[1]) not in heights:
            return array
        count, each = int(np.clip(share * height, 1, height)), np.arange(len(array))
        offsets = (each + first_row)[:, None] * _GOLDEN % 1
        lines = ((np.arange(count) + offsets) * height / count).astype(int)
        return np.asarray(array[each[:, None], lines])

    return Batch(*arrays.mapped(thin, tuple(batch)))


def _shapes(batch: Batch, first_axis: int) -> list[tuple[int, ...]]:
    return [tuple(each.shape)[first_axis:] for each in arrays.leaves(tuple(batch))]


def _joined(*parts: Any) -> Any:
    return None if parts[0] is None else np.concatenate(parts)
