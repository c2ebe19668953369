"""The probe's share of a run as long as the MNIST example's, compilation included."""

import tempfile
import time
from collections import Counter

import keras

from benchmarks import models
from benchmarks.running import print_table
from keras_adamtype import AMSGrad, AssumptionProbe, ConvergenceMonitor

STEPS = 2400


class EpochClock(keras.callbacks.Callback):
    """A clock that runs only during epochs.

    On TensorFlow, `fit` often idles after its last callback until 1.28, 2.56 or
    5.12 s have passed, which would hide the probe's share.
    """

    elapsed = 0.0

    def on_epoch_begin(self, epoch, logs=None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None) -> None:
        self.elapsed += time.perf_counter() - self._start


class Waiter(keras.callbacks.Callback):
    """Or the probe would be billed for the steps that are still queued."""

    def on_train_batch_end(self, batch, logs=None) -> None:
        float(logs["loss"])


def main(seconds: float) -> None:
    model, data, batch_size = models.cnn(AMSGrad(), STEPS)
    clock, spent = EpochClock(), Counter()

    # Timed from inside one run, which no drift in the machine's speed can bias.
    def timed(hook):
        def call(*arguments, **keywords):
            start = time.perf_counter()
            hook(*arguments, **keywords)
            spent[hook.__name__] += time.perf_counter() - start

        return call

    with tempfile.TemporaryDirectory() as folder:
        probe = AssumptionProbe(*data, batch_size, folder)
        for name in ("on_train_batch_begin", "on_epoch_end", "on_train_end"):
            setattr(probe, name, timed(getattr(probe, name)))
        callbacks = [ConvergenceMonitor(folder, verbose=False), probe, clock, Waiter()]
        model.fit(*data, batch_size, verbose=0, callbacks=callbacks)
    probing = spent.total()
    # The clock has stopped by the end of training.
    training = clock.elapsed - probing + spent["on_train_end"]
    row = [f"{training:.1f}", f"{probing:.1f}", f"{probing / training:.1%}"]
    print_table("The probe on the CNN", ["training, s", "probe, s", "added"], [row])
