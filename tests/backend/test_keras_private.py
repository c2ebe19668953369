"""Says which private part of Keras has gone, before other tests fail obscurely."""

import inspect

import keras
import pytest

from tests import helpers as h

OPTIMIZER_HOOKS = [
    "_accumulated_gradients",
    "_backend_apply_gradients",
    "_exclude_from_weight_decay",
    "_exclude_from_weight_decay_pattern",
    "_get_variable_index",
    "_iterations",
    "_learning_rate",
    "_model_variables_moving_average",
    "_trainable_variables",
    "_use_weight_decay",
    *(["_distribution_strategy"] if h.BACKEND == "tensorflow" else []),
]
BUILTIN_STATE = {
    "Adam": ({"amsgrad": True}, ["_momentums", "_velocities", "_velocity_hats"]),
    "RMSprop": ({}, ["_velocities"]),
    "Adagrad": ({}, ["_accumulators"]),
    "SGD": ({"momentum": 0.9}, ["momentums"]),
}
GONE = f"gone from Keras {keras.__version__}: adapt backend/keras_private.py"


@pytest.mark.parametrize("name", BUILTIN_STATE)
def test_private_attributes_exist(name):
    options, state = BUILTIN_STATE[name]
    optimizer = getattr(keras.optimizers, name)(
        use_ema=True, gradient_accumulation_steps=2, **options
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.build(h.variables())
    missing = [x for x in OPTIMIZER_HOOKS + state if not hasattr(optimizer, x)]
    assert not missing, f"{missing} {GONE}"


def test_apply_calls_the_hook_that_we_override():
    source = inspect.getsource(keras.Optimizer.apply)
    assert "self._backend_apply_gradients(" in source, f"the call is {GONE}"
