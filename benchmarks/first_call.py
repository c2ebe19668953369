"""The time to compile an update, which each trial takes in a process of its own."""

import numpy as np

from benchmarks import shapes
from benchmarks.contenders import BACKEND
from benchmarks.running import in_new_process, print_table
from keras_adamtype.selftest.timing import with_quartiles

TRIALS = [
    ("ours", shapes.SMALL),
    ("ours, tracked", shapes.SMALL),
    ("ours, tracked", shapes.SMALL * 10),
]


def main(seconds: float) -> None:
    if BACKEND == "torch":
        return
    rounds = [
        [in_new_process("benchmarks.memory", "footprint", *each)[1] for each in TRIALS]
        for _ in range(max(round(2 * seconds), 1))
    ]
    plain, tracked, tenfold = np.transpose(rounds)
    columns = {
        "untracked, s": plain,
        "tracked over untracked": tracked / plain,
        "tracked, 2,000 variables over 200": tenfold / tracked,
    }
    row = [with_quartiles(x, ".3g") for x in columns.values()]
    print_table("The first call at 200 variables", columns, [row])
