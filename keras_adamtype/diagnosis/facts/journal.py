"""The trace of a run's updates, summarized in windows and kept in little memory."""

import collections
import copy
from dataclasses import dataclass

import numpy as np

from keras_adamtype.records.updates import (
    LONG_WINDOW,
    MOST_EPOCHS,
    SHORT_WINDOW,
    Thinned,
    Updates,
)


@dataclass(frozen=True)
class Window:
    """A summary of 25 to 100 consecutive updates.

    The sizes of a variable's weights and steps are root mean squares. `start` and `end`
    are the optimizer's counts of updates before and after the window.
    """

    start: int
    # One value for each update
    rate: np.ndarray
    loss: np.ndarray
    gradient_norm: np.ndarray
    step_norm: np.ndarray  # the norm of the previous update's change to the weights
    # One value for each variable
    has_gradient: np.ndarray  # False if the gradient was always None
    gradient: np.ndarray  # the median norm
    active_gradient: np.ndarray  # the median size of the coordinates that got any
    first_gradient: np.ndarray
    peak_gradient: np.ndarray  # at the update with the largest or first non-finite norm
    step: np.ndarray  # the median
    first_step: np.ndarray
    weight: np.ndarray
    first_weight: np.ndarray  # when monitoring began
    was_constant: np.ndarray  # all entries began equal, as in a new bias
    distance: np.ndarray  # from the first weights
    dead_share: np.ndarray  # of coordinates whose gradient was always zero
    unmoved_share: np.ndarray  # of non-zero gradients that changed nothing
    agreement: np.ndarray  # of the gradients: 1 if all are equal, near 0 for noise

    def __len__(self) -> int:
        return len(self.rate)

    @property
    def end(self) -> int:
        return self.start + len(self)


@np.errstate(all="ignore")
def summarize(updates: Updates, sizes: np.ndarray) -> Window:
    """Reduce the raw records of some updates to a `Window`.

    Args:
        updates: What was read from the device. A gradient norm of -1 stands for None.
        sizes: The number of elements in each variable.
    """
    is_present = updates.gradient != -1
    gradient = np.where(is_present, updates.gradient, 0).astype("float64")
    step = updates.step.astype("float64")
    counts = is_present.sum(0)
    norm = np.sqrt(np.square(gradient).sum(1))
    nonzero_steps = np.flatnonzero((step > 0).any(1))
    squares = updates.gradient_sq_sum.astype("float64")
    coordinate_sizes = np.sqrt(squares / updates.nonzero)
    coherence = np.square(updates.gradient_sum, dtype="float64").sum(1) / squares.sum(1)
    return Window(
        start=updates.start,
        rate=updates.rate,
        loss=updates.loss,
        gradient_norm=norm,
        step_norm=np.sqrt(np.square(np.nan_to_num(step)) @ sizes),
        has_gradient=counts > 0,
        gradient=_median(np.where(is_present, gradient, np.nan).T),
        active_gradient=_median(coordinate_sizes),
        first_gradient=gradient[0],
        peak_gradient=gradient[np.argmax(np.where(np.isfinite(norm), norm, np.inf))],
        step=_median(step.T),
        first_step=step[nonzero_steps[0] if nonzero_steps.size else 0],
        weight=_rms(updates.weight),
        first_weight=_rms(updates.first_weight),
        was_constant=np.ptp(updates.first_weight, 1) == 0,
        distance=_rms(updates.weight - updates.first_weight),
        dead_share=np.mean(updates.nonzero == 0, 1),
        unmoved_share=np.maximum(updates.nonzero - 1 - updates.moved, 0).sum(1)
        / np.maximum(updates.nonzero - 1, 0).sum(1),
        agreement=(coherence - 1) / (counts - 1),
    )


def _rms(rows: np.ndarray) -> np.ndarray:
    """Return the root mean square of each row."""
    return np.sqrt(np.mean(np.square(rows, dtype="float64"), 1))


def _median(rows: np.ndarray) -> np.ndarray:
    """Return each row's lower median without NaN. `np.nanmedian` is slow, and warns."""
    middle = np.maximum((~np.isnan(rows)).sum(1) - 1, 0) // 2
    return np.take_along_axis(np.sort(rows, 1), middle[:, None], 1)[:, 0]


class Journal:
    """The history of one optimizer's run: its windows, and each epoch's logs.

    Memory stays bounded: the first and the latest windows are kept, and those between
    are thinned out. `start` and `end` are counts of updates.
    """

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.epochs = collections.deque[dict[str, float]](maxlen=MOST_EPOCHS)
        self._closed = Thinned[Window](1.3, first=48, latest=12)
        self._open: Updates | None = None
        self._partial: list[Window] = []

    @property
    def check_interval(self) -> int:
        """The number of updates between checks: the length of the open window."""
        done = max(self._closed.items, default=0)
        return SHORT_WINDOW if done < LONG_WINDOW else LONG_WINDOW

    @property
    def windows(self) -> list[Window]:
        """The closed windows that were kept, followed by the open one, if any."""
        return [*self._closed.items.values(), *self._partial]

    def add(self, updates: Updates, sizes: np.ndarray) -> None:
        """Add updates to the open window, and close that window once it is full.

        `sizes` holds the number of elements in each variable.
        """
        joined = self._open.followed_by(updates) if self._open else updates
        window = summarize(joined, sizes)
        length = self.check_interval
        self.end = joined.end
        self._open = joined
        self._partial = [window]
        crosses_boundary = joined.end // length > joined.start // length
        if crosses_boundary and 2 * len(joined) > length:
            self.add_window(window)

    def add_window(self, window: Window) -> None:
        """Append a closed window, which replaces the open one."""
        self._closed.add(window.end - self.start, window)
        self.end = window.end
        self._open = None
        self._partial = []

    def copy(self) -> "Journal":
        """Return a snapshot that later updates do not change."""
        other = copy.copy(self)
        other.epochs = self.epochs.copy()
        other._closed = copy.copy(self._closed)
        return other
