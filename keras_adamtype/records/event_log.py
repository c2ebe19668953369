"""A log that outlives a full or unwritable folder."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.failsafe import Failsafe


class EventLog:
    """Opens a file at the first point, and a new one after each failed write."""

    def __init__(self, folder: Path, last_step: int, failsafe: Failsafe) -> None:
        self.folder = folder
        self.last_step = last_step
        self._failsafe = failsafe
        self._writer: EventWriter | None = None

    def write(self, step: int, fill: Callable[[EventWriter], None]) -> None:
        with self._failsafe(f"write to {self.folder}"):
            try:
                self._writer = self._writer or EventWriter(
                    self.folder, self.last_step + 1
                )
                fill(self._writer)
                self._writer.commit(step)
                self.last_step = max(step, self.last_step)
            except Exception:
                # Readers stop at a torn record, so nothing may follow it in this file.
                self.close()
                raise

    def replace_from(self, step: int) -> None:
        """Make readers drop any points from `step` on, as a checkpoint was loaded."""
        if step <= self.last_step:
            self.close()
            self.last_step = step - 1

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(OSError):
                writer.close()
