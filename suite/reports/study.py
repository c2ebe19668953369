"""Train rebuilt reports, broken and fixed, and score the monitor and `investigate`."""

import functools
import importlib
import pkgutil

from tabulate import tabulate

from keras_adamtype.diagnosis.checks.engine import built_in
from keras_adamtype.diagnosis.trials.investigation import KINDS
from suite.reports import following
from suite.reports.healthy import HEALTHY
from suite.reports.program import REPORTS
from suite.reports.running import has_helped, investigated, train_and_keep
from suite.workers import in_processes

_PLACES = {k: x.place for k, x in built_in().items()} | {
    k: x[1] for k, x in KINDS.items()
}
_PACKAGES = {
    "reports": "",
    "reports-by-domain": ".by_domain",
    "fresh-reports": ".fresh",
}


def _names_the_cause(report, finding):
    is_named = finding.kind in report.causes and finding.kind != "underfit"
    return is_named and report.says in str(finding)


def _names_the_place(report, finding):
    places = report.place.split() or [_PLACES[report.causes[0]]]
    return finding.place in places or _names_the_cause(report, finding)


def _of_a_sound_program(build, *arguments, seed):
    if not (outcome := train_and_keep(build, *arguments, seed=seed)):
        return None, {}, ""
    found = investigated(build, *arguments, seed=seed)
    verdicts = {
        "Sound, with a problem from the monitor at any time": bool(outcome.warned),
        "Sound, with a problem from either": bool(outcome.warned or found),
    }
    return (
        outcome,
        verdicts,
        " ".join(map(str, [*outcome.warned, *outcome.findings, *found])),
    )


def judge_a_program(build, seed):
    _, verdicts, said = _of_a_sound_program(build, seed=seed)
    return f"{build.__name__} {said}", verdicts


def judge_a_report(report, seed):
    broken = train_and_keep(report.build, False, seed=seed)
    fixed, verdicts, of_fixed = _of_a_sound_program(report.build, True, seed=seed)
    lines = [f"{report.name}: {broken.error:.3g} → {fixed.error:.3g}"]
    if not has_helped(broken.error, fixed.error):
        return f"{lines[0]}, which does not confirm the report", {}
    alone, found = broken.findings[:1], investigated(report.build, False, seed=seed)[:1]
    is_right = any(_names_the_cause(report, x) for x in alone)
    verdicts |= {
        "The monitor is right": is_right,
        # `underfit` names no cause, and points to `investigate`.
        "The monitor is wrong": not is_right
        and any(x.kind != "underfit" for x in alone),
        "Together they name the cause": any(
            _names_the_cause(report, x) for x in found or alone
        ),
        "Together they name the place": any(
            _names_the_place(report, x) for x in found or alone
        ),
    }
    if broken.is_near_baseline:
        verdicts['Near the baseline, and told "No problem"'] = (
            "No problem" in broken.text
        )
    if (
        found
        and (error := following.error_after(report.build, found[0], seed)) is not None
    ):
        verdicts["A trial's cure removes a fifth of the error"] = has_helped(
            broken.error, error
        )
        lines[0] += f", and with the cure {error:.3g}"
    lines += [f"  Monitor: {alone[0] if alone else broken.text}"]
    lines += [f"  Investigate: {x}" for x in found] + [f"  Fixed: {of_fixed}"] * bool(
        of_fixed
    )
    return "\n".join([*lines, f"  {[k for k, x in verdicts.items() if x]}"]), verdicts


def _reports_of(study):
    package = importlib.import_module(f"suite.reports{_PACKAGES[study]}")
    names = [
        f"{package.__name__}.{x.name}" for x in pkgutil.iter_modules(package.__path__)
    ]
    for name in set(names) - {"suite.reports.pretrained"}:
        importlib.import_module(name)
    return sorted(
        (x for x in REPORTS if x.build.__module__ in names), key=lambda x: x.name
    )


def main(args):
    judge, cases = judge_a_report, _reports_of(args.study)
    if args.only:
        cases = [each for each in cases if each.name in args.only]
    if args.healthy:
        judge = judge_a_program
        cases = [x for x in HEALTHY if not args.only or x.__name__ in args.only]
    totals = {}
    for said, verdicts in in_processes(
        functools.partial(judge, seed=args.seed), cases, args
    ):
        print(said, flush=True)
        for name, verdict in verdicts.items():
            totals.setdefault(name, []).append(verdict)
    print(tabulate([(k, sum(x), len(x)) for k, x in totals.items()], ["", "", "Of"]))
