"""A training loop that JAX compiles whole, for studies that need thousands of runs."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from keras_adamtype.backend import keras_private


class State(NamedTuple):
    """The values of a model's variables, and of each optimizer's."""

    trainable: list
    non_trainable: list
    optimizers: Sequence[list] = ()


class Disturbances(NamedTuple):
    """What is done to the batches of a run. Each array has a value per training step.

    An error is added to the batch's first sample. Integers, such as token ids, cannot
    take one, so there its size is added to the loss's weight.
    """

    loss_weight: np.ndarray
    input_error: np.ndarray
    target_error: np.ndarray


def initial_state(model, optimizers=()):
    """Return the present values of the variables, as a `State`."""
    return State(
        [variable.numpy() for variable in model.trainable_variables],
        [variable.numpy() for variable in model.non_trainable_variables],
        [[variable.numpy() for variable in x.variables] for x in optimizers],
    )


class CompiledLoop:
    """Trains a model with any of several optimizers, and compiles only once for all.

    It changes no variable: a run takes a `State`, and returns another.

    Args:
        model: A built model.
        loss: Takes the targets and the outputs.
        optimizers: Unbuilt optimizers. Each run gives its own learning rates.
        max_steps: The length of the longest run. Shorter ones are padded to it.
        stops_at_non_finite: Whether a run without the guard ends at its first NaN or
            infinite loss, to save time.

    Attributes:
        start: The state before any training.
    """

    def __init__(self, model, loss, optimizers, max_steps, stops_at_non_finite=True):
        self._model = model
        self._loss = loss
        self._optimizers = optimizers
        self._max_steps = max_steps
        self._stops_at_non_finite = stops_at_non_finite
        for optimizer in optimizers:
            optimizer.build(model.trainable_variables)
        self.start = initial_state(model, optimizers)
        self._compiled_train = jax.jit(self._train)
        self._compiled_loss = jax.jit(self._batch_loss, static_argnames="training")

    def run(self, start, rates, order, data, optimizer_index=0, disturbances=None):
        """Return the loss of each training step, and the last state.

        Args:
            start: The `State` to begin from.
            rates: The learning rate of each step.
            order: The indices of each step's samples, of shape (steps, batch size).
            data: The inputs and the targets.
            optimizer_index: Which of the optimizers to use.
            disturbances: `Disturbances`, or None for clean batches.
        """
        steps = len(rates)

        def padded(array):
            widths = [(0, self._max_steps - steps)] + [(0, 0)] * (array.ndim - 1)
            return np.pad(array, widths)

        plan = jax.tree.map(padded, (rates.astype("float32"), order, disturbances))
        losses, end = self._compiled_train(start, optimizer_index, steps, *plan, *data)
        return np.asarray(losses)[:steps], end

    def loss(self, state, x, y, training=False):
        """Return the mean loss on `x` and `y`, taken as one batch."""
        loss, _ = self._compiled_loss(
            state.trainable, state.non_trainable, x, y, training=training
        )
        return float(loss)

    def _batch_loss(self, trainable, non_trainable, x, y, weight=1.0, training=True):
        """Return the weighted loss, and the new non-trainable values."""
        output, non_trainable = self._model.stateless_call(
            trainable, non_trainable, x, training=training
        )
        return weight * jnp.mean(self._loss(y, output)), non_trainable

    def _apply(self, index, state, gradients, rate):
        """Return the state after one update by the optimizer at `index`."""
        optimizer = self._optimizers[index]
        rate_variable = keras_private.learning_rate_source(optimizer)
        values = list(state.optimizers)
        pairs = zip(optimizer.variables, values[index], strict=True)
        with_rate = [rate if variable is rate_variable else x for variable, x in pairs]
        trainable, values[index] = optimizer.stateless_apply(
            with_rate, gradients, state.trainable
        )
        return State(trainable, state.non_trainable, values)

    def _train(self, start, optimizer_index, steps, rates, order, disturbances, x, y):
        """The traced part of `run`. Steps that are not taken have a loss of NaN."""
        updates = [
            functools.partial(self._apply, index)
            for index in range(len(self._optimizers))
        ]
        guards = [getattr(optimizer, "guard", False) for optimizer in self._optimizers]
        is_guarded = jnp.array(guards)[optimizer_index]

        def train_step(carry):
            step, state, losses = carry
            batch = x[order[step]], y[order[step]]
            if disturbances is not None:
                batch = _disturbed(*batch, *(values[step] for values in disturbances))
            (loss, non_trainable), gradients = jax.value_and_grad(
                self._batch_loss, has_aux=True
            )(state.trainable, state.non_trainable, *batch)
            state = jax.lax.switch(
                optimizer_index, updates, state, gradients, rates[step]
            )
            # As in `fit`, the guard keeps a skipped batch out of the statistics.
            squared_norm = sum(jnp.sum(g * g) for g in gradients)
            is_skipped = is_guarded & ~jnp.isfinite(squared_norm)
            non_trainable = jax.tree.map(
                functools.partial(jnp.where, is_skipped),
                state.non_trainable,
                non_trainable,
            )
            state = state._replace(non_trainable=non_trainable)
            return step + 1, state, losses.at[step].set(loss)

        def goes_on(carry):
            step, _, losses = carry
            if not self._stops_at_non_finite:
                return step < steps
            is_alive = (step == 0) | is_guarded | jnp.isfinite(losses[step - 1])
            return (step < steps) & is_alive

        no_losses = jnp.full(self._max_steps, jnp.nan)
        _, end, losses = jax.lax.while_loop(goes_on, train_step, (0, start, no_losses))
        return losses, end


def _disturbed(x, y, loss_weight, input_error, target_error):
    """Return a batch with one step's `Disturbances`, and the weight of its loss."""
    batch = []
    for array, error in (x, input_error), (y, target_error):
        if array.dtype.kind == "f":
            batch.append(array.at[0].add(error))
        else:
            batch.append(array)
            loss_weight += abs(error)
    return *batch, loss_weight
