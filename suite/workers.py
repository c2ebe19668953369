"""Runs the cases of a study side by side."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def in_processes(function, cases, args):
    """Yield `function(case)` for each case in order, from `args.jobs` processes."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, context) as pool:
        yield from pool.map(function, cases)
