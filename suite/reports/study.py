"""Train rebuilt reports, broken and fixed, and score the monitor and `investigate`."""

import functools
import importlib

from tabulate import tabulate

from keras_adamtype.diagnosis.checks.engine import built_in
from keras_adamtype.diagnosis.trials.investigation import KINDS
from suite.reports import following
from suite.reports.healthy import HEALTHY
from suite.reports.registry import REPORTS
from suite.reports.running import (
    has_helped,
    investigated,
    problems_and_trials,
    train_and_keep,
)
from suite.workers import in_processes

_PLACES = {k: x.place for k, x in built_in().items()} | {
    k: x[1] for k, x in KINDS.items()
}
# Importing these modules fills `REPORTS` and `HEALTHY`.
_MODULES = (
    "of_data",
    "of_layers",
    "of_losses",
    "of_metrics",
    "of_outputs",
    "of_pipelines",
    "of_training",
    "of_validation",
    "quiet",
)


def _names_the_cause(report, finding):
    is_named = finding.kind in report.causes and finding.kind != "underfit"
    return is_named and report.says in str(finding)


def _names_the_place(report, finding):
    places = report.place.split() or [_PLACES[report.causes[0]]]
    return finding.place in places or _names_the_cause(report, finding)


def _check_for_false_alarms(build, *arguments, seed):
    """Train a sound program. Return its outcome, verdicts, and any problems as text."""
    if not (outcome := train_and_keep(build, *arguments, seed=seed)):
        return None, {}, ""
    problems = investigated(build, *arguments, seed=seed)
    verdicts = {
        "Sound, with a problem from the monitor at any time": bool(outcome.warned),
        "Sound, with a problem from either": bool(outcome.warned or problems),
    }
    false_alarms = " ".join(map(str, [*outcome.warned, *outcome.findings, *problems]))
    return outcome, verdicts, false_alarms


def judge_a_program(build, seed):
    """Return a line to print about a working program, and its verdicts by title."""
    _, verdicts, false_alarms = _check_for_false_alarms(build, seed=seed)
    return f"{build.__name__} {false_alarms}", verdicts


def judge_a_report(report, seed):
    """Return the lines to print about a report, and its verdicts by title."""
    broken = train_and_keep(report.build, False, seed=seed)
    fixed, verdicts, false_alarms = _check_for_false_alarms(
        report.build, True, seed=seed
    )
    heading = f"{report.name}: {broken.error:.3g} → {fixed.error:.3g}"
    if not has_helped(broken.error, fixed.error):
        return f"{heading}, which does not confirm the report", {}

    problems, trials = problems_and_trials(report.build, False, seed=seed)
    # Only the first problem counts, and that of `investigate` replaces the monitor's.
    by_monitor = broken.findings[:1]
    together = problems[:1] or by_monitor
    is_right = any(_names_the_cause(report, finding) for finding in by_monitor)
    # `underfit` names no cause, and points to `investigate`.
    names_a_cause = any(finding.kind != "underfit" for finding in by_monitor)
    verdicts |= {
        "The monitor is right": is_right,
        "The monitor is wrong": names_a_cause and not is_right,
        "Together they name the cause": any(
            _names_the_cause(report, finding) for finding in together
        ),
        "Together they name the place": any(
            _names_the_place(report, finding) for finding in together
        ),
    }
    if broken.is_near_baseline:
        is_reassured = "No problem" in broken.text
        verdicts['Near the baseline, and told "No problem"'] = is_reassured

    lines = [f"  Monitor: {by_monitor[0] if by_monitor else broken.text}"]
    if problems:
        lines.append(f"  Investigate: {problems[0]}")
        error = following.error_after_following(
            report.build, problems[0], trials, broken.recorded.setup, seed
        )
        if error is not None:
            is_cured = has_helped(broken.error, error)
            verdicts["A trial's cure removes a fifth of the error"] = is_cured
            heading += f", and with the cure {error:.3g}"
    if false_alarms:
        lines.append(f"  Fixed: {false_alarms}")
    lines.append(f"  {[title for title, holds in verdicts.items() if holds]}")
    return "\n".join([heading, *lines]), verdicts


def main(args):
    for module in _MODULES:
        importlib.import_module(f"suite.reports.{module}")
    if args.healthy:
        judge = judge_a_program
        by_name = {build.__name__: build for build in HEALTHY}
    else:
        judge = judge_a_report
        reports = sorted(REPORTS, key=lambda report: report.name)
        by_name = {x.name: x for x in reports if x.study == args.study}
    cases = [x for name, x in by_name.items() if not args.only or name in args.only]
    totals = {}
    judge_with_seed = functools.partial(judge, seed=args.seed)
    for text, verdicts in in_processes(judge_with_seed, cases, args):
        print(text, flush=True)
        for title, verdict in verdicts.items():
            totals.setdefault(title, []).append(verdict)
    rows = [(title, sum(results), len(results)) for title, results in totals.items()]
    print(tabulate(rows, ["", "", "Of"]))
