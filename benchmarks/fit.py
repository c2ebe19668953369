"""Whole `model.fit` steps."""

import tempfile
import time

import keras

from benchmarks import models
from benchmarks.running import print_table
from keras_adamtype import Adam, ConvergenceMonitor
from keras_adamtype.selftest.timing import Step, interleave

# The optimizer, and the monitor's options if there is one.
CONTENDERS = {
    "Keras, watched": (keras.optimizers.Adam, {}),
    "ours": (Adam, None),
    "ours, monitored": (Adam, {}),
    "terms=False": (Adam, {"terms": False}),
    "recover=True": (Adam, {"recover": True}),
}
# What an option costs, over the same run without it.
OPTIONS = {"terms=False": "ours", "recover=True": "ours, monitored"}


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


def fitter(build, steps: int, optimizer, *callbacks) -> Step:
    model, data, batch_size = build(optimizer, steps)
    return lambda: model.fit(*data, batch_size, verbose=0, callbacks=list(callbacks))


def compare(build, steps: int, seconds: float) -> list[str]:
    clock, theirs = EpochClock(), keras.optimizers.Adam
    with tempfile.TemporaryDirectory() as folder:
        fits = {"Keras": fitter(build, steps, theirs(), clock)}
        for index, (name, (optimizer, options)) in enumerate(CONTENDERS.items()):
            callbacks = [clock]
            if options is not None:
                log_dir = f"{folder}/{index}"
                callbacks += [ConvergenceMonitor(log_dir, verbose=False, **options)]
            fits[name] = fitter(build, steps, optimizer(), *callbacks)
        times = interleave(fits, seconds, clock=lambda: clock.elapsed)
    ratios = [times[k].over(times[OPTIONS.get(k, "Keras")]) for k in CONTENDERS]
    return [build.__name__, times["Keras"].milliseconds(steps), *ratios]


def main(seconds: float) -> None:
    # At its defaults the monitor logs a point every 100 steps.
    cases = {models.cnn: 100, models.transformer: 100, models.tiny_mlp: 500}
    rows = [compare(build, steps, 6 * seconds) for build, steps in cases.items()]
    titles = (f"{k}, over {OPTIONS[k]}" if k in OPTIONS else k for k in CONTENDERS)
    header = ["", "Keras, ms a step", *titles]
    print_table("model.fit with Adam, over Keras' with no monitor", header, rows)
