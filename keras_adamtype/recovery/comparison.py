"""The experiment: do earlier weights do better than these, on the same batches?"""

from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import isolation, keras_private
from keras_adamtype.backend.fit_hook import has_own_step, optimizers_of
from keras_adamtype.model.arrays import Batch
from keras_adamtype.model.look import Look, loss_of
from keras_adamtype.model.state import Snapshot
from keras_adamtype.model.step import stepping

BATCHES = 5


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
        with keras_private.strategy_scope(model.optimizer):
            idle = keras.optimizers.SGD(0.0)
            idle.build(model.trainable_variables)
        with isolation.private_generators(), stepping(model, idle, loss) as step:
            losses = []
            for values in {}, *states:
                Snapshot(v for v in model.weights if id(v) in values).restore(values)
                losses.append([*map(step, batches)])
    else:
        look = Look(model, loss_of)
        losses = [[look(Batch.of(x), k) for x in batches] for k in ({}, *states)]
    # What four of the five batches bear out.
    lower = np.quantile(np.subtract(losses[0], losses[1:]), 0.25, 1)
    return np.r_[lower, np.median(losses[0])]
