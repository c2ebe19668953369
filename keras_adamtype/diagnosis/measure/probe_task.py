"""Turns one output's targets into a table that probes and the model can be scored on.

`features.py` explains `positions`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_adamtype.diagnosis.facts.setup import Output
from keras_adamtype.diagnosis.measure.features import POSITION_SCALE, at_positions
from keras_adamtype.diagnosis.measure.fingerprints import hash_rows
from keras_adamtype.diagnosis.measure.linear_probe import ProbeTargets
from keras_adamtype.diagnosis.model.arrays import Batch, leaves

_SAMPLED_POSITIONS = 4096  # of sequences and masks, over all rows
_MOST_COLUMNS = 32
_MOST_CLASSES = 128


@dataclass(frozen=True)
class OutputFormat:
    """How to read an output as predictions of its targets.

    Attributes:
        index: The output's place among the flattened outputs.
        axes: How many spatial axes, such as steps or pixels, it shares with them.
        kind: `classes`, `bit` or `numbers`. Empty if the output need not equal the
            targets, as with an embedding or a quantile.
        from_logits: Whether a softmax or a sigmoid must be applied first.
    """

    index: int
    axes: int
    kind: str
    from_logits: bool


class ProbeTask:
    """One output and its targets, as columns that can be compared.

    Args:
        batches: The data to probe on.
        pick: Returns this output's array from a batch's targets or sample weights.
        index: The output's place among the flattened outputs.
        shape: The shape of one prediction.
        output: The output's description, or None under a custom `compute_loss`.

    Attributes:
        positions: For each batch, where its sequences or masks are sampled.
        columns: The classes, or the targets' columns, that are compared.
        format: How to read the output.
        is_copy: Whether the targets are numbers in an input's shape, as when
            autoencoding.
    """

    def __init__(
        self,
        batches: list[Batch],
        pick: Callable[[Any], Any],
        index: int,
        shape: tuple[int, ...],
        output: Output | None,
    ) -> None:
        self.batches = batches
        self.output = output
        task = output.task if output else None
        targets = [pick(batch.y) for batch in batches]
        axes = _count_spatial_axes(shape, targets[0], task)
        per_row = math.ceil(_SAMPLED_POSITIONS / sum(map(len, targets))) if axes else 1
        random = np.random.default_rng(0)
        self.positions = [
            random.integers(POSITION_SCALE, size=(len(y), per_row, axes), dtype="int32")
            for y in targets
        ]

        y = self._at_positions(targets).astype("float64")
        self._y = np.nan_to_num(y, posinf=0, neginf=0)
        self._weights = np.isfinite(y).all(1).astype("float64")
        if pick(batches[0].sample_weight) is not None:
            sample_weights = [pick(batch.sample_weight) for batch in batches]
            self._weights *= self._at_positions(sample_weights)[:, 0]
        self._others = None
        if axes and len(targets[0]) > 1:
            rolled = [np.roll(y, len(y) // 2, 0) for y in targets]
            self._others = np.nan_to_num(self._at_positions(rolled), posinf=0, neginf=0)
        hashes = np.concatenate([hash_rows(batch.x) for batch in batches])
        self._groups = np.repeat(_number_by_first_occurrence(hashes), per_row)

        units = math.prod(shape[axes:])
        self._has_classes = self._are_classes(task, units)
        if self._has_classes:
            self._weights *= self._has_valid_class(task, units)
        self.columns = self._choose_columns()
        from_logits = bool(output and output.from_logits)
        self.format = OutputFormat(index, axes, self._kind(task, units), from_logits)
        input_sizes = [math.prod(x.shape[1:]) for x in leaves(batches[0].x)]
        has_input_size = math.prod(targets[0].shape[1:]) in input_sizes
        self.is_copy = has_input_size and shape != (1,) and not self._has_classes

    def targets(self, mask: np.ndarray) -> ProbeTargets:
        """Return the first `len(mask)` samples, weighted by the output's `mask`."""
        count = len(mask)
        others = self._others
        return ProbeTargets(
            values=self._in_columns(self._y[:count]),
            weights=self._weights[:count] * mask,
            groups=self._groups[:count],
            classes=self.columns if self._has_classes else None,
            others=None if others is None else self._in_columns(others[:count]),
        )

    def _in_columns(self, y: np.ndarray) -> np.ndarray:
        """Return the chosen `columns` of some targets. Classes become one-hot."""
        if self._has_classes:
            return np.asarray(_class_labels(y)[:, None] == self.columns, "float64")
        return np.asarray(y[:, self.columns], "float64")

    def _at_positions(self, by_batch: list[np.ndarray]) -> np.ndarray:
        """Gather the batches' targets or weights at the `positions`, as one table."""
        tables = []
        for array, positions in zip(by_batch, self.positions, strict=True):
            rows, per_row, axes = positions.shape
            # A weight for a whole row lacks the spatial axes, and is repeated.
            leading = (array.shape + (1,) * axes)[: axes + 1]
            table = at_positions(np, array.reshape(*leading, -1), positions)
            width = array.size // math.prod(leading)
            tables.append(np.broadcast_to(table, (rows * per_row, width)))
        return np.concatenate(tables)

    def _are_classes(self, task: str | None, units: int) -> bool:
        """Whether the targets are class labels: one-hot, sparse or binary."""
        y = self._y[self._weights != 0]
        are_binary = bool(np.isin(y, (0, 1)).all())
        if y.shape[1] > 1:
            return task == "one_hot" or (are_binary and bool((y.sum(1) == 1).all()))
        if task == "sparse" or are_binary:
            return True
        return task is None and units > 1 and not (y % 1).any()

    def _has_valid_class(self, task: str | None, units: int) -> np.ndarray:
        """Return which samples name a class. The others are padding."""
        if self._y.shape[1] > 1:
            return np.asarray(self._y.any(1))
        if task == "sparse":
            return (self._y[:, 0] >= 0) & (self._y[:, 0] < units)
        return np.ones(len(self._y), bool)

    def _choose_columns(self) -> np.ndarray:
        """Return the commonest classes, or some columns that vary. It may be none."""
        y = self._y[self._weights != 0]
        if self._has_classes:
            classes, counts = np.unique(_class_labels(y), return_counts=True)
            limit = _MOST_CLASSES if len(classes) > 1 else 0
            chosen = classes[np.argsort(-counts)[:limit]]
        else:
            varying = np.flatnonzero(np.ptp(y, 0))
            chosen = np.random.default_rng(0).permutation(varying)[:_MOST_COLUMNS]
        return np.asarray(chosen, "int32")

    def _kind(self, task: str | None, units: int) -> str:
        """Return the `OutputFormat.kind` of an output with so many `units`."""
        has_unit_per_column = units == self._y.shape[1]
        if not self._has_classes:
            return "numbers" if task is not None and has_unit_per_column else ""
        if units == 1:
            return "bit" if task in ("binary", "regression") else ""
        is_distribution = self.output is not None and self.output.is_distribution
        scores_classes = task == "sparse" or has_unit_per_column or is_distribution
        has_every_class = self.columns.max(initial=0) < units
        return "classes" if scores_classes and has_every_class else ""


def _count_spatial_axes(shape: tuple[int, ...], y: np.ndarray, task: str | None) -> int:
    """Count the axes along which a prediction of this `shape` and `y` are sampled."""
    axes = len(shape) - 1
    fits_in_columns = task == "regression" and math.prod(shape) <= _MOST_COLUMNS
    if axes < 1 or y.shape[1 : axes + 1] != shape[:-1] or fits_in_columns:
        return 0
    return axes


def _class_labels(y: np.ndarray) -> np.ndarray:
    """Return the class of each line of a one-hot table, or of a single column."""
    return np.asarray(y.argmax(1) if y.shape[1] > 1 else y[:, 0], "int32")


def _number_by_first_occurrence(hashes: np.ndarray) -> np.ndarray:
    """Replace the first distinct hash by 0, the second by 1, and so on."""
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return np.asarray(first.argsort().argsort()[inverse])
