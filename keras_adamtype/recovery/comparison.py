"""The experiment: do earlier weights do better than these, on the same batches?"""

import functools
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.fit_hook import has_own_step, optimizers_of
from keras_adamtype.model.arrays import Batch
from keras_adamtype.model.look import Look, loss_of
from keras_adamtype.model.state import Snapshot
from keras_adamtype.model.step import stepping

BATCHES = 3


def gain(
    model: Any, earlier: dict[int, np.ndarray], batches: list[Any], loss: str | None
) -> float:
    """Return by how much the loss is lower with those values, by variables' ids."""
    if len(optimizers_of(model)) > 1:
        # One player's loss follows the other's skill, and a step would train both.
        return 0.0
    if not has_own_step(model):
        look = Look(model, loss_of)
        now, then = ([look(Batch.of(x), k) for x in batches] for k in ({}, earlier))
        return float(np.median(np.subtract(now, then)))
    with keras_private.strategy_scope(model.optimizer):
        idle = keras.optimizers.SGD(0.0)
        idle.build(model.trainable_variables)
    with stepping(model, idle, loss) as step:
        losses = functools.partial(map, step, batches)
        now = [*losses()]
        Snapshot(v for v in model.weights if id(v) in earlier).restore(earlier)
        return float(np.median(np.subtract(now, [*losses()])))
