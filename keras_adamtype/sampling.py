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
    """Consecutive slices of the data, in the same order in every epoch."""

    def __init__(self, x: Any, y: Any, batch_size: int) -> None:
        super().__init__()
        data, self._sample_count = arrays.checked(x, y)
        self._data = arrays.mapped(arrays.on_the_host, data)
        self._batch_size = ensure.integer("batch_size", batch_size)

    def __len__(self) -> int:
        return math.ceil(self._sample_count / self._batch_size)

    def __getitem__(self, index: int) -> Any:
        start = self._checked_index(index) * self._batch_size
        return self._select(slice(start, start + self._batch_size))

    def _checked_index(self, index: int) -> int:
        """Resolve a negative index, and raise `IndexError` for one out of range."""
        return range(len(self))[index]

    def _select(self, chosen: slice | np.ndarray) -> Any:
        """Return the chosen samples of each input and target, as one batch."""
        return keras.tree.map_structure(lambda array: array[chosen], self._data)

    @contextlib.contextmanager
    def _around_fit(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        """Keep `fit` from shuffling the order of the batches."""
        arguments["shuffle"] = False
        yield


class _FitCall:
    """What `_IndependentBatches` needs to know of the call of `fit` that reads it.

    Attributes:
        steps_per_epoch: As given to `fit`.
        start_epoch: The dataset's own count of epochs when the call began.
    """

    def __init__(
        self, model: keras.Model, arguments: dict[str, Any], start_epoch: int
    ) -> None:
        self._model = model
        self._first_epoch_of_fit = arguments.get("initial_epoch", 0)
        self.steps_per_epoch: int | None = arguments.get("steps_per_epoch")
        self.start_epoch = start_epoch

    def skipped_epochs(self) -> int:
        """Return the epoch at which `fit` resumes, by a backup or `initial_epoch`.

        A backup's epoch is known only once `BackupAndRestore` has run.
        """
        return int(
            keras_private.restored_epoch(self._model) or self._first_epoch_of_fit
        )


class _IndependentBatches(_CyclicBatches):
    """Batches drawn with replacement, as a window on one endless seeded sequence.

    A batch depends only on the seed and on its number in that sequence. So a resumed
    run can find its place again, and Keras can read ahead without changing anything.
    """

    def __init__(self, x: Any, y: Any, batch_size: int, seed: int) -> None:
        super().__init__(x, y, batch_size)
        self._seed = ensure.integer("seed", seed, minimum=0)
        # The epochs of the sequence that are used up, over all calls of `fit`.
        self._epoch = 0
        # `_epoch` when the latest run began, to which a resumed `fit` goes back.
        self._run_start_epoch = 0
        self._fit: _FitCall | None = None

    @property
    def num_batches(self) -> int | None:
        """The batches in an epoch; or None, for endless, under `steps_per_epoch`.

        With `steps_per_epoch`, Keras reads ahead across the ends of epochs, so that
        only an index that never starts again tells which batch it wants.
        """
        return None if self._fit and self._fit.steps_per_epoch else len(self)

    def __getitem__(self, index: int) -> Any:
        if self.num_batches:
            index = self._checked_index(index)
        epoch, index = divmod(self._first_batch_number() + index, len(self))
        generator = np.random.default_rng([self._seed, epoch, index])
        chosen = generator.integers(self._sample_count, size=self._batch_size)
        return self._select(chosen)

    def on_epoch_end(self) -> None:
        self._epoch += 1

    def _first_batch_number(self) -> int:
        """Return the number, in the endless sequence, of the batch at index 0."""
        if not (fit := self._fit):
            return self._epoch * len(self)
        skipped = fit.skipped_epochs()
        start = self._run_start_epoch if skipped else fit.start_epoch
        if fit.steps_per_epoch:
            return (start + 1) * len(self) + skipped * fit.steps_per_epoch
        epochs_in_this_fit = self._epoch - fit.start_epoch
        return (start + skipped + epochs_in_this_fit) * len(self)

    @contextlib.contextmanager
    def _around_fit(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        """Follow one call of `fit`, and then move on past the batches that it used."""
        self._fit = fit = _FitCall(model, arguments, self._epoch)
        try:
            with super()._around_fit(model, arguments):
                yield
        finally:
            next_batch = self._first_batch_number()
            if fit.steps_per_epoch:
                next_batch += (self._epoch - fit.start_epoch) * fit.steps_per_epoch
            self._epoch = math.ceil(next_batch / len(self))
            if not fit.skipped_epochs():
                self._run_start_epoch = fit.start_epoch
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

    An epoch has as many batches as `cyclic_batches` gives, and each epoch draws anew.
    A `fit` that resumes at some epoch gets the batches of an uninterrupted run.
    Without a `seed`, the batches follow from `keras.utils.set_random_seed`.
    """
    seed = random.getrandbits(32) if seed is None else seed
    return _IndependentBatches(x, y, batch_size, seed)
