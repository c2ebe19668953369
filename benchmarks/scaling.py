"""How time, compile time and memory grow with ten times the size."""

from benchmarks import shapes
from benchmarks.contenders import amsgrads, backend
from benchmarks.running import in_new_process, print_table
from keras_adamtype.selftest.timing import interleave

CASES = {
    "25M to 250M parameters": (shapes.LARGE, [(20480, 2048)] * 6),
    "100 to 1,000 variables": (shapes.SMALL[:100], shapes.SMALL * 5),
}


def slowdown(name: str, base: shapes.Shapes, tenfold: shapes.Shapes, seconds: float):
    make = amsgrads()[name]
    steps = {"base": make(base), "tenfold": make(tenfold)}
    timings = interleave(steps, seconds, backend.wait)
    return timings["tenfold"].over(timings["base"])


def main(seconds: float) -> None:
    rows = []
    for title, sizes in CASES.items():
        for name in ("ours", "ours, tracked"):
            base, tenfold = (
                in_new_process("benchmarks.memory", "footprint", name, each)
                for each in sizes
            )
            memory, first_call = (
                f"{b / a:.1f}" for a, b in zip(base, tenfold, strict=True)
            )
            time = in_new_process(__name__, "slowdown", name, *sizes, seconds)
            rows.append([title, name, time, first_call, memory])
    print_table("Growth factors", ["", "", "time", "first call", "memory"], rows)
