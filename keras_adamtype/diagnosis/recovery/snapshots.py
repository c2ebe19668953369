"""When to keep a run's state, which states to keep, and what survives a rollback."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import keras
import numpy as np

from keras_adamtype.backend import patches
from keras_adamtype.backend.active import ops
from keras_adamtype.diagnosis.backend.peeking import is_between_steps
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.records.updates import LONG_WINDOW

# In a long run the gap grows to a share of its length, up to that between checks.
_CHECK_GAP, _GROWTH = 20, 1 / 40
# A larger state is kept less often, so that copying it stays cheap.
_BYTES_PER_UPDATE, _LONGEST_GAP = 4 * 2**20, 200
_MORE_OFTEN = 10  # times as often
T = TypeVar("T")
_RECENT, _MILESTONES, _MILESTONE_GAP = 3, 2, 50


class CheckSchedule:
    """It counts batches, and no time, so that all processes keep in step."""

    def __init__(self) -> None:
        self.period = 1  # batches for each update
        self.batches = self._began = self._checked = self._kept = 0
        self._wait, self.frequent_epochs = 1, 0

    @property
    def is_check_due(self) -> bool:
        return self.batches - self._checked >= self._wait * self.period

    def keeps_now(self, state_bytes: int) -> bool:
        """Note a check, and return whether to keep the state."""
        keep_gap = min(max(state_bytes // _BYTES_PER_UPDATE, _CHECK_GAP), _LONGEST_GAP)
        # Most goes wrong at first, so the gaps start at one update and double.
        age = max((self.batches - self._began) // self.period, 1)
        late = min(max(int(_GROWTH * age), _CHECK_GAP), LONG_WINDOW)
        self._checked, self._wait = self.batches, min(age, late)
        gap = min(max(age // 2, 1), keep_gap)
        if self.frequent_epochs > 0:
            self._wait, gap = 1, keep_gap // _MORE_OFTEN
        if is_due := self.batches - self._kept >= gap * self.period:
            self._kept = self.batches
        return is_due

    def check_often(self, tries: int) -> None:
        """After going back. A bad batch may be one of many, and comes each epoch."""
        self._began = self._checked = self._kept = self.batches
        # So that a few tries get past a long stretch of bad batches.
        self._wait = 2 ** max(tries - 1, 0)
        self.frequent_epochs = 2 if tries else 0


class Snapshots(Generic[T]):
    """By count of updates: the start, the latest, and a few near the best loss."""

    def __init__(self) -> None:
        self.states: dict[int, T] = {}
        self._milestones: list[int] = []
        self._proven = -1

    def add(self, step: int, state: T, is_near_best: bool) -> None:
        self.states.setdefault(step, state)
        gap = min(_MILESTONE_GAP, (step - min(self.states)) // 4)
        if is_near_best and step >= max(self._milestones, default=0) + gap:
            self._milestones = [*self._milestones, step][-_MILESTONES:]
        kept = {min(self.states), *self._milestones, *[*self.states][-_RECENT:]}
        self.states = {k: x for k, x in self.states.items() if k in kept}

    def before(self, onset: int) -> tuple[int, ...]:
        """Return the start, and those that a sound update followed before `onset`."""
        start, *later = self.states
        return start, *(k for k in later if k + (k != self._proven) < onset)

    def go_back(self, step: int) -> T:
        self.states = {k: x for k, x in self.states.items() if k <= step}
        self._milestones = [k for k in self._milestones if k <= step]
        self._proven = step
        return self.states[step]


class Edits:
    """Weights that a callback has set, each with the count of batches until then."""

    def __init__(
        self, model: Any, clock: Callable[[], int], failsafe: Failsafe
    ) -> None:
        self._model, self._clock, self._failsafe = model, clock, failsafe
        self._made: dict[int, tuple[int, Any, Any]] = {}

    def noting(self) -> patches.Context:
        return patches.around_assign(self._model.weights, self._assign)

    def _assign(self, variable: Any, assign: Any, value: Any) -> Any:
        result = assign(value)
        if is_between_steps(self._model) and not ops.is_traced(variable.value):
            # On the device, so that a callback which edits at each batch never waits.
            with self._failsafe("keep what a callback has set"):
                copy = keras.ops.copy(keras.ops.stop_gradient(variable.value))
                self._made[id(variable)] = self._clock(), variable, copy
        return result

    @contextlib.contextmanager
    def unnoted(self) -> Iterator[None]:
        made = dict(self._made)
        try:
            yield
        finally:
            self._made = made

    def discard_after(self, onset: int) -> None:
        """Trainable weights set after the onset may derive from the damage."""
        edits = self._made.items()
        self._made = {k: x for k, x in edits if x[0] <= onset or not x[1].trainable}

    def since(self, batches: int) -> dict[int, np.ndarray]:
        made = {k: ops.to_host(x[2]) for k, x in self._made.items() if x[0] > batches}
        return {k: x for k, x in made.items() if np.isfinite(x).all()}
