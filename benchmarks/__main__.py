"""Time the optimizers beside their peers, and print Markdown tables."""

import argparse
import importlib.util

from benchmarks.running import in_new_process

BACKENDS = ("tensorflow", "jax", "torch")
SUITES = (
    "amsgrad",
    "rules",
    "guard",
    "auto",
    "memory",
    "scaling",
    "first_call",
    "fit",
    "soap",
    "watching",
    "probe",
    "monitor",
    "long_run",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--seconds", type=float, default=1.5, help="per contender")
    args = parser.parse_args()
    for backend in args.backends:
        if not importlib.util.find_spec(backend):
            print(f"\n## {backend} is not installed: skipped")
            continue
        print(f"\n## {backend}", flush=True)
        for suite in args.suites:
            if suite == "long_run" and backend != args.backends[0]:
                continue
            in_new_process(f"benchmarks.{suite}", "main", args.seconds, backend=backend)


if __name__ == "__main__":
    main()
