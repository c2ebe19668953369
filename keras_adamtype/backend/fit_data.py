"""How `fit` divides its data into batches, worked out without reading any of it."""

import contextlib
import math
from typing import Any, NamedTuple

import keras

from keras_adamtype.backend.keras_private import is_array

_DEFAULT_BATCH_SIZE = 32


class ArraySizes(NamedTuple):
    """Counts of samples, where `fit` is given arrays. For a dataset, all are 0."""

    total: int = 0
    training: int = 0  # the first samples, which `validation_split` leaves to training
    batch: int = 0  # in one full batch


def are_arrays(x: Any) -> bool:
    """Whether `x` is an array or a structure of them, and not a dataset."""
    leaves = [leaf for leaf in keras.tree.flatten(x) if leaf is not None]
    return bool(leaves) and all(
        is_array(a) and getattr(a, "shape", None) for a in leaves
    )


def array_sizes(arguments: dict[str, Any]) -> ArraySizes:
    """Return the counts of samples in a call of `fit` with these arguments."""
    if not are_arrays(x := arguments.get("x")):
        return ArraySizes()
    first = next(leaf for leaf in keras.tree.flatten(x) if leaf is not None)
    has_validation_data = arguments.get("validation_data") is not None
    split = 0 if has_validation_data else arguments.get("validation_split") or 0
    total = int(first.shape[0])
    training = math.floor(total * (1 - split))
    steps = arguments.get("steps_per_epoch")
    default_batch = math.ceil(training / steps) if steps else _DEFAULT_BATCH_SIZE
    batch = min(arguments.get("batch_size") or default_batch, training)
    return ArraySizes(total, training, batch)


def count_batches(arguments: dict[str, Any]) -> int | None:
    """Return the number of batches in `fit`'s data, or None if it is unknown."""
    if (sizes := array_sizes(arguments)).batch:
        return math.ceil(sizes.training / sizes.batch)
    x: Any = arguments.get("x")
    with contextlib.suppress(TypeError, NotImplementedError):
        return x.num_batches if isinstance(x, keras.utils.PyDataset) else len(x)
    return None
