"""A log that outlives a full, unwritable, stalled or deleted folder."""

import contextlib
import queue
import threading
from collections.abc import Callable
from pathlib import Path

from keras_adamtype.failsafe import Failsafe
from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.folders import Folder

Fill = Callable[[EventWriter], None]

# Seconds. A local write is waited for, so that a killed run leaves all that it logged.
_PATIENCE, _PATIENCE_AT_CLOSE = 0.5, 10.0
_BACKLOG = 32
THREAD = "keras_adamtype log"


class EventLog:
    """Writes events in a thread, so that a faulty folder cannot stop the training.

    It opens an event file at the first write, and a new one after each failure.

    Args:
        folder: Returns where to write now.
        failsafe: Turns a failure to write into a warning.
        opening: Writes what each new file starts with.
    """

    def __init__(
        self,
        folder: Callable[[], Folder],
        failsafe: Failsafe,
        opening: Fill | None = None,
    ) -> None:
        self._folder, self._failsafe, self._opening = folder, failsafe, opening
        self._writer: EventWriter | None = None
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._failures: list[Exception] = []
        self._done = threading.Event()
        self._done.set()

    def write(self, step: int, fill: Fill) -> None:
        """Have `fill` add the values of one event, and write that at `step`."""
        with self._failsafe("write its log"):
            if self._tasks.qsize() >= _BACKLOG:
                raise TimeoutError("Writing has stalled, so points are being dropped.")
            folder = self._folder()
            is_prompt = self._done.is_set() and isinstance(folder, Path)
            self._submit(lambda: self._write(folder, step, fill))
            self._wait(_PATIENCE if is_prompt else 0)

    def close(self) -> None:
        """Wait a while for the last writes, and close the file."""
        if not self._thread:
            return
        with self._failsafe("write its log"):
            self._submit(self._close_file)
            self._tasks.put(None)
            self._thread = None
            if not self._wait(_PATIENCE_AT_CLOSE):
                raise TimeoutError("The last points have not been written yet.")

    def _submit(self, task: Callable[[], None]) -> None:
        """Queue a task for the writing thread, which is started at the first one."""
        if not self._thread:
            # A daemon, so that a stalled write cannot keep the process alive.
            self._thread = threading.Thread(target=self._work, name=THREAD, daemon=True)
            self._thread.start()
        self._done = done = threading.Event()

        def run() -> None:
            try:
                task()
            except Exception as error:
                self._failures.append(error)
                # Readers stop at a torn record, so nothing may follow it in this file.
                self._close_file()
            done.set()

        self._tasks.put(run)

    def _wait(self, seconds: float) -> bool:
        """Return whether the last task has ended in time. Raise any task's failure."""
        is_done = self._done.wait(seconds)
        if self._failures:
            raise self._failures.pop()
        return is_done

    def _work(self) -> None:
        while task := self._tasks.get():
            task()

    def _write(self, folder: Folder, step: int, fill: Fill) -> None:
        if not (self._writer and self._writer.is_in(folder)):
            self._close_file()
            self._writer = EventWriter(folder)
            if self._opening:
                self._opening(self._writer)
                self._writer.commit(0)
        fill(self._writer)
        self._writer.commit(step)

    def _close_file(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(Exception):
                writer.close()
