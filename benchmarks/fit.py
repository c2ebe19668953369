"""Whole `model.fit` steps."""

import tempfile
import time

import keras

from benchmarks import models
from benchmarks.contenders import OPTIMIZERS
from benchmarks.timing import Step, interleave, print_table
from keras_adamtype import ConvergenceMonitor

# One call logs one point, as the monitor's defaults do.
STEPS = 100


class EpochClock(keras.callbacks.Callback):
    """A clock that runs only during epochs.

    On TensorFlow, `fit` often idles after its last callback until 1.28, 2.56 or
    5.12 s have passed, which would swamp the differences being timed.
    """

    elapsed = 0.0

    def on_epoch_begin(self, epoch, logs=None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None) -> None:
        self.elapsed += time.perf_counter() - self._start


def fitter(build, optimizer, *callbacks) -> Step:
    model, data, batch_size = build(optimizer, STEPS)
    return lambda: model.fit(*data, batch_size, verbose=0, callbacks=list(callbacks))


def compare(title: str, build, seconds: float) -> None:
    clock = EpochClock()
    with tempfile.TemporaryDirectory() as folder:
        monitor = ConvergenceMonitor(folder, verbose=False)
        steps = {
            "Keras": fitter(build, OPTIMIZERS["Keras"](), clock),
            "ours": fitter(build, OPTIMIZERS["ours"](), clock),
            "ours, monitored": fitter(build, OPTIMIZERS["ours"](), monitor, clock),
        }
        timings = interleave(steps, seconds, clock=lambda: clock.elapsed)
    rows = [
        [name, t.milliseconds(STEPS), t.over(timings["Keras"]), f"{t.first_call:.1f}"]
        for name, t in timings.items()
    ]
    print_table(title, ["", "ms a step", "over Keras", "first fit, s"], rows)


def main(seconds: float) -> None:
    compare("model.fit on the CNN", models.cnn, 20 * seconds)
    compare("model.fit on the transformer", models.transformer, 10 * seconds)
