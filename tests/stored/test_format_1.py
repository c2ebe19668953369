"""What release 690db15 stored opens whole, and goes on as that release would."""

import json
import shutil

import keras
import numpy as np
import pytest

from keras_adamtype.cli import main
from tests import helpers as h
from tests.logs import Logs
from tests.stored import runs

DATA = h.ROOT / "tests/data/format_1"
pytestmark = [
    pytest.mark.parametrize("name", runs.OPTIMIZERS),
    pytest.mark.filterwarnings("error:.*(starts afresh|Skipping variable)"),
]


def expected(name):
    return json.loads((DATA / name / "expected.json").read_text())


def assert_resumes(model, name, folder):
    shutil.copytree(DATA / name / "logs", folder, dirs_exist_ok=True)
    earlier = Logs(folder)
    monitor = runs.fit(model, folder)
    outcome, wanted = runs.outcome(model), expected(name)
    np.testing.assert_allclose(
        outcome["weights"], wanted["resumed"]["weights"], atol=1e-5
    )
    assert_holds(outcome["terms"], wanted["resumed"]["terms"], rel=1e-3)
    assert monitor.diagnosis.status == wanted["resumed_status"]
    logs = Logs(folder)
    assert logs.steps()[: len(earlier.steps())] == earlier.steps()
    for tag in earlier.tags:
        if tag.startswith(("sum/", "per_step/", "bound/", "effective_", "layer_")):
            assert logs.steps(tag)[-1] > earlier.steps(tag)[-1], tag


def assert_holds(actual, wanted, rel=1e-9):
    """Later releases may add keys, and change none."""
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            assert_holds(actual[key], value, rel)
    elif isinstance(wanted, str | bool | list | None):
        assert actual == wanted
    else:
        assert actual == pytest.approx(wanted, rel=rel)


@pytest.mark.skipif(h.IS_OLD_KERAS, reason="it lacks the layers' newer arguments")
@pytest.mark.matrix
def test_keras_file(name, tmp_path):
    model = keras.saving.load_model(DATA / name / "model.keras")
    if h.BACKEND == "torch":
        model.jit_compile = False
    assert_resumes(model, name, tmp_path)


@pytest.mark.matrix
def test_weights_file(name, tmp_path):
    model = runs.new_model(name)
    if name == "AdaGrad":
        # Keras' LossScaleOptimizer takes state only once it is built.
        model.optimizer.build(model.trainable_variables)
    model.load_weights(DATA / name / "model.weights.h5")
    assert_resumes(model, name, tmp_path)


@h.only_on("tensorflow")
@pytest.mark.matrix
def test_tensorflow_checkpoint(name, tmp_path):
    import tensorflow as tf

    model = runs.new_model(name)
    model.optimizer.build(model.trainable_variables)
    status = tf.train.Checkpoint(model=model).read(str(DATA / name / "tensorflow"))
    status.assert_existing_objects_matched().expect_partial()
    assert_resumes(model, name, tmp_path)


@h.once
def test_report(name, capsys):
    assert main(["report", str(DATA / name / "logs"), "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)
    wanted = expected(name)["report"]
    # It is worded anew from the stored sums.
    del wanted["diagnosis"]["advice"]
    assert_holds(report, wanted)


def test_weights_load_whole_under_the_new_default(name):
    if name != "Adam":
        pytest.skip("only its default changed")
    old, new = runs.new_model(name), runs.new_model(name)
    new.optimizer.bias_correction = True
    for model in (old, new):
        model.optimizer.build(model.trainable_variables)
        model.load_weights(DATA / name / "model.weights.h5")
    assert new.optimizer.terms()["steps"] > 0
    np.testing.assert_array_equal(*(h.flat(m.optimizer.variables) for m in (old, new)))
