"""Which of a run's earlier states are kept, and which one to go back to."""

from typing import Generic, TypeVar

T = TypeVar("T")

_RECENT, _MILESTONES, _MILESTONE_GAP = 3, 2, 50


class Shelf(Generic[T]):
    """By count of updates: the start, the latest, and calm ones for slow harm."""

    def __init__(self) -> None:
        self.states: dict[int, T] = {}
        self._milestones: list[int] = []
        self._proven = -1

    def add(self, step: int, state: T, is_calm: bool) -> None:
        self.states.setdefault(step, state)
        gap = min(_MILESTONE_GAP, (step - min(self.states)) // 4)
        if is_calm and step >= max(self._milestones, default=0) + gap:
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
