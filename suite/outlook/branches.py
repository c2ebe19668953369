"""Forks a trained model on JAX, and measures what a decay of its rate really gains."""

import jax
import jax.numpy as jnp
import numpy as np

_JUDGED_SAMPLES = 2048
_CHECKPOINTS = 10
_ORDERS = 2


def shuffled_batches(samples, batch_size, updates, seed):
    """Return the samples of each update. Each epoch has a new order."""
    random = np.random.default_rng(seed)
    epochs = updates * batch_size // samples + 1
    order = np.concatenate([random.permutation(samples) for _ in range(epochs)])
    return order[: updates * batch_size].reshape(updates, batch_size)


class Branches:
    """Trains on from a compiled model's present state, which it leaves as it is.

    Args:
        model: It has been trained for `updates`, at a steady learning rate.
        x: Its training inputs.
        y: Their targets.
    """

    def __init__(self, model, x, y, batch_size, updates):
        self._model, self._batch_size = model, batch_size
        self._data = jnp.asarray(x), jnp.asarray(y)
        # A fifth of the run, in stretches between checkpoints.
        self._stretch = max(updates // 5 // (2 * _CHECKPOINTS), 1)
        self._length = 2 * _CHECKPOINTS * self._stretch
        judged = max(min(len(x), _JUDGED_SAMPLES) // batch_size, 1)
        self._judged = shuffled_batches(len(x), batch_size, judged, seed=0)
        self._train, self._loss = jax.jit(self._train), jax.jit(self._loss)

    def _state(self):
        model = self._model
        groups = model.trainable_variables, model.non_trainable_variables
        return [
            [v.value for v in each] for each in (*groups, model.optimizer.variables)
        ]

    def _batch_loss(self, weights, others, data, rows):
        x, y = (part[rows] for part in data)
        output, others, penalties = self._model.stateless_call(
            weights, others, x, training=True, return_losses=True
        )
        return self._model.loss(y, output) + sum(penalties), others

    def _loss(self, weights, others, data):
        """Return the loss as `fit` sees it: in training mode, with fixed dropout."""

        def add_batch(others, rows):
            return self._batch_loss(weights, others, data, rows)[::-1]

        return jax.lax.scan(add_batch, others, self._judged)[1].mean()

    def _train(self, state, data, batches, shares):
        """Step on each batch, scaling each variable's step by its share of rate."""

        def update(state, inputs):
            (weights, others, moments), (rows, shares) = state, inputs
            gradients, others = jax.grad(self._batch_loss, has_aux=True)(
                weights, others, data, rows
            )
            optimizer = self._model.optimizer
            stepped, moments = optimizer.stateless_apply(moments, gradients, weights)
            triples = zip(weights, stepped, shares, strict=True)
            weights = [old + share * (new - old) for old, new, share in triples]
            return [weights, others, moments], None

        return jax.lax.scan(update, state, (batches, shares))[0]

    def _mean_loss(self, is_decayed, checkpoints, other_share=1.0, orders=_ORDERS):
        """Return the loss after some stretches, as a mean over them and over orders.

        Args:
            is_decayed: For each variable, whether its rate decays linearly to 0.
            checkpoints: The stretches after which the loss is measured.
            other_share: The share of the rate that the other variables keep.
            orders: How many orders of the batches to try.
        """
        start, losses = self._state(), []
        decay = 1 - (np.arange(self._length, dtype="float32") + 0.5) / self._length
        shares = np.where(is_decayed, decay[:, None], np.float32(other_share))
        for seed in range(1, orders + 1):
            samples, state = len(self._data[0]), start
            batches = shuffled_batches(samples, self._batch_size, self._length, seed)
            for stretch in range(max(checkpoints) + 1):
                part = slice(stretch * self._stretch, (stretch + 1) * self._stretch)
                state = self._train(state, self._data, batches[part], shares[part])
                if stretch in checkpoints:
                    losses.append(self._loss(state[0], start[1], self._data))
        return float(np.mean(losses))

    def gain_of_a_decay(self):
        """Return the loss at the steady rate, and what a linear decay takes off it.

        The decay lasts a fifth of the run. The steady branch is judged around half of
        that, where its rates have the same sum, and so it has come as far.
        """
        everything = np.ones(len(self._model.trainable_variables), bool)
        around_half = range(_CHECKPOINTS // 2, 3 * _CHECKPOINTS // 2)
        steady = self._mean_loss(~everything, around_half)
        return steady, steady - self._mean_loss(everything, [2 * _CHECKPOINTS - 1])

    def losses_after_each_decay(self):
        """Return, for each variable, the loss after a decay of its rate alone.

        The others go on at half the rate, so that all rates have the same sum. Else a
        decay would also cost progress, and an idle variable's would seem the best.
        """
        end = [2 * _CHECKPOINTS - 1]
        one_each = np.eye(len(self._model.trainable_variables), dtype=bool)
        return [self._mean_loss(alone, end, 0.5, 2 * _ORDERS) for alone in one_each]
