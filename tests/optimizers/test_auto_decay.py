"""The weight decay of "auto": when it acts, and which values it leaves alone."""

import random

import keras
import numpy as np
import pytest
from keras import layers

from keras_adamtype import AdamW, AMSGrad, ConvergenceMonitor
from keras_adamtype.backend import platform
from keras_adamtype.optimizers import auto_decay
from keras_adamtype.optimizers.auto_memory import Memory
from keras_adamtype.optimizers.auto_origin import Origin, origin_of_kernels
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from tests import helpers as h
from tests.logs import Logs

X, Y = h.regression_data()
# The better a model fits the training data, the worse it does on these.
OPPOSITE = X, -Y
FALLING = np.array([1.0, 0.8, 0.6, 0.5, 0.4, 0.3])
TURNING = np.array([1.0, 0.9, 0.85, 0.9, 1.0, 1.1])
WORDS = np.random.default_rng(0).integers(20, size=(len(X), 3))


def strengths(training, validation):
    """Return the strength of the decay after each epoch with these losses."""
    memory, found = Memory(), []
    for losses in zip(training, validation, strict=True):
        auto_decay.record_losses(memory, *losses)
        found.append(memory.decay_strength)
    return found


@h.once
@pytest.mark.parametrize(
    ("training", "validation"),
    [
        pytest.param(FALLING / 2000, FALLING, id="small sample weights"),
        pytest.param(FALLING, TURNING + 500, id="one odd validation target"),
        pytest.param(FALLING, FALLING + 3, id="a drift"),
        pytest.param(FALLING[::-1], FALLING[::-1], id="both losses rise"),
        pytest.param(FALLING, FALLING * np.nan, id="no finite validation"),
        pytest.param(FALLING * 0, FALLING * 0, id="losses of zero"),
    ],
)
def test_there_is_no_decay_without_an_upward_turn(training, validation):
    assert not any(strengths(training, validation))


@h.once
@pytest.mark.parametrize("shift", [0, -2])
def test_an_upward_turn_raises_the_decay_step_by_step(shift):
    found = strengths(FALLING + shift, TURNING + shift)
    assert found == pytest.approx([0, 0, 0, 0.3, 0.6, 0.9])


@h.once
def test_the_scale_of_either_loss_does_not_change_the_decay():
    training = 1 + FALLING / 10
    wanted = strengths(training, TURNING)
    assert strengths(training / 2000, TURNING * 7) == pytest.approx(wanted)


@h.once
def test_the_decay_backs_off_if_both_losses_get_worse():
    found = strengths([*FALLING, 0.4, 0.5, 0.6], [*TURNING, 1.2, 1.3, 1.4])
    assert found[-3:] == pytest.approx([0.45, 0.225, 0.1125])


def origin_of(model):
    return origin_of_kernels(model, model.trainable_variables)


def model_of_many_layers():
    words = keras.Input((6,), dtype="int32")
    x = layers.Embedding(50, 16, name="embedding")(words)
    x = layers.MultiHeadAttention(4, 8)(x, x)
    x = layers.SeparableConv1D(16, 3)(layers.LayerNormalization()(x))
    x = layers.Conv1D(16, 2, kernel_initializer="he_normal", name="normal")(x)
    x = layers.Bidirectional(layers.LSTM(8))(x)
    return keras.Model(words, layers.Dense(64, name="head")(x))


@pytest.mark.each_backend
@pytest.mark.keras_behaviour
def test_new_layers_are_fresh_and_looking_draws_no_random_numbers():
    keras.utils.set_random_seed(0)
    model = model_of_many_layers()
    state = random.getstate()
    assert origin_of(model) is Origin.FRESH
    assert random.getstate() == state


def with_the_same_size(values):
    return np.random.default_rng(0).normal(size=values.shape) * values.std()


@h.once
@pytest.mark.parametrize(
    ("layer", "position", "load"),
    [
        ("embedding", 0, lambda values: 10 * values),
        ("embedding", 0, lambda values: values / 2),
        ("head", 0, with_the_same_size),
        ("normal", 1, lambda values: np.linspace(-0.01, 0.01, len(values))),
    ],
)
def test_one_loaded_layer_is_found(layer, position, load):
    keras.utils.set_random_seed(0)
    model = model_of_many_layers()
    variable = model.get_layer(layer).weights[position]
    variable.assign(load(h.numpy(variable)))
    assert origin_of(model) is Origin.LOADED
    model.get_layer(layer).trainable = False
    assert origin_of(model) is Origin.FRESH


@h.once
def test_lora_and_vectors_from_a_constant_count_as_loaded():
    adapted = keras.Sequential([keras.Input((8,)), layers.Dense(8, use_bias=False)])
    adapted.layers[0].enable_lora(2)
    vectors = keras.initializers.Constant(np.linspace(-0.05, 0.05, 40).reshape(10, 4))
    constant = keras.Sequential([keras.Input((2,)), layers.Embedding(10, 4, vectors)])
    assert origin_of(adapted) is origin_of(constant) is Origin.LOADED


@h.once
def test_a_kernel_without_a_known_initializer_has_an_unknown_origin():
    model = keras.Sequential([keras.Input((8,)), layers.Dense(8)])
    own = keras.Variable(np.eye(8, dtype="float32"))
    assert origin_of_kernels(model, [own]) is Origin.UNKNOWN


