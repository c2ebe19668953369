"""When to take snapshots of a run, which to keep, and what survives a rollback."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import keras
import numpy as np

from keras_adamtype.backend import patches
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Tensor, Variable
from keras_adamtype.diagnosis.backend.peeking import is_between_steps
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.records.updates import LONG_WINDOW

# The usual updates between checks. In a long run, the gap grows to a share of its age.
_CHECK_GAP = 20
_GAP_SHARE = 1 / 40
# A larger state is saved less often, so that copying costs this much for each update.
_BYTES_PER_UPDATE = 4 * 2**20
_LONGEST_GAP = 200
# After a rollback, snapshots are this many times as frequent, for this many epochs.
_MORE_OFTEN = 10
_FREQUENT_EPOCHS = 2
# Keep the start, the latest snapshots, and milestones: those near the best loss.
_RECENT = 3
_MILESTONES = 2
_MILESTONE_GAP = 50  # updates

Saved = TypeVar("Saved")


class CheckSchedule:
    """Says when to check for a blow-up, and when to take a snapshot.

    It counts batches rather than time, so that all processes stay in step.

    Attributes:
        batches_per_update: More than 1 with gradient accumulation.
        batches: Those that `fit` has begun, including any that were rolled back.
        frequent_epochs: For how many more epochs to check at every update.
    """

    def __init__(self) -> None:
        self.batches_per_update = 1
        self.batches = 0
        self.frequent_epochs = 0
        # Each a value of `batches`.
        self._restarted_at = self._checked_at = self._snapshot_at = 0
        self._check_gap = 1  # updates

    @property
    def is_check_due(self) -> bool:
        return (
            self.batches - self._checked_at >= self._check_gap * self.batches_per_update
        )

    def record_check(self, state_bytes: int) -> bool:
        """Schedule the next check. Return whether a snapshot of this size is due."""
        usual_gap = min(max(state_bytes // _BYTES_PER_UPDATE, _CHECK_GAP), _LONGEST_GAP)
        # Most goes wrong at first, so the gaps start at one update and double.
        age = max((self.batches - self._restarted_at) // self.batches_per_update, 1)
        longest_check_gap = min(max(int(_GAP_SHARE * age), _CHECK_GAP), LONG_WINDOW)
        self._checked_at = self.batches
        self._check_gap = min(age, longest_check_gap)
        snapshot_gap = min(max(age // 2, 1), usual_gap)
        if self.frequent_epochs > 0:
            self._check_gap = 1
            snapshot_gap = usual_gap // _MORE_OFTEN
        batches_since = self.batches - self._snapshot_at
        is_due = batches_since >= snapshot_gap * self.batches_per_update
        if is_due:
            self._snapshot_at = self.batches
        return is_due

    def restart(self, attempts: int) -> None:
        """Start again with short gaps, as at the beginning of a run.

        After failed `attempts`, they stay short for a while: a bad batch may be one of
        many, and comes again in each epoch.
        """
        self._restarted_at = self._checked_at = self._snapshot_at = self.batches
        # So that a few attempts get past a long stretch of bad batches.
        self._check_gap = 2 ** max(attempts - 1, 0)
        self.frequent_epochs = _FREQUENT_EPOCHS if attempts else 0


class Snapshots(Generic[Saved]):
    """Keeps the first snapshot of a run, the latest ones, and a few near the best loss.

    Attributes:
        states: The snapshots by their update count, oldest first.
    """

    def __init__(self) -> None:
        self.states: dict[int, Saved] = {}
        self._milestones: list[int] = []
        self._last_restored = -1

    def add(self, step: int, state: Saved, is_near_best: bool) -> None:
        """Store the snapshot of update `step`, and drop those no longer needed."""
        self.states.setdefault(step, state)
        gap = min(_MILESTONE_GAP, (step - min(self.states)) // 4)
        if is_near_best and step >= max(self._milestones, default=0) + gap:
            self._milestones = [*self._milestones, step][-_MILESTONES:]
        kept = {min(self.states), *self._milestones, *[*self.states][-_RECENT:]}
        self.states = {k: x for k, x in self.states.items() if k in kept}

    def before(self, onset: int) -> tuple[int, ...]:
        """Return the update counts that are safe to restore, given trouble at `onset`.

        The start always is. A later snapshot needs a healthy update between itself and
        the onset, unless it is the one that was last restored.
        """
        start, *later = self.states
        safe = [start]
        for step in later:
            margin = 0 if step == self._last_restored else 1
            if step + margin < onset:
                safe.append(step)
        return tuple(safe)

    def go_back(self, step: int) -> Saved:
        """Drop the snapshots after update `step`, and return the one at it."""
        self.states = {k: x for k, x in self.states.items() if k <= step}
        self._milestones = [k for k in self._milestones if k <= step]
        self._last_restored = step
        return self.states[step]


class _Edit(NamedTuple):
    batches: int  # how many had begun when it was made
    variable: Variable
    value: Tensor


class Edits:
    """Records the weights that callbacks assign, so that a rollback can keep them.

    Args:
        model: The model whose weights are watched.
        clock: Returns the number of batches that have begun.
        failsafe: Keeps a failure to record from reaching the callback.
    """

    def __init__(
        self, model: Any, clock: Callable[[], int], failsafe: Failsafe
    ) -> None:
        self._model = model
        self._clock = clock
        self._failsafe = failsafe
        # The latest edit of each variable, by its id.
        self._edits: dict[int, _Edit] = {}

    def recording(self) -> patches.Context:
        """Return the context within which assignments are recorded."""
        return patches.around_assign(self._model.weights, self._assign)

    def _assign(self, variable: Any, assign: Any, value: Any) -> Any:
        """Make an assignment, and record it unless it is part of a training step."""
        result = assign(value)
        if is_between_steps(self._model) and not ops.is_traced(variable.value):
            # On the device, so that a callback which edits at each batch never waits.
            with self._failsafe("keep what a callback has set"):
                copy = keras.ops.copy(keras.ops.stop_gradient(variable.value))
                self._edits[id(variable)] = _Edit(self._clock(), variable, copy)
        return result

    @contextlib.contextmanager
    def not_recording(self) -> Iterator[None]:
        """Forget the assignments of this block, which are recovery's own."""
        before = dict(self._edits)
        try:
            yield
        finally:
            self._edits = before

    def discard_after(self, onset: int) -> None:
        """Drop later edits of trainable weights, which may derive from the damage."""
        self._edits = {
            key: edit
            for key, edit in self._edits.items()
            if edit.batches <= onset or not edit.variable.trainable
        }

    def since(self, batches: int) -> dict[int, np.ndarray]:
        """Return the finite values assigned after so many batches, by variable id."""
        values = {
            key: ops.to_host(edit.value)
            for key, edit in self._edits.items()
            if edit.batches > batches
        }
        return {key: value for key, value in values.items() if np.isfinite(value).all()}
