"""What release 915508d stored opens whole, and what its manual shows still works."""

import json
import shutil

import keras
import numpy as np
import pytest

from keras_adamtype.cli import main
from tests import helpers as h
from tests.logs import Logs
from tests.stored import documented_program, failing_runs
from tests.stored.test_format_1 import assert_holds

DATA = h.ROOT / "tests/data/release_915508d"
pytestmark = pytest.mark.filterwarnings("error:.*(starts afresh|Skipping variable)")
every_run = pytest.mark.parametrize("name", failing_runs.OPTIMIZERS)


def expected(name):
    return json.loads((DATA / name / "expected.json").read_text())


@every_run
@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5"])
@pytest.mark.skipif(h.IS_OLD_KERAS, reason="it lacks the layers' newer arguments")
@pytest.mark.matrix
def test_a_run_goes_on_in_its_log(name, file, tmp_path):
    if file == "model.keras":
        model = keras.saving.load_model(DATA / name / file)
        model.jit_compile = h.BACKEND == "jax"
    else:
        model = failing_runs.new_model(name)
        model.optimizer.build(model.trainable_variables)
        model.load_weights(DATA / name / file)
    wanted = expected(name)
    np.testing.assert_array_equal(failing_runs.state(model), wanted["state"])

    shutil.copytree(DATA / name / "logs", tmp_path, dirs_exist_ok=True)
    earlier = Logs(tmp_path).steps()
    monitor = failing_runs.fit(model, name, tmp_path)
    assert Logs(tmp_path).steps()[:-1] == earlier
    np.testing.assert_allclose(
        h.flat(model.weights), wanted["resumed_weights"], atol=1e-6
    )
    assert monitor.history[-1] == pytest.approx(
        wanted["resumed_terms"], rel=1e-3, nan_ok=True
    )
    if name == "not_finite":
        kinds = [finding.kind for finding in monitor.diagnosis.findings]
        assert kinds == ["rate_too_high", "non_finite"]


@h.once
@every_run
def test_logged_findings_are_reported(name, capsys):
    assert main(["report", str(DATA / name / "logs"), "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)
    pairs = report["diagnosis"]["findings"], expected(name)["findings"]
    for actual, wanted in zip(*pairs, strict=True):
        assert_holds(actual, wanted)


def test_a_documented_program_gets_all_that_it_got(tmp_path):
    got = documented_program.run(tmp_path)
    for key, wanted in json.loads((DATA / "program.json").read_text()).items():
        assert [x for x in wanted if x not in got[key]] == [], key
