"""Whole `model.fit` steps."""

import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import keras

from benchmarks import models
from benchmarks.running import print_table
from keras_adamtype import AMSGrad, ConvergenceMonitor, TermsLogger
from keras_adamtype.selftest.timing import Timing, interleave, margin

_KERAS = partial(keras.optimizers.Adam, amsgrad=True)
# The optimizer, and the callback if there is one.
CONTENDERS = {
    "Keras": (_KERAS, None),
    "ours": (AMSGrad, None),
    "TermsLogger": (AMSGrad, TermsLogger),
    "monitor": (AMSGrad, ConvergenceMonitor),
    "Keras, monitor": (_KERAS, ConvergenceMonitor),
    "terms=False": (AMSGrad, partial(ConvergenceMonitor, terms=False)),
    "recover=True": (AMSGrad, partial(ConvergenceMonitor, recover=True)),
}
_MAIN = ("Keras", "ours", "TermsLogger", "monitor")
# Each model, with the steps of one turn. By default, a point is logged every 100.
_CASES = {
    models.cnn: 100,
    models.transformer: 100,
    models.lstm: 100,
    models.large_embedding: 25,
    models.small_variables: 100,
    models.wide_cnn: 25,
}
# Low enough that no run blows up, which recovery would be busy with.
_RATE = 1e-4
_PRECISION = 0.03


class Turns(keras.callbacks.Callback):
    """Holds one long `fit` in a thread, so that it trains an epoch when told to.

    A `fit` for each turn would repeat what a real run does once: the set-up checks.
    """

    def __init__(self, pool: ThreadPoolExecutor, fit: Callable, *callbacks) -> None:
        super().__init__()
        self._go, self._done = threading.Semaphore(0), threading.Semaphore(0)
        self._is_over = False
        self._fit = pool.submit(fit, epochs=1000, callbacks=[*callbacks, self])
        self._fit.add_done_callback(lambda _: self._done.release())
        self._done.acquire()

    def on_epoch_begin(self, epoch, logs=None) -> None:
        self._done.release()
        self._go.acquire()
        self.model.stop_training = self._is_over

    def train_an_epoch(self) -> None:
        if self._fit.done():
            raise RuntimeError("`fit` has ended early.") from self._fit.exception()
        self._go.release()
        self._done.acquire()

    def close(self) -> None:
        self._is_over = True
        self._go.release()
        self._fit.result()


def compare(build, steps: int, seconds: float, names=CONTENDERS) -> dict[str, Timing]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        pool, epochs = stack.enter_context(ThreadPoolExecutor(len(CONTENDERS))), {}
        for index, name in enumerate(names):
            optimizer, callback = CONTENDERS[name]
            model, data, batch_size = build(optimizer(_RATE), steps)
            fit = partial(model.fit, *data, batch_size, verbose=0)
            log_dir = f"{folder}/{index}"
            callbacks = [callback(log_dir, verbose=False)] if callback else []
            turns = stack.enter_context(closing(Turns(pool, fit, *callbacks)))
            epochs[name] = turns.train_an_epoch
        # Two turns more, for what is compiled at the first points and readings.
        return interleave(epochs, seconds, precision=_PRECISION, warm_up_calls=2)


def _with_margin(timing: Timing, peer: Timing) -> str:
    return f"{timing.over(peer)} ±{margin(timing.rounds / peer.rounds):.2f}"


def main(seconds: float) -> None:
    for build, steps in _CASES.items():
        names = CONTENDERS if build is models.cnn else _MAIN
        times = compare(build, steps, 8 * seconds, names)
        peer = times["Keras"]
        rows = [
            [name, _with_margin(timing, peer), f"{timing.first_call:.1f}"]
            for name, timing in times.items()
        ]
        title = f"{build.__name__}: Keras' step takes {peer.milliseconds(steps)} ms"
        print_table(title, ["AMSGrad", "Over Keras", "First epoch, s"], rows)
