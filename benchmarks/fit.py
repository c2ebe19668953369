"""Whole `model.fit` steps."""

import tempfile

from benchmarks import models
from benchmarks.contenders import OPTIMIZERS
from benchmarks.timing import Step, interleave, print_table
from keras_adamtype import ConvergenceMonitor

# One call logs one point, as the monitor's defaults do.
STEPS = 100


def fitter(
    build, optimizer, callbacks=lambda data, batch_size: [], steps=STEPS
) -> Step:
    model, data, batch_size = build(optimizer, steps)
    chosen = callbacks(data, batch_size)
    return lambda: model.fit(*data, batch_size, verbose=0, callbacks=chosen)


def main(seconds: float) -> None:
    for title, build in {"CNN": models.cnn, "transformer": models.transformer}.items():
        with tempfile.TemporaryDirectory() as folder:
            steps = {
                name: fitter(build, OPTIMIZERS[name]()) for name in ("Keras", "ours")
            }
            steps["ours, with the monitor"] = fitter(
                build,
                OPTIMIZERS["ours"](),
                lambda *_: [ConvergenceMonitor(folder, verbose=False)],
            )
            timings = interleave(steps, 8 * seconds)
        rows = [
            [
                name,
                t.milliseconds(STEPS),
                t.over(timings["Keras"]),
                f"{t.first_call:.1f}",
            ]
            for name, t in timings.items()
        ]
        header = ["", "ms a step", "over Keras", "first fit, s"]
        print_table(f"model.fit on the {title}", header, rows)
