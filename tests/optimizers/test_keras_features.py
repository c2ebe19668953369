"""The features that every Keras optimizer has, on ours."""

import keras
import numpy as np
import pytest

from keras_adamtype import SGD, AMSGrad, ConvergenceMonitor
from tests import helpers as h
from tests.logs import Logs

pytestmark = [pytest.mark.each_backend, pytest.mark.keras_behaviour]


@h.every_rule
def test_accumulation_is_one_update_on_the_mean(rule):
    weights, steps = h.variables(), h.gradients(10)
    options = {"sqrt_decay": True, "global_clipnorm": 1.0, "weight_decay": 0.1}
    optimizer = h.make(rule, gradient_accumulation_steps=3, **options)
    reference = h.reference_for(rule, weights, **options)
    h.train(optimizer, weights, steps)
    for mean in np.reshape([h.flat(step) for step in steps[:9]], (3, 3, -1)).mean(1):
        reference.step(mean)
    h.assert_matches(optimizer, weights, reference)


@h.every_rule
def test_clipnorm_is_per_variable(rule):
    weights, optimizer = h.variables(), h.make(rule, clipnorm=0.7)
    reference = h.reference_for(rule, weights)
    for step in h.gradients(6):
        h.train(optimizer, weights, [step])
        reference.step(h.flat([g / max(1, np.linalg.norm(g) / 0.7) for g in step]))
    h.assert_matches(optimizer, weights, reference)


def test_excluded_variables_get_no_weight_decay():
    weights = h.variables()
    before = [h.numpy(v) for v in weights]
    optimizer = AMSGrad(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([weights[0]], [weights[2].name + "$"])
    h.train(optimizer, weights, [[np.zeros(shape) for shape in h.SHAPES]])
    expected = h.flat([before[0], before[1] * 0.95, before[2]])
    np.testing.assert_allclose(h.flat(weights), expected, rtol=1e-6)


@pytest.mark.parametrize("rule", ["AMSGrad", "ClippedSGD"])
@pytest.mark.parametrize("period", [None, 3])
def test_moving_average_of_the_weights(rule, period):
    weights, average = h.variables(), None
    optimizer = h.make(
        rule, use_ema=True, ema_momentum=0.75, ema_overwrite_frequency=period
    )
    reference = h.reference_for(rule, weights)
    for t, step in enumerate(h.gradients(7), 1):
        h.train(optimizer, weights, [step], reference)
        average = reference.x if t == 1 else 0.75 * average + 0.25 * reference.x
        if period and t % period == 0:
            reference.x = average
    h.assert_matches(optimizer, weights, reference)
    optimizer.finalize_variable_values(weights)
    np.testing.assert_allclose(h.flat(weights), average, atol=1e-6)


def test_swap_ema_weights_callback_matches_keras():
    def validation_losses(cls):
        model = h.small_model(cls(0.05, use_ema=True, ema_momentum=0.9))
        swap = keras.callbacks.SwapEMAWeights()
        history = h.fit(model, swap, epochs=2, validation_data=h.regression_data())
        return [*history.history["val_loss"], *h.flat(model.weights)]

    expected = validation_losses(keras.optimizers.SGD)
    assert validation_losses(SGD) == pytest.approx(expected, abs=1e-5)


@h.every_rule
def test_constraint_follows_each_update(rule):
    weights, optimizer = h.variables(), h.make(rule)
    weights[0].constraint = keras.constraints.NonNeg()
    reference = h.reference_for(rule, weights)
    for step in h.gradients(5):
        h.train(optimizer, weights, [step], reference)
        reference.x[:12] = reference.x[:12].clip(min=0)
    h.assert_matches(optimizer, weights, reference)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@h.every_rule
def test_none_and_overwriting_gradients_stay_out_of_norms_and_terms(rule):
    weights, (idle, overwritten) = h.variables(), h.variables([(2,), (2,)])
    overwritten.overwrite_with_gradient = True
    idle_before = h.numpy(idle)
    options = {"weight_decay": 0.1, "global_clipnorm": 2.0}
    optimizer = h.make(rule, **options)
    reference = h.reference_for(rule, weights, **options)
    for step in h.gradients(4):
        gradients = h.tensors([None, [70.0, 80.0], *step])
        optimizer.apply(gradients, [idle, overwritten, *weights])
        reference.step(h.flat(step))
    h.assert_matches(optimizer, weights, reference)
    np.testing.assert_array_equal(h.numpy(idle), idle_before)
    assert h.numpy(overwritten).tolist() == [70, 80]


def test_frozen_layer_is_neither_moved_nor_logged(tmp_path):
    model = h.small_model(AMSGrad(weight_decay=0.1))
    frozen = model.layers[0]
    frozen.trainable = False
    before = h.flat(frozen.weights)
    h.fit(model, ConvergenceMonitor(tmp_path))
    np.testing.assert_array_equal(h.flat(frozen.weights), before)
    layers = {t.split("/")[-2] for t in Logs(tmp_path).tags if t.startswith("layer_")}
    assert layers == {"out"}


@h.every_rule
def test_stateless_apply_trains_and_is_logged(rule, tmp_path):
    weights, optimizer = h.variables(), h.make(rule, track_terms=False)
    reference, start = h.reference_for(rule, weights), h.flat(weights)
    if h.BACKEND == "tensorflow":
        pytest.skip("Keras has no stateless_apply on TensorFlow")
    optimizer.build(weights)
    apply = optimizer.stateless_apply
    if h.BACKEND == "jax":
        apply = pytest.importorskip("jax").jit(apply)
    values, state = [v.value for v in weights], [v.value for v in optimizer.variables]
    with ConvergenceMonitor(tmp_path, 2, optimizer=optimizer) as monitor:
        for step in h.gradients(5):
            values, state = apply(state, h.tensors(step), values)
            monitor.step(state, values)
            reference.step(h.flat(step))
    np.testing.assert_allclose(h.flat(values), reference.x, atol=2e-6)
    assert optimizer.terms(state) == pytest.approx(reference.terms, rel=1e-4)
    np.testing.assert_array_equal(h.flat(weights), start)
    logs = Logs(tmp_path)
    assert logs.steps() == [2, 4, 5]
    assert logs.last("effective_stepsize/max") == pytest.approx(reference.e.max(), 1e-4)


@pytest.mark.parametrize("options", [{"run_eagerly": True}, {"jit_compile": True}])
def test_training_works_however_the_model_is_compiled(options, tmp_path):
    plain = h.small_model(h.make("AMSGrad"))
    model = h.small_model(h.make("AMSGrad", track_terms=False), **options)
    h.fit(plain)
    h.fit(model, ConvergenceMonitor(tmp_path))
    np.testing.assert_allclose(h.flat(model.weights), h.flat(plain.weights), atol=2e-6)
    assert model.optimizer.terms() == pytest.approx(plain.optimizer.terms(), rel=1e-4)


@pytest.mark.parametrize("rule", ["AMSGrad", "AdaGradNorm"])
def test_an_optimizer_with_jit_compile_true_takes_the_right_steps(rule):
    weights = h.variables()
    optimizer = h.make(rule, jit_compile=True, sqrt_decay=True)
    reference = h.reference_for(rule, weights, sqrt_decay=True)
    h.train(optimizer, weights, h.gradients(12), reference)
    h.assert_matches(optimizer, weights, reference)


@pytest.mark.parametrize("sqrt_decay", [False, True])
def test_reduce_on_plateau_shows_in_the_oscillation(sqrt_decay):
    model = h.small_model(SGD(0.1, sqrt_decay=sqrt_decay, track_terms=True))
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.25, 0, min_delta=1e9)
    h.fit(model, plateau, epochs=3)
    last = 0.025 / (np.sqrt(24) if sqrt_decay else 1)
    expected = (0.1 - last) * model.count_params()
    assert model.optimizer.terms()["oscillation"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs a newer Keras"
)
def test_multi_optimizer_logs_each_part(tmp_path):
    def run(adam, sgd, *callbacks):
        parts = keras.optimizers.OptimizerMap(adam, {".*out.*": sgd})
        model = h.small_model(keras.optimizers.MultiOptimizer(parts))
        h.fit(model, *callbacks)
        return h.flat(model.weights)

    amsgrad = AMSGrad(0.05, beta_2=0.999, epsilon=1e-7, bias_correction=True)
    ours = run(amsgrad, SGD(0.1), ConvergenceMonitor(tmp_path))
    theirs = run(keras.optimizers.Adam(0.05, amsgrad=True), keras.optimizers.SGD(0.1))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    (folder,) = tmp_path.glob("*_SGD")
    assert Logs(folder).last("sum/stepsize_min") == pytest.approx(0.8)
    assert Logs(*tmp_path.glob("*_AMSGrad")).steps() == [8]


