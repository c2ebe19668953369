"""Whole runs of one problem under each way of setting the rate, with their times."""

import functools
import time
from typing import NamedTuple

import jax
import keras
import numpy as np
import optax

from keras_adamtype import AMSGrad, find_learning_rate
from keras_adamtype.backend import keras_private
from keras_adamtype.optimizers.auto_rate import auto_rate_of
from suite.rates import problems
from suite.rates.training import Runs
from suite.training import BATCH

SEEDS, LOOKS = (1, 2), 10
OPTIMIZERS = {
    "auto": lambda: AMSGrad("auto"),
    "Adam": keras.optimizers.Adam,
    "ScheduleFreeAdamW": keras.optimizers.ScheduleFreeAdamW,
    "Muon": keras.optimizers.Muon,
}


class Curve(NamedTuple):
    """Means over the seeds, after each tenth of the run."""

    losses: np.ndarray
    seconds: np.ndarray


def warmed(peak, updates):
    """A straight rise for a tenth of the run, and a straight fall."""
    return np.interp(np.arange(updates) + 0.5, [0, updates / 10, updates], [0, peak, 0])


class Rivals:
    """The gradient is compiled apart from the updates, and so only once."""

    def __init__(self, name):
        self.name, self.runs = name, Runs(name, {"Adam": keras.optimizers.Adam})
        self._rows = [*map(jax.numpy.asarray, self.runs.rows)]
        self._variables = self.runs.model.trainable_variables

        def gradient(weights, others, order, t, x, y):
            of_batch = jax.grad(self.runs.loss_of_batch, has_aux=True)
            return of_batch(weights, others, x[order[t]], y[order[t]])

        self._gradient = jax.jit(gradient)
        self._built = functools.cache(self._build)

    def _build(self, method):
        """Return the first state for a length, and the update."""
        if method == "Prodigy":

            def update(weights, state, gradients, share):
                steps, state = optax.contrib.prodigy(share).update(
                    gradients, state, weights
                )
                return optax.apply_updates(weights, steps), state

            first = optax.contrib.prodigy().init(self.runs.start[0])
            return lambda updates: first, jax.jit(update)

        optimizer = OPTIMIZERS[method]()
        optimizer.build(self._variables)
        source = keras_private.learning_rate_source(optimizer)

        def start(updates):
            if auto := auto_rate_of(optimizer):
                auto.course = 0, updates
            return [v.numpy() for v in optimizer.variables]

        def update(weights, state, gradients, rate):
            pairs = zip(optimizer.variables, state, strict=True)
            state = [rate if v is source and method == "Adam" else x for v, x in pairs]
            return optimizer.stateless_apply(state, gradients, weights)

        return start, jax.jit(update)

    def train(self, method, rates):
        """Adam takes `rates` as its rates, and Prodigy as shares of its own."""
        start, update = self._built(method)
        rates, count, found = np.float32(rates), len(rates), []
        for seed in SEEDS:
            order = jax.numpy.asarray(self.runs.shuffled(count, seed), "int32")
            weights, others, state = *self.runs.start[:2], start(count)
            # So that compiling is not timed.
            gradients = self._gradient(weights, others, order, 0, *self._rows)[0]
            update(weights, state, gradients, rates[0])
            for piece in np.array_split(np.arange(count), LOOKS):
                began = time.process_time()
                for t in piece.tolist():
                    gradients, others = self._gradient(
                        weights, others, order, t, *self._rows
                    )
                    weights, state = update(weights, state, gradients, rates[t])
                jax.block_until_ready(weights)
                seconds, loss = (
                    time.process_time() - began,
                    self._judge(weights, others),
                )
                found.append((loss, seconds))
        losses, seconds = np.reshape(found, (len(SEEDS), LOOKS, 2)).mean(0).T
        return Curve(losses, seconds.cumsum())

    def _judge(self, *state):
        loss = problems.excess(self.name, self.runs.loss_of(state))
        return loss if np.isfinite(loss) else np.inf

    @property
    def first_loss(self):
        return self._judge(*self.runs.start[:2])

    def with_the_finder(self, updates):
        model = self.runs.model
        model.compile(keras.optimizers.Adam(), problems.KNOWN[self.name].loss())
        options = {"batch_size": BATCH, "epochs": 1, "verbose": 0}
        found = find_learning_rate(
            model, *self.runs.rows, steps_per_epoch=updates, **options
        )
        curve = self.train("Adam", np.full(updates, found.learning_rate or 1e-3))
        searching = curve.seconds[-1] * found.updates / updates
        return curve._replace(seconds=curve.seconds + searching)
