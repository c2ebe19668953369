"""The monitor's cost per logged point, in a long run and on large models."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import keras
import numpy as np

from benchmarks import shapes
from benchmarks.contenders import backend
from benchmarks.timing import print_table, with_quartiles
from keras_adamtype import AMSGrad, ConvergenceMonitor

CASES = [
    ("CNN", shapes.CNN, 100),
    ("CNN", shapes.CNN, 1000),
    ("25M parameters", shapes.LARGE, 12),
    ("200 small tensors", shapes.SMALL, 12),
]


def measure(each: shapes.Shapes, points: int) -> list[str]:
    weights = [keras.Variable(x) for x in shapes.arrays(each, 0)]
    gradients = [keras.ops.convert_to_tensor(x) for x in shapes.arrays(each, 1)]
    optimizer = AMSGrad()
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        with ConvergenceMonitor(
            folder, 1, optimizer=optimizer, verbose=False
        ) as monitor:
            for point in range(points + 1):
                optimizer.apply(gradients, weights)
                keras.ops.convert_to_numpy(optimizer.iterations)
                backend.wait()
                if point == points:
                    tracemalloc.start()
                start = time.perf_counter()
                monitor.step()
                seconds.append(time.perf_counter() - start)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        written = sum(path.stat().st_size for path in Path(folder).iterdir())
    return [
        with_quartiles(np.array(seconds[-11:-1]) * 1e3, ".3g"),
        f"{peak / 1e6:.1f}",
        str(len(monitor.history)),
        f"{written / len(seconds) / 1e3:.0f}",
    ]


def main(seconds: float) -> None:
    header = [
        "",
        "points",
        "ms a point",
        "host MB a point",
        "points kept",
        "kB a point",
    ]
    rows = [[name, points, *measure(each, points)] for name, each, points in CASES]
    print_table("The monitor, at the last ten points", header, rows)
