"""What `TermsLogger` and `AssumptionProbe` share: life cycle, interval and folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_adamtype import ensure
from keras_adamtype.backend.fit_hook import FitParticipant, callbacks_of
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.records.folders import Folder, RunFolder
from keras_adamtype.records.lineage import Origin


class LoggingCallback(FitParticipant, keras.callbacks.Callback):
    """Calls `_begin` before the first batch, `_after_batch` after each, and `_end`.

    `_after_batch` runs as the next batch begins or the epoch ends: a callback with
    `on_train_batch_end` makes Keras wait for the device at every step.
    """

    # Whether others of the same `fit` and `log_dir` follow it to its `run_dir`.
    _chooses_the_folder: bool = False

    def __init__(self, log_dir: str | os.PathLike[str], update_freq: int | str) -> None:
        super().__init__()
        self.log_dir = _as_folder(log_dir)
        self.run_dir = self.log_dir
        # The step in the log at which the optimizer's count was 0.
        self._stage_start = 0
        self.update_freq = check_frequency(update_freq)
        self._failsafe = Failsafe(type(self).__name__)
        # All that belongs to a `fit` in progress, and cannot be pickled.
        self._session: Any = None
        self._has_begun = self._is_in_batch = self._is_in_fit = False
        self._fit_arguments: dict[str, Any] = {}

    def _begin(self) -> None:
        """Start logging. The model's weights are those that training starts from."""
        raise NotImplementedError

    def _after_batch(self) -> None:
        """Count a batch that has ended, and log if that is due."""
        raise NotImplementedError

    def _end(self) -> None:
        """Log the final state, and leave nothing behind. It may be called again."""
        raise NotImplementedError

    def on_train_begin(self, logs: Any = None) -> None:
        self._end()
        self._has_begun = self._is_in_batch = False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._catch_up()
        self._is_in_batch = True

    def _catch_up(self) -> None:
        """Call `_begin` and `_after_batch`, if they are still owed."""
        # Not at `on_train_begin`: a later callback may yet restore a checkpoint.
        if not self._has_begun:
            self._has_begun = True
            with self._failsafe("start"):
                self._begin()
        self._close_batch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._close_batch()

    def on_train_end(self, logs: Any = None) -> None:
        if not self._is_in_fit:
            self._end()

    def _leader(self) -> "LoggingCallback | None":
        """Return the callback that chooses this `fit`'s folder in `log_dir`."""
        for each in callbacks_of(self._fit_arguments):
            is_leader = isinstance(each, LoggingCallback) and each._chooses_the_folder
            if is_leader and each.log_dir == self.log_dir:
                return each
        return None

    def _close_batch(self) -> None:
        """Call `_after_batch` for the last batch, unless that has been done."""
        if self._is_in_batch:
            self._is_in_batch = False
            self._after_batch()

    @contextlib.contextmanager
    def _around_fit(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        self._is_in_fit, self._fit_arguments = True, arguments
        try:
            yield
        finally:
            self._is_in_fit = False
            self._end()
            self._fit_arguments = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_session": None,
            "_model": None,
            "_is_in_fit": False,
            "_fit_arguments": {},
        }


def _as_folder(log_dir: str | os.PathLike[str]) -> Folder:
    """Return `log_dir` as a local or a remote path."""
    if not isinstance(log_dir, str | os.PathLike):
        raise ValueError(f"`log_dir` must be a folder. Received: log_dir={log_dir!r}")
    if "://" not in str(log_dir):
        return Path(log_dir).expanduser()
    # Loads TensorFlow, which the other back ends need only for this.
    from keras_adamtype.backend.remote import RemotePath

    return RemotePath(str(log_dir))


def check_frequency(update_freq: int | str) -> int | str:
    """Return a valid `update_freq`, or raise `ValueError`."""
    if update_freq == "epoch":
        return "epoch"
    try:
        return ensure.integer("update_freq", update_freq)
    except ValueError:
        raise ValueError(
            '`update_freq` must be an integer >= 1 or "epoch". '
            f"Received: update_freq={update_freq!r}"
        ) from None


def choose_folder(place: RunFolder, origin: Origin | None) -> bool:
    """Take the origin's folder if its log can go on, or else a new one.

    Return whether it took the origin's.
    """
    if origin and origin.is_end and place.take(origin.folder):
        return True
    place.folder()
    return False
