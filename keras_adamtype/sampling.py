"""The two orders of batches that Chen et al. analyse, as inputs for `model.fit`."""

import math
import random
from typing import Any

import keras
import numpy as np

from keras_adamtype import checks
from keras_adamtype.backend.keras_private import UnshuffledDataset


def as_arrays(x: Any, y: Any) -> tuple[Any, int]:
    """Return `(x, y)`, or `(x,)` without targets, as NumPy arrays, and their length."""

    def convert(part: Any) -> Any:
        # A list of numbers is one array; a list of arrays is several inputs.
        if isinstance(part, list) and not any(
            hasattr(a, "shape") and a.shape for a in part
        ):
            return np.asarray(part)
        return keras.tree.map_structure(_to_numpy, part)

    data = (convert(x),) if y is None else (convert(x), convert(y))
    lengths = [len(a) if a.ndim else 0 for a in keras.tree.flatten(data)]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise ValueError(
            "`x` and `y` must be arrays with the same number of samples, at least one. "
            f"Received lengths: {lengths}"
        )
    return data, lengths[0]


def _to_numpy(array: Any) -> np.ndarray:
    is_tensor = keras.ops.is_tensor(array)
    return keras.ops.convert_to_numpy(array) if is_tensor else np.asarray(array)


class _CyclicBatches(UnshuffledDataset):
    def __init__(self, x: Any, y: Any, batch_size: int) -> None:
        super().__init__()
        self._data, self._samples = as_arrays(x, y)
        self._batch_size = checks.integer("batch_size", batch_size)

    def __len__(self) -> int:
        return math.ceil(self._samples / self._batch_size)

    def __getitem__(self, index: int) -> Any:
        chosen = self._choose(range(len(self))[index])
        return keras.tree.map_structure(lambda array: array[chosen], self._data)

    def _choose(self, index: int) -> Any:
        return slice(index * self._batch_size, (index + 1) * self._batch_size)


class _IndependentBatches(_CyclicBatches):
    def __init__(self, x: Any, y: Any, batch_size: int, seed: int) -> None:
        super().__init__(x, y, batch_size)
        self._seed = checks.integer("seed", seed, minimum=0)
        self._epoch = 0

    def on_epoch_end(self) -> None:
        self._epoch += 1

    def _choose(self, index: int) -> Any:
        # No generator is shared, so batches that Keras reads ahead change nothing.
        generator = np.random.default_rng([self._seed, self._epoch, index])
        return generator.integers(self._samples, size=self._batch_size)


def cyclic_batches(x: Any, y: Any, batch_size: int) -> keras.utils.PyDataset:
    """Return the same batches in the same order each epoch (Algorithms 2, 4 and 6).

    `fit` keeps the order whatever its `shuffle`. The last batch may be smaller.
    """
    return _CyclicBatches(x, y, batch_size)


def iid_batches(
    x: Any, y: Any, batch_size: int, seed: int | None = None
) -> keras.utils.PyDataset:
    """Return batches drawn independently, with replacement (Algorithm 1).

    An epoch has as many batches as `cyclic_batches` gives, and each epoch is new.
    Without a `seed`, `keras.utils.set_random_seed` decides.
    """
    seed = random.getrandbits(32) if seed is None else seed
    return _IndependentBatches(x, y, batch_size, seed)
