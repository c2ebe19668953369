"""Gives each run a folder of its own, so that it never hides another."""

import contextlib
import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol, Self

import filelock

FILE_SUFFIX = ".adamtype"
_LOCK = ".adamtype.lock"


class Folder(Protocol):
    """A `pathlib.Path`, or its like on a remote file system."""

    @property
    def name(self) -> str: ...
    def __truediv__(self, name: str, /) -> Self: ...
    def exists(self) -> bool: ...
    def is_dir(self) -> bool: ...
    def iterdir(self) -> Iterator[Self]: ...
    def mkdir(self, *, parents: bool, exist_ok: bool) -> None: ...
    def open(self, mode: str, /) -> Any: ...


def inside(folder: Folder, part: str) -> Folder:
    """Return the subfolder `part`, or the folder itself if `part` is empty."""
    return folder / part if part else folder


def event_files(folder: Folder) -> list[Folder]:
    """Return our files in a folder, oldest first."""
    found = [x for x in _children(folder) if x.name.endswith(FILE_SUFFIX)]
    return sorted(found, key=lambda path: path.name)


def run_folders(log_dir: Folder) -> list[Folder]:
    """Return `log_dir`, and its subfolders `run_2`, `run_3`, …"""
    return [log_dir, *(log_dir / f"run_{n}" for n in _run_numbers(log_dir))]


class RunFolder:
    """A run's folder, which no other run can take until it is released.

    Args:
        log_dir: The folder that the user has given. Later runs go to its subfolders.
        parts: The subfolders that one run may write to, besides its own folder.

    Attributes:
        last: The folder that was taken last, or `log_dir` before any.
    """

    def __init__(self, log_dir: Folder, parts: tuple[str, ...]) -> None:
        self._log_dir, self._parts = log_dir, ("", *parts)
        self.last = log_dir
        self._lock: Any = None

    def take(self, folder: Folder) -> bool:
        """Try to lock `folder`. Return whether it was free, and is now held."""
        is_local = isinstance(folder, Path)
        if is_local:
            folder.mkdir(parents=True, exist_ok=True)
        if is_local and _has_locks(Path(str(folder))):
            path = Path(str(folder), _LOCK)
        else:
            # This holds only within the machine.
            name = os.path.realpath(str(folder)) if is_local else str(folder)
            digest = hashlib.sha256(os.fsencode(name)).hexdigest()
            path = Path(tempfile.gettempdir(), digest + _LOCK)
        lock = filelock.FileLock(path, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except (OSError, NotImplementedError):
            if _has_locks(path.parent):
                return False
            # A log matters more than a lock that cannot be had.
            path.touch()
        self._lock, self.last = lock, folder
        return True

    def folder(self) -> Folder:
        """Return the folder that is held. If none is, take an unused one."""
        if self._lock and Path(self._lock.lock_file).exists():
            return self.last
        numbers = _run_numbers(self._log_dir)
        first = [self.last] if self._lock or not numbers else []
        self.release()
        later = itertools.count(max(numbers, default=1) + 1)
        for each in itertools.chain(first, (self._log_dir / f"run_{n}" for n in later)):
            if self.take(each):
                if not any(event_files(inside(each, part)) for part in self._parts):
                    break
                self.release()
        return self.last

    def release(self) -> None:
        """Unlock the folder, and remove it if it is an empty subfolder."""
        if lock := self._lock:
            self._lock = None
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()
            if isinstance(self.last, Path) and self.last != self._log_dir:
                with contextlib.suppress(OSError):
                    self.last.rmdir()  # if nothing was logged


def _has_locks(folder: Path) -> bool:
    """Return whether files in the folder can be locked at all.

    Some network folders refuse every lock, which looks like a lock that is taken.
    """
    with tempfile.NamedTemporaryFile(dir=folder, suffix=_LOCK, delete=False) as file:
        lock = filelock.FileLock(file.name, timeout=0)
    try:
        with lock:
            return True
    except (OSError, NotImplementedError):
        return False
    finally:
        Path(file.name).unlink(missing_ok=True)


def _run_numbers(log_dir: Folder) -> list[int]:
    """Return the numbers of the subfolders `run_2`, `run_3`, …, in order."""
    matches = (re.fullmatch(r"run_([1-9]\d*)", x.name) for x in _children(log_dir))
    return sorted(int(match[1]) for match in matches if match)


def _children(folder: Folder) -> list[Folder]:
    return list(folder.iterdir()) if folder.is_dir() else []
