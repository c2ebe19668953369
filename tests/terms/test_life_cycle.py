"""The monitor when a run is interrupted, rolled back, copied or oddly put together."""

import copy
import gc
import pickle
import warnings
import weakref

import keras
import numpy as np
import pytest

from keras_adamtype import SGD, AMSGrad, AssumptionProbe, ConvergenceMonitor
from tests import helpers as h
from tests.logs import Logs

pytestmark = [
    pytest.mark.keras_behaviour,
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
needs_multi_optimizer = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="Keras has none yet"
)


class RaiseOnNaN(keras.callbacks.Callback):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def on_train_batch_end(self, batch, logs=None):
        if np.isnan(logs["loss"]):
            raise self.error


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_what_was_found_survives_an_exception(error, tmp_path):
    model, monitor = h.small_model(AMSGrad()), ConvergenceMonitor(tmp_path)
    x, y = h.regression_data()
    x[9] = np.nan
    with pytest.raises(error), pytest.warns(RuntimeWarning, match="NaN"):
        model.fit(
            x, y, 4, verbose=0, shuffle=False, callbacks=[RaiseOnNaN(error), monitor]
        )
    assert "at step 3" in Logs(tmp_path).last("non_finite_gradient").decode()
    assert monitor.diagnosis.status == "diverged"
    h.fit(model)
    assert model.optimizer.terms()["steps"] == 3


@h.only_on("jax")
@pytest.mark.parametrize("donate", [(), (0, 2)])
@pytest.mark.parametrize("same_monitor", [False, True])
def test_a_stateless_loop_goes_on_in_a_second_block(same_monitor, donate, tmp_path):
    import jax

    weights, optimizer = h.variables(), h.make("AMSGrad")
    reference, steps = h.reference_for("AMSGrad", weights), h.gradients(12)
    optimizer.build(weights)
    state, values = ([v.value for v in vs] for vs in (optimizer.variables, weights))
    apply = jax.jit(optimizer.stateless_apply, donate_argnums=donate)
    monitor, energies = None, [0]
    for part in (steps[:6], steps[6:]):
        if not (same_monitor and monitor):
            monitor = ConvergenceMonitor(tmp_path, 2, optimizer=optimizer)
        with monitor:
            for step in part:
                values, state = apply(state, step, values)
                monitor.step(state, values)
                reference.step(h.flat(step))
                energies.append(reference.terms["step_energy"])
    logs = Logs(tmp_path)
    assert logs.steps() == [2, 4, 6, 8, 10, 12]
    expected = np.diff(energies[::2]) / 2
    np.testing.assert_allclose(logs.values("per_step/step_energy"), expected, rtol=1e-4)


@needs_multi_optimizer
def test_multi_optimizer_with_a_callable(tmp_path):
    kernels, biases = AMSGrad(), SGD()
    both = keras.optimizers.MultiOptimizer(
        lambda v: kernels if "kernel" in v.path else biases
    )
    h.fit(h.small_model(both), ConvergenceMonitor(tmp_path, 4))
    assert (
        Logs(tmp_path / "0_AMSGrad").steps()
        == Logs(tmp_path / "1_SGD").steps()
        == [4, 8]
    )
    assert "build" not in vars(both)


@needs_multi_optimizer
def test_an_optimizer_without_variables_is_left_out(tmp_path):
    choice = keras.optimizers.OptimizerMap(AMSGrad(), {"no_such_layer": SGD()})
    monitor = ConvergenceMonitor(tmp_path, 8)
    h.fit(h.small_model(keras.optimizers.MultiOptimizer(choice)), monitor, epochs=8)
    assert monitor.diagnosis.status != "too_early"
    assert [folder.name for folder in tmp_path.iterdir()] == ["1_AMSGrad"]


class RollBack(keras.callbacks.Callback):
    """Saves after the first epoch, and loads that with a new rate at one hook."""

    def __init__(self, path, at_the_end):
        super().__init__()
        self.path, self.at_the_end = path, at_the_end

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.model.save_weights(self.path)
        elif epoch == 1 and not self.at_the_end:
            self.model.load_weights(self.path)
            self.model.optimizer.learning_rate = 0.01

    def on_train_end(self, logs=None):
        if self.at_the_end:
            self.model.load_weights(self.path)


@pytest.mark.parametrize("make", [AMSGrad, keras.optimizers.Adam])
@pytest.mark.matrix
def test_going_back_within_a_fit_starts_a_branch(make, tmp_path):
    model, monitor = h.small_model(make(0.1)), ConvergenceMonitor(tmp_path, "epoch")
    h.fit(model, monitor, RollBack(tmp_path / "m.weights.h5", False), epochs=3)
    trunk, branch = Logs(tmp_path), Logs(tmp_path / "run_2")
    assert (trunk.steps(), branch.steps()) == ([8, 16], [16])
    shared, total = (
        trunk.values("sum/step_energy")[0].item(),
        branch.last("sum/step_energy"),
    )
    assert [t["step_energy"] for t in monitor.history] == pytest.approx([shared, total])
    assert branch.last("per_step/step_energy") == pytest.approx(
        (total - shared) / 8, 1e-3
    )


