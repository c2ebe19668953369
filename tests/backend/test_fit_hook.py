"""The wrapper on `Model.fit`, beside other code that wraps or overrides `fit`."""

import pickle

import keras
import numpy as np
import pytest

from keras_adamtype import AMSGrad
from tests import helpers as h

pytestmark = [pytest.mark.each_backend, pytest.mark.keras_behaviour]

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
Y = X.sum(1, keepdims=True)

WRAPPED_BEFORE_IMPORT = """
import pickle
import keras

original, calls = keras.Model.fit, []

def timed(self, *args, label=None, **kwargs):
    calls.append((len(args), label))
    return original(self, *args, **kwargs)

keras.Model.fit = timed
from tests.backend.test_fit_hook import weights_after_auto_fit

print(weights_after_auto_fit(label="first"))
assert calls == [(4, "first")]
assert pickle.loads(pickle.dumps(keras.Model.fit)) is keras.Model.fit
"""


def linear_model(optimizer):
    layer = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.1))
    model = keras.Sequential([keras.Input((4,)), layer])
    model.compile(optimizer, "mse")
    return model


def weights_after_auto_fit(**arguments):
    model = linear_model(AMSGrad("auto"))
    model.fit(X, Y, 8, 3, shuffle=False, verbose=0, **arguments)
    return model.get_weights()[0].ravel().tolist()


@h.once
def test_auto_gets_its_plan_through_a_wrapper_installed_before_the_import():
    output = h.run_python("-c", WRAPPED_BEFORE_IMPORT)
    assert str(weights_after_auto_fit()) in output


def test_fit_can_be_pickled():
    assert pickle.loads(pickle.dumps(keras.Model.fit)) is keras.Model.fit


def test_the_fit_of_a_mixin_that_follows_model_is_called():
    trainer = keras.Model.__bases__[0]

    class TwoEpochs(trainer):
        def fit(self, *args, **kwargs):
            return super().fit(*args, **kwargs, epochs=2)

    class Mixed(keras.Model, TwoEpochs):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    model = Mixed()
    model.compile("sgd", "mse")
    assert model.fit(X, Y, verbose=0).epoch == [0, 1]


@pytest.mark.parametrize(
    "attributes",
    [{"optimizers": None}, {"optimizers": 3}, {"inner_optimizer": None}],
    ids=str,
)
def test_an_optimizer_trains_whatever_it_holds_under_a_wrappers_names(attributes):
    optimizer = type("Custom", (keras.optimizers.SGD,), attributes)()
    linear_model(optimizer).fit(X, Y, verbose=0)
    assert int(optimizer.iterations.numpy()) == 2


def test_keras_still_refuses_a_wrong_call():
    model = linear_model(AMSGrad())
    with pytest.raises(TypeError, match="multiple values for argument 'x'"):
        model.fit(X, Y, x=X)
    with pytest.raises(TypeError, match="epoch"):
        model.fit(X, Y, epoch=2)
