"""Which of a run's earlier states are kept, and which one to go back to."""

from typing import Generic, TypeVar

T = TypeVar("T")

_RECENT, _MILESTONES, _MILESTONE_GAP = 3, 2, 200


class Shelf(Generic[T]):
    """By count of updates: the start, the latest, and older ones for slow harm."""

    def __init__(self, step: int, start: T) -> None:
        self.start = step
        self.states = {step: start}
        self._milestones = [step]

    def add(self, step: int, state: T) -> None:
        self.states[step] = state
        if step >= self._milestones[-1] + _MILESTONE_GAP:
            self._milestones = [*self._milestones, step][-_MILESTONES:]
        kept = {self.start, *self._milestones, *[*self.states][-_RECENT:]}
        self.states = {k: x for k, x in self.states.items() if k in kept}

    def before(self, onset: int) -> int:
        """Return the latest that a sound update followed, before the update `onset`."""
        return max((k for k in self.states if k + 1 < onset), default=self.start)

    def go_back(self, step: int) -> T:
        self.states = {k: x for k, x in self.states.items() if k <= step}
        self._milestones = [k for k in self._milestones if k <= step] or [self.start]
        return self.states[step]
