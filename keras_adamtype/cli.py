"""The `keras-adamtype` command. It loads no back end."""

import argparse
import contextlib
import importlib.util
import sys
from pathlib import Path

from keras_adamtype.records.reading import LogError
from keras_adamtype.report.formats import as_json, as_text
from keras_adamtype.report.runs import LoggedRun, find_runs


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
            print(as_json(found) if args.json else as_text(found), flush=True)
    if found and args.plot:
        from keras_adamtype.report.plots import plot

        try:
            plot(found, args.plot)
        except (OSError, ValueError) as error:
            problems.append(f"cannot write {args.plot}: {error}")
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0
