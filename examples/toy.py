"""Runs an optimizer on a small problem, for many seeds at once. It needs JAX."""

import os
from dataclasses import dataclass

# One compiled loop takes milliseconds, where a Python loop would take minutes.
os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np


@dataclass
class Runs:
    x: np.ndarray  # after each update, by [run, update, coordinate]
    histories: list[list[dict]]  # `terms()` by [run][point]

    def term(self, key: str) -> np.ndarray:
        return np.array([terms[key] for terms in self.histories[0]])


def run(optimizer, gradient, start, updates, runs=1, points=100, dtype="float64"):
    """Follow `gradient(x, t, key)` from `start`, with t = 0, 1, … and a random key.

    `start` is one vector for all runs, or a row for each. `points` divides `updates`.
    """
    with jax.enable_x64(dtype == "float64"):
        start = np.atleast_1d(np.asarray(start, dtype))
        starts = np.broadcast_to(start, (runs, start.shape[-1]))
        optimizer.build([keras.Variable(starts[0], dtype=dtype)])
        fresh = [v.value for v in optimizer.variables]

        def one_run(x, key):
            def update(carry, t):
                x, state = carry
                g = gradient(x, t, jax.random.fold_in(key, t)).astype(dtype)
                (x,), state = optimizer.stateless_apply(state, [g], [x])
                return (x, state), x

            def stretch(carry, times):
                carry, path = jax.lax.scan(update, carry, times)
                return carry, (path, carry[1])

            times = np.arange(updates).reshape(points, -1)
            return jax.lax.scan(stretch, (x, fresh), times)[1]

        keys = jax.random.split(jax.random.key(0), runs)
        paths, states = jax.device_get(jax.jit(jax.vmap(one_run))(starts, keys))
        histories = [
            [optimizer.terms([s[r, p] for s in states]) for p in range(points)]
            for r in range(runs)
        ]
    return Runs(paths.reshape(runs, updates, -1), histories)


def fitted_power(values: np.ndarray, first: int) -> float:
    """Return p for values[T − 1] ∝ T^p, fitted from T = `first` on."""
    lengths = np.geomspace(first, len(values), 50).astype(int)
    return float(np.polyfit(np.log(lengths), np.log(values[lengths - 1]), 1)[0])
