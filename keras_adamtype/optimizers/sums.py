"""The convergence terms of one update, and their running sums, on the device."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Group, Tensor
from keras_adamtype.terms import KEYS, Terms

# A sum is held as this many floats, each taking what the one before rounds off.
# The terms span more than float32 holds, and accelerators may have no float64.
LIMBS = 3


def read(limbs: Tensor) -> list[Terms]:
    """Return the sums for all variables together, then for each."""
    rows = keras.ops.convert_to_numpy(limbs).astype("float64").sum(0)
    return [as_terms(row) for row in rows]


def as_terms(row: np.ndarray) -> Terms:
    terms = dict(zip(KEYS, row.tolist(), strict=True))
    return {**terms, "steps": round(terms["steps"])}


def integrands(e: Tensor, change: Tensor, g_sq: Tensor) -> list[Tensor]:
    """Return, per coordinate, what the terms add up."""
    return [e * (e * g_sq), change, change * change, change * g_sq, g_sq]


def add_update(
    shared: Group,
    updated: list[int],
    sums: Tensor,
    minima: Tensor,
    raw_norms: Tensor | None,
    t: Tensor,
) -> Group:
    """Return the new `term_sums` and `first_fault`.

    `sums` holds the summed `integrands`, and `minima` the smallest stepsize, of the
    variables at the positions `updated`. Row 0 of the result is for all together.
    """
    dtype = shared["term_sums"].dtype
    count = shared["first_fault"].shape[0]
    sums, minima = ops.cast(sums, dtype), ops.cast(minima, dtype)
    spread = _spreader(updated, count)

    faulty = ~ops.is_finite(sums[:, 4] if raw_norms is None else raw_norms)
    first_fault = shared["first_fault"]
    is_first = (spread(ops.cast(faulty, dtype)) > 0) & (first_fault == 0)
    first_fault = ops.where(is_first, ops.cast(t, first_fault.dtype), first_fault)

    sums = ops.concatenate([ops.sum(sums, 0)[None], sums])
    minima = ops.concatenate([ops.min(minima)[None], minima])
    energy, change, change_sq, weighted, norm_sq = (sums[:, k] for k in range(5))
    # The first update has no stepsize before it.
    is_start = (t == 1) | (shared["rate"] < 0)
    change, change_sq, weighted = (
        ops.where(is_start, 0.0, x) for x in (change, change_sq, weighted)
    )
    smallest = ops.where(minima == math.inf, 0.0, minima)
    one = ops.zeros_like(energy) + 1
    rows = ops.stack(
        [
            one,
            energy,
            change,
            change_sq,
            ops.sqrt(change_sq),
            weighted,
            smallest,
            norm_sq,
        ],
        1,
    )
    increment = ops.concatenate([rows[:1], spread(rows[1:])])
    return {
        "term_sums": _add(shared["term_sums"], increment),
        "first_fault": first_fault,
    }


def _spreader(positions: list[int], count: int) -> Callable[[Tensor], Tensor]:
    """Return a function that puts rows at `positions` among `count` rows of zeros."""
    if positions == list(range(count)):
        return lambda rows: rows
    source = np.full(count, len(positions), "int32")
    source[positions] = range(len(positions))

    def spread(rows: Tensor) -> Tensor:
        padded = ops.concatenate([rows, ops.zeros_like(rows[:1])])
        indices = np.arange(math.prod(padded.shape), dtype="int32")
        return ops.take(padded, indices.reshape(tuple(padded.shape))[source])

    return spread


def _add(limbs: Tensor, carry: Tensor) -> Tensor:
    """Add `carry` to a sum by Knuth's error-free two-sum, limb by limb."""
    result: list[Any] = []
    for k in range(LIMBS):
        total = limbs[k] + carry
        taken = total - limbs[k]
        lost = (limbs[k] - (total - taken)) + (carry - taken)
        carry = ops.where(~ops.is_finite(total), 0.0, lost)
        result.append(total)
    return ops.stack(result)
