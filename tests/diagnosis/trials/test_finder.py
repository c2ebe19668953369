import random

import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import schedules

from keras_adamtype import Adam, AMSGrad, find_learning_rate
from keras_adamtype.backend import keras_private
from keras_adamtype.diagnosis.trials.finder import RateSearch
from keras_adamtype.diagnosis.trials.search import Trial
from keras_adamtype.optimizers.schedules import shape_of
from tests import helpers as h

pytestmark = pytest.mark.keras_behaviour
X, Y = h.regression_data(640)
QUICK = {"budget": 120, "epochs": 2, "verbose": 0}


def noisy_model(optimizer, **options):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((3,)), *stack, layers.Dense(2)])
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


def state_of(model):
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    kept = (
        model.optimizer,
        model.train_function,
        model.history,
        model.steps_per_execution,
    )
    drawn = random.getstate(), np.random.get_state()[1].tolist()
    return h.flat(variables).tolist(), kept, drawn


def test_on_a_parabola_the_rate_is_fast_and_stable(capsys):
    """The curvature is 2·30², so gradient descent diverges above 1/900."""
    x = 30 * np.random.default_rng(0).choice([-1.0, 1.0], (640, 1))
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse")
    y = 3 * x + np.random.default_rng(1).normal(size=x.shape)
    found = find_learning_rate(model, x, y, epochs=5)
    assert 0.01 / 900 < found.learning_rate < 0.5 / 900
    assert found.updates <= 600
    assert found.scale == pytest.approx(found.learning_rate / 0.01)
    output = capsys.readouterr().out
    assert f"{found.updates}/{found.updates}" in output
    assert (
        f"Use learning_rate={found.learning_rate:g} for a run of 100 updates" in output
    )

    ax = found.plot()
    assert ax.lines[-1].get_xdata()[0] == found.learning_rate
    assert sum(len(line.get_xdata()) for line in ax.lines[:2]) == len(found.trials)
    assert f"{found.learning_rate:g}" in found._repr_html_()


@pytest.mark.parametrize("fault", [None, KeyboardInterrupt])
@pytest.mark.matrix
@pytest.mark.each_backend
def test_the_finder_leaves_the_model_and_the_random_state_unchanged(
    fault, monkeypatch, capsys
):
    ends = []
    for is_searched in True, False:
        model = noisy_model(keras.optimizers.Adam(use_ema=True), steps_per_execution=2)
        model.fit(X, Y, verbose=0)
        before, step, calls = state_of(model), keras.Model.train_on_batch, []

        def failing(*arguments, step=step, calls=calls, **keywords):
            calls.append(step(*arguments, **keywords))
            if len(calls) == 9:
                raise fault
            return calls[-1]

        if is_searched and fault:
            monkeypatch.setattr(keras.Model, "train_on_batch", failing)
            with pytest.raises(fault):
                find_learning_rate(model, X, Y, **QUICK)
        elif is_searched:
            assert find_learning_rate(model, X, Y, **QUICK).updates <= 120
        assert state_of(model) == before
        # On JAX, Keras cannot fit again while the weights are the averages' arrays.
        model.set_weights(model.get_weights())
        model.fit(X, Y, verbose=0)
        ends.append(h.flat(model.weights).tolist())
    assert ends[0] == ends[1]
    assert not capsys.readouterr().out


class Pair(keras.Model):
    # On the class, since the finder restores the model's own attributes.
    traces = 0

    def __init__(self):
        super().__init__()
        self.a, self.b = layers.Dense(2), layers.Dense(1)

    def call(self, inputs):
        both = keras.ops.concatenate([inputs["left"], inputs["right"]], 1)
        return self.a(both), self.b(both)

    def train_step(self, *arguments):
        Pair.traces += 1
        return super().train_step(*arguments)