@pytest.mark.each_backend
@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {}),
        ("gpu", {}),
        h.case("cpu", {"guard": True, "state_dtype": "bfloat16"}, is_slow=True),
    ],
)
def test_the_decay_shrinks_kernels_and_used_rows_alone(device, options):
    first = [np.random.default_rng(0).uniform(-1, 1, (4, 2)) for _ in range(3)]
    names = "embeddings", "kernel", "other_kernel", "bias"
    first.append(np.zeros(2))
    gradients = [np.ones_like(x) for x in first]
    gradients[0][2:] = 0
    ends = []
    for shrink in 0.0, 0.5:
        weights = [
            keras.Variable(x, dtype="float32", name=name)
            for x, name in zip(first, names, strict=True)
        ]
        optimizer = h.auto(total_steps=10, **options)
        with platform.pretending(device):
            h.train(optimizer, weights, [gradients])
            before = [h.numpy(x) for x in weights]
            auto_rate_of(optimizer).plan(shrink=shrink)
            h.train(optimizer, weights, [gradients])
        ends.append([h.numpy(x) for x in weights])
    # The second update has a fifth of the peak rate.
    wanted = [0.5 / 5 * x * (x.ndim > 1) for x in before]
    wanted[0][2:] = 0
    np.testing.assert_allclose(
        h.flat(ends[0]) - h.flat(ends[1]), h.flat(wanted), 0, 1e-6
    )
    np.testing.assert_array_equal(ends[1][0][2:], first[0][2:].astype("float32"))


@pytest.mark.each_backend
def test_an_update_that_the_guard_skips_does_not_decay_an_embedding():
    weights = [keras.Variable(np.full((4, 2), 0.1, "float32"), name="embeddings")]
    optimizer, gradient = h.auto(total_steps=10, guard=True), np.ones((4, 2))
    h.train(optimizer, weights, [[gradient]])
    before = h.numpy(weights[0])
    auto_rate_of(optimizer).plan(shrink=0.5)
    h.train(optimizer, weights, [[gradient * np.nan]])
    np.testing.assert_array_equal(h.numpy(weights[0]), before)


@h.once
def test_the_decay_starts_after_a_turn_in_fit_and_is_charted(tmp_path):
    model = h.small_model(AdamW("auto"))
    monitor = ConvergenceMonitor(tmp_path, 8, verbose=False)
    logs = h.fit(model, monitor, epochs=6, validation_data=OPPOSITE).history
    turn = np.argmin(logs["val_loss"]) + 1
    decays = Logs(tmp_path).values("weight_decay")
    assert not any(decays[: turn + 1])
    assert decays[-1] > 0


def word_model(optimizer, vectors=None):
    keras.utils.set_random_seed(0)
    embedding = layers.Embedding(40, 8)
    model = keras.Sequential(
        [keras.Input((3,)), embedding, layers.Flatten(), layers.Dense(2)]
    )
    if vectors is not None:
        embedding.set_weights([vectors])
    model.compile(optimizer, "mse")
    return model


def fit_words(model, epochs):
    options = {"validation_data": (WORDS, -Y), "shuffle": False, "verbose": 0}
    model.fit(WORDS, Y, 4, epochs, **options)
    return auto_rate_of(model.optimizer)


@pytest.mark.each_backend
def test_unused_rows_of_a_new_embedding_stay_as_they_are_in_fit():
    model = word_model(AMSGrad("auto"))
    unused = model.get_weights()[0][20:]
    assert fit_words(model, 8).weight_decay > 0
    np.testing.assert_array_equal(model.get_weights()[0][20:], unused)


@h.once
def test_loaded_vectors_get_no_decay_and_no_bold_rate():
    vectors = np.random.default_rng(0).normal(size=(40, 8))
    model = word_model(AdamW("auto"), vectors)
    assert fit_words(model, 5).weight_decay == 0
    # 40 steps of at most the safe rate.
    assert 0 < np.abs(model.get_weights()[0] - vectors).max() < 40 * 2.2e-3


@h.once
def test_a_further_fit_does_not_decay_what_the_first_has_learnt():
    model = word_model(AMSGrad("auto"))
    assert fit_words(model, 8).weight_decay > 0
    assert fit_words(model, 8).weight_decay == 0


@h.once
def test_adamw_takes_the_automatic_decay_unless_it_is_given_one():
    assert AdamW().weight_decay == AdamW("auto", 0.004).weight_decay == 0.004
    assert AdamW.from_config(AdamW("auto").get_config()).weight_decay is None


@h.once
def test_the_rate_is_not_bold_over_many_passes_under_the_users_own_decay():
    model = h.small_model(AdamW("auto", weight_decay=0.004))
    h.fit(model, epochs=10, validation_data=OPPOSITE)
    assert h.numpy(model.optimizer._runtime.store[0]["auto_plan"])[0] == 1 / 32


@h.once
def test_the_rate_is_not_bold_over_many_passes_if_most_weights_are_embeddings():
    model = word_model(AMSGrad("auto"))
    fit_words(model, 10)
    assert h.numpy(model.optimizer._runtime.store[0]["auto_plan"])[0] == 1 / 32
