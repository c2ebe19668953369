"""What watching costs beside the steps: memory, the start of a `fit`, and many fits."""

import gc
import resource
import tempfile
import time
import warnings
from pathlib import Path

import keras
import numpy as np

from benchmarks import models
from benchmarks.memory import peak
from benchmarks.running import in_new_process, print_table
from keras_adamtype import SGD, Adam, ConvergenceMonitor
from keras_adamtype.selftest.timing import with_quartiles

# The optimizer, and whether it is watched. The first is the peer.
CONTENDERS = {
    "Keras": (keras.optimizers.Adam, False),
    "Keras, watched": (keras.optimizers.Adam, True),
    "ours, monitored": (Adam, True),
}
# With the steps of each. From 40 on, a poor run is probed.
_MEMORY_CASES = {
    "language_model": 10,
    "segmentation": 75,
    "long_inputs": 64,
    "large_model": 40,
}
_SHORT, _LONG, _FITS, _MODELS = 4, 100, 100, 14


def _fitter(name: str, build, steps: int, folder: str):
    """Return a function that calls `fit` on one model, and gives its seconds."""
    make, is_watched = CONTENDERS[name]
    if build is models.large_model:
        # Without state, the optimizer leaves no freed memory for the monitor to reuse.
        make = keras.optimizers.SGD if make is keras.optimizers.Adam else SGD
    model, data, batch_size = build(make(1e-4), steps)
    warnings.simplefilter("ignore")

    def fit(*callbacks) -> float:
        monitors = [ConvergenceMonitor(folder, verbose=False)] * is_watched
        start = time.perf_counter()
        model.fit(*data, batch_size, verbose=0, callbacks=[*callbacks, *monitors])
        return time.perf_counter() - start

    return fit


def first_fit(name: str, case: str, steps: int) -> tuple[float, float, float]:
    """Return the seconds to its last step and to its end, and the peak in MB."""
    ends = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ends.append(time.perf_counter())
    )
    with tempfile.TemporaryDirectory() as folder:
        whole = _fitter(name, getattr(models, case), steps, folder)(clock)
        return whole - (time.perf_counter() - ends[0]), whole, peak() / 1e6


def further_fits() -> list[list[str]]:
    """Return what each costs beyond Keras' own `fit`, in Keras' steps."""
    with tempfile.TemporaryDirectory() as folder:
        fits = [_fitter(k, models.cnn, _SHORT, f"{folder}/{k}") for k in CONTENDERS]
        seconds = np.array([[fit() for fit in fits] for _ in range(_FITS + 1)])[1:]
        long = _fitter("Keras", models.cnn, _LONG, folder)
        step = np.median([long() for _ in range(4)][1:]) / _LONG
    extra = (seconds - seconds[:, :1]) / step
    return [
        [name, *(with_quartiles(x, ".1f") for x in (each[:20], each[-20:]))]
        for name, each in [*zip(CONTENDERS, extra.T, strict=True)][1:]
    ]


def _resident() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 1e6


def growth(name: str) -> float:
    """Return the MB that each new model leaves behind."""
    sizes = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(_MODELS):
            _fitter(name, models.tiny_mlp, 10, folder)()
            keras.utils.clear_session()
            gc.collect()
            sizes.append(_resident())
    return float(np.median(np.diff(sizes[3:])))


def main(seconds: float) -> None:
    def run(function: str, *arguments):
        return in_new_process(__name__, function, *arguments)

    rows = []
    for case, steps in _MEMORY_CASES.items():
        found = [run("first_fit", name, case, steps) for name in CONTENDERS]
        rows.append([case, *(f"{size:.0f} ({took:.1f} s)" for _, took, size in found)])
    print_table("Peak MB of a `fit`", ["", *CONTENDERS], rows)

    rounds = range(max(round(2 * seconds), 1))
    starts = np.array(
        [[run("first_fit", name, "cnn", 1)[:2] for name in CONTENDERS] for _ in rounds]
    )
    rows = [
        [
            until,
            with_quartiles(each[0], ".2f") + " s",
            *(with_quartiles(x / each[0], ".2f") for x in each[1:]),
        ]
        for until, each in zip(("its step", "its end"), starts.T, strict=True)
    ]
    title = "A first `fit` of one step of the CNN, over Keras' time"
    print_table(title, ["Until", *CONTENDERS], rows)

    title = f"A further `fit` of {_SHORT} steps of the CNN: its extra cost, in steps"
    print_table(title, ["", "fits 1 to 20", "fits 81 to 100"], run("further_fits"))
    if Path("/proc/self/statm").exists():
        row = [f"{run('growth', name):.1f}" for name in CONTENDERS]
        print_table("MB left behind by each new model", CONTENDERS, [row])
