"""What a run takes over from earlier ones: in this program, or from their logs."""

import dataclasses
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.checks.engine import titled
from keras_adamtype.facts.updates import Journal
from keras_adamtype.monitor.base import weights_digest
from keras_adamtype.monitor.watch import Watch, Watched
from keras_adamtype.records.events import TERMS_RECORD, read_records
from keras_adamtype.records.folders import Folder, event_files, inside, run_folders
from keras_adamtype.records.lineage import Origin, Position, find_origin, last_records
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
    examined: int = 0  # the updates that the checks have seen
    missed: int = 0  # those that the trace had no room for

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


def origin_of_new_stage(lead: Watched, log_dir: Folder, model: Any) -> Origin | None:
    """Find the log that ends with this model's weights, for a new optimizer to go on.

    Other variables may be trainable by now, so each log says which ones its mark is of.
    """
    weights = model.weights
    if not weights:
        return None
    ends = [
        (folder, Point.from_record(*last))
        for folder in reversed(run_folders(log_dir))
        for last in last_records(inside(folder, lead.part), TERMS_RECORD)[-1:]
    ]
    ends = [(f, x) for f, x in ends if x.marked and max(x.marked) < len(weights)]
    is_marked = np.isin(range(len(weights)), [i for _, x in ends for i in x.marked])
    # Every process must read the same sharded variables, whichever logs it can see.
    is_marked = ops.all_reduce_max(is_marked.astype("float32"), lead.watch.strategy)
    values = {int(i): ops.to_host(weights[i]) for i in np.flatnonzero(is_marked)}
    for folder, end in ends:
        if weights_digest([values[i] for i in end.marked]) == end.mark:
            return Origin(folder, is_end=True, is_exact=True, stage=end.stage + 1)
    return None


def resume(
    watched: Watched,
    at: Position,
    origin: Origin | None,
    is_same_log: bool,
    terms: bool,
) -> tuple[RunState, list[Point]]:
    """Return the first state, and the points that a new branch's log inherits."""
    watch, logged = watched.watch, []
    known = _PASTS[watch][0] if watch in _PASTS else None
    if known and (
        known.point.step != at.step or at.mark not in (None, known.point.mark)
    ):
        known = None
    if origin and not (known and is_same_log):
        records = read_records(
            event_files(inside(origin.folder, watched.part)), TERMS_RECORD
        )
        logged = [Point.from_record(*each) for each in records]
    stage = origin.stage if origin else 0
    earlier = [each for each in logged if each.stage < stage]
    points = [each for each in logged if each.stage == stage and each.step <= at.step]
    inherited = [] if is_same_log else [x for x in earlier + points if x.is_charted]
    if known and at.step:
        return known.copy(), inherited
    first = Point(at.step, watch.name, None, stage=stage)
    if earlier:
        end = earlier[-1]
        first = dataclasses.replace(
            first, stage_start=end.step + end.step_offset, kept_logs=end.kept_logs
        )
    state = RunState(first, Journal(at.step))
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
