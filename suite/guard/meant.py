"""Healthy runs that their user changes on purpose, with recovery and without."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np

from keras_adamtype import ConvergenceMonitor
from keras_adamtype.terms import resuming
from suite.rates import problems
from suite.training import BATCH

EPOCHS = 4
TURN = 0.45  # of the run: in the middle of an epoch


def _where(chosen, new, old):
    return np.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(
        old.dtype
    )


def _mixed(x, share):
    """Put other rows' values in some places."""
    random = np.random.default_rng(0)
    return np.where(random.random(x.shape) < share, random.permutation(x), x)


def easy_first(x, y, t):
    key = y.reshape(len(y), -1)[:, -1]
    easy = np.flatnonzero(key <= np.quantile(key, 0.4))
    rows = np.where(t < TURN, np.resize(easy, len(y)), np.arange(len(y)))
    return x[rows], y[rows]


def noise(x, y, t):
    random = np.random.default_rng(0)
    is_real = x.dtype.kind == "f"
    noisy = x + 2 * x.std() * random.normal(size=x.shape) if is_real else _mixed(x, 0.6)
    return _where(t >= TURN, noisy, x), y


def masking(x, y, t):
    return _where(t >= TURN, x * (np.random.default_rng(0).random(x.shape) < 0.3), x), y


def augmentation(x, y, t):
    gains = np.random.default_rng(0).lognormal(0, 1, (len(x), *[1] * (x.ndim - 1)))
    varied = np.roll(x, 1, 1) * gains if x.dtype.kind == "f" else np.roll(x, 1, 1)
    return _where((t >= TURN) & (np.arange(len(x)) % 4 > 0), varied, x), y


def other_task(x, y, t):
    return x, _where(t >= TURN, y.min() + y.max() - y, y)


def drift(x, y, t):
    """As values do in reinforcement learning, each time the targets are renewed."""
    stage = np.floor(8 * np.minimum(t, 0.8)).reshape(-1, *[1] * (y.ndim - 1))
    if y.dtype.kind == "i":
        return x, np.where(y < stage * y.max() / 6, y.max() - y, y).astype(y.dtype)
    if y.min() >= 0 and y.max() <= 1:
        return x, _where(stage % 2 > 0, 1 - y, y)
    return x, (y * (1 + stage / 2) + stage * y.std()).astype(y.dtype)


def _kernels(model):
    return [v for v in model.trainable_variables if v.ndim > 1]


def _prune(model, share):
    for kernel in _kernels(model):
        size = np.abs(values := kernel.numpy())
        kernel.assign(values * (size >= np.quantile(size, share)))


def pruning(callback, update, updates, rate):
    if update == int(TURN * updates):
        _prune(callback.model, 0.9)


def gradual_pruning(callback, update, updates, rate):
    if update % 10 == 0 and 0.3 < update / updates < 0.8:
        _prune(callback.model, min(0.9, 3 * (update / updates - 0.3)))


def reset(callback, update, updates, rate):
    if update == int(TURN * updates):
        last = _kernels(callback.model)[-1]
        last.assign(keras.initializers.GlorotUniform(0)(last.shape))


