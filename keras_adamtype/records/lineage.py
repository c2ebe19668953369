"""Finds the logged run that a model and its optimizer continue, if there is one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_adamtype.records.events import Records, read_records
from keras_adamtype.records.folders import Folder, event_files, inside, run_folders
from keras_adamtype.records.point import KEYS, Terms, is_broken, leads_up_to

_ROUNDING = 1e-4


@dataclass(frozen=True)
class Position:
    """Where a training run stands, to compare with logged records. None is unknown."""

    step: int
    mark: str | None = None  # a digest of the weights
    terms: Terms | None = None  # which only our optimizers store
    optimizer: str = ""

    def is_at(self, step: int, record: dict[str, Any]) -> bool:
        """Whether the record, logged at `step`, is of these very weights or sums."""
        if step != self.step:
            return False
        if self.mark and record.get("mark"):
            return bool(self.mark == record["mark"])
        return self._has_the_sums_of(record)

    def ends(self, step: int, record: dict[str, Any]) -> bool:
        """Whether this position continues a last record that has no mark.

        Logs of release 0.1 have none, and Keras' optimizers store no sums, so only the
        step and the optimizer's name can be compared.
        """
        is_old = "mark" not in record and self.terms is None
        return is_old and (step, record.get("optimizer")) == (self.step, self.optimizer)

    def follows(self, step: int, record: dict[str, Any], was_here: bool) -> bool:
        """Whether unwatched updates, or new weights, have come after a sound record.

        Args:
            step: That of the record.
            record: The last one of a log.
            was_here: Whether this optimizer object wrote that log.
        """
        terms = record.get("terms")
        if step > self.step or (terms and is_broken(terms)):
            return False
        if was_here:
            return not (terms and self.terms) or leads_up_to(terms, self.terms)
        return self._has_the_sums_of(record)

    def _has_the_sums_of(self, record: dict[str, Any]) -> bool:
        ours, logged = self.terms, record.get("terms")
        if not (ours and logged and ours["steps"] == logged["steps"] > 0):
            return False
        # Without a mark, the same training on another back end is to count too.
        tolerance = 0 if record.get("mark") else _ROUNDING
        first, second = np.array([(ours[key], logged[key]) for key in KEYS]).T
        return bool(np.allclose(first, second, rtol=tolerance, atol=0, equal_nan=True))


@dataclass(frozen=True)
class Origin:
    """The logged run that a new `fit` continues, or branches from."""

    folder: Folder
    is_end: bool  # nothing later was logged there, so the log can go on
    is_exact: bool  # the weights are the logged ones, so its findings still hold
    stage: int  # of that run, in which the optimizer goes on


def find_origin(
    log_dir: Folder, part: str, tag: str, position: Position, known: Folder | None
) -> Origin | None:
    """Return the logged run that has come closest to `position`, if any matches.

    Args:
        log_dir: The folder whose runs are searched, the newest first.
        part: The subfolder of each run that holds the records.
        tag: The kind of record to compare.
        position: Where training stands now.
        known: The folder that this optimizer object has logged to. It goes first.
    """
    if not position.step:
        return None
    newest_first = run_folders(log_dir)[::-1]
    folders = sorted(newest_first, key=lambda each: each != known)

    def end(folder: Folder) -> Records:
        return last_records(inside(folder, part), tag)

    def anywhere(folder: Folder) -> Records:
        return read_records(event_files(inside(folder, part)), tag)

    for folder in folders:
        for step, record in end(folder):
            if position.is_at(step, record) or position.ends(step, record):
                return _origin(folder, record, is_end=True, is_exact=True)
    for folder in folders:
        for step, record in anywhere(folder):
            if position.is_at(step, record):
                return _origin(folder, record, is_end=False, is_exact=True)
    for folder in folders:
        for step, record in end(folder)[-1:]:
            if position.follows(step, record, was_here=folder == known):
                return _origin(folder, record, is_end=True, is_exact=False)
    return None


def _origin(
    folder: Folder, record: dict[str, Any], is_end: bool, is_exact: bool
) -> Origin:
    return Origin(folder, is_end, is_exact, record.get("stage", 0))


def last_records(folder: Folder, tag: str) -> Records:
    """Return the records `tag` of the last step that was logged in a folder."""
    files = reversed(event_files(folder))
    records = next(filter(None, (read_records([path], tag) for path in files)), [])
    return [(step, record) for step, record in records if step == records[-1][0]]
