"""The `keras-adamtype` command. It loads no back end."""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import sys
import textwrap
from pathlib import Path
from typing import Any

from keras_adamtype.diagnostics.reading import LogError
from keras_adamtype.diagnostics.runs import LoggedRun, find_runs

_TRENDS = ("oscillation_trend", "energy_trend", "stepsize_trend")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="keras-adamtype")
    report = parser.add_subparsers(dest="command", required=True).add_parser(
        "report", help="compare runs from their TensorBoard logs"
    )
    report.add_argument(
        "folders", nargs="+", type=Path, metavar="LOGDIR", help="a run, or many"
    )
    report.add_argument("--json", action="store_true", help="print JSON, not a table")
    report.add_argument("--plot", type=Path, metavar="FILE", help="draw the runs")
    args = parser.parse_args(arguments)
    if args.plot and not importlib.util.find_spec("matplotlib"):
        report.error("--plot needs matplotlib: pip install matplotlib")

    runs: dict[Path, LoggedRun] = {}
    problems = []
    for folder in args.folders:
        try:
            runs.update({Path(run.name).resolve(): run for run in find_runs(folder)})
        except (LogError, OSError) as error:
            problems.append(str(error))
    found = list(runs.values())
    if found:
        # `head` closes the pipe once it has its lines.
        with contextlib.suppress(BrokenPipeError):
            print(_as_json(found) if args.json else _as_text(found), flush=True)
    if found and args.plot:
        from keras_adamtype.diagnostics.plots import plot

        try:
            plot(found, args.plot)
        except (OSError, ValueError) as error:
            problems.append(f"cannot write {args.plot}: {error}")
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0


def _as_text(runs: list[LoggedRun]) -> str:
    rows = [["run", "optimizer", "step", "status", *_TRENDS]]
    notes = []
    for run in runs:
        figures = run.diagnosis.figures if run.diagnosis else {}
        status = run.diagnosis.status if run.diagnosis else "-"
        trends = [f"{figures[k]:.3g}" if k in figures else "-" for k in _TRENDS]
        rows.append([run.name, run.optimizer or "-", str(run.step), status, *trends])
        notes += ["", run.name]
        for finding in filter(None, (run.diagnosis, run.estimate)):
            for line in str(finding).splitlines():
                wrapped = textwrap.fill(line, 86, break_long_words=False)
                notes.append(textwrap.indent(wrapped, "  "))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(table + notes)


def _as_json(runs: list[LoggedRun]) -> str:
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
