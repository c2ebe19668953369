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
}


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
        peer, *others = interleave(fits, seconds, clock=lambda: clock.elapsed).values()
    return [build.__name__, peer.milliseconds(steps), *(t.over(peer) for t in others)]


def main(seconds: float) -> None:
    # At its defaults the monitor logs a point every 100 steps.
    cases = {models.cnn: 100, models.transformer: 100, models.tiny_mlp: 500}
    rows = [compare(build, steps, 6 * seconds) for build, steps in cases.items()]
    header = ["", "Keras, ms a step", *CONTENDERS]
    print_table("model.fit with Adam, over Keras' with no monitor", header, rows)
