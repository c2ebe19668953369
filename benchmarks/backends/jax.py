import importlib.util

import jax
import jax.numpy as jnp
import keras

from benchmarks.shapes import arrays
from keras_adamtype.backend.active import ops

_latest = [None]


def wait():
    jax.block_until_ready(_latest[0])


def wait_for(model):
    jax.block_until_ready(keras.tree.flatten(getattr(model, "_jax_state", None)))


def _tensors(shapes, seed):
    return [jnp.array(x) for x in arrays(shapes, seed)]


def _loop(function, carry, shapes):
    """Return a step of carry = function(carry, gradients), in place, as `fit` runs."""
    function, gradients = jax.jit(function, donate_argnums=0), _tensors(shapes, 1)

    def step():
        nonlocal carry
        _latest[0] = carry = function(carry, gradients)

    return step


def update(optimizer, shapes):
    weights = [keras.Variable(x) for x in _tensors(shapes, 0)]
    apply = ops.updater(optimizer, weights, _tensors(shapes, 1))

    def step():
        _latest[0] = apply()

    return step


def optax_amsgrad(shapes, mu_dtype=None):
    import optax

    rule = optax.amsgrad(
        1e-3, mu_dtype=mu_dtype, bias_correction_mu=False, bias_correction_nu=False
    )

    def apply(carry, gradients):
        updates, state = rule.update(gradients, carry[1])
        return optax.apply_updates(carry[0], updates), state

    weights = _tensors(shapes, 0)
    return _loop(apply, (weights, rule.init(weights)), shapes)


PEERS = (
    {
        "Optax": optax_amsgrad,
        "Optax, mu_dtype": lambda shapes: optax_amsgrad(shapes, jnp.bfloat16),
    }
    if importlib.util.find_spec("optax")
    else {}
)


def stream(shapes):
    return _loop(lambda x, y: jax.tree.map(jnp.add, x, y), _tensors(shapes, 0), shapes)


def gpu_peak():
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
