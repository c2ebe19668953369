"""Train the rebuilt reports and the healthy programs, and score the monitor on them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tabulate import tabulate

from suite.reports.healthy import HEALTHY
from suite.reports.program import REPORTS, put_aside
from suite.reports.running import has_helped, train_and_keep


def main(args):
    reports = [
        r for r in REPORTS if (r in put_aside()) != args.tuning and not args.healthy
    ]
    programs = HEALTHY * args.healthy
    if args.only:
        reports = [r for r in REPORTS if r.name in args.only]
        programs = [each for each in HEALTHY if each.__name__ in args.only]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [(r.build, is_fixed) for r in reports for is_fixed in (False, True)]
        jobs += [(each,) for each in programs]
        futures = [pool.submit(train_and_keep, *job, seed=args.seed) for job in jobs]
        outcomes = [each.result() for each in futures]
    for job, outcome in zip(jobs, outcomes, strict=True) if args.only else ():
        print(job[0].__name__, *job[1:], outcome and outcome.text)
    count = 2 * len(reports)
    pairs = zip(reports, outcomes[:count:2], outcomes[1:count:2], strict=True)
    print_scores([*pairs], dict(zip(programs, outcomes[count:], strict=True)))


def print_scores(pairs, programs):
    rows, right, silent, sound = [], [], [], []
    for report, broken, fixed in pairs:
        verdict = "unconfirmed"
        if has_helped(broken.error, fixed.error):
            right.append(any(kind in report.causes for kind in broken.problems[:1]))
            silent.append(not broken.problems)
            sound.append(fixed)
            verdict = "" if right[-1] else f"not {report.causes[0]}"
        errors = f"{broken.error:.2g} → {fixed.error:.2g}"
        rows.append(
            [
                report.name,
                errors,
                _said(broken, broken.problems),
                verdict,
                _said(fixed, fixed.warned),
            ]
        )
    for build, outcome in programs.items():
        if outcome:
            sound.append(outcome)
            rows.append([build.__name__, "", "", "", _said(outcome, outcome.warned)])
    print(tabulate(rows, ["", "Error", "Broken", "", "Sound"], "github"), end="\n\n")
    figures = {
        "Broken, and the first problem is the cause": right,
        "Broken, with no problem": silent,
        "Sound, with a problem at any time": [bool(each.warned) for each in sound],
        "Sound, with a hint": [bool(each.hints) for each in sound],
    }
    for name, each in figures.items():
        print(f"{name}: {sum(each)} of {len(each)}")


def _said(outcome, problems):
    return " ".join([*problems, *(f"({kind})" for kind in outcome.hints)])
