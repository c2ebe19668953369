"""Train runs with seeded faults, replay the checks on them, and print the scores."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from suite import scoring
from suite.families import HELD_OUT, TUNING
from suite.recording import load
from suite.runs import Run

CACHE = Path(".suite")


def main(args):
    families = args.only or (TUNING if args.tuning else HELD_OUT)
    optimizers = args.optimizers or ["Adam", "keras.SGD"]
    jobs = {f: [CACHE / f"{f}-{o}.npz" for o in optimizers] for f in families}
    if not args.replay:
        CACHE.mkdir(exist_ok=True)
        with ThreadPoolExecutor(args.jobs) as pool:
            list(pool.map(_generate_in_a_process, jobs.values()))
    paths = [path for paths in jobs.values() for path in paths if path.exists()]
    runs = [run for path in paths for run in load(path, Run)]
    scoring.print_scores([*map(scoring.judge, runs)], args.errors)


def _generate_in_a_process(paths: list[Path]) -> None:
    """Train one family's runs apart, since compiled models are never freed."""
    environment = {
        "KERAS_BACKEND": "jax",
        "XLA_FLAGS": "--xla_backend_optimization_level=1 "
        "--xla_cpu_multi_thread_eigen=false",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "suite.generating", *paths]
    subprocess.run(command, env=environment | os.environ, check=True)
