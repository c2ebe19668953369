"""Runs as a table with notes, as JSON, or as CSV."""

import csv
import dataclasses
import io
import json
import re
import textwrap
from typing import Any

from tabulate import tabulate

from keras_adamtype.records.events import EPOCH_PREFIX
from keras_adamtype.report.runs import LoggedRun, on_one_line

_TRENDS = ("oscillation_trend", "energy_trend")
_TERMS = {
    "stepsize": "effective_stepsize/median",
    "oscillation": "per_step/oscillation_weighted",
}
# The tag behind each column of `--layers`.
_LAYER_COLUMNS = {
    "stepsize": "layer_stepsize_median",
    "update_over_weight": "2 Update over weight",
    "oscillation": "layer_share_of_oscillation",
    "noise": "layer_share_of_noise",
}
_BY_VARIABLE = re.compile(r"([1-3] [^/]+|layer_[^/]+)/(.+)", re.DOTALL)


def as_table(runs: list[LoggedRun]) -> str:
    """Return a table with a row for each run."""
    validated = {
        name: None for run in runs for name in run.figures if name[:4] == "val_"
    }
    names = [
        "learning_rate",
        "loss",
        "noise",
        *sorted(validated, key=lambda k: k != "val_loss"),
        *_TERMS,
        *_TRENDS,
    ]
    # Shown only where some run has something to put there.
    rare: dict[str, list[Any]] = {
        "epoch": ["best" if run.is_best_epoch else None for run in runs],
        "recoveries": [
            (run.diagnosis and len(run.diagnosis.recoveries)) or None for run in runs
        ],
    }
    rare = {name: cells for name, cells in rare.items() if any(cells)}
    rows = []
    for i, run in enumerate(runs):
        figures = (run.diagnosis.figures if run.diagnosis else {}) | run.figures
        latest = {tag: x for (_, tag), x in run.scalars((*_TERMS.values(),)).items()}
        figures |= {name: latest[tag] for name, tag in _TERMS.items() if tag in latest}
        if run.outlook:
            figures["noise"] = run.outlook.noise
        status = run.diagnosis and run.diagnosis.status
        cells = [_number(figures.get(name), name) for name in names]
        cells += [each[i] for each in rare.values()]
        optimizer = f"keras.{run.optimizer}" if run.is_keras else run.optimizer
        rows.append([run.label, optimizer, run.step, _kinds(run), *cells, status])
    header = [
        "run",
        "optimizer",
        "step",
        "findings",
        "rate",
        *names[1:],
        *rare,
        "trend",
    ]
    return tabulate(rows, header, "plain", missingval="-", disable_numparse=True)


def as_text(runs: list[LoggedRun]) -> str:
    """Return the table, and then each run's findings and outlook."""
    lines, healthy = [as_table(runs)], [*filter(_has_nothing_to_tell, runs)]
    if len(healthy) > 1:
        lines += ["", f"No problem found in {len(healthy)} of {len(runs)} runs."]
    for run in runs:
        parts: list[object] = [run.diagnosis, run.estimate]
        if len(healthy) > 1 and _has_nothing_to_tell(run):
            parts = [run.outlook]
        lines += ["", run.label] if any(parts) else []
        for part in filter(None, parts):
            for line in str(part).splitlines():
                wrapped = textwrap.fill(line, 86, break_long_words=False)
                lines.append(textwrap.indent(wrapped, "  "))
    return "\n".join(lines)


def as_layer_tables(runs: list[LoggedRun]) -> str:
    """Return a table for each run, with the latest figures of each of its variables."""
    return "\n\n".join(f"{run.label}\n{_layer_table(run)}" for run in runs)


