"""The batches that all trials share, drawn once from what `fit` would be given."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.inspection import sample
from keras_adamtype.inspection.sample import Batch

MOST_BYTES = 2**30
_FEWEST = 4


@dataclass(frozen=True)
class Source:
    batches: Iterator[Batch]
    per_epoch: int | None


def source_of(arguments: dict[str, Any]) -> Source:
    x, per_epoch = arguments["x"], arguments.get("steps_per_epoch")
    found: Iterable[Any]
    if sample.are_arrays(x):
        found, count = _from_arrays(arguments)
    elif isinstance(x, keras.utils.PyDataset):
        count = x.num_batches
        order = (
            np.random.default_rng(0).permutation(count).tolist()
            if count
            else itertools.count()
        )
        found = map(x.__getitem__, order)
    else:
        found, count = x, None
        # A dataset that is endless, or filtered, has no length.
        with contextlib.suppress(TypeError):
            count = len(x)
    weights = arguments.get("class_weight")
    batches = (
        sample.with_class_weight(sample.as_batch(each), weights) for each in found
    )
    return Source(batches, per_epoch or count)


def _from_arrays(arguments: dict[str, Any]) -> tuple[Iterator[Any], int]:
    arrays = tuple(arguments.get(name) for name in ("x", "y", "sample_weight"))
    rows = int(
        sample.length(arrays[0]) * (1 - (arguments.get("validation_split") or 0))
    )
    size = arguments.get("batch_size") or 32
    order = np.random.default_rng(0).permutation(rows)
    # A short last batch would compile the step again.
    starts = range(0, max(rows - size, 0) + 1, size)
    return (sample.rows_of(arrays, order[i : i + size]) for i in starts), math.ceil(
        rows / size
    )


def drawn(batches: Iterator[Batch], wanted: int) -> list[Batch]:
    kept: list[Batch] = []
    size = 0
    for batch in itertools.islice(batches, wanted):
        kept.append(batch)
        size += sum(each.nbytes for each in sample.leaves(batch))
        if size > MOST_BYTES and len(kept) >= _FEWEST:
            break
    if not kept:
        raise ValueError("`x` has no batches.")
    is_short = sample.length(kept[-1].x) < sample.length(kept[0].x)
    return kept[:-1] if is_short else kept
