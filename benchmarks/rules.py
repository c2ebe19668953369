"""Each rule that Keras also has, beside Keras' own."""

from keras import optimizers as builtin

import keras_adamtype as ours
from benchmarks import shapes
from benchmarks.contenders import BACKEND, backend
from benchmarks.running import print_table
from keras_adamtype.selftest.timing import interleave

PAIRS = {
    "SGD": (ours.SGD, builtin.SGD),
    "HeavyBall": (ours.HeavyBall, lambda: builtin.SGD(momentum=0.9)),
    "AdaGrad": (ours.AdaGrad, builtin.Adagrad),
    "RMSProp": (ours.RMSProp, builtin.RMSprop),
    "Adam": (ours.Adam, builtin.Adam),
    "Adamax": (ours.Adamax, builtin.Adamax),
    "Adam, decayed and clipped": (
        lambda: ours.Adam(weight_decay=0.004, global_clipnorm=1.0),
        lambda: builtin.AdamW(global_clipnorm=1.0),
    ),
    "ClippedSGD": (ours.ClippedSGD, lambda: builtin.SGD(global_clipnorm=1.0)),
}


def main(seconds: float) -> None:
    cases = {
        "25M": (backend.update, shapes.LARGE),
        "CNN": (backend.update, shapes.CNN),
        "small tensors": (backend.update, shapes.SMALL),
    }
    if BACKEND == "tensorflow":
        cases["Embedding"] = backend.sparse_update, shapes.EMBEDDING
        cases["in an XLA step"] = backend.lookups, shapes.EMBEDDING

    def ratio(pair, update, each) -> str:
        steps = {"ours": update(pair[0](), each), "Keras": update(pair[1](), each)}
        timings = interleave(steps, seconds / 3, backend.wait)
        return timings["ours"].over(timings["Keras"])

    rows = [
        [name, *(ratio(pair, *case) for case in cases.values())]
        for name, pair in PAIRS.items()
    ]
    print_table("Each rule's time over Keras'", ["", *cases], rows)
