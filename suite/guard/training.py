"""The guard's rivals, and runs of them with bad batches or a rescaled loss."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from keras_adamtype import Adam, AMSGrad
from suite.compiled_loop import CompiledLoop, Disturbances, initial_state
from suite.families import FAMILIES
from suite.guard.genuine import GENUINE
from suite.training import BATCH

SEEDS = 3
_JUDGED_ROWS = 2000


class StableAdam(Adam):
    """Adam with the update clipping of StableAdamW (Wortsman et al., 2023)."""

    coordinate_state = ("v", "brake")
    elementwise = False

    def update_state(self, state, gradient, t):
        v = super().update_state(state, gradient, t)["v"]
        corrected = ops.maximum(v / (1 - self.beta_2**t), self.epsilon**2)
        surprise = ops.sqrt(ops.mean(gradient * gradient / corrected))
        return {"v": v, "brake": ops.maximum(surprise, 1.0)}

    def denominator(self, state, t):
        return super().denominator(state, t) * state["brake"]


CONTENDERS = {
    "Adam": Adam,
    "guard": functools.partial(Adam, guard=True),
    "clipnorm": functools.partial(Adam, clipnorm=1.0),
    "global_clipnorm": functools.partial(Adam, global_clipnorm=1.0),
    "AMSGrad": AMSGrad,
    "StableAdamW": StableAdam,
}


@dataclass(frozen=True)
class Case:
    """The learning rate of a run, and what is done to its batches.

    Attributes:
        bad_updates: The updates, counted from 1, whose batch has a bad first sample.
        bad_input: What is added to that sample's inputs.
        bad_target: What is added to its targets.
        loss_weight: Takes the updates' numbers, and returns the loss's factor at each.
    """

    rate: float = 3e-3
    bad_updates: tuple[int, ...] = ()
    bad_input: float = 0.0
    bad_target: float = 0.0
    loss_weight: Callable = np.ones_like

    def disturbances(self, updates):
        numbers = np.arange(updates) + 1.0
        is_bad = np.isin(numbers, self.bad_updates)
        return Disturbances(
            loss_weight=self.loss_weight(numbers),
            input_error=np.where(is_bad, self.bad_input, 0.0),
            target_error=np.where(is_bad, self.bad_target, 0.0),
        )


@dataclass
class Results:
    """What `train` measures. Each array is indexed by [case, seed]."""

    losses: np.ndarray  # of each batch
    final: np.ndarray  # the loss on clean samples
    weights: np.ndarray
    stepped_in: np.ndarray  # how often the guard skipped, clipped or floored


@functools.cache
def _problem(name: str):
    """Return a family's model, loss and data, and its first variables for each seed."""
    family = (FAMILIES | GENUINE)[name]
    x, y = (a.astype("float32") if a.dtype.kind == "f" else a for a in family.data())
    starts = []
    for seed in range(SEEDS):
        keras.utils.set_random_seed(seed)
        inputs = keras.Input(x.shape[1:], dtype=str(x.dtype))
        model = keras.Model(inputs, family.build(inputs, lambda same: same))
        starts.append(initial_state(model))
    return model, family.loss(), x, y, starts


def train(name, contender, cases, updates, rows=None) -> Results:
    """Train on the first `rows` samples of the family `name`, for each case and seed.

    `contender` is a key of `CONTENDERS`, or a function that returns an optimizer.
    """
    model, loss, x, y, starts = _problem(name)
    x, y = x[:rows], y[:rows]
    judged = len(x) if name in GENUINE else _JUDGED_ROWS
    optimizer = CONTENDERS.get(contender, contender)()
    loop = CompiledLoop(model, loss, [optimizer], updates, stops_at_non_finite=False)

    def run(case, seed):
        order = np.random.default_rng(seed).integers(len(x), size=(updates, BATCH))
        losses, end = loop.run(
            starts[seed]._replace(optimizers=loop.start.optimizers),
            np.full(updates, case.rate),
            order,
            (x, y),
            disturbances=case.disturbances(updates),
        )
        counts = optimizer.guard_counts(end.optimizers[0])
        return (
            losses,
            loop.loss(end, x[:judged], y[:judged], training=True),
            np.concatenate([np.ravel(weight) for weight in end.trainable]),
            counts["skipped"] + counts["clipped"] + counts["floored"],
        )

    runs = [run(case, seed) for case in cases for seed in range(SEEDS)]
    columns = map(np.array, zip(*runs, strict=True))
    return Results(*(a.reshape(len(cases), SEEDS, *a.shape[1:]) for a in columns))
