"""Train the reports by domain, broken and fixed, and score the monitor on them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tabulate import tabulate

from suite.reports.by_domain.judging import judge
from suite.reports.program import BY_DOMAIN


def main(args):
    reports = [r for r in BY_DOMAIN if not args.only or r.name in args.only]
    context, rows = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(args.jobs, context) as pool:
        for report, row in zip(reports, pool.map(judge, reports), strict=True):
            print(f"{report.name}: {row.pop('said')}\n{row}", flush=True)
            rows += [row] * row.pop("is_confirmed")
    totals = {name: [row[name] for row in rows if name in row] for name in rows[0]}
    print(tabulate([(k, sum(x), len(x)) for k, x in totals.items()], ["", "", "Of"]))
