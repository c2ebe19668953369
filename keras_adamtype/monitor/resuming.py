"""What a run takes over from earlier ones: in this program, or from their logs."""

import dataclasses
import weakref
from dataclasses import dataclass, field

from keras_adamtype.checks.engine import titled
from keras_adamtype.facts.updates import Journal
from keras_adamtype.monitor.watch import Watch, Watched
from keras_adamtype.records.events import TERMS_RECORD, read_records
from keras_adamtype.records.folders import Folder, event_files, inside
from keras_adamtype.records.lineage import Origin, Position, find_origin
from keras_adamtype.records.point import Finding, Point, Terms, no_terms
from keras_adamtype.theory.diagnosis import Diagnosis
from keras_adamtype.theory.history import History


@dataclass
class RunState:
    """What a run hands to the next `fit` of the same training."""

    point: Point
    journal: Journal
    history: History = field(default_factory=History)
    findings: list[Finding] = field(default_factory=list)  # with the ignored ones
    printed: Diagnosis | None = None

    @property
    def terms(self) -> Terms:
        return self.point.terms or (self.history.points or [no_terms()])[-1]

    def copy(self) -> "RunState":
        return dataclasses.replace(
            self, journal=self.journal.copy(), history=self.history.copy()
        )


# Of each optimizer in this process: its last run, and its folder in each log.
_PASTS: weakref.WeakKeyDictionary[Watch, tuple[RunState, dict[Folder, Folder]]]
_PASTS = weakref.WeakKeyDictionary()


def remember(watch: Watch, state: RunState, log_dir: Folder, folder: Folder) -> None:
    folders = _PASTS[watch][1] if watch in _PASTS else {}
    _PASTS[watch] = state, folders | {log_dir: folder}


def origin_of(
    lead: Watched, log_dir: Folder, at: Position, is_stale: bool
) -> Origin | None:
    watch = lead.watch
    terms = watch.terms()[0] if watch.stores_sums and not is_stale else None
    known = _PASTS[watch][1].get(log_dir) if watch in _PASTS else None
    position = Position(at.step, at.mark, terms, watch.name)
    return find_origin(log_dir, lead.part, TERMS_RECORD, position, known)


def resume(
    watched: Watched,
    at: Position,
    origin: Origin | None,
    is_same_log: bool,
    terms: bool,
) -> tuple[RunState, list[Point]]:
    """Return the first state, and the points that a new branch's log inherits."""
    watch, points = watched.watch, []
    known = _PASTS[watch][0] if watch in _PASTS else None
    if known and (
        known.point.step != at.step or at.mark not in (None, known.point.mark)
    ):
        known = None
    if origin and not (known and is_same_log):
        records = read_records(
            event_files(inside(origin.folder, watched.part)), TERMS_RECORD
        )
        points = [Point.from_record(*each) for each in records if each[0] <= at.step]
    inherited = [] if is_same_log else [each for each in points if each.is_charted]
    if known and at.step:
        return known.copy(), inherited
    state = RunState(Point(at.step, watch.name, None), Journal(at.step))
    for point in points:
        if point.is_charted and point.terms:
            state.history.add(point.terms)
        state.point = point
    last = state.point
    state.point = dataclasses.replace(
        last,
        step=at.step,
        terms=state.terms if terms and watch.has_stepsize else None,
        findings=last.findings if origin and origin.is_exact else [],
        rate=last.rate if last.step == at.step else -1.0,
    )
    state.findings = titled(state.point.findings)
    return state, inherited
