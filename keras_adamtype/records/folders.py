"""Which folder a run logs to, so that it never hides another."""

import re
from collections.abc import Iterator
from typing import Any, Protocol, Self

FILE_SUFFIX = ".adamtype"


class Folder(Protocol):
    """A `pathlib.Path`, or its like on a remote file system."""

    @property
    def name(self) -> str: ...
    def __truediv__(self, name: str, /) -> Self: ...
    def is_dir(self) -> bool: ...
    def iterdir(self) -> Iterator[Self]: ...
    def mkdir(self, *, parents: bool, exist_ok: bool) -> None: ...
    def open(self, mode: str, /) -> Any: ...


def event_files(folder: Folder) -> list[Folder]:
    """Return our files in a folder, oldest first."""
    found = [x for x in _children(folder) if x.name.endswith(FILE_SUFFIX)]
    return sorted(found, key=lambda path: path.name)


def latest_run(log_dir: Folder, parts: tuple[str, ...]) -> Folder:
    """Return the last of `log_dir`, `log_dir/run_2`, … that holds a run."""
    return _numbered(log_dir, max(_count_runs(log_dir, parts), 1))


def next_run(log_dir: Folder, parts: tuple[str, ...]) -> Folder:
    return _numbered(log_dir, _count_runs(log_dir, parts) + 1)


def _count_runs(log_dir: Folder, parts: tuple[str, ...]) -> int:
    """`parts` are the subfolders that one run may write to, besides its own."""
    numbers = [
        int(match[1])
        for child in _children(log_dir)
        if (match := re.fullmatch(r"run_(\d+)", child.name))
    ]
    is_used = any(map(event_files, [log_dir, *(log_dir / part for part in parts)]))
    return max([*numbers, int(is_used)])


def _numbered(log_dir: Folder, number: int) -> Folder:
    return log_dir if number == 1 else log_dir / f"run_{number}"


def _children(folder: Folder) -> list[Folder]:
    return list(folder.iterdir()) if folder.is_dir() else []
