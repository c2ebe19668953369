"""Checks that users write with `@keras_adamtype.check`."""

import json
import pickle
import re

import keras
import numpy as np
import pytest

import keras_adamtype
from keras_adamtype import ConvergenceMonitor, TrainingWarning, check, cli
from tests import helpers as h
from tests.logs import Logs


@keras_adamtype.check(kind="too_long", title="Over <b>budget</b>")
def too_long(training):
    if training.step > 20:
        return "This run was meant to take 20 updates."


def test_a_users_check_warns_stops_the_fit_and_reaches_the_report(tmp_path, capsys):
    monitor = ConvergenceMonitor(tmp_path, checks=[too_long], stop_on="too_long")
    monitor = pickle.loads(pickle.dumps(monitor))
    with pytest.warns(TrainingWarning, match="from update 24. This run was meant"):
        assert len(h.fit(h.small_model("sgd"), monitor, epochs=9).epoch) == 3
    assert "<b>" not in Logs(tmp_path).last("Findings").decode()
    capsys.readouterr()
    cli.main(["report", str(tmp_path), "--json"])
    (finding,) = json.loads(capsys.readouterr().out)[0]["diagnosis"]["findings"]
    assert (finding["kind"], finding["title"]) == ("too_long", "Over <b>budget</b>")


@pytest.mark.parametrize("as_dataset", [False, True])
def test_checks_see_the_setup_before_update_1_and_each_epochs_logs(
    as_dataset, tmp_path
):
    model, (x, y), steps, epochs = h.small_model("sgd"), h.regression_data(), [], []

    @check("early")
    def early(setup):
        steps.append(int(h.numpy(model.optimizer.iterations)))

    @check("late")
    def late(training):
        epochs[:] = training.epochs

    data = [keras_adamtype.cyclic_batches(x, y, 4)] if as_dataset else [x, y, 4]
    monitor = ConvergenceMonitor(tmp_path, checks=[early, late])
    history = model.fit(*data, epochs=2, validation_data=(x, y), callbacks=[monitor])
    assert steps[0] == 0
    assert [(e["epoch"], e["step"]) for e in epochs] == [(1, 8), (2, 16)]
    assert [e["val_loss"] for e in epochs] == history.history["val_loss"]


@pytest.mark.fault("faulty")
def test_a_check_that_raises_is_dropped_and_the_rest_go_on(tmp_path):
    faulty = check("faulty")(lambda training: 1 / 0)
    monitor = ConvergenceMonitor(tmp_path, 8, verbose=False, checks=[faulty, too_long])
    with pytest.warns(RuntimeWarning, match="`faulty` could not run") as caught:
        h.fit(h.small_model("sgd"), monitor, epochs=3)
    assert sum("faulty" in str(w.message) for w in caught) == 1
    assert [each.kind for each in monitor.diagnosis.findings] == ["too_long"]
    assert Logs(tmp_path).steps() == [8, 16, 24]


def test_an_ignored_cause_is_left_out_and_no_other_is_blamed(tmp_path):
    monitor = ConvergenceMonitor(tmp_path, verbose=False, ignore=["rate_too_high"])
    h.fit(h.small_model(keras.optimizers.SGD(50.0)), monitor, epochs=4)
    (finding,) = monitor.diagnosis.findings
    assert finding.kind == "non_finite"
    assert "not the cause" not in finding.message


@h.once
def test_the_example_check_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (h.ROOT / "docs/extending.md").read_text("utf-8")
    code = re.findall(r"```python\n(.*?)```", page, re.S)[-1]
    x, y = h.regression_data(6400)
    names = {"model": h.small_model("sgd"), "x": x, "y": y.astype(np.float32)}
    with pytest.warns(TrainingWarning, match="Over budget"):
        exec(code, names)
    assert names["model"].stop_training


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: check(too_long), "Write `@check"),
        (lambda: check("a")(lambda x, y: None), "parameters are any of"),
        (
            lambda: ConvergenceMonitor(checks=[check("non_finite")(lambda setup: "")]),
            "Two",
        ),
    ],
)
def test_a_bad_declaration_is_refused(act, message):
    with pytest.raises(ValueError, match=message):
        act()