def test_loading_the_best_checkpoint_at_the_end_hides_nothing(tmp_path):
    model, monitor = h.small_model(AMSGrad(0.1)), ConvergenceMonitor(tmp_path, "epoch")
    h.fit(model, monitor, RollBack(tmp_path / "m.weights.h5", True), epochs=3)
    assert Logs(tmp_path).steps() == [8, 16, 24]
    assert not (tmp_path / "run_2").exists()


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.matrix
def test_callbacks_can_be_copied_before_and_after_a_fit(clone, tmp_path):
    model = h.small_model(AMSGrad())
    monitor = clone(ConvergenceMonitor(tmp_path, 4))
    probe = clone(AssumptionProbe(*h.regression_data(), 4, tmp_path, 4))
    h.fit(model, monitor, probe)
    monitor_copy, probe_copy = clone(monitor), clone(probe)
    assert monitor_copy.diagnosis == monitor.diagnosis
    assert probe_copy.measurements == probe.measurements
    h.fit(model, monitor_copy, probe_copy)
    assert Logs(tmp_path).steps() == [4, 8, 12, 16]
    assert [m.step for m in probe_copy.measurements] == [1, 4, 8, 9, 12, 16]


@pytest.mark.skipif(h.BACKEND != "tensorflow", reason="only there is a trace kept")
@pytest.mark.filterwarnings("ignore:A layer's `trainable` state has changed")
@pytest.mark.parametrize("make", [SGD, keras.optimizers.Adam])
@pytest.mark.parametrize("was_trainable", [False, True])
@pytest.mark.fault("StepLeftAlone")
@pytest.mark.matrix
@pytest.mark.each_backend
def test_a_change_without_compile_trains_what_keras_would(
    make, was_trainable, tmp_path
):
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        body = keras.Sequential(
            [keras.layers.Dense(4), keras.layers.BatchNormalization()]
        )
        model = keras.Sequential([keras.Input((3,)), body, keras.layers.Dense(2)])
        body.trainable = was_trainable
        model.compile(make(), "mse")
        h.fit(model)
        body.trainable = not was_trainable
        with warnings.catch_warnings(record=True, action="always") as caught:
            h.fit(model, *callbacks)
        said = [w for w in caught if "Call `compile` again" in str(w.message)]
        assert len(said) == len(callbacks)
        assert body.trainable != was_trainable
        return h.flat(model.weights)

    np.testing.assert_allclose(train(ConvergenceMonitor(tmp_path)), train(), atol=1e-6)


class Counting:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *arguments):
        self.calls += 1
        return self.function(*arguments)


@pytest.mark.parametrize("make", [lambda: AMSGrad(guard=True), keras.optimizers.Adam])
@pytest.mark.fault("StepLeftAlone")
@pytest.mark.matrix
@pytest.mark.each_backend
def test_a_users_wrapper_of_the_train_function_is_called(make, tmp_path):
    model, monitor = h.small_model(make()), ConvergenceMonitor(tmp_path)
    h.fit(model)
    counting = Counting(model.train_function)
    model.train_function = wrapper = lambda *arguments: counting(*arguments)
    with pytest.warns(RuntimeWarning, match="has been replaced, so it runs as it is"):
        h.fit(model, monitor)
    # A step that has not been traced yet can still be seen.
    is_seen = h.BACKEND == "torch" or getattr(model.optimizer, "guard", False)
    assert monitor.diagnosis.examined == 8 * is_seen
    with warnings.catch_warnings(action="ignore"):
        h.fit(model)
    assert (counting.calls, model.train_function) == (16, wrapper)
    plain = h.small_model(make())
    h.fit(plain, epochs=3)
    np.testing.assert_allclose(h.flat(model.weights), h.flat(plain.weights), atol=1e-6)


class CountsTraces(keras.layers.Layer):
    traces = 0

    def call(self, x, training=False):
        CountsTraces.traces += bool(training)
        return x


@pytest.mark.parametrize("make", [lambda: AMSGrad(guard=True), keras.optimizers.Adam])
@pytest.mark.matrix
def test_further_fits_compile_nothing_and_keep_no_model_alive(make, tmp_path):
    model = keras.Sequential([keras.Input((3,)), CountsTraces(), keras.layers.Dense(2)])
    model.compile(make(), "mse")
    h.fit(model, ConvergenceMonitor(tmp_path))
    h.fit(model, ConvergenceMonitor(tmp_path))
    traces = CountsTraces.traces
    h.fit(model, ConvergenceMonitor(tmp_path))
    assert CountsTraces.traces == traces or h.BACKEND == "torch"
    assert not model.train_function.__module__.startswith("keras_adamtype")
    references = weakref.ref(model), weakref.ref(model.optimizer)
    del model
    for _ in range(4):
        gc.collect()
    assert [each() for each in references] == [None, None]
