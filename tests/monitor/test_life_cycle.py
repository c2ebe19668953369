"""The monitor when a run is interrupted, rolled back, copied or oddly put together."""

import copy
import pickle

import keras
import numpy as np
import pytest

from keras_adamtype import SGD, AMSGrad, AssumptionProbe, ConvergenceMonitor
from tests import helpers as h
from tests.logs import Logs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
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


@pytest.mark.parametrize(("at_the_end", "steps"), [(False, [8, 16]), (True, [8])])
def test_the_final_point_is_the_final_state(at_the_end, steps, tmp_path):
    model, monitor = h.small_model(AMSGrad(0.1)), ConvergenceMonitor(tmp_path, "epoch")
    h.fit(model, monitor, RollBack(tmp_path / "m.weights.h5", at_the_end), epochs=3)
    logs, terms = Logs(tmp_path), model.optimizer.terms()
    assert logs.steps() == steps
    assert monitor.history[-1] == terms
    sums = [0, *logs.values("sum/step_energy")]
    assert sums[-1] == pytest.approx(terms["step_energy"])
    assert logs.last("per_step/step_energy") == pytest.approx(
        (sums[-1] - sums[-2]) / 8, 1e-4
    )


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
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


def test_a_change_without_compile_is_the_documented_exception(tmp_path):
    """The monitor traces the step anew, which is as if `compile` had been called."""

    def train(second_fit):
        model = h.small_model(SGD(0.1))
        h.fit(model)
        model.layers[0].trainable = False
        second_fit(model)
        return h.flat(model.weights)

    def recompiled(model):
        model.compile(SGD(0.1), "mse")
        h.fit(model)

    if h.BACKEND == "jax":
        pytest.skip("there Keras itself refuses a fit with fewer variables")
    monitored = train(lambda model: h.fit(model, ConvergenceMonitor(tmp_path)))
    np.testing.assert_allclose(monitored, train(recompiled), atol=1e-6)