@pytest.mark.each_backend
def test_an_unbuilt_subclass_with_two_inputs_and_outputs_compiles_once():
    model, Pair.traces = Pair(), 0
    model.compile(AMSGrad(), ["mse", "mae"])
    x = {"left": X[:630, :1], "right": X[:630, 1:]}
    found = find_learning_rate(model, x, (Y[:630], Y[:630, :1]), **QUICK)
    assert 0.003 < found.learning_rate < 1
    # TensorFlow traces once to build the layers, and twice where that makes metrics.
    assert (
        model.traces == {"jax": 1, "tensorflow": 3, "torch": found.updates}[h.BACKEND]
    )
    assert not model.optimizer.built
    assert not model.a.built


class Rising(keras.optimizers.schedules.LearningRateSchedule):
    """It has no config."""

    def __call__(self, step):
        return 1e-5 * keras.ops.minimum(keras.ops.cast(step, "float32") / 10, 1.0)


@pytest.mark.parametrize(
    "rate",
    [
        1e-5,
        Rising(),
        schedules.CosineDecay(1e-6, 90, warmup_target=1e-5, warmup_steps=10),
        schedules.PolynomialDecay(1e-5, 100, 1e-6),
        schedules.PiecewiseConstantDecay([50], [1e-5, 1e-6]),
    ],
    ids=lambda rate: type(rate).__name__,
)
def test_apply_sets_a_rate_of_any_form(rate):
    model = h.small_model(keras.optimizers.SGD(rate))
    h.fit(model)
    found = RateSearch(0.02, 2000.0, [], 0, 100, True, None)
    before = shape_of(model.optimizer, 100)
    for _ in "once", "and again":
        found.apply(model)
    after = shape_of(model.optimizer, 100)
    np.testing.assert_allclose(after.rates, before.rates * 0.02 / before.peak, 1e-5)
    source = keras_private.learning_rate_source(model.optimizer)
    # Its file then loads without this package.
    assert isinstance(rate, Rising) or type(source).__module__.startswith("keras.")
    weights = h.flat(model.weights)
    h.fit(model)
    assert np.abs(h.flat(model.weights) - weights).max() > 1e-3


@h.once
def test_a_choice_below_the_trials_is_explained():
    tried = [Trial(0.01, 1.0, 20), Trial(0.1, 2.0, 20)]
    inside, below = (RateSearch(x, 1, tried, 0, 9, False, None) for x in (0.02, 0.005))
    assert "margin" in str(below)
    assert "margin" not in str(inside)


def test_a_schedule_is_scaled_whole():
    model = h.small_model(keras.optimizers.AdamW(schedule := Rising()))
    found = find_learning_rate(model, X, Y, **QUICK)
    assert 0.003 < found.learning_rate < 1
    assert found.scale == pytest.approx(found.learning_rate / 1e-5)
    assert "peak rate" in str(found)
    assert keras_private.learning_rate_source(model.optimizer) is schedule


def rate_for_a_wavy_regression(optimizer):
    """Return the finder's rate for 1,000 updates. The loss starts on a plateau."""
    x = np.random.default_rng(0).normal(size=(4000, 3)).astype("float32")
    y = np.sin(2 * x[:, 0]) * x[:, 1] + np.abs(x[:, 2])
    keras.utils.set_random_seed(1)
    hidden = [layers.Dense(32, "tanh") for _ in range(4)]
    model = keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(1)])
    model.compile(optimizer, "mse")
    return find_learning_rate(model, x, y, epochs=8, verbose=0).learning_rate


@h.only_on("jax")
def test_sgd_gets_a_rate_that_leaves_a_plateau():
    """Whole runs end best between 0.006 and 0.03, and diverge at 0.1."""
    optimizer = keras.optimizers.SGD(momentum=0.9)
    assert 0.006 < rate_for_a_wavy_regression(optimizer) < 0.04


@h.only_on("jax")
@pytest.mark.skipif(h.IS_OLD_KERAS, reason="it has no ScheduleFreeAdamW")
def test_trials_get_past_a_warm_up_inside_the_optimizer():
    """Whole runs end best between 0.01 and 0.05, and several times worse at 0.15."""
    optimizer = keras.optimizers.ScheduleFreeAdamW(warmup_steps=500)
    assert 0.008 < rate_for_a_wavy_regression(optimizer) < 0.06
    assert optimizer.warmup_steps == 500


