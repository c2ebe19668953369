"""Each feature sees `fit`'s batches, and leaves the next `fit` unchanged."""

import itertools

import keras
import numpy as np
import pytest

from keras_adamtype import (
    SGD,
    AssumptionProbe,
    ConvergenceMonitor,
    find_learning_rate,
    preflight,
)
from keras_adamtype.backend import model_state
from keras_adamtype.diagnosis.model import arrays, state
from suite.generated.forms import BATCH, FORMS
from tests import helpers as h
from tests.diagnosis.model import kinds
from tests.diagnosis.model.kinds import KINDS

pytestmark = [
    pytest.mark.each_backend,
    pytest.mark.keras_behaviour,
    pytest.mark.filterwarnings("error:.*gave other data"),
]
X, Y = h.regression_data(8 * BATCH)
QUICK = {"budget": 60, "verbose": 0}
# Each form and each kind once. `make test-all` crosses them.
PAIRS = [*zip(FORMS, itertools.cycle(KINDS))]


@pytest.mark.parametrize(
    ("form", "kind"),
    [h.case(*x, is_slow=x not in PAIRS) for x in itertools.product(FORMS, KINDS)],
)
def test_each_feature_leaves_the_next_fit_unchanged(form, kind, tmp_path):
    def train(is_touched):
        model, callbacks = kinds.compiled(kind, keras.optimizers.SGD(0.05)), []
        data = FORMS[form](X, Y)
        if is_touched:
            assert not [f for f in preflight(model, **data) if not f.is_hint]
            assert find_learning_rate(model, **data, **QUICK).trials
            callbacks = [ConvergenceMonitor(tmp_path, verbose=False, recover=True)]
            if kind != "own step":
                callbacks += [AssumptionProbe(X, Y, BATCH, tmp_path, probe_size=64)]
        model.fit(**data, epochs=2, verbose=0, callbacks=callbacks)
        if is_touched:
            assert "their scale" in callbacks[0].diagnosis.progress
            assert "The loss went from" in callbacks[0].diagnosis.progress
        return kinds.state_of(model), np.random.random()

    try:
        plain, draw = train(False)
    except (ValueError, TypeError, NotImplementedError, RuntimeError):
        # An older Keras trains no stateful LSTM on batches of unknown size.
        if (form, kind) in PAIRS and not h.IS_OLD_KERAS:
            raise
        pytest.skip("Keras cannot train this pair")
    touched = train(True)
    np.testing.assert_allclose(touched[0], plain, atol=1e-6)
    assert touched[1] == draw


class Recording(keras.Sequential):
    seen = []  # noqa: RUF012 - on the class, which copies share

    def train_step(self, *arguments):
        data = arguments[-1]
        dense = [keras.ops.convert_to_numpy(x) for x in data]
        self.seen.append(str([(str(x.dtype), x.tolist()) for x in dense]))
        return super().train_step(*arguments)


@pytest.mark.parametrize("form", FORMS)
def test_the_finder_trains_on_fits_batches(form):
    def batches_of(train):
        keras.utils.set_random_seed(0)
        model = Recording([keras.Input((3,)), keras.layers.Dense(2)])
        model.compile("sgd", "mse", run_eagerly=True)
        # JAX and PyTorch would begin a spare epoch to build the rest.
        model.train_on_batch(X[:BATCH], Y[:BATCH])
        model.seen.clear()
        train(model, FORMS[form](X, Y))
        return set(model.seen)

    in_fit = batches_of(lambda model, data: model.fit(**data, verbose=0))
    assert batches_of(lambda m, data: find_learning_rate(m, **data, **QUICK)) == in_fit


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("defence", ["guard", "recovery"])
def test_a_nan_batch_leaves_nothing_behind(kind, defence, tmp_path):
    model, x = kinds.compiled(kind, SGD(guard=defence == "guard")), X.copy()
    x[5 * BATCH] = np.nan
    monitor = ConvergenceMonitor(tmp_path, verbose=False, recover=True, terms=False)
    callbacks = [monitor] * (defence == "recovery")
    model.fit(x, Y, BATCH, verbose=0, shuffle=False, callbacks=callbacks)
    assert not np.isnan(kinds.state_of(model)).any()
    assert np.isfinite(h.numpy(model(X[:BATCH]))).all()
    assert h.numpy(model.optimizer.iterations) >= (7 if defence == "guard" else 3)
    assert not model.stop_training


@pytest.mark.parametrize("kind", ["LoRA", "LoRA on int8"])
def test_frozen_weights_are_no_part_of_the_state(kind):
    model = kinds.compiled(kind, "sgd")
    statistics = model.layers[2].moving_mean, model.layers[2].moving_variance
    assert [*map(id, model_state.variables_changed_by_forward_pass(model))] == [
        *map(id, statistics)
    ]
    frozen = {*map(id, model.non_trainable_weights)} - {*map(id, statistics)}
    assert frozen.isdisjoint(map(id, state.variables_changed_by_train_step(model, [])))


@pytest.mark.parametrize(
    "form", sorted({"h5py", "tf.Tensor", "coo_matrix", "data frame"} & {*FORMS})
)
def test_rows_come_in_the_order_asked_for(form):
    rows = np.array([40, 3, 3, 63, 0])
    given = arrays.sliceable(FORMS[form](X, Y)["x"])
    np.testing.assert_array_equal(arrays.rows_of(given, rows), X[rows])


@h.only_on("jax")
def test_the_features_are_harmless_in_nnx_mode():
    pytest.importorskip("flax")
    chosen = "(unchanged and arrays) or (nan_batch and normalized)"
    options = "-q", "-p", "no:cacheprovider", "-m", "not slow", "-k", chosen
    output = h.run_python("-m", "pytest", __file__, *options, KERAS_NNX_ENABLED="true")
    assert " passed" in output
