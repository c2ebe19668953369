"""Measures damage to the model: to its moving statistics, and to its weights."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import has_own_step, optimizers_of
from keras_adamtype.diagnosis.checks.blow_ups import Blame, BlowUp
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.copies import ModelCopy
from keras_adamtype.diagnosis.model.passes import ForwardPass, loss_of, train_step_of

# A variance has jumped if it is this many times what it was.
_JUMP = 300.0
# The batches on which snapshots are compared with the present weights.
COMPARED_BATCHES = 5


@dataclass(frozen=True)
class Statistics:
    """One reading of the normalization layers' variances, with an entry per layer.

    Attributes:
        step: The update count at this reading.
        moving_variance: The mean of the layer's moving variance.
        batch_variance: The variance of the batches since the previous reading, as
            inferred from the change of the moving variance.
        has_jumped: Whether that is far above both variances of the previous reading.
        previous_step: The update count at the previous reading.
    """

    step: int
    moving_variance: np.ndarray
    batch_variance: np.ndarray
    has_jumped: np.ndarray
    previous_step: int

    @classmethod
    def of(cls, layers: list[Any], step: int) -> "Statistics":
        """Return a first reading of the layers, at update `step`."""
        means = [ops.to_host(x.moving_variance).mean(dtype=float) for x in layers]
        count = len(means)
        return cls(step, np.array(means), np.zeros(count), np.zeros(count, bool), step)

    @np.errstate(all="ignore")
    def read_again(
        self, layers: list[Any], step: int, batches: int, can_wait: bool
    ) -> tuple["Statistics", BlowUp | None]:
        """Return a new reading, and a blow-up if a batch has corrupted the statistics.

        A jump that lasts follows a real change of the weights or the data. One that has
        passed by the next reading came from a bad batch.

        Args:
            layers: The layers of the first reading.
            step: The present update count.
            batches: The batches trained on since this reading.
            can_wait: Whether a new jump may be left for the next reading to judge.
        """
        moving = self.of(layers, step).moving_variance
        retained = np.array([layer.momentum for layer in layers]) ** batches
        added = moving - retained * self.moving_variance
        of_batches = np.maximum(added / (1 - retained), 0)
        earlier = np.maximum(self.batch_variance, self.moving_variance)
        if batches:
            has_jumped = of_batches > _JUMP * earlier
            now = Statistics(step, moving, of_batches, has_jumped, self.step)
            has_passed = self.has_jumped & (self.batch_variance > _JUMP * of_batches)
        else:
            now = self
            has_passed = np.zeros_like(self.has_jumped)
        must_decide = not can_wait and now.previous_step > 0
        is_broken = ~np.isfinite(moving)
        is_spoilt = has_passed | (now.has_jumped & must_decide) | is_broken
        if not is_spoilt.any():
            return now, None
        onset = (self if has_passed.any() else now).previous_step + 1
        sign = f"a batch corrupted the statistics of {layers[is_spoilt.argmax()].name}"
        is_certain = bool((has_passed | is_broken).any())
        return now, BlowUp("spoilt_statistics", onset, Blame.DATA, sign, is_certain)


def loss_gains(
    model: Any,
    states: list[dict[int, np.ndarray]],
    batches: list[Any],
    loss: str | None,
) -> np.ndarray:
    """Compare earlier weights with the present ones on the same batches.

    Args:
        model: The model, which is left unchanged.
        states: For each snapshot, its values by the ids of their variables.
        batches: The batches to compare on.
        loss: The name of the loss in a custom `train_step`'s logs, if one was given.

    Returns:
        For each state, how much lower its loss is. One more entry follows: the present
            weights' loss.
    """
    if len(optimizers_of(model)) > 1:
        # One player's loss follows the other's skill, and a step would train both.
        return np.r_[np.zeros(len(states)), np.inf]
    # The empty state stands for the present weights.
    if has_own_step(model):
        losses = _losses_of_a_custom_step(model, [{}, *states], batches, loss)
    else:
        forward = ForwardPass(model, loss_of)
        losses = [
            [forward(Batch.of(batch), state) for batch in batches]
            for state in ({}, *states)
        ]
    # The gain that four of the five batches reach.
    lower = np.quantile(np.subtract(losses[0], losses[1:]), 0.25, 1)
    return np.r_[lower, np.median(losses[0])]


def _losses_of_a_custom_step(
    model: Any,
    states: list[dict[int, np.ndarray]],
    batches: list[Any],
    loss: str | None,
) -> list[list[float]]:
    """Return each state's loss on each batch, for a model with its own `train_step`.

    Only that step knows the loss, so a copy of the model runs it at a rate of 0.
    """
    copy = ModelCopy.with_own_variables(model)
    with keras_private.strategy_scope(model.optimizer):
        idle = keras.optimizers.SGD(0.0)
        idle.build(copy.model.trainable_variables)
    losses = []
    with copy.calling():
        step = train_step_of(copy, idle, loss)
        for values in states:
            for variable in model.weights:
                if id(variable) in values:
                    ops.overwrite(copy.of(variable), values[id(variable)].copy())
            losses.append([*map(step, batches)])
    return losses
