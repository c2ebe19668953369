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

_JUMP = 300.0
BATCHES = 5


@dataclass(frozen=True)
class Statistics:
    """By layer: the mean moving variance, and that of the batches since `before`."""

    step: int
    moving: np.ndarray
    fed: np.ndarray
    has_jumped: np.ndarray
    before: int

    @classmethod
    def of(cls, layers: list[Any], step: int) -> "Statistics":
        each = [ops.to_host(x.moving_variance).mean(dtype=float) for x in layers]
        nothing = np.zeros(len(each))
        return cls(step, np.array(each), nothing, nothing > 0, step)

    @np.errstate(all="ignore")
    def next(
        self, layers: list[Any], step: int, batches: int, can_wait: bool
    ) -> tuple["Statistics", BlowUp | None]:
        """Read them again. A jump that lasts follows the weights or the data."""
        moving = self.of(layers, step).moving
        kept = np.array([x.momentum for x in layers]) ** batches
        fed = np.maximum((moving - kept * self.moving) / (1 - kept), 0)
        has_jumped = fed > _JUMP * np.maximum(self.fed, self.moving)
        now = Statistics(step, moving, fed, has_jumped, self.step) if batches else self
        has_passed = self.has_jumped & (self.fed > _JUMP * now.fed) & (now is not self)
        is_urgent = now.has_jumped & (not can_wait and now.before > 0)
        is_broken = ~np.isfinite(moving)
        if not (is_spoilt := has_passed | is_urgent | is_broken).any():
            return now, None
        onset = (self if has_passed.any() else now).before + 1
        sign = f"a batch spoilt the statistics of {layers[is_spoilt.argmax()].name}"
        is_sure = bool((has_passed | is_broken).any())
        return now, BlowUp("spoilt_statistics", onset, Blame.DATA, sign, is_sure)


def gains(
    model: Any,
    states: list[dict[int, np.ndarray]],
    batches: list[Any],
    loss: str | None,
) -> np.ndarray:
    """Return by how much the loss is lower in each state, and then the loss itself.

    A state has values by their variables' ids.
    """
    if len(optimizers_of(model)) > 1:
        # One player's loss follows the other's skill, and a step would train both.
        return np.r_[np.zeros(len(states)), np.inf]
    if has_own_step(model):
        losses = _losses_of_a_custom_step(model, [{}, *states], batches, loss)
    else:
        run = ForwardPass(model, loss_of)
        losses = [[run(Batch.of(x), k) for x in batches] for k in ({}, *states)]
    # The gain that four of the five batches reach.
    lower = np.quantile(np.subtract(losses[0], losses[1:]), 0.25, 1)
    return np.r_[lower, np.median(losses[0])]


def _losses_of_a_custom_step(
    model: Any,
    states: list[dict[int, np.ndarray]],
    batches: list[Any],
    loss: str | None,
) -> list[list[float]]:
    """Only its step knows such a model's loss, so a copy steps at a rate of 0."""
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
