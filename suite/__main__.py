"""Train the suite's runs, replay the findings on them, and print how they did."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from suite import scoring
from suite.recording import load
from suite.runs import Run

TUNING = (
    "mlp large_targets cnn gru deep_and_narrow recommender likelihood gan transformer "
    "autoencoder batch_norm fine_tuning lstm bag_of_words residual cosine long_run "
    "wide_gan"
)
HELD_OUT = (
    "convolution_1d simple_rnn row_attention denoiser two_towers deep_selu counts "
    "margin frozen_body narrow_gan"
)
OPTIMIZERS = "Adam RMSProp HeavyBall keras.Adam keras.RMSprop keras.SGD"
# The others take half as long again.
USUAL = "Adam keras.Adam keras.RMSprop keras.SGD"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m suite", description=__doc__)
    parser.add_argument("--families", nargs="+", default=HELD_OUT.split())
    parser.add_argument("--tuning", action="store_true", help="the other families")
    parser.add_argument(
        "--optimizers", nargs="+", choices=OPTIMIZERS.split(), default=USUAL.split()
    )
    parser.add_argument("--cache", type=Path, default=Path(".suite"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--replay", action="store_true", help="train nothing")
    parser.add_argument("--errors", action="store_true", help="list each one")
    args = parser.parse_args()
    families = TUNING.split() if args.tuning else args.families
    jobs = {f: [args.cache / f"{f}-{o}.npz" for o in args.optimizers] for f in families}
    if not args.replay:
        args.cache.mkdir(exist_ok=True)
        with ThreadPoolExecutor(args.jobs) as pool:
            list(pool.map(_work, jobs.values()))
    paths = [path for paths in jobs.values() for path in paths if path.exists()]
    runs = [run for path in paths for run in load(path, Run)]
    scoring.print_scores([*map(scoring.judge, runs)], args.errors)


def _work(paths: list[Path]) -> None:
    # A process for each family, since compiled models are never freed.
    environment = {
        "KERAS_BACKEND": "jax",
        "XLA_FLAGS": "--xla_backend_optimization_level=1 "
        "--xla_cpu_multi_thread_eigen=false",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "suite.generating", *paths]
    subprocess.run(command, env=environment | os.environ, check=True)


if __name__ == "__main__":
    main()
