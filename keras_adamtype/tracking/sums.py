"""The running sums of the signals, on the device and in the stored layout."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Group, Tensor
from keras_adamtype.records.format_1 import LIMBS, TERM_COLUMNS
from keras_adamtype.records.terms import Terms
from keras_adamtype.tracking.measuring import Measured
from keras_adamtype.tracking.signals import DERIVED, SUMMED


def read(limbs: np.ndarray) -> list[Terms]:
    """Return the sums for all variables together, then for each."""
    rows = limbs.astype("float64").sum(0)
    return [as_terms(row) for row in rows]


def are_limbs(values: np.ndarray) -> bool:
    return bool(values.ndim == 3 and values.shape[::2] == (LIMBS, len(TERM_COLUMNS)))


def as_terms(row: np.ndarray) -> Terms:
    terms = dict(zip(TERM_COLUMNS, row.tolist(), strict=True))
    return {**terms, "steps": round(terms["steps"])}


def add_update(shared: Group, measured: Measured, t: Tensor) -> Group:
    """Return the new `term_sums`."""
    dtype = shared["term_sums"].dtype
    # Row 0 is for all variables together.
    sums, smallest = ops.cast(measured.sums, dtype), ops.cast(measured.smallest, dtype)
    sums = ops.concatenate([ops.sum(sums, 0)[None], sums])
    smallest = ops.concatenate([ops.min(smallest)[None], smallest])
    is_start = (t == 1) | (shared["rate"] < 0)
    values = {
        name: ops.where(is_start, 0.0, column) if s.needs_previous else column
        for (name, s), column in zip(SUMMED.items(), ops.unstack(sums, 1), strict=True)
    }
    values["smallest"] = ops.where(smallest == math.inf, 0.0, smallest)
    values |= {name: signal.formula(values) for name, signal in DERIVED.items()}
    rows = ops.stack([values[name] for name in TERM_COLUMNS], 1)
    places = [0, *(i + 1 for i in measured.positions)]
    increment = spreader(places, shared["term_sums"].shape[1])(rows)
    return {"term_sums": _add(shared["term_sums"], increment)}


def spreader(positions: list[int], count: int) -> Callable[[Tensor], Tensor]:
    """Return a function that puts rows at `positions` among `count` rows of zeros."""
    if positions == list(range(count)):
        return lambda rows: rows
    place = {position: k for k, position in enumerate(positions)}
    source = [place.get(i, len(positions)) for i in range(count)]
    if len(positions) == count:
        return lambda rows: ops.take_rows(rows, source)
    return lambda rows: ops.take_rows(
        ops.concatenate([rows, ops.zeros_like(rows[:1])]), source
    )


def _add(limbs: Tensor, carry: Tensor) -> Tensor:
    """Add `carry` to a sum by Knuth's error-free two-sum, limb by limb."""
    result: list[Any] = []
    *upper, last = ops.unstack(limbs)
    for limb in upper:
        total = limb + carry
        taken = total - limb
        lost = (limb - (total - taken)) + (carry - taken)
        # NaN where the total has overflowed.
        carry = ops.zero_if_nan(lost)
        result.append(total)
    return ops.stack([*result, last + carry])
