"""Runs as a table with notes, as JSON, or as CSV."""

import csv
import dataclasses
import io
import json
import re
import textwrap
from typing import Any

from tabulate import tabulate

from keras_adamtype.report.runs import LoggedRun

_TRENDS = ("oscillation_trend", "energy_trend")
_TERMS = {
    "stepsize": "effective_stepsize/median",
    "oscillation": "per_step/oscillation_weighted",
}
_BY_VARIABLE = re.compile(r"([1-3] [^/]+|layer_[^/]+)/(.+)", re.DOTALL)


def as_table(runs: list[LoggedRun]) -> str:
    validated = {
        name: None for run in runs for name in run.figures if name[:4] == "val_"
    }
    names = [
        "learning_rate",
        "loss",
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
        "guarantee",
    ]
    return tabulate(rows, header, "plain", missingval="-", disable_numparse=True)


def as_text(runs: list[LoggedRun]) -> str:
    lines, healthy = [as_table(runs)], [*filter(_has_nothing_to_tell, runs)]
    if len(healthy) > 1:
        lines += ["", f"No problem found in {len(healthy)} of {len(runs)} runs."]
    for run in runs:
        if len(healthy) > 1 and _has_nothing_to_tell(run):
            continue
        lines += ["", run.label]
        for part in filter(None, (run.diagnosis, run.estimate)):
            for line in str(part).splitlines():
                wrapped = textwrap.fill(line, 86, break_long_words=False)
                lines.append(textwrap.indent(wrapped, "  "))
    return "\n".join(lines)


def _has_nothing_to_tell(run: LoggedRun) -> bool:
    if run.estimate or not (seen := run.diagnosis):
        return False
    has_news = (
        seen.findings or seen.hints or seen.recoveries or any(seen.guard.values())
    )
    return bool(seen.examined) and not has_news and seen.status != "diverged"


def _number(value: float | None, name: str) -> str | None:
    digits = 3 if name in _TERMS or name in _TRENDS else 4
    return None if value is None else f"{value:.{digits}g}"


def _kinds(run: LoggedRun) -> str | None:
    if not (run.diagnosis and (run.diagnosis.examined or run.diagnosis.findings)):
        return None
    return ", ".join(each.kind for each in run.diagnosis.findings) or "none"


def as_json(runs: list[LoggedRun]) -> str:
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
    lines = [_csv_line("run", "step", "variable", "name", "value")]
    for run in runs:
        run_name, numbers = _text(run.name), [*run.scalars().items()]
        # Epochs share a step if all their updates were skipped.
        for step, logs in run.epochs:
            numbers += [((step, f"epoch/{name}"), x) for name, x in logs.items()]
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
    """A spreadsheet would take some names for formulas."""
    return f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name
