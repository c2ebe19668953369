"""Many runs of one model and optimizer, as one compiled JAX loop."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras import ops

from keras_adamtype import Adam, AMSGrad
from suite.families import FAMILIES
from suite.guard.genuine import GENUINE

BATCH, SEEDS = 32, 3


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
    rate: float = 3e-3
    bad_updates: tuple[int, ...] = ()
    bad_input: float = 0.0  # added to one row, or its weight if inputs are ids
    bad_target: float = 0.0  # likewise
    loss_weight: Callable = np.ones_like  # of the updates' numbers


@dataclass
class Results:
    """Each by [case, seed]."""

    losses: np.ndarray  # of each batch
    final: np.ndarray  # the loss on clean rows
    weights: np.ndarray
    stepped_in: np.ndarray  # the count of the guard's deeds


@functools.cache
def _problem(name: str):
    family = (FAMILIES | GENUINE)[name]
    x, y = (a.astype("float32") if a.dtype.kind == "f" else a for a in family.data())
    starts = []
    for seed in range(SEEDS):
        keras.utils.set_random_seed(seed)
        inputs = keras.Input(x.shape[1:], dtype=str(x.dtype))
        model = keras.Model(inputs, family.build(inputs, lambda same: same))
        both = model.trainable_variables, model.non_trainable_variables
        starts.append([[v.value for v in each] for each in both])
    return model, family.loss(), x, y, jax.tree.map(lambda *a: np.stack(a), *starts)


def train(name, contender, cases, updates, rows=None) -> Results:
    """Train on the family's first `rows` rows, for each case and seed.

    The contender is a name, or a function that returns an optimizer.
    """
    model, loss_function, x, y, starts = _problem(name)
    x, y = jnp.asarray(x[:rows]), jnp.asarray(y[:rows])
    judged = len(x) if name in GENUINE else 2000
    optimizer = CONTENDERS.get(contender, contender)()
    optimizer.build(model.trainable_variables)
    count, _, *fresh = (v.value for v in optimizer.variables)

    def loss_of(weights, others, x, y, weight=1.0):
        output, others = model.stateless_call(weights, others, x, training=True)
        return weight * jnp.mean(loss_function(y, output)), others

    def update(carry, inputs):
        (weights, others, state), (order, weight, *faults) = carry, inputs
        batch = [x[order], y[order]]
        for k, fault in enumerate(faults):
            if batch[k].dtype.kind == "f":
                batch[k] = batch[k].at[0].add(fault)
            else:
                weight += abs(fault)
        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(
            weights, others, *batch, weight
        )
        weights, state = optimizer.stateless_apply(state, gradients, weights)
        return (weights, others, state), loss

    @jax.jit
    def run(start, rate, *inputs):
        carry = (*start, [count, rate, *fresh])
        (weights, others, state), losses = jax.lax.scan(update, carry, inputs)
        final, _ = loss_of(weights, others, x[:judged], y[:judged])
        return losses, final, jnp.concatenate([w.ravel() for w in weights]), state

    def one(case, seed):
        is_bad = np.isin(np.arange(updates) + 1, case.bad_updates)
        *results, state = run(
            jax.tree.map(lambda a: a[seed], starts),
            np.float32(case.rate),
            np.random.default_rng(seed).integers(len(x), size=(updates, BATCH)),
            case.loss_weight(np.arange(updates) + 1.0),
            *(np.where(is_bad, v, 0.0) for v in (case.bad_input, case.bad_target)),
        )
        counts = optimizer.guard_counts(state)
        return *results, counts["skipped"] + counts["clipped"] + counts["floored"]

    runs = [one(case, seed) for case in cases for seed in range(SEEDS)]
    columns = map(np.array, zip(*runs, strict=True))
    return Results(*(a.reshape(len(cases), SEEDS, *a.shape[1:]) for a in columns))
