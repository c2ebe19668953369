"""What a run takes over from earlier ones: in this program, or from their logs."""

import dataclasses
import weakref
from dataclasses import dataclass, field

from keras_adamtype.checks.engine import titled
from keras_adamtype.facts.journal import Journal
from keras_adamtype.monitor.attachment import Watched
from keras_adamtype.monitor.watch import Watch
from keras_adamtype.records.events import TERMS_RECORD
from keras_adamtype.records.finding import Finding
from keras_adamtype.records.folders import Folder, event_files, inside
from keras_adamtype.records.lineage import Origin, Position, find_origin
from keras_adamtype.records.point import Point
from keras_adamtype.records.reading import read_records
from keras_adamtype.records.terms import no_terms
from keras_adamtype.theory.diagnosis import Diagnosis
from keras_adamtype.theory.history import History


@dataclass
class Memory:
    """What a run hands to the next `fit` of the same training."""

    point: Point
    journal: Journal
    history: History = field(default_factory=History)
    findings: list[Finding] = field(default_factory=list)  # with the ignored ones
    told: Diagnosis | None = None  # as it was last printed

    def copy(self) -> "Memory":
        return dataclasses.replace(
            self, journal=self.journal.copy(), history=self.history.copy()
        )


# Of each optimizer in this process: its last run, and its folder in each log.
_PASTS: weakref.WeakKeyDictionary[Watch, tuple[Memory, dict[Folder, Folder]]]
_PASTS = weakref.WeakKeyDictionary()


def remember(watch: Watch, memory: Memory, log_dir: Folder, folder: Folder) -> None:
    folders = _PASTS[watch][1] if watch in _PASTS else {}
    _PASTS[watch] = memory, folders | {log_dir: folder}


def origin_of(
    lead: Watched, log_dir: Folder, at: Position, is_stale: bool
) -> Origin | None:
    watch = lead.watch
    terms = watch.terms()[0] if watch.stores_sums and not is_stale else None
    known = _PASTS[watch][1].get(log_dir) if watch in _PASTS else None
    position = Position(at.step, at.mark, terms, watch.name)
    return find_origin(log_dir, lead.part, TERMS_RECORD, position, known)


def in_this_program(watch: Watch, at: Position) -> Memory | None:
    """Return that of the optimizer's last run, if it ended where this one starts."""
    known = _PASTS[watch][0] if watch in _PASTS else None
    if known and known.point.step == at.step and at.mark in (None, known.point.mark):
        return known
    return None


def logged_points(origin: Origin, part: str, step: int) -> list[Point]:
    records = read_records(event_files(inside(origin.folder, part)), TERMS_RECORD)
    return [Point.from_record(*each) for each in records if each[0] <= step]


def from_the_log(
    points: list[Point], step: int, name: str, has_terms: bool, is_exact: bool
) -> Memory:
    """Return the memory of a run that begins at `step`, after these points."""
    memory = Memory(Point(step, name, no_terms() if has_terms else None), Journal(step))
    for point in points:
        if point.is_charted and point.terms:
            memory.history.add(point.terms)
    if points:
        last = points[-1]
        terms = last.terms or (memory.history.points or [no_terms()])[-1]
        memory.point = dataclasses.replace(
            last,
            step=step,
            terms=terms if has_terms else None,
            findings=last.findings if is_exact else [],
            rate=last.rate if last.step == step else -1.0,
        )
        memory.findings = titled(memory.point.findings)
    return memory
