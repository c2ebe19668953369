"""Hashes rows of inputs, to find repeated rows and leaks into the validation data."""

from typing import Any

import numpy as np

from keras_adamtype.diagnosis.facts.setup import Overlap, Repeats
from keras_adamtype.diagnosis.model import arrays

_HASHED_VALUES_PER_ROW = 4096
# Rows never agree by chance if this many columns each take this many distinct values,
# within the first `_ROWS_FOR_RICHNESS`.
_RICH_COLUMNS = 4
_RICH_VALUES = 12
_ROWS_FOR_RICHNESS = 128


class Fingerprints:
    """The hashes of the input rows of some batches, in their order.

    Attributes:
        is_rich: Whether the inputs vary so much that no two rows are equal by chance.
    """

    def __init__(self) -> None:
        self._batches: list[np.ndarray] = []
        self.is_rich = False

    def __len__(self) -> int:
        return sum(map(len, self._batches))

    def add(self, x: Any) -> None:
        """Hash the inputs of one batch, unless they are ragged or sparse."""
        if arrays.are_dense(x):
            if not self._batches:
                self.is_rich = any(map(_is_rich, arrays.leaves(x)))
            self._batches.append(hash_rows(x))

    def repeats(self, are_batches: bool) -> Repeats | None:
        """Count the rows that recur. Return None if no row was hashed.

        Args:
            are_batches: Whether each `add` was one training batch. If so, also measure
                how much each batch repeats the one before it.
        """
        batches = self._batches
        if not batches:
            return None
        echo = 0.0
        if are_batches and len(batches) > 1:
            pairs = zip(batches[1:], batches, strict=False)
            repeated = [np.isin(batch, previous).mean() for batch, previous in pairs]
            by_chance = [self._natural_duplicate_share(batch) for batch in batches]
            echo = float(np.mean(repeated)) - float(np.mean(by_chance))
        distinct = len(np.unique(np.concatenate(batches)))
        return Repeats(len(self), distinct, echo, self.is_rich)

    def overlap(
        self,
        validation: "Fingerprints",
        total: int | None,
        batch_size: int,
        is_split: bool,
    ) -> Overlap | None:
        """Count the validation rows that are also among these training rows.

        The other arguments become the fields of `Overlap` that have their names.
        """
        if not (self._batches and validation._batches):
            return None
        training = np.concatenate(self._batches)
        return Overlap(
            rows=len(validation),
            found=int(np.isin(np.concatenate(validation._batches), training).sum()),
            chance=self._natural_duplicate_share(training),
            searched=len(training),
            total=total,
            batch_size=batch_size,
            is_split=is_split,
        )

    def _natural_duplicate_share(self, hashes: np.ndarray) -> float:
        """Return the share of rows that equal another, or 0 where none should."""
        counts = np.unique(hashes, return_counts=True)[1]
        return 0.0 if self.is_rich else float(counts[counts > 1].sum() / len(hashes))


def hash_rows(x: Any) -> np.ndarray:
    """Return one hash for each row of a batch, over all of its input arrays."""
    tables = [array.reshape(len(array), -1) for array in arrays.leaves(x)]
    rows = zip(*map(_subsample_columns, tables), strict=True)
    return np.array([hash(tuple(map(_hashable, row))) for row in rows], "int64")


def _subsample_columns(table: np.ndarray) -> np.ndarray:
    """Keep some thousands of evenly spaced columns of a very wide table."""
    # An odd stride visits each channel and each column of an image.
    odd_stride = (table.shape[1] // _HASHED_VALUES_PER_ROW) | 1
    return table[:, ::odd_stride]


def _hashable(values: np.ndarray) -> tuple[Any, ...] | bytes:
    return tuple(values) if values.dtype == object else values.tobytes()


def _is_rich(x: np.ndarray) -> bool:
    """Whether an input holds images or measurements, not ids, counts or categories."""
    if x.dtype.kind not in "fiu" or not (x.ndim > 3 or (x % 1).any()):
        return False
    table = _subsample_columns(x.reshape(len(x), -1))[:_ROWS_FOR_RICHNESS]
    distinct_by_column = 1 + (np.diff(np.sort(table, 0), axis=0) != 0).sum(0)
    return bool(np.sum(distinct_by_column >= _RICH_VALUES) >= _RICH_COLUMNS)
