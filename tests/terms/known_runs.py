"""Runs whose behaviour follows from theory, made by the real optimizers in float32."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import toy

import keras_adamtype

schedules = keras.optimizers.schedules
LENGTHS = (1000, 4000, 16000)
POINTS = 320


def curvatures(x):
    return jnp.linspace(1, 2, x.size)


def noise(x, key):
    return jax.random.normal(key, x.shape)


PROBLEMS = {
    "quadratic": lambda x, t, key: curvatures(x) * (x - 0.3),
    "steep": lambda x, t, key: 200 * x,
    "quartic": lambda x, t, key: x**3,
    "noisy": lambda x, t, key: curvatures(x) * x + noise(x, key),
    "noisy_nonconvex": lambda x, t, key: 2 * x / (1 + x * x) + 0.3 * noise(x, key),
    "noisy_large": lambda x, t, key: 1e4 * (x + noise(x, key)),
    "heavy_tails": lambda x, t, key: x + jax.random.laplace(key, x.shape),
    "absolute": lambda x, t, key: jnp.sign(x - 0.01234),
    "interpolating": lambda x, t, key: x * (1 + 0.5 * noise(x, key)),
    "eleven": lambda x, t, key: jnp.where(t % 11 == 0, 11, -1) * x.clip(-1, 1),
    "misleading": lambda x, t, key: (
        jnp.where(jax.random.bernoulli(key, 0.36), 11 / 3, -0.5) * x
    ),
    "spike": lambda x, t, key: x + noise(x, key) + 1e7 * (t == 20),
}

DECAY = {"sqrt_decay": True}
PLAIN = {"beta_1": 0, "beta_2": 0.9}
CASES = {
    # The step is above 2/curvature, or the oracle leads a normalized step away.
    "diverged": [
        ("SGD", 0.1, {}, "steep"),
        ("SGD", 0.01003, {}, "steep"),
        ("HeavyBall", 0.5, {"beta_1": 0.5}, "steep"),
        ("NormalizedSGD", 0.1, {"gamma": 0}, "misleading"),
    ],
    # The stepsizes have a finite sum, or v̂ never forgets a spike.
    "stalled": [
        ("SGD", schedules.ExponentialDecay(0.01, 1, 0.98), {}, "quadratic"),
        ("SGD", lambda t: 0.1 / (t + 1) ** 2, {}, "noisy"),
        ("Adam", schedules.ExponentialDecay(0.01, 100, 0.5), {}, "noisy"),
        ("AdaGrad", schedules.InverseTimeDecay(0.1, 1, 1), {}, "noisy_nonconvex"),
        ("AMSGrad", 0.01, {}, "spike"),
    ],
    # v is a moving average of gradients that keep varying.
    "oscillating": [
        ("Adam", 0.1, {"beta_1": 0, "beta_2": 0.1}, "eleven"),
        ("Adam", 0.01, {}, "noisy"),
        ("Adam", 0.1, DECAY, "noisy_nonconvex"),
        ("Adam", 0.01, {"beta_2": 0.9, "bias_correction": True}, "noisy_large"),
        ("RMSProp", 0.02, {"beta_2": 0.5}, "heavy_tails"),
        ("NormalizedSGD", 0.1, {}, "noisy"),
    ],
    # The stepsize settles at a constant, at a noise floor or in a cycle.
    "needs_decay": [
        ("SGD", 0.1, {}, "noisy"),
        ("SGD", 0.05, {}, "noisy_nonconvex"),
        ("SGD", 0.03, {}, "absolute"),
        ("SGD", 0.01, {}, "steep"),
        ("HeavyBall", 0.1, {}, "heavy_tails"),
        ("AMSGrad", 0.05, {}, "noisy"),
        ("AMSGrad", 0.05, {"beta_2": 0.9}, "noisy_large"),
        ("Padam", 0.05, {}, "noisy_nonconvex"),
        ("Adam", 0.1, PLAIN, "steep"),
        ("NormalizedSGD", 0.03, {"gamma": 0}, "absolute"),
    ],
    # The corollaries apply, or the noise vanishes at the minimum.
    "converging": [
        ("SGD", 0.1, {}, "quadratic"),
        ("SGD", 1e-5, {}, "quadratic"),
        ("SGD", 0.1, {}, "quartic"),
        ("SGD", 0.3, DECAY, "noisy"),
        ("SGD", schedules.InverseTimeDecay(0.5, 1, 1), {}, "noisy"),
        ("SGD", 0.05, {}, "interpolating"),
        ("HeavyBall", 0.1, {}, "quadratic"),
        ("AMSGrad", 0.1, PLAIN, "steep"),
        ("AMSGrad", 0.1, {"beta_1": 0, "beta_2": 0.1}, "eleven"),
        ("AMSGrad", 0.3, DECAY, "noisy"),
        ("AMSGrad", 0.3, DECAY, "heavy_tails"),
        ("Adam", 0.1, {**PLAIN, **DECAY}, "steep"),
        ("AdaGrad", 0.5, {}, "noisy_large"),
        ("AdaGrad", 0.3, {}, "absolute"),
        ("AdaFom", 0.3, {}, "noisy_nonconvex"),
        ("NosAdam", 0.3, {}, "noisy"),
        ("AdaGradNorm", 1.0, {"b0": 1}, "noisy"),
        ("AdaGradNorm", 0.5, {"b0": 0.1}, "misleading"),
    ],
}


class Formula(schedules.LearningRateSchedule):
    def __init__(self, function):
        self.function = function

    def __call__(self, step):
        return self.function(keras.ops.cast(step, "float32"))


def known_runs(seeds=2):
    """Yield (the right status, a description, the history)."""
    cases = [(status, *case) for status in CASES for case in CASES[status]]
    for number, (status, rule, rate, options, problem) in enumerate(cases):
        if callable(rate) and not isinstance(rate, schedules.LearningRateSchedule):
            rate = Formula(rate)
        dimension = (1, 10, 100)[number % 3]
        if rule in ("Adam", "AMSGrad"):
            options = {"bias_correction": False} | options
        optimizer = getattr(keras_adamtype, rule)(rate, track_terms=True, **options)
        starts = np.random.default_rng(number).uniform(0.5, 1, (seeds, dimension))
        runs = toy.run(
            optimizer, PROBLEMS[problem], starts, LENGTHS[-1], seeds, POINTS, "float32"
        )
        for history in runs.histories:
            for length in LENGTHS:
                name = f"{rule} {options} on {problem}, {dimension}-d, {length} updates"
                yield status, name, [p for p in history if p["steps"] <= length]
