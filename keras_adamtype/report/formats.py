"""Runs as a table with notes, or as JSON."""

import dataclasses
import json
import textwrap
from typing import Any

from keras_adamtype.report.runs import LoggedRun

_TRENDS = ("oscillation_trend", "energy_trend", "stepsize_trend")


def as_text(runs: list[LoggedRun]) -> str:
    rows = [["run", "optimizer", "step", "status", *_TRENDS, "findings"]]
    notes = []
    for run in runs:
        figures = run.diagnosis.figures if run.diagnosis else {}
        status = run.diagnosis.status if run.diagnosis else "-"
        trends = [f"{figures[k]:.3g}" if k in figures else "-" for k in _TRENDS]
        rows.append(
            [
                run.name,
                run.optimizer or "-",
                str(run.step),
                status,
                *trends,
                _kinds(run),
            ]
        )
        notes += ["", run.name]
        for finding in filter(None, (run.diagnosis, run.estimate)):
            for line in str(finding).splitlines():
                wrapped = textwrap.fill(line, 86, break_long_words=False)
                notes.append(textwrap.indent(wrapped, "  "))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(table + notes)


def _kinds(run: LoggedRun) -> str:
    if not (run.diagnosis and (run.diagnosis.examined or run.diagnosis.findings)):
        return "-"
    return ", ".join(each.kind for each in run.diagnosis.findings) or "none"


def as_json(runs: list[LoggedRun]) -> str:
    def describe(run: LoggedRun) -> dict[str, Any]:
        derived = ("reliable", "max_learning_rate", "min_batch_size", "advice")
        return {
            "run": run.name,
            "optimizer": run.optimizer,
            "step": run.step,
            "terms": run.history[-1] if run.history else None,
            "diagnosis": run.diagnosis and dataclasses.asdict(run.diagnosis),
            "estimate": run.estimate
            and dataclasses.asdict(run.estimate)
            | {name: getattr(run.estimate, name) for name in derived},
        }

    # JSON has no NaN or infinity, so they become null.
    text = json.dumps([describe(run) for run in runs])
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2)
