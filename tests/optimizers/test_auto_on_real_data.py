"""Everyday programs on which "auto" must do no worse than Keras' default."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_adamtype import AMSGrad, ConvergenceMonitor
from suite.rates import auto, misleading
from tests import helpers as h
from tests.logs import Logs

pytestmark = h.only_on("jax")


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("wine", "validated"),
        *((x, "plain") for x in ("diabetes", "cancer", "wine", "digits")),
        ("mnist_raw", "plain"),
        ("mnist_rows", "validated"),
        ("ratings", "stopped"),
        ("checkerboard", "validated"),
    ],
)
@pytest.mark.matrix
def test_auto_is_no_worse_than_keras_default(name, use):
    ours, default = (
        auto.Runs(name, x).loss(use) for x in (AMSGrad("auto"), keras.optimizers.Adam())
    )
    assert ours < auto.BEHIND * default


@pytest.mark.parametrize("name", misleading.FAMILIES)
@pytest.mark.matrix
def test_auto_matches_the_default_on_misleading_losses_and_loaded_weights(name):
    optimizers = auto.automatic_optimizer(name), keras.optimizers.Adam()
    ours, default = (auto.Runs(name, x).loss("validated") for x in optimizers)
    assert ours < auto.BEHIND * default


def modes_found(make, steps=3000):
    """Train a GAN on a ring of eight Gaussians, in a custom loop."""
    import jax

    angles = np.arange(8) * np.pi / 4
    centres = 2 * np.stack([np.cos(angles), np.sin(angles)], 1)
    both = generator, critic = [
        keras.Sequential(
            [
                keras.Input((n,)),
                *(layers.Dense(64, "relu") for _ in "ab"),
                layers.Dense(k),
            ]
        )
        for n, k in ((8, 2), (2, 1))
    ]
    optimizers = make(), make()
    for optimizer, model in zip(optimizers, both, strict=True):
        optimizer.build(model.trainable_variables)

    def losses(weights, real, noise):
        fake = generator.stateless_call(weights[0], [], noise)[0]
        of_real, of_fake = (
            critic.stateless_call(weights[1], [], x)[0] for x in (real, fake)
        )
        told = ops.softplus(-of_real) + ops.softplus(of_fake)
        return ops.mean(ops.softplus(-of_fake)), ops.mean(told)

    def step(carry, batch):
        weights, states = map(list, carry)
        for k in 1, 0:
            gradients = jax.grad(lambda w, k=k: losses(w, *batch)[k])(weights)[k]
            weights[k], states[k] = optimizers[k].stateless_apply(
                states[k], gradients, weights[k]
            )
        return (weights, states), None

    random = np.random.default_rng(0)
    real = centres[random.integers(8, size=(steps, 128))]
    real += 0.05 * random.normal(size=real.shape)
    noise = random.normal(size=(steps, 128, 8))
    start = tuple(
        [[v.value for v in x.variables] for x in xs] for xs in (both, optimizers)
    )
    weights = jax.lax.scan(step, start, (real, noise))[0][0]
    fake = generator.stateless_call(weights[0], [], noise[:16].reshape(-1, 8))[0]
    is_near = np.linalg.norm(np.array(fake)[:, None] - centres, axis=2) < 0.3
    return int(np.sum(is_near.mean(0) > 0.01))


@pytest.mark.slow
def test_a_gan_finds_as_many_modes_with_auto():
    def found(make):
        seeds = map(keras.utils.set_random_seed, range(3))
        return [modes_found(make) for _ in seeds]

    ours = found(lambda: AMSGrad("auto", total_steps=3000))
    assert sum(ours) >= sum(found(keras.optimizers.Adam)), ours


def test_units_that_die_are_charted_and_hinted_at(tmp_path):
    keras.utils.set_random_seed(0)
    (x, y), *_ = auto.split("flower", 0)
    hidden = layers.Dense(64, "relu")
    model = keras.Sequential([keras.Input((2,)), hidden, layers.Dense(3)])
    hidden.bias.assign(np.where(np.arange(64) < 48, -30.0, 1.0))
    model.compile("adam", "mse")
    monitor = ConvergenceMonitor(tmp_path, verbose=False)
    model.fit(x, y, epochs=4, verbose=0, callbacks=[monitor])
    assert Logs(tmp_path).last("4 Share of dead units/sequential/dense") == 0.75
    assert any("have died" in each.message for each in monitor.diagnosis.hints)
