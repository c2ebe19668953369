"""What release c8a6ed0 stored opens whole: 16-bit state, schedules and recoveries."""

import json
import shutil

import keras
import numpy as np
import pytest

from keras_adamtype.cli import main
from tests import helpers as h
from tests.logs import Logs
from tests.stored import recovered_runs

DATA = h.ROOT / "tests/data/release_c8a6ed0"
pytestmark = [
    pytest.mark.parametrize("name", recovered_runs.OPTIMIZERS),
    pytest.mark.filterwarnings("error:.*(starts afresh|Skipping variable)"),
]


def expected(name):
    return json.loads((DATA / name / "expected.json").read_text())


@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5"])
@pytest.mark.skipif(h.IS_OLD_KERAS, reason="it lacks the layers' newer arguments")
@pytest.mark.matrix
def test_a_run_goes_on_at_its_lowered_rate(name, file, tmp_path):
    if file == "model.keras":
        model = keras.saving.load_model(DATA / name / file)
        model.jit_compile = h.BACKEND == "jax"
    else:
        model = recovered_runs.new_model(name)
        model.optimizer.build(model.trainable_variables)
        model.load_weights(DATA / name / file)
    wanted = expected(name)
    np.testing.assert_array_equal(recovered_runs.state(model), wanted["state"])
    shutil.copytree(DATA / name / "logs", tmp_path, dirs_exist_ok=True)
    earlier = Logs(tmp_path).steps()
    monitor = recovered_runs.fit(model, tmp_path)
    assert Logs(tmp_path).steps()[:-1] == earlier
    assert monitor.diagnosis.lost == wanted["lost"]
    # Back ends differ in the last bit, which 16-bit state may round either way.
    close = 1e-3 if name == "small_state" else 1e-5
    np.testing.assert_allclose(
        h.flat(model.weights), wanted["resumed_weights"], atol=close
    )
    assert monitor.history[-1] == pytest.approx(wanted["resumed_terms"], rel=1e-2)


@h.once
def test_logged_recoveries_are_reported(name, capsys):
    assert main(["report", str(DATA / name / "logs"), "--json"]) == 0
    (report,), wanted = json.loads(capsys.readouterr().out), expected(name)
    assert report["diagnosis"]["recoveries"] == wanted["recoveries"]
    assert bool(wanted["recoveries"]) == (name != "small_state")
    assert report["terms"] == wanted["terms"]
