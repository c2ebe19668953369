"""Finds the runs under a folder, and judges each from its records."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from keras_adamtype.diagnosis.checks.engine import titled
from keras_adamtype.diagnosis.summary import Diagnosis, with_findings
from keras_adamtype.papers.assumptions import Estimate, Measurement, estimate
from keras_adamtype.records import events
from keras_adamtype.records.events import read_records
from keras_adamtype.records.folders import FILE_SUFFIX, event_files
from keras_adamtype.records.outlook import Outlook
from keras_adamtype.records.point import Finding, Point, Terms, is_score
from keras_adamtype.terms.history import History
from keras_adamtype.terms.status import status_at

Notify = Callable[[str], None]


@dataclass(frozen=True)
class LoggedRun:
    """A folder's logs. The monitor's part, or the probe's, may be missing."""

    folder: Path
    step: int  # the updates of all its stages
    optimizer: str | None
    is_keras: bool  # that optimizer is Keras' own
    figures: dict[str, float]  # the rate, the loss, and an epoch's metrics
    is_best_epoch: bool  # or else the last
    history: list[Terms]
    diagnosis: Diagnosis | None
    measurements: list[Measurement]
    estimate: Estimate | None
    epochs: list[tuple[int, dict[str, float]]]  # each one's last event step, and logs

    @property
    def name(self) -> str:
        """The folder as text, with escapes for any bytes that are not UTF-8."""
        return os.fsencode(self.folder).decode(errors="backslashreplace")

    @property
    def label(self) -> str:
        """The name on one line, with escapes for its control characters."""
        return on_one_line(self.name)

    @property
    def outlook(self) -> Outlook | None:
        """That of the last point. It names only the variables with the most noise."""
        return self.diagnosis.outlook if self.diagnosis else None

    def variable_sizes(self) -> dict[str, int]:
        """Return each variable's count of coordinates, by its name in the tags."""
        records = read_records(event_files(self.folder), events.VARIABLES_RECORD)
        return dict(records[-1][1]["sizes"]) if records else {}

    def scalars(
        self, prefixes: tuple[str, ...] = ("",)
    ) -> dict[tuple[int, str], float]:
        """Return the charted numbers by step and tag."""
        files = event_files(self.folder) + event_files(
            self.folder / events.PROBE_FOLDER
        )
        return events.read_scalars(files, prefixes)


def on_one_line(name: str) -> str:
    """Return a user's name with escapes for its control characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], name)


def find_runs(root: Path, notify: Notify) -> list[LoggedRun]:
    """Return every run that can be read, and `notify` of the rest."""
    if not root.is_dir():
        notify(f"{root} {'is not a folder' if root.exists() else 'does not exist'}.")
        return []
    files = [path for path in _walk(root, set(), notify) if "tfevents" in path.name]
    folders = {path.parent for path in files if path.suffix == FILE_SUFFIX}
    folders |= {f.parent for f in folders if f.name == events.PROBE_FOLDER}
    runs = [run for folder in folders if (run := _read(folder, notify))]
    if folders and not runs:
        notify(f"{root} holds a run that has not logged a point yet.")
    elif not runs:
        found = "TensorBoard logs, but none from keras_adamtype" if files else "no logs"
        notify(
            f"{root} holds {found}. To write some, add `ConvergenceMonitor(log_dir)` "
            "to the callbacks of `fit`."
        )
    return runs


def in_order(runs: list[LoggedRun], key: str = "run") -> list[LoggedRun]:
    """Return them by name, or with the best of a figure first and the unknown last."""
    runs = sorted(runs, key=lambda run: _natural(run.name))
    if key in ("run", "optimizer"):
        return (
            runs if key == "run" else sorted(runs, key=lambda run: run.optimizer or "")
        )
    key = "learning_rate" if key == "rate" else key
    known = sorted({"step", *(name for run in runs for name in run.figures)})
    if key not in known:
        raise ValueError(
            f"--sort takes any of run, optimizer, {', '.join(known)}. Received: {key}"
        )
    sign = -1 if is_score(key) else 1

    def value(run: LoggedRun) -> float:
        x = (run.figures | {"step": run.step}).get(key, math.nan)
        return math.inf if math.isnan(x) else sign * x

    return sorted(runs, key=value)


def _natural(name: str) -> list[str | float]:
    """Return a sorting key by which run_2 precedes run_10, and lr_5e-4 lr_0.001."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", name)
    return [float(part) if i % 2 else part for i, part in enumerate(parts)]


