"""The monitor's cost per logged point."""

import tempfile
import time
from pathlib import Path

import keras
import numpy as np

from benchmarks import shapes
from benchmarks.contenders import backend
from benchmarks.running import print_table
from keras_adamtype import AMSGrad, ConvergenceMonitor
from keras_adamtype.selftest.timing import with_quartiles

CASES = [
    ("CNN", shapes.CNN, 50),
    ("25M parameters", shapes.LARGE, 10),
    ("200 small tensors", shapes.SMALL, 100),
]


def measure(each: shapes.Shapes, points: int) -> list[str]:
    weights = [keras.Variable(x) for x in shapes.arrays(each, 0)]
    gradients = [keras.ops.convert_to_tensor(x) for x in shapes.arrays(each, 1)]
    optimizer = AMSGrad()
    seconds, sizes = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        ConvergenceMonitor(folder, 1, optimizer=optimizer, verbose=False) as monitor,
    ):
        for _ in range(points + 1):
            optimizer.apply(gradients, weights)
            keras.ops.convert_to_numpy(optimizer.iterations)
            backend.wait()
            start = time.perf_counter()
            monitor.step()
            seconds.append(time.perf_counter() - start)
            sizes.append(sum(p.stat().st_size for p in Path(folder).iterdir()))
    # The first point compiles, and describes every tag.
    milliseconds = np.array(seconds[1:]) * 1e3
    return [
        f"{milliseconds.mean():.3g}",
        with_quartiles(milliseconds, ".3g"),
        f"{np.diff(sizes).mean() / 1e3:.0f}",
    ]


def main(seconds: float) -> None:
    rows = [[name, *measure(each, points)] for name, each, points in CASES]
    print_table("One log point", ["", "mean ms", "median ms", "mean kB"], rows)