class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 40

    def __getitem__(self, i):
        return X[16 * i :][:16], Y[16 * i :][:16]


def test_mixed_precision_and_accumulation_on_a_dataset():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = h.small_model(Adam(gradient_accumulation_steps=2))
    finally:
        keras.config.set_dtype_policy("float32")
    assert hasattr(model.optimizer, "inner_optimizer")
    found = find_learning_rate(model, Rows(), **QUICK)
    assert found.run_length == 40
    assert 0.003 < found.learning_rate < 1


@pytest.mark.skipif(h.IS_OLD_KERAS, reason="it has no MultiOptimizer")
@h.once
def test_several_rates_keep_their_proportion():
    slow, fast = keras.optimizers.Adam(1e-6), Adam(1e-4)
    both = keras.optimizers.MultiOptimizer(
        lambda v: slow if "hidden" in v.path else fast
    )
    found = find_learning_rate(h.small_model(both), X, Y, **QUICK)
    assert found.scale == pytest.approx(found.learning_rate / 1e-4)
    assert float(h.numpy(slow.learning_rate)) == pytest.approx(1e-6)


@h.only_on("tensorflow")
def test_replicas_and_a_tf_dataset_give_one_devices_answer():
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(32).repeat()
    with h.two_replicas().scope():
        mirrored = h.small_model("sgd")
    first, second = (
        find_learning_rate(model, data, steps_per_epoch=20, **QUICK)
        for model in (mirrored, h.small_model("sgd"))
    )
    assert first.learning_rate == second.learning_rate
    assert first.trials[0].loss == pytest.approx(second.trials[0].loss, rel=1e-4)


def test_if_no_rate_learns_the_result_has_preflights_findings():
    x = X.copy()
    x[:, 1] = np.nan
    found = find_learning_rate(h.small_model("adam"), x, Y, **QUICK)
    assert found.learning_rate is None
    assert found.preflight[0].kind == "bad_inputs"
    assert "No learning rate" in str(found)
    assert "NaN" in str(found)
    assert found.plot().get_xscale() == "log"
    with pytest.warns(RuntimeWarning, match="left as it is. No learning rate"):
        found.apply(model := h.small_model("adam"))
    assert h.numpy(model.optimizer.learning_rate) == pytest.approx(1e-3)


@h.once
def test_shuffled_targets_get_no_rate():
    model = h.small_model("adam")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, labels = (
        h.regression_data(6400)[0],
        np.random.default_rng(1).integers(2, size=6400),
    )
    found = find_learning_rate(model, x, labels, verbose=0)
    assert found.learning_rate is None
    assert "each target belongs to its input" in str(found)


@h.only_on("torch")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": keras.Sequential()}, "compiled with an optimizer"),
        ({"x": iter([]), "y": None}, "use up a generator"),
        ({"y": Y[:5]}, "same number of rows"),
        ({"budget": 5}, "`budget` must be"),
        ({"epochs": 0}, "`epochs` must be"),
        ({"epoch": 3}, "unexpected keyword"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        find_learning_rate(**{"model": h.small_model("sgd"), "x": X, "y": Y, **change})


def test_a_loss_under_another_name_can_be_named():
    class Renamed(keras.Sequential):
        def train_step(self, *arguments):
            result = super().train_step(*arguments)
            logs, *state = result if isinstance(result, tuple) else [result]
            return (
                ({"error": logs["loss"]}, *state) if state else {"error": logs["loss"]}
            )

    def rate_for(kind, **options):
        keras.utils.set_random_seed(0)
        model = kind([keras.Input((3,)), layers.Dense(2)])
        model.compile("sgd", "mse")
        return find_learning_rate(model, X, Y, **QUICK, **options).learning_rate

    with pytest.raises(ValueError, match=r"`loss`|loss="):
        rate_for(Renamed)
    assert rate_for(Renamed, loss="error") == rate_for(keras.Sequential)
