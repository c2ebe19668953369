"""Runs generated programs on one back end, and prints each verdict as it comes."""

import collections
import gc
import logging
import os
import sys
import time

import keras_adamtype
from suite.generated import choices, comparing, sampling
from suite.generated.forms import BACKEND


def main(args):
    """Judge `--count` programs of `--seed`, or those whose ids follow `--only`."""
    if args.only:
        programs, count = [*map(choices.from_id, args.only)], len(args.only)
    else:
        programs, count = sampling.programs(BACKEND, args.seed), args.count
    print(f"{BACKEND}, with {os.path.dirname(keras_adamtype.__file__)}", flush=True)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    # Tracing sets off many collections, each of which would scan the frameworks.
    gc.freeze()
    gc.set_threshold(50_000)
    outcomes, covered = collections.Counter(), set()
    for chosen in programs:
        start = time.process_time()
        verdict = comparing.judge(chosen)
        seconds = time.process_time() - start
        print(f"{verdict.outcome:11} {seconds:4.1f} s  {choices.id_of(chosen)}")
        for line in verdict.reasons + (verdict.tracebacks if args.only else []):
            print(f"    {line}")
        sys.stdout.flush()
        outcomes[verdict.outcome] += 1
        if verdict.outcome != "not counted":
            covered |= sampling.pairs_of(chosen)
        if outcomes["passed"] + outcomes["failed"] >= count:
            break
    print(
        f"{outcomes['passed']} passed, {outcomes['failed']} failed and "
        f"{outcomes['not counted']} not counted, in {time.process_time():.0f} CPU "
        f"seconds. They cover {len(covered)} of "
        f"{len(sampling.allowed_pairs(BACKEND))} pairs of options."
    )
    if outcomes["failed"]:
        sys.exit(
            f"Rerun one: KERAS_BACKEND={BACKEND} python -m suite generated --only ID"
        )
