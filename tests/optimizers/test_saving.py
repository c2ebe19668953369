"""Saving an optimizer, and resuming from its files."""

import json
import signal

import keras
import numpy as np
import pytest

from keras_adamtype import ConvergenceMonitor
from keras_adamtype.optimizers import auto_memory
from keras_adamtype.records import format_1
from tests import helpers as h
from tests.logs import Logs
from tests.stored import runs

DATA = h.ROOT / "tests" / "data"


def assert_same_run(model, unbroken):
    np.testing.assert_allclose(
        h.flat(model.weights), h.flat(unbroken.weights), atol=2e-6
    )
    assert model.optimizer.terms() == pytest.approx(unbroken.optimizer.terms(), 1e-5)


@h.every_rule
@pytest.mark.matrix
@pytest.mark.each_backend
def test_keras_and_weights_files_resume(rule, tmp_path):
    if h.BACKEND != "torch" and rule not in ("AMSGrad", "AdaGradNorm"):
        pytest.skip("three compilations of `fit`: PyTorch runs every rule")

    def new_model():
        return h.small_model(
            h.make(rule, sqrt_decay=True, gradient_accumulation_steps=3)
        )

    model = new_model()
    h.fit(model)
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    unbuilt = new_model()
    unbuilt.load_weights(tmp_path / "m.weights.h5")
    h.fit(model)
    for resumed in (keras.saving.load_model(tmp_path / "m.keras"), unbuilt):
        h.fit(resumed)
        assert_same_run(resumed, model)


def test_loading_another_optimizers_state_warns_and_starts_afresh(tmp_path):
    model = h.small_model(h.make("AMSGrad"))
    h.fit(model)
    model.save_weights(tmp_path / "m.weights.h5")
    other = h.small_model(h.make("SGD"))
    other.load_weights(tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match="starts afresh"):
        h.fit(other)
    assert other.optimizer.terms()["steps"] == 8


@pytest.mark.parametrize("saved_on", ["tensorflow", "jax", "torch"])
@pytest.mark.each_backend
def test_released_files_resume_on_every_back_end(saved_on):
    path = DATA / f"saved_on_{saved_on}.keras"
    if h.IS_OLD_KERAS:
        # It may not know the layers' newer arguments.
        model = h.fixture_model()
        model.load_weights(path)
    else:
        model = keras.saving.load_model(path)
    h.fit(model)
    unbroken = h.fixture_model()
    h.fit(unbroken, epochs=2)
    assert_same_run(model, unbroken)


@h.every_rule
def test_order_of_variables_is_as_released(rule):
    optimizer = h.make(rule, use_ema=True, gradient_accumulation_steps=2)
    optimizer.build([keras.Variable(np.zeros(2, "float32"), name=n) for n in "ab"])
    layout = " ".join(f"{v.name}{list(v.shape)}" for v in optimizer.variables)
    assert layout == json.loads((DATA / "layouts.json").read_text())[rule]


def test_the_fields_of_autos_memory_are_in_the_stored_order():
    assert auto_memory.FIELDS == format_1.AUTO_MEMORY


KILLED_RUN = """
import os, sys, keras
from keras_adamtype import ConvergenceMonitor
from tests import helpers as h
model = h.small_model(h.make("AMSGrad", track_terms=False))
class Kill(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if h.numpy(self.model.optimizer.iterations) == 15:
            os.kill(os.getpid(), 9)
backup = keras.callbacks.BackupAndRestore(sys.argv[1] + "/backup")
h.fit(model, ConvergenceMonitor(sys.argv[1] + "/logs", 2), backup, Kill(), epochs=3)
"""


@pytest.mark.slow
def test_a_killed_run_resumes_and_logs_to_a_new_folder(tmp_path):
    h.finish(h.start_python("-c", KILLED_RUN, tmp_path), -signal.SIGKILL)
    assert Logs(tmp_path / "logs").steps() == [2, 4, 6, 8, 10, 12, 14]
    model = h.small_model(h.make("AMSGrad", track_terms=False))
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    h.fit(model, ConvergenceMonitor(tmp_path / "logs", 2), backup, epochs=3)
    unbroken = h.small_model(h.make("AMSGrad", track_terms=False))
    h.fit(unbroken, ConvergenceMonitor(tmp_path / "unbroken", 2), epochs=3)
    assert_same_run(model, unbroken)
    # The killed run keeps its last points, and the resumed one branches off.
    assert Logs(tmp_path / "logs").steps()[-1] == 14
    logs, expected = Logs(tmp_path / "logs/run_2"), Logs(tmp_path / "unbroken")
    assert logs.steps() == [*range(10, 25, 2)]
    for tag in ("sum/oscillation", "per_step/step_energy"):
        after_the_backup = expected.values(tag)[4:]
        np.testing.assert_allclose(logs.values(tag), after_the_backup, rtol=1e-4)


@h.once
@pytest.mark.parametrize("saved", h.RULES)
@pytest.mark.slow
def test_every_other_rules_file_gives_a_warning(saved, tmp_path):
    model = h.small_model(h.make(saved, name="mine"))
    h.fit(model)
    model.save_weights(tmp_path / "m.weights.h5")
    for rule in h.RULES.keys() - {saved}:
        other = h.small_model(h.make(rule, name="mine"))
        other.optimizer.build(other.trainable_variables)
        with pytest.warns(UserWarning, match=f"belongs to {saved}"):
            other.load_weights(tmp_path / "m.weights.h5")
        assert h.numpy(other.optimizer.iterations) == 0


@pytest.mark.parametrize("rule", ["NormalizedSGD", "AdaGradNorm"])
def test_a_released_file_is_known_by_its_optimizers_name(rule):
    model = runs.new_model("ClippedSGD")
    model.compile(h.make(rule), "mse")
    model.load_weights(DATA / "releases/0.1.0/ClippedSGD/model.weights.h5")
    with pytest.warns(UserWarning, match="belongs to ClippedSGD"):
        model.optimizer.build(model.trainable_variables)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("by", ["var_names", "var_list"])
@pytest.mark.filterwarnings("error:.*starts afresh")
@pytest.mark.matrix
def test_exclusions_from_weight_decay_are_saved(by, is_built, tmp_path):
    model = h.small_model(h.make("AMSGrad", weight_decay=0.5))
    excluded = ["bias"] if by == "var_names" else model.weights[2:]
    model.optimizer.exclude_from_weight_decay(**{by: excluded})
    if is_built:
        h.fit(model)
    model.save(tmp_path / "m.keras")
    keras.saving.load_model(tmp_path / "m.keras").save(tmp_path / "again.keras")
    resumed = keras.saving.load_model(tmp_path / "again.keras")
    h.fit(model)
    h.fit(resumed)
    assert_same_run(resumed, model)
