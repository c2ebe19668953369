"""When to look at a run and keep its state. Each look makes the host wait."""

from keras_adamtype.facts.journal import LONG_WINDOW

# In a long run the gap grows to a share of its length, up to that between checks.
_LOOK_GAP, _GROWTH = 20, 1 / 40
# A larger state is kept less often, so that copying it stays cheap.
_BYTES_PER_UPDATE, _LONGEST_GAP = 4 * 2**20, 200
_WATCHFUL = 10  # times as often


class Pace:
    """It counts batches, and no time, so that all processes keep in step."""

    def __init__(self) -> None:
        self.period = 1  # batches for each update
        self.batches = self._began = self._looked = self._kept = 0
        self._wait, self.watchful_epochs = 1, 0

    @property
    def is_look_due(self) -> bool:
        return self.batches - self._looked >= self._wait * self.period

    def keeps_now(self, state_bytes: int) -> bool:
        """Note a look, and return whether to keep the state."""
        keep_gap = min(max(state_bytes // _BYTES_PER_UPDATE, _LOOK_GAP), _LONGEST_GAP)
        # Most goes wrong at first, so the gaps start at one update and double.
        age = max((self.batches - self._began) // self.period, 1)
        late = min(max(int(_GROWTH * age), _LOOK_GAP), LONG_WINDOW)
        self._looked, self._wait = self.batches, min(age, late)
        gap = min(max(age // 2, 1), keep_gap)
        if self.watchful_epochs > 0:
            self._wait, gap = 1, keep_gap // _WATCHFUL
        if is_due := self.batches - self._kept >= gap * self.period:
            self._kept = self.batches
        return is_due

    def be_watchful(self, tries: int) -> None:
        """After going back. A bad batch may be one of many, and comes each epoch."""
        self._began = self._looked = self._kept = self.batches
        # So that a few tries get past a long stretch of bad batches.
        self._wait = 2 ** max(tries - 1, 0)
        self.watchful_epochs = 2 if tries else 0