def _layer_table(run: LoggedRun) -> str:
    charted = run.scalars(tuple(f"{tag}/" for tag in _LAYER_COLUMNS.values()))
    last_step = max((step for step, _ in charted), default=None)
    latest = {tag: value for (step, tag), value in charted.items() if step == last_step}
    sizes = run.variable_sizes()
    # Logs before 0.5 do not list the variables.
    names = sizes or dict.fromkeys(tag.partition("/")[2] for tag in latest)
    rows = []
    for name in names:
        values = [latest.get(f"{tag}/{name}") for tag in _LAYER_COLUMNS.values()]
        forms = "{:.3g}", "{:.3g}", "{:.1%}", "{:.1%}"
        cells = [
            x if x is None else form.format(x)
            for x, form in zip(values, forms, strict=True)
        ]
        rows.append([on_one_line(name), sizes.get(name), *cells])
    header = ["variable", "size", *_LAYER_COLUMNS]
    return tabulate(rows, header, "plain", missingval="-", disable_numparse=True)


def _has_nothing_to_tell(run: LoggedRun) -> bool:
    """Whether the run was checked, and has no finding or other event to report."""
    if run.estimate or not (seen := run.diagnosis):
        return False
    has_news = (
        seen.findings or seen.hints or seen.recoveries or any(seen.guard.values())
    )
    return bool(seen.examined) and not has_news and seen.status != "diverged"


def _number(value: float | None, name: str) -> str | None:
    """Return the cell for a value of the column `name`."""
    digits = 2 if name == "noise" else 3 if name in _TERMS or name in _TRENDS else 4
    return None if value is None else f"{value:.{digits}g}"


def _kinds(run: LoggedRun) -> str | None:
    """Return the cell that lists a run's problems, or None if it was not checked."""
    if not (run.diagnosis and (run.diagnosis.examined or run.diagnosis.findings)):
        return None
    return ", ".join(each.kind for each in run.diagnosis.findings) or "none"


def as_json(runs: list[LoggedRun]) -> str:
    """Return a JSON list with an object for each run."""

    def describe(run: LoggedRun) -> dict[str, Any]:
        derived = ("reliable", "max_learning_rate", "min_batch_size", "advice")
        return {
            "run": run.name,
            "optimizer": run.optimizer,
            "is_keras": run.is_keras,
            "step": run.step,
            "learning_rate": run.figures.get("learning_rate"),
            "loss": run.figures.get("loss"),
            "metrics": {
                k: x
                for k, x in run.figures.items()
                if k not in ("learning_rate", "loss")
            },
            "is_best_epoch": run.is_best_epoch,
            "outlook": run.outlook and dataclasses.asdict(run.outlook),
            "terms": run.history[-1] if run.history else None,
            "diagnosis": run.diagnosis and dataclasses.asdict(run.diagnosis),
            "estimate": run.estimate
            and dataclasses.asdict(run.estimate)
            | {name: getattr(run.estimate, name) for name in derived},
        }

    # JSON has no NaN or infinity, so they become null.
    text = json.dumps([describe(run) for run in runs])
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2)


def as_csv(runs: list[LoggedRun]) -> str:
    """Return every logged number, with a line for each."""
    lines = [_csv_line("run", "step", "variable", "name", "value")]
    for run in runs:
        run_name, charted = _text(run.name), run.scalars().items()
        # The records have every epoch, even those that share a step, and all digits.
        numbers = [
            (key, x) for key, x in charted if not key[1].startswith(EPOCH_PREFIX)
        ]
        for step, logs in run.epochs:
            numbers += [
                ((step, f"{EPOCH_PREFIX}{name}"), x) for name, x in logs.items()
            ]
        for (step, tag), value in sorted(numbers, key=lambda number: number[0]):
            match = _BY_VARIABLE.fullmatch(tag)
            name, variable = match.groups() if match else (tag, "")
            lines.append(_csv_line(run_name, step, _text(variable), name, value))
    return "\n".join(lines)


def _csv_line(*cells: object) -> str:
    # The writer quotes a line break only if its own line ending has that character.
    file = io.StringIO()
    csv.writer(file, lineterminator="\r\n").writerow(cells)
    return file.getvalue().removesuffix("\r\n")


def _text(name: str) -> str:
    """Return a name such that no spreadsheet takes it for a formula."""
    return f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name