class Game(keras.Model):
    """A GAN in miniature: one player minimizes the product, the other maximizes it."""

    def __init__(self):
        super().__init__()
        self.players = [self.add_weight((2,), "ones", name=name) for name in "gd"]
        self.built = True

    def compile(self, generator, critic):
        super().compile(optimizer=generator)
        self.critic = critic
        generator.build(self.players[:1])
        critic.build(self.players[1:])

    def call(self, x):
        return x

    def train_step(self, data):
        g, d = self.players
        self.optimizer.apply([d * 1.0], [g])
        self.critic.apply([-g], [d])
        return {"loss": keras.ops.sum(g * d)}


@pytest.mark.skipif(h.BACKEND == "jax", reason="a JAX train_step holds no variables")
def test_monitor_watches_the_named_optimizer_of_two(tmp_path):
    game, critic = Game(), h.make("RMSProp", track_terms=False)
    game.compile(h.make("Adam", track_terms=False), critic)
    g = h.reference_for("Adam", game.players[:1])
    d = h.reference_for("RMSProp", game.players[1:])
    h.fit(game, ConvergenceMonitor(tmp_path, optimizer=critic))
    for _ in range(8):
        g.step(d.x)
        d.step(-g.x)
    h.assert_matches(critic, game.players[1:], d)
    assert Logs(tmp_path).last("sum/oscillation") == pytest.approx(
        d.terms["oscillation"], rel=1e-4
    )
    assert game.optimizer.terms()["steps"] == 0


@h.every_rule
def test_a_repeated_embedding_id_gives_the_dense_result(rule):
    layer = keras.layers.Embedding(3, 1, "zeros")
    model = keras.Sequential([keras.Input((), dtype="int32"), layer])
    model.compile(h.make(rule), "mse")
    reference = h.reference_for(rule, model.weights)
    model.fit(np.ones(32, "int32"), np.ones((32, 1)), batch_size=16, verbose=0)
    for _ in range(2):
        reference.step([0, 2 * (reference.x[1] - 1), 0])
    h.assert_matches(model.optimizer, model.weights, reference)
