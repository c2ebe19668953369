"""The `keras-adamtype` command. Only `selftest` loads a back end."""

import argparse
import contextlib
import importlib.util
import sys
from pathlib import Path

from keras_adamtype.report.formats import as_csv, as_json, as_layer_tables, as_text
from keras_adamtype.report.runs import find_runs, in_order
from keras_adamtype.selftest.installation import choose_backend


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="keras-adamtype")
    commands = parser.add_subparsers(dest="command", required=True)
    selftest = commands.add_parser(
        "selftest", help="check and time the optimizers on this machine's device"
    )
    selftest.add_argument("--rules", nargs="+", metavar="RULE", help="only these")
    report = commands.add_parser(
        "report", help="compare runs from their TensorBoard logs"
    )
    report.add_argument(
        "folders", nargs="+", type=Path, metavar="LOGDIR", help="a run, or many"
    )
    form = report.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON, not a table")
    form.add_argument("--csv", action="store_true", help="print every logged number")
    form.add_argument(
        "--layers", action="store_true", help="print a row for each variable"
    )
    report.add_argument(
        "--sort", default="run", metavar="COLUMN", help="best first, such as val_loss"
    )
    report.add_argument("--plot", type=Path, metavar="FILE", help="draw the runs")
    args = parser.parse_args(arguments)
    if args.command == "selftest":
        choose_backend()
        from keras_adamtype.selftest import command

        if unknown := set(args.rules or ()) - set(command.RULES):
            known = ", ".join(command.RULES)
            selftest.error(f"--rules takes any of {known}. Received: {min(unknown)}")
        return command.run(args.rules or [*command.RULES])
    if args.plot and not importlib.util.find_spec("matplotlib"):
        report.error("--plot needs matplotlib: pip install matplotlib")

    problems: list[str] = []
    runs = [run for each in args.folders for run in find_runs(each, problems.append)]
    found = list({run.folder.resolve(): run for run in runs}.values())
    try:
        found = found and in_order(found, args.sort)
    except ValueError as error:
        report.error(str(error))
    if found:
        # `head` closes the pipe once it has its lines.
        with contextlib.suppress(BrokenPipeError):
            forms = {"json": as_json, "csv": as_csv, "layers": as_layer_tables}
            write = next(
                (x for flag, x in forms.items() if getattr(args, flag)), as_text
            )
            print(write(found), flush=True)
    if found and args.plot:
        from keras_adamtype.report.plots import plot

        try:
            plot(found, args.plot)
        except (OSError, ValueError) as error:
            problems.append(f"cannot write {args.plot}: {error}")
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0
