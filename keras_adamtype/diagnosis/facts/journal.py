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
    """Some tens of updates. Sizes of weights and steps are root mean squares."""

    start: int
    # By update
    rate: np.ndarray
    loss: np.ndarray
    gradient_norm: np.ndarray
    step_norm: np.ndarray  # of the update before
    # By variable
    has_gradient: np.ndarray  # False if it was always None
    gradient: np.ndarray  # the median norm
    active_gradient: np.ndarray  # the median size of the coordinates that got any
    first_gradient: np.ndarray
    peak_gradient: np.ndarray  # at the update with the largest or first non-finite norm
    step: np.ndarray  # the median
    first_step: np.ndarray
    weight: np.ndarray
    first_weight: np.ndarray
    was_constant: np.ndarray  # when watching began, as a new bias is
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
    is_present = updates.gradient != -1
    gradient = np.where(is_present, updates.gradient, 0).astype("float64")
    step = updates.step.astype("float64")
    counts = is_present.sum(0)
    norm = np.sqrt(np.square(gradient).sum(1))
    stepped = np.flatnonzero((step > 0).any(1))
    squares = updates.gradient_sq_sum.astype("float64")
    coordinates = np.sqrt(squares / updates.nonzero)
    signal = np.square(updates.gradient_sum, dtype="float64").sum(1) / squares.sum(1)
    return Window(
        start=updates.start,
        rate=updates.rate,
        loss=updates.loss,
        gradient_norm=norm,
        step_norm=np.sqrt(np.square(np.nan_to_num(step)) @ sizes),
        has_gradient=counts > 0,
        gradient=_median(np.where(is_present, gradient, np.nan).T),
        active_gradient=_median(coordinates),
        first_gradient=gradient[0],
        peak_gradient=gradient[np.argmax(np.where(np.isfinite(norm), norm, np.inf))],
        step=_median(step.T),
        first_step=step[stepped[0] if stepped.size else 0],
        weight=_rms(updates.weight),
        first_weight=_rms(updates.first_weight),
        was_constant=np.ptp(updates.first_weight, 1) == 0,
        distance=_rms(updates.weight - updates.first_weight),
        dead_share=np.mean(updates.nonzero == 0, 1),
        unmoved_share=np.maximum(updates.nonzero - 1 - updates.moved, 0).sum(1)
        / np.maximum(updates.nonzero - 1, 0).sum(1),
        agreement=(signal - 1) / (counts - 1),
    )


def _rms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(np.square(rows, dtype="float64"), 1))


def _median(rows: np.ndarray) -> np.ndarray:
    """Return each row's lower median without NaN. `nanmedian` is slow, and warns."""
    middle = np.maximum((~np.isnan(rows)).sum(1) - 1, 0) // 2
    return np.take_along_axis(np.sort(rows, 1), middle[:, None], 1)[:, 0]


class Journal:
    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.epochs = collections.deque[dict[str, float]](maxlen=MOST_EPOCHS)
        self._closed = Thinned[Window](1.3, first=48, latest=12)
        self._open: Updates | None = None
        self._partial: list[Window] = []

    @property
    def check_interval(self) -> int:
        """The length of the window that is being filled."""
        done = max(self._closed.items, default=0)
        return SHORT_WINDOW if done < LONG_WINDOW else LONG_WINDOW

    @property
    def windows(self) -> list[Window]:
        return [*self._closed.items.values(), *self._partial]

    def add(self, updates: Updates, sizes: np.ndarray) -> None:
        joined = self._open.followed_by(updates) if self._open else updates
        window, length = summarize(joined, sizes), self.check_interval
        self.end, self._open, self._partial = joined.end, joined, [window]
        if joined.end // length > joined.start // length and 2 * len(joined) > length:
            self.add_window(window)

    def add_window(self, window: Window) -> None:
        self._closed.add(window.end - self.start, window)
        self.end, self._open, self._partial = window.end, None, []

    def copy(self) -> "Journal":
        other = copy.copy(self)
        other.epochs, other._closed = self.epochs.copy(), copy.copy(self._closed)
        return other
