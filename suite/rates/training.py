"""Runs of one problem with any optimizer, at any learning rates."""

import functools

import jax
import numpy as np

from suite.compiled_loop import CompiledLoop
from suite.rates import problems
from suite.training import BATCH


class Runs:
    """One problem's model and data, with a `CompiledLoop` to train it.

    Args:
        name: A key of `problems.KNOWN`.
        optimizers: By name, functions from a learning rate to an optimizer. By default,
            those of `problems.OPTIMIZERS`.
        max_steps: The length of the longest run, if that exceeds the problem's own.

    Attributes:
        updates: The length of the problem's own run.
        rows: The inputs and the targets to train on.
        start: The `State` before any training.
    """

    def __init__(self, name, optimizers=None, max_steps=1000):
        makers = optimizers or {k: make for k, (make, _) in problems.OPTIMIZERS.items()}
        family = problems.KNOWN[name]
        self.model = problems.build(name)
        self.updates = family.updates
        self.rows, self._held_out = problems.split(name)
        self._optimizer_names = list(makers)
        self._loop = CompiledLoop(
            self.model,
            family.loss(),
            [make(1.0) for make in makers.values()],
            max(self.updates, max_steps),
        )
        self.start = self._loop.start

    def run(self, optimizer, rates, order, rows=None, start=None):
        """Call `CompiledLoop.run` with the optimizer of this name."""
        index = self._optimizer_names.index(optimizer)
        return self._loop.run(
            start or self.start, rates, order, rows or self.rows, index
        )

    def shuffled(self, updates, seed):
        """Return the indices of each batch's samples, shuffled anew in each epoch."""
        random, count = np.random.default_rng(seed), len(self.rows[0])
        epochs = [
            random.permutation(count) for _ in range(updates * BATCH // count + 1)
        ]
        return np.concatenate(epochs)[: updates * BATCH].reshape(updates, BATCH)

    @functools.cached_property
    def _cosine(self):
        return np.asarray(
            jax.vmap(problems.warm_cosine(1.0, self.updates))(np.arange(self.updates))
        )

    def shares(self, optimizer):
        """Return each update's share of the peak learning rate."""
        return self._cosine if optimizer == "AdamW" else np.ones(self.updates)

    def held_out_losses(self, optimizer, rate, seeds):
        """Return the held-out loss of a whole run, for `seeds` orders of batches."""
        losses = []
        for seed in range(1, seeds + 1):
            rates = rate * self.shares(optimizer)
            _, state = self.run(optimizer, rates, self.shuffled(self.updates, seed))
            losses.append(self.loss_of(state))
        return np.nan_to_num(losses, nan=np.inf, posinf=np.inf)

    def loss_of(self, state, rows=None):
        """Return the loss in inference mode, on `rows` or else the held-out samples."""
        return self._loop.loss(state, *(rows or self._held_out))
