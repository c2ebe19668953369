"""Peak memory of an AMSGrad update, each contender in a process of its own."""

import resource
import sys
import time

from benchmarks import shapes
from benchmarks.contenders import amsgrads, backend
from benchmarks.running import in_new_process, print_table


def peak() -> int:
    if (on_gpu := backend.gpu_peak()) is not None:
        return on_gpu
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def footprint(name: str, each: shapes.Shapes) -> tuple[float, float]:
    """Return the MB that a few updates add to the peak, and the first one's seconds."""
    make = amsgrads()[name]
    # Loading the compiler is not the optimizer's memory.
    make([(2,)])()
    before, step = peak(), make(each)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        step()
        backend.wait()
        seconds.append(time.perf_counter() - start)
    return (peak() - before) / 1e6, seconds[0]


def main(seconds: float) -> None:
    needed = 5 * 4 * shapes.size(shapes.LARGE) / 1e6
    rows = [
        [name, f"{in_new_process(__name__, 'footprint', name, shapes.LARGE)[0]:.0f}"]
        for name in amsgrads()
    ]
    title = f"Peak memory at 25M; weights, gradients and state take {needed:.0f} MB"
    print_table(title, ["", "MB"], rows)
