"""All that is known of a run, in bounded memory."""

from dataclasses import dataclass

import numpy as np

from keras_adamtype.records.updates import Updates, Window, summarize

# Windows are short at first, where most goes wrong.
_SHORT, LONG = 25, 100
_FIRST_KEPT, _LAST_KEPT, _MOST_KEPT = 8, 12, 48


@dataclass(frozen=True)
class Setup:
    """An optimizer, and the variables that it trains."""

    names: list[str]
    sizes: np.ndarray
    is_kernel: np.ndarray  # it has two axes or more
    is_half: np.ndarray  # its type is float16 or bfloat16
    is_ours: bool = True
    is_adaptive: bool = True  # its steps do not follow the scale of the gradient
    forgets: bool = True  # its stepsize grows again as the gradients shrink
    gain: float = 1.0  # a steady gradient's step, over rate × gradient, without D
    epsilon: float = 0.0
    is_epsilon_squared: bool = False  # it is added under the root
    weight_decay: float = 0.0
    is_loss_scaled: bool = False
    is_guarded: bool = False
    is_convertible: bool = True  # by `from_keras`


@dataclass(frozen=True)
class Task:
    """What a call of `fit` tells about the loss. A custom loop tells nothing."""

    last_update: int | None = None
    constant_loss: float | None = None  # of the best constant guess, or above that
    is_cross_entropy: bool = False  # so it cannot be negative
    has_penalty: bool = False
    lowest_loss: float = 0.0  # of predictions that equal the targets


class Evidence:
    """The first windows, the latest, and ever fewer of those between."""

    def __init__(self, setup: Setup, task: Task, start: int) -> None:
        self.setup, self.task = setup, task
        self.start = self.end = start
        self._closed: list[Window] = []
        self._open: Updates | None = None

    @property
    def period(self) -> int:
        """The length of the window that is being filled."""
        done = self._closed[-1].end - self.start if self._closed else 0
        return _SHORT if done < LONG else LONG

    @property
    def windows(self) -> list[Window]:
        if self._open is None:
            return self._closed
        return [*self._closed, summarize(self._open, self.setup.sizes)]

    def add(self, updates: Updates) -> None:
        self._open = joined = self._open.followed_by(updates) if self._open else updates
        self.end, period = updates.end, self.period
        if joined.end // period > joined.start // period and 2 * len(joined) > period:
            self._open = None
            self.add_window(summarize(joined, self.setup.sizes))

    def add_window(self, window: Window) -> None:
        self._closed.append(window)
        self.end = window.end
        if len(self._closed) > _MOST_KEPT:
            ages = np.log([w.end - self.start for w in self._closed])
            gaps = (ages[2:] - ages[:-2])[_FIRST_KEPT - 1 : 1 - _LAST_KEPT]
            del self._closed[_FIRST_KEPT + int(gaps.argmin())]