def shrinking(callback, update, updates, rate):
    if update and update % (updates // EPOCHS) == 0:
        for kernel in _kernels(callback.model):
            fresh = keras.initializers.GlorotUniform(update)(kernel.shape)
            kernel.assign(0.4 * kernel + 0.2 * fresh)


def cycles(callback, update, updates, rate):
    phase = 3 * update / updates % 1
    callback.model.optimizer.learning_rate = rate * (0.1 + 6 * min(phase, 1 - phase))


def restarts(callback, update, updates, rate):
    phase = 3 * update / updates % 1
    callback.model.optimizer.learning_rate = (
        1.5 * rate * (1 + math.cos(math.pi * phase))
    )


@dataclass(frozen=True)
class Change:
    rows: Callable = lambda x, y, t: (x, y)
    weight: Callable = np.ones_like  # of the loss, by the share of the run
    callback: Callable | None = None
    unfreezes: bool = False


CHANGES = {
    "easy rows first": Change(easy_first),
    "noise": Change(noise),
    "masking": Change(masking),
    "late augmentation": Change(augmentation),
    "another task": Change(other_task),
    "drifting targets": Change(drift),
    "annealed loss weight": Change(weight=lambda t: np.minimum(1e-3 + 2 * t, 1)),
    "loss weight raised at once": Change(weight=lambda t: np.where(t < TURN, 0.01, 1)),
    "unfreezing": Change(unfreezes=True),
    "pruning": Change(callback=pruning),
    "gradual pruning": Change(callback=gradual_pruning),
    "last layer reset": Change(callback=reset),
    "shrink and perturb": Change(callback=shrinking),
    "cyclic rate": Change(callback=cycles),
    "restarted rate": Change(callback=restarts),
}


class _Changer(keras.callbacks.Callback):
    def __init__(self, change, updates, rate):
        super().__init__()
        self._change, self._given, self._update = change, (updates, rate), 0

    def on_train_batch_begin(self, batch, logs=None):
        # On JAX, asking for the model is slow.
        self._change(self, self._update, *self._given)
        self._update += 1


def fit(model, data, recovers, epochs=EPOCHS, is_streamed=False, callbacks=()):
    """Return the recoveries. A stream shows the monitor only its first batches."""
    # The monitor is to meet a reused model as a new process would.
    resuming._PASTS.clear()
    count = len(data[0]) // BATCH
    stream = (tuple(a[k * BATCH :][:BATCH] for a in data) for k in range(count))
    given = dict(zip(("x", "y", "sample_weight"), data, strict=False), batch_size=BATCH)
    with tempfile.TemporaryDirectory() as folder:
        monitor = ConvergenceMonitor(folder, verbose=False, terms=False, recover=True)
        model.fit(
            **{"x": stream} if is_streamed else given,
            epochs=epochs,
            steps_per_epoch=count // epochs,
            shuffle=False,
            verbose=0,
            callbacks=[*callbacks, *[monitor] * recovers],
        )
    return monitor.recoveries


def _unfreezing(study, optimizer, rate, data, recovers):
    model, done = problems.build(study.name), []
    body = [x for x in model.layers if x.trainable_weights][:-1]
    for half, is_trainable in enumerate((False, True)):
        for layer in body:
            layer.trainable = is_trainable
        model.compile(study.makers[optimizer](rate), problems.KNOWN[study.name].loss())
        done += fit(model, [np.split(a, 2)[half] for a in data], recovers, EPOCHS // 2)
    return model, done


def outcome(study, change, optimizer, rate, updates, is_streamed):
    """Return recovery's share of the unaided progress, and the recoveries."""
    rows = study.runs.shuffled(updates, 1).ravel()
    t = np.arange(len(rows)) / len(rows)
    judged = problems.split(study.name)[1]
    # In one piece, so that the rows to judge by are changed as the last ones are.
    both = (np.r_[a[rows], b] for a, b in zip(study.runs.rows, judged, strict=True))
    x, y = change.rows(*both, np.r_[t, np.ones(len(judged[0]))])
    weight = change.weight(t).astype("float32")
    if y.dtype.kind == "i" and y.ndim > 1:
        weight = np.repeat(weight[:, None], y.shape[1], 1)
    data = x[: len(t)], y[: len(t)], weight
    judged = x[len(t) :], y[len(t) :]
    first, progress = study.runs.loss_of(study.runs.start, judged), []
    for recovers in (True, False):
        if change.unfreezes:
            model, done = _unfreezing(study, optimizer, rate, data, recovers)
        else:
            model = study.fresh_model(optimizer, rate)
            others = [_Changer(change.callback, updates, rate)] * bool(change.callback)
            done = fit(model, data, recovers, EPOCHS, is_streamed, others)
        progress.append(first - study.loss_of(model, judged))
        if recovers and not (recoveries := done):
            # It is the unaided run, as the tests of recovery show.
            break
    return progress[0] / progress[-1] if progress[-1] > 0 else None, recoveries
