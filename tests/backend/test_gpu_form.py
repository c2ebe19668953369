"""The form that an update takes off the CPU, run on the CPU."""

import keras
import numpy as np
import pytest

from keras_adamtype import AMSGrad, ConvergenceMonitor
from keras_adamtype.backend import platform
from keras_adamtype.selftest import command
from tests import helpers as h
from tests.logs import Logs

pytestmark = pytest.mark.each_backend

# One is too large for XLA to bundle.
SHAPES = [(2, 3), (), (5,), (2, 3), (129, 128), (0,)]


@pytest.fixture
def _as_on_a_gpu():
    with platform.pretending("gpu"):
        yield


@h.every_rule
@pytest.mark.usefixtures("_as_on_a_gpu")
def test_the_gpu_form_matches_the_reference(rule):
    weights, options = h.variables(SHAPES), {"global_clipnorm": 50.0}
    optimizer = h.make(rule, jit_compile="auto", **options)
    reference = h.reference_for(rule, weights, **options)
    h.train(optimizer, weights, h.gradients(6, SHAPES), reference)
    h.assert_matches(optimizer, weights, reference)


@pytest.mark.parametrize(
    "check",
    [
        command.guard_against_reference,
        command.auto_against_reference,
        command.small_state_against_reference,
    ],
)
@pytest.mark.usefixtures("_as_on_a_gpu")
def test_the_self_test_checks_of_options_pass_in_the_gpu_form(check):
    is_right, detail = check()
    assert is_right, detail


@pytest.mark.parametrize(
    "make",
    [
        lambda: h.make("AMSGrad", clipnorm=0.1, weight_decay=0.1, epsilon=0),
        lambda: keras.optimizers.Adam(0.05),
        lambda: h.make("Adam", use_ema=True, gradient_accumulation_steps=2),
        lambda: h.make("NosAdam", guard=True, nesterov=True, clipvalue=0.1),
        lambda: h.make("HeavyBall", beta_1=lambda: keras.ops.array(0.5)),
    ],
)
@pytest.mark.matrix
def test_a_monitored_fit_equals_one_in_the_cpu_form(make, tmp_path):
    def run(name):
        with platform.pretending(name):
            model = h.small_model(make())
            h.fit(model, monitor := ConvergenceMonitor(tmp_path / name, verbose=False))
        sampled = Logs(tmp_path / name).last("2 Update over weight/net/out/kernel")
        return [*h.flat(model.weights), *monitor.history[-1].values(), sampled]

    np.testing.assert_allclose(run("gpu"), run("cpu"), rtol=2e-4, atol=1e-6)


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_norm_whose_square_overflows_needs_no_branch():
    weights = h.variables()
    huge = [np.full(shape, 1e25) for shape in h.SHAPES]
    before = h.flat(weights)
    h.train(h.make("SGD", False, global_clipnorm=1.0), weights, [huge])
    assert np.linalg.norm(h.flat(weights) - before) == pytest.approx(0.05, rel=1e-4)


@h.only_on("torch")
def test_pytorch_updates_all_variables_together():
    from benchmarks.gpu import dispatch

    peer = dispatch.dispatched(keras.optimizers.Adam(amsgrad=True))
    plain, monitored = (dispatch.dispatched(AMSGrad(), x) for x in (False, True))
    assert len(plain) <= dispatch.MOST * len(peer)
    assert len(monitored) <= dispatch.MOST_MONITORED * len(peer)
    assert not dispatch.waits(plain + monitored)


@h.only_on("tensorflow")
@pytest.mark.usefixtures("_as_on_a_gpu")
def test_without_xla_no_arithmetic_is_on_int32(tmp_path):
    """A GPU would leave it to the host, in every step."""
    model, graphs = h.small_model(AMSGrad(jit_compile=False)), []

    def note(*_):
        step = h.tf.function(model.train_step).get_concrete_function(
            h.regression_data()
        )
        graphs.append(step.graph.as_graph_def())

    noting = keras.callbacks.LambdaCallback(on_epoch_end=note)
    h.fit(model, ConvergenceMonitor(tmp_path, verbose=False), noting)
    (ours,) = (x for x in graphs[0].library.function if "adamtype" in x.signature.name)
    types = {node.op for node in ours.node_def if node.attr["T"].type == h.tf.int32}
    assert len(ours.node_def) > 200
    assert not types
