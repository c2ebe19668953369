"""Our steps against those of Keras, Optax and PyTorch."""

import keras
import numpy as np
import pytest

from keras_adamtype import ADOPT, AdaGrad, Adam, AMSGrad
from tests import helpers as h

pytestmark = pytest.mark.each_backend


def weights_after_training(optimizer):
    weights = h.variables()
    h.train(optimizer, weights, h.gradients(30))
    return h.flat(weights)


@pytest.mark.parametrize(("cls", "amsgrad"), [(Adam, False), (AMSGrad, True)])
def test_adam_with_bias_correction_equals_keras_adam(cls, amsgrad):
    options = {"learning_rate": 0.05, "beta_2": 0.9, "epsilon": 1e-3}
    expected = weights_after_training(keras.optimizers.Adam(amsgrad=amsgrad, **options))
    np.testing.assert_allclose(
        weights_after_training(cls(bias_correction=True, **options)),
        expected,
        atol=3e-6,
    )


OPTAX = {
    "amsgrad": (
        lambda: AMSGrad(0.05, beta_2=0.9, bias_correction=False),
        lambda optax: optax.amsgrad(
            0.05, b2=0.9, bias_correction_mu=False, bias_correction_nu=False
        ),
    ),
    "nadam": (
        lambda: Adam(0.05, 0.8, 0.9, 1e-12, True, nesterov=True),
        lambda optax: optax.nadam(0.05, 0.8, 0.9, 1e-12),
    ),
    "adopt": (lambda: ADOPT(0.05), lambda optax: optax.contrib.adopt(0.05)),
    "adopt_nesterov": (
        lambda: ADOPT(0.05, 0.8, 0.3, nesterov=True),
        lambda optax: optax.contrib.adopt(0.05, 0.8, 0.3, nesterov=True),
    ),
}


@pytest.mark.parametrize("name", OPTAX)
def test_agrees_with_optax(name):
    make, make_peer = OPTAX[name]
    peer = make_peer(pytest.importorskip("optax"))
    x = h.flat(h.variables()).astype("float32")
    state = peer.init(x)
    for step in h.gradients(30):
        update, state = peer.update(h.flat(step).astype("float32"), state)
        x = x + np.asarray(update)
    # Optax rounds ADOPT's β2 of 0.9999 to float32, which moves 1 − β2 by 2e-4 of it.
    atol = 1e-5 if name == "adopt" else 3e-6
    np.testing.assert_allclose(weights_after_training(make()), x, atol=atol, rtol=0)


@pytest.mark.parametrize("nesterov", [False, True])
def test_epsilon_is_optaxs_over_the_root_of_the_bias_correction(nesterov):
    optax, epsilon = pytest.importorskip("optax"), 0.1
    x = h.flat(h.variables()).astype("float32")
    state = optax.adam(0.05).init(x)
    for t, step in enumerate(h.gradients(30), 1):
        theirs = epsilon / (1 - 0.9**t) ** 0.5
        peer = optax.adam(0.05, 0.8, 0.9, theirs, nesterov=nesterov)
        update, state = peer.update(h.flat(step).astype("float32"), state)
        x = x + np.asarray(update)
    found = weights_after_training(Adam(0.05, 0.8, 0.9, epsilon, nesterov=nesterov))
    np.testing.assert_allclose(found, x, atol=3e-6, rtol=0)


@h.only_on("torch")
def test_adagrad_is_torch_adagrad():
    import torch

    x = torch.tensor(h.flat(h.variables()), requires_grad=True)
    peer = torch.optim.Adagrad([x], lr=0.05, eps=1e-12)
    for step in h.gradients(30):
        x.grad = torch.tensor(h.flat(step))
        peer.step()
    np.testing.assert_allclose(
        weights_after_training(AdaGrad(0.05, 1e-12)), x.detach(), atol=3e-6
    )
