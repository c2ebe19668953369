"""The two orders of batches that Chen et al. analyse, as inputs for `model.fit`."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype import ensure
from keras_adamtype.backend import keras_private
from keras_adamtype.backend.fit_hook import FitParticipant
from keras_adamtype.diagnosis.model import arrays


class _CyclicBatches(FitParticipant, keras.utils.PyDataset):
    def __init__(self, x: Any, y: Any, batch_size: int) -> None:
        super().__init__()
        data, self._samples = arrays.checked(x, y)
        self._data = arrays.mapped(arrays.on_the_host, data)
        self._batch_size = ensure.integer("batch_size", batch_size)

    def __len__(self) -> int:
        return math.ceil(self._samples / self._batch_size)

    def __getitem__(self, index: int) -> Any:
        start = range(len(self))[index] * self._batch_size
        return self._rows(slice(start, start + self._batch_size))

    def _rows(self, chosen: Any) -> Any:
        return keras.tree.map_structure(lambda array: array[chosen], self._data)

    @contextlib.contextmanager
    def _around_fit(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        arguments["shuffle"] = False
        yield


class _Fit:
    def __init__(self, model: Any, arguments: dict[str, Any], start: int) -> None:
        self._model, self._given_epoch = model, arguments.get("initial_epoch", 0)
        self.steps_per_epoch: int | None = arguments.get("steps_per_epoch")
        self.start = start

    def first_epoch(self) -> int:
        # Known only once `BackupAndRestore` has run.
        return int(keras_private.restored_epoch(self._model) or self._given_epoch)


class _IndependentBatches(_CyclicBatches):
    def __init__(self, x: Any, y: Any, batch_size: int, seed: int) -> None:
        super().__init__(x, y, batch_size)
        self._seed = ensure.integer("seed", seed, minimum=0)
        self._epoch = 0
        # `_epoch` as the latest run began, to which a resumed `fit` goes back.
        self._run_start = 0
        self._fit: _Fit | None = None

    @property
    def num_batches(self) -> int | None:
        # Keras reads ahead across such epochs, so only an endless count is reliable.
        return None if self._fit and self._fit.steps_per_epoch else len(self)

    def __getitem__(self, index: int) -> Any:
        if self.num_batches:
            index = range(len(self))[index]
        epoch, index = divmod(self._first_batch() + index, len(self))
        # No generator is shared, so batches that Keras reads ahead change nothing.
        generator = np.random.default_rng([self._seed, epoch, index])
        return self._rows(generator.integers(self._samples, size=self._batch_size))

    def on_epoch_end(self) -> None:
        self._epoch += 1

    def _first_batch(self) -> int:
        """Return the number, in the endless sequence, of the batch at index 0."""
        if not (fit := self._fit):
            return self._epoch * len(self)
        skipped = fit.first_epoch()
        start = self._run_start if skipped else fit.start
        if fit.steps_per_epoch:
            return (start + 1) * len(self) + skipped * fit.steps_per_epoch
        return (start + skipped + self._epoch - fit.start) * len(self)

    @contextlib.contextmanager
    def _around_fit(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        self._fit = fit = _Fit(model, arguments, self._epoch)
        try:
            with super()._around_fit(model, arguments):
                yield
        finally:
            drawn = (self._epoch - fit.start) * (fit.steps_per_epoch or 0)
            self._epoch = math.ceil((self._first_batch() + drawn) / len(self))
            self._run_start = self._run_start if fit.first_epoch() else fit.start
            self._fit = None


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
    A `fit` that resumes at some epoch gets the batches of the unbroken run.
    Without a `seed`, `keras.utils.set_random_seed` decides.
    """
    seed = random.getrandbits(32) if seed is None else seed
    return _IndependentBatches(x, y, batch_size, seed)