def _walk(folder: Path, seen: set[str], notify: Notify) -> Iterator[Path]:
    """Yield all paths under a folder, following each link once."""
    for parent, children, names in os.walk(
        folder, onerror=lambda error: notify(str(error)), followlinks=True
    ):
        # Real folders first, so that a link such as `latest` does not rename a run.
        children.sort(key=lambda name: Path(parent, name).is_symlink())
        if (real := os.path.realpath(parent)) in seen:
            children.clear()
            continue
        seen.add(real)
        for path in (Path(parent, name) for name in names + children):
            if path.exists():
                yield path
            else:
                notify(f"{path} is a link to nothing.")


def _read(folder: Path, notify: Notify) -> LoggedRun | None:
    """Return the run that is logged in a folder, or None if it has no record."""
    records = read_records(event_files(folder), events.TERMS_RECORD, notify)
    probe = event_files(folder / events.PROBE_FOLDER)
    probed = dict(read_records(probe, events.PROBE_RECORD, notify))
    if not (records or probed):
        return None
    points = [Point.from_record(*each) for each in records]
    history, optimizer, diagnosis, figures = History(), None, None, {}
    kept, is_keras = {}, False
    if points:
        last = points[-1]
        # Each optimizer's sums start from 0, so the status is that of the last stage.
        for each in points:
            if each.terms and each.is_charted and each.stage == last.stage:
                history.add(each.terms)
        status = status_at(
            dataclasses.replace(last, findings=titled(last.findings)), history.points
        )
        findings = titled(last.findings + _problems_of_earlier_stages(points))
        diagnosis = with_findings(status, dataclasses.replace(last, findings=findings))
        optimizer, is_keras = last.optimizer, last.is_keras
        latest = {"loss": last.loss, "learning_rate": _first_rate(last)}
        latest = {name: x for name, x in latest.items() if not math.isnan(x)}
        kept = _infer_kept_logs(points) if last.kept_logs is None else last.kept_logs
        logs = kept or last.logs
        figures = latest | {k: x for k, x in logs.items() if k != "learning_rate"}
    measurements = [Measurement(**record["measurement"]) for record in probed.values()]
    return LoggedRun(
        folder=folder,
        step=max([*(each.stage_start + each.step for each in points), *probed]),
        optimizer=optimizer,
        is_keras=is_keras,
        figures=figures,
        is_best_epoch=bool(kept),
        history=history.points,
        diagnosis=diagnosis,
        measurements=measurements,
        estimate=estimate(measurements),
        epochs=[
            (each.step + each.step_offset, each.logs) for each in _epoch_ends(points)
        ],
    )


def _problems_of_earlier_stages(points: list[Point]) -> list[Finding]:
    """Return the problems with which each earlier optimizer of the run ended."""
    *ends, _ = {each.stage: each for each in points}.values()
    return [
        dataclasses.replace(
            problem,
            message=f"In stage {end.stage + 1} of the run, before a new optimizer took "
            f"over: {problem.message}",
        )
        for end in ends
        for problem in end.problems
    ]


def _epoch_ends(points: list[Point]) -> list[Point]:
    """Return the point that ended each epoch. Later points repeat its logs."""
    # Logs before 0.5 do not count epochs, so there only a change of the logs tells.
    groups = itertools.groupby(points, lambda x: (x.stage, x.epochs, str(x.logs)))
    return [first for _, same in groups if (first := next(same)).logs]


def _first_rate(point: Point) -> float:
    """Return the rate that the user chose, before recovery lowered it."""
    rates = (
        x.learning_rate / x.rate_factor for x in point.recoveries if x.learning_rate
    )
    return next(rates, point.learning_rate)


def _infer_kept_logs(points: list[Point]) -> dict[str, float]:
    """Work out the kept epoch for a log before 0.5, which names only the metric."""
    last, ends = points[-1], _epoch_ends(points)
    if not last.best_by:
        return {}
    # Restored weights give the last point the mark of an earlier epoch.
    same_weights = [each for each in ends if last.mark and each.mark == last.mark]
    if same_weights and same_weights[-1] is not ends[-1]:
        return same_weights[0].logs
    metric = last.best_by
    known = [x.logs for x in ends if math.isfinite(x.logs.get(metric, math.nan))]
    best = max if is_score(metric) else min
    return best(known, key=lambda logs: logs[metric]) if known else {}
