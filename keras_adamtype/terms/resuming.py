"""What a run takes over from earlier ones: in this program, or from their logs."""

import dataclasses
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.records.events import TERMS_RECORD, read_records
from keras_adamtype.records.folders import Folder, event_files, inside, run_folders
from keras_adamtype.records.lineage import Origin, Position, find_origin, last_records
from keras_adamtype.records.point import Point, Terms, no_terms
from keras_adamtype.terms.history import History
from keras_adamtype.terms.marks import weights_digest
from keras_adamtype.terms.noise import NoiseMeter
from keras_adamtype.terms.observer import ObserverState
from keras_adamtype.terms.progress import Progress
from keras_adamtype.terms.reader import MonitoredOptimizer, OptimizerReader


@dataclass
class RunState:
    """What a run hands to the next `fit` of the same training.

    Attributes:
        point: The latest.
        observed: Whatever the run's observer keeps.
    """

    point: Point
    progress: Progress = field(default_factory=Progress)
    history: History = field(default_factory=History)
    noise: NoiseMeter = field(default_factory=NoiseMeter)
    observed: ObserverState | None = None

    @property
    def terms(self) -> Terms:
        """The latest sums that are known."""
        return self.point.terms or (self.history.points or [no_terms()])[-1]

    def copy(self) -> "RunState":
        observed = self.observed.copy() if self.observed else None
        return RunState(
            self.point,
            self.progress.copy(),
            self.history.copy(),
            self.noise.copy(),
            observed,
        )


# Of each optimizer in this process: its last run, and its folder in each log.
_PASTS: weakref.WeakKeyDictionary[
    OptimizerReader, tuple[RunState, dict[Folder, Folder]]
]
_PASTS = weakref.WeakKeyDictionary()


def remember(
    reader: OptimizerReader, state: RunState, log_dir: Folder, folder: Folder
) -> None:
    """Keep a run's state, for a later `fit` with this optimizer in this process."""
    folders = _PASTS[reader][1] if reader in _PASTS else {}
    _PASTS[reader] = state, folders | {log_dir: folder}


def origin_of(
    lead: MonitoredOptimizer, log_dir: Folder, at: Position, is_late: bool
) -> Origin | None:
    """Return the logged run that an optimizer continues, if there is one.

    Args:
        lead: Of the session's optimizers, the one with the most updates.
        log_dir: The folder to search.
        at: The optimizer's count, and the mark of the weights.
        is_late: Whether the optimizer's sums already hold updates beyond `at`.
    """
    reader = lead.reader
    terms = reader.terms()[0] if reader.stores_sums and not is_late else None
    known = _PASTS[reader][1].get(log_dir) if reader in _PASTS else None
    position = Position(at.step, at.mark, terms, reader.name)
    return find_origin(log_dir, lead.subfolder, TERMS_RECORD, position, known)


def origin_of_new_stage(
    lead: MonitoredOptimizer, log_dir: Folder, model: Any
) -> Origin | None:
    """Find the log that ends with this model's weights, for a new optimizer to go on.

    Other variables may be trainable by now, so each log says which ones its mark is of.
    """
    weights = model.weights
    if not weights:
        return None
    ends = [
        (folder, Point.from_record(*last))
        for folder in reversed(run_folders(log_dir))
        for last in last_records(inside(folder, lead.subfolder), TERMS_RECORD)[-1:]
    ]
    ends = [(f, x) for f, x in ends if x.marked and max(x.marked) < len(weights)]
    is_marked = np.isin(range(len(weights)), [i for _, x in ends for i in x.marked])
    # Every process must read the same sharded variables, whichever logs it can see.
    is_marked = ops.all_reduce_max(is_marked.astype("float32"), lead.reader.strategy)
    values = {int(i): ops.to_host(weights[i]) for i in np.flatnonzero(is_marked)}
    for folder, end in ends:
        if weights_digest([values[i] for i in end.marked]) == end.mark:
            return Origin(folder, is_end=True, is_exact=True, stage=end.stage + 1)
    return None


def resume(
    monitored: MonitoredOptimizer,
    at: Position,
    origin: Origin | None,
    is_same_log: bool,
    terms: bool,
) -> tuple[RunState, list[Point]]:
    """Return a new run's first state, and the points that a new branch's log inherits.

    Args:
        monitored: The run's optimizer.
        at: Its count, and the mark of the weights.
        origin: The logged run that it continues or branches from, if any.
        is_same_log: Whether the run goes on writing to that log.
        terms: Whether the run sums the terms.
    """
    reader, logged = monitored.reader, []
    known = _PASTS[reader][0] if reader in _PASTS else None
    if known and (
        known.point.step != at.step or at.mark not in (None, known.point.mark)
    ):
        known = None
    if origin and not (known and is_same_log):
        records = read_records(
            event_files(inside(origin.folder, monitored.subfolder)), TERMS_RECORD
        )
        logged = [Point.from_record(*each) for each in records]
    stage = origin.stage if origin else 0
    earlier = [each for each in logged if each.stage < stage]
    points = [each for each in logged if each.stage == stage and each.step <= at.step]
    inherited = [] if is_same_log else [x for x in earlier + points if x.is_charted]
    if known and at.step:
        return known.copy(), inherited
    first = Point(at.step, reader.name, None, stage=stage)
    if earlier:
        end = earlier[-1]
        first = dataclasses.replace(
            first, stage_start=end.step + end.step_offset, kept_logs=end.kept_logs
        )
    state = RunState(first)
    for point in points:
        if point.is_charted and point.terms:
            state.history.add(point.terms)
        state.point = point
    state.progress.add_logged(points)
    last = state.point
    state.point = dataclasses.replace(
        last,
        step=at.step,
        outlook=None,
        terms=state.terms if terms and reader.has_stepsize else None,
        findings=last.findings if origin and origin.is_exact else [],
        rate=last.rate if last.step == at.step else -1.0,
    )
    return state, inherited
