import dataclasses
import json
import math
import shutil

import pytest

from keras_adamtype import AMSGrad, AssumptionProbe, ConvergenceMonitor
from keras_adamtype.cli import main
from keras_adamtype.records.events import EventWriter
from tests import helpers as h

pytestmark = h.only_on("torch")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("logs") / "_run $x^$ é"
    monitor = ConvergenceMonitor(run, 8)
    probe = AssumptionProbe(*h.regression_data(), 4, run, 10)
    h.fit(h.small_model(AMSGrad(0.05)), monitor, probe, epochs=8)
    return run, monitor, probe


def report(capsys, *arguments, status=0):
    assert main(["report", *map(str, arguments)]) == status
    return capsys.readouterr()


def as_json(capsys, *folders):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(report(capsys, *folders, "--json").out, parse_constant=refuse)


def write(folder, history, **extra):
    writer = EventWriter(folder, history[0]["steps"])
    for terms in history:
        record = {"optimizer": "SGD", "terms": terms, "layers": {}, **extra}
        writer.record("record/terms", record)
        writer.commit(terms["steps"])
    writer.close()


def test_report_agrees_with_the_callbacks(trained, capsys):
    folder, monitor, probe = trained
    (run,) = as_json(capsys, folder.parent, folder)
    assert (run["run"], run["optimizer"], run["step"]) == (str(folder), "AMSGrad", 64)
    assert run["terms"] == monitor.history[-1]
    assert run["diagnosis"] == dataclasses.asdict(monitor.diagnosis)
    assert vars(probe.estimate).items() <= run["estimate"].items()
    text = " ".join(report(capsys, folder).out.split())
    assert f"AMSGrad 64 {monitor.diagnosis.status}" in text
    assert probe.estimate.advice in text


def test_plots_without_loading_a_back_end(trained, tmp_path):
    code = """
import sys
from keras_adamtype import cli, diagnose
assert cli.main(sys.argv[1:]) == 0
assert not {"keras", "tensorflow", "jax", "torch"} & set(sys.modules)
"""
    h.run_python("-c", code, "report", trained[0], "--plot", tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(x in drawn for x in ("smoothness", "summed stepsize", trained[0].name))


def test_probe_alone_is_a_run(trained, tmp_path, capsys):
    shutil.copytree(trained[0] / "probe", tmp_path / "probe")
    (run,) = as_json(capsys, tmp_path)
    assert run["diagnosis"] is None
    assert run["estimate"]["points"] == len(trained[2].measurements)


def test_a_file_cut_anywhere_gives_the_points_before_the_cut(tmp_path, capsys):
    write(tmp_path, h.sgd_history(lambda t: 0.1, 20, 10))
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for length in range(whole.index(b"}}") + 60, len(whole)):
        path.write_bytes(whole[:length])
        assert as_json(capsys, tmp_path)[0]["step"] == 10


def test_a_resumed_run_replaces_what_followed_its_checkpoint(tmp_path, capsys):
    history = h.sgd_history(lambda t: 0.1, 100, 10)
    write(tmp_path, history)
    write(tmp_path, [{**history[5], "step_energy": math.inf}])
    (run,) = as_json(capsys, tmp_path)
    assert (run["step"], run["diagnosis"]["status"]) == (60, "diverged")
    assert run["terms"]["step_energy"] is None
    report(capsys, tmp_path, "--plot", tmp_path / "plot.png")


def test_released_logs_open(capsys):
    (run,) = as_json(capsys, h.ROOT / "tests/data/logs")
    assert (run["terms"]["steps"], run["estimate"]["points"]) == (8, 3)


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.touch(), "not a folder"),
        (lambda path: path.mkdir(), "holds no logs"),
        (
            lambda path: (path / "events.out.tfevents.1").mkdir(parents=True),
            "none from",
        ),
        (lambda path: EventWriter(path, 1).close(), "not logged a point"),
        (lambda path: write(path, h.sgd_history(abs, 1, 1), format=99), "newer"),
    ],
)
def test_bad_folder_is_explained_and_others_reported(
    prepare, cause, trained, tmp_path, capsys
):
    prepare(tmp_path / "bad")
    output = report(capsys, tmp_path / "bad", trained[0], status=1)
    assert cause in output.err
    assert "AMSGrad" in output.out


def test_unwritable_plot_is_explained(trained, tmp_path, capsys):
    output = report(capsys, trained[0], "--plot", tmp_path / "no/plot.png", status=1)
    assert "cannot write" in output.err
