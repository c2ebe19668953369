"""Finds the runs under a folder, and judges each from its records."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from keras_adamtype.diagnosis.assumptions import Estimate, Measurement, estimate
from keras_adamtype.diagnosis.finding import Finding
from keras_adamtype.diagnosis.history import History
from keras_adamtype.diagnosis.status import Diagnosis, not_applicable
from keras_adamtype.records import events
from keras_adamtype.records.folders import FILE_SUFFIX
from keras_adamtype.records.reading import LogError, read_records
from keras_adamtype.records.terms import Terms


@dataclass(frozen=True)
class LoggedRun:
    """A folder's logs. The monitor's part, or the probe's, may be missing."""

    name: str
    step: int
    optimizer: str | None
    history: list[Terms]
    diagnosis: Diagnosis | None
    measurements: list[Measurement]
    estimate: Estimate | None


def find_runs(root: Path) -> list[LoggedRun]:
    if not root.is_dir():
        raise LogError(
            f"{root} {'is not a folder' if root.exists() else 'does not exist'}."
        )
    files = list(root.rglob("*tfevents*"))
    folders = {path.parent for path in files if path.suffix == FILE_SUFFIX}
    folders |= {f.parent for f in folders if f.name == events.PROBE_FOLDER}
    if runs := [run for folder in sorted(folders) if (run := _read(folder))]:
        return runs
    if folders:
        raise LogError(f"{root} holds a run that has not logged a point yet.")
    found = "TensorBoard logs, but none from keras_adamtype" if files else "no logs"
    raise LogError(
        f"{root} holds {found}. To write some, add `ConvergenceMonitor(log_dir)` to "
        "the callbacks of `fit`."
    )


def _read(folder: Path) -> LoggedRun | None:
    records = read_records(folder, events.TERMS_RECORD)
    probed = read_records(folder / events.PROBE_FOLDER, events.PROBE_RECORD)
    if not (records or probed):
        return None
    history, optimizer, diagnosis = History(), None, None
    for record in records.values():
        if record["terms"]:
            history.add(record["terms"])
    if records:
        last = records[max(records)]
        optimizer = last["optimizer"]
        diagnosis = dataclasses.replace(
            history.diagnose() if last["terms"] else not_applicable(),
            layers=last["layers"],
            findings=[Finding(**each) for each in last.get("findings", [])],
            examined=last.get("examined", 0),
            guard=last.get("guard", {}),
        )
    measurements = [Measurement(**record["measurement"]) for record in probed.values()]
    return LoggedRun(
        name=str(folder),
        step=max([*records, *probed]),
        optimizer=optimizer,
        history=history.points,
        diagnosis=diagnosis,
        measurements=measurements,
        estimate=estimate(measurements),
    )
