import csv
import dataclasses
import io
import json
import math
import os
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
from tensorboard.compat.proto.event_pb2 import SessionLog

from keras_adamtype import Adam, AMSGrad, AssumptionProbe, ConvergenceMonitor
from keras_adamtype.cli import main
from keras_adamtype.records.events import EventWriter, framed
from keras_adamtype.records.point import is_score
from tests import helpers as h
from tests.logs import Logs

pytestmark = h.once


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
    writer = EventWriter(folder)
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
    assert run["learning_rate"] == pytest.approx(0.05)
    text = " ".join(report(capsys, folder).out.split())
    oscillation = Logs(folder).last("per_step/oscillation_weighted")
    stepsize = Logs(folder).last("effective_stepsize/median")
    assert "AMSGrad 64 none 0.05" in text
    assert f" {stepsize:.3g} {oscillation:.3g} " in text
    assert monitor.diagnosis.status in text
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
    assert all(x in drawn for x in ("smoothness", "a decay would", trained[0].name))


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


def test_in_old_logs_a_resumed_run_replaced_what_followed_it(tmp_path, capsys):
    history = h.sgd_history(lambda t: 0.1, 100, 10)
    write(tmp_path, history)
    writer = EventWriter(tmp_path)
    writer._write(step=60, session_log=SessionLog(status=SessionLog.START))
    writer.close()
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
        (lambda path: EventWriter(path).close(), "not logged a point"),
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


def test_a_flipped_bit_costs_one_point_and_is_told(tmp_path, capsys):
    write(tmp_path, h.sgd_history(lambda t: 0.1, 30, 10))
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for position in range(0, len(whole) * 3 // 5, 5):
        path.write_bytes(
            whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :]
        )
        output = report(capsys, tmp_path, "--json", status=1)
        assert "damaged in 1 place" in output.err
        assert json.loads(output.out)[0]["step"] == 30


def test_links_and_strange_records_cost_no_good_run(tmp_path, capsys):
    logs, history = tmp_path / "logs", h.sgd_history(lambda t: 0.1, 20, 10)
    write(logs / "plain", history)
    write(tmp_path / "elsewhere", history)
    (logs / "linked").symlink_to(tmp_path / "elsewhere")
    (logs / "loop").symlink_to(logs)
    (logs / "plain/events.out.tfevents.0.adamtype").symlink_to(tmp_path / "gone")
    (logs / "plain/events.out.tfevents.9.adamtype").write_bytes(
        framed(b"\xff no event")
    )
    output = report(capsys, logs, "--json", status=1)
    names = [run["run"] for run in json.loads(output.out)]
    assert names == [str(logs / "linked"), str(logs / "plain")]
    assert "link to nothing" in output.err
    assert "damaged" in output.err


def test_a_sweep_is_in_natural_order_or_with_the_best_first(tmp_path, capsys):
    for name, loss in {
        "run_10": 0.2,
        "run_2": 0.3,
        "run_9": math.nan,
        "run_1": 0.25,
    }.items():
        logs = {"loss": 1 - loss, "val_loss": loss, "val_accuracy": 1 - loss}
        write(tmp_path / name, h.sgd_history(abs, 1, 1), logs=logs, learning_rate=0.5)

    def order(*options):
        header, *rows = report(capsys, tmp_path, *options).out.splitlines()[:5]
        assert header.split()[4:9] == [
            "rate",
            "loss",
            "noise",
            "val_loss",
            "val_accuracy",
        ]
        return [int(row.split()[0].rpartition("_")[2]) for row in rows]

    assert order() == [1, 2, 9, 10]
    assert (
        order("--sort", "val_loss") == order("--sort", "val_accuracy") == [10, 1, 2, 9]
    )
    with pytest.raises(SystemExit):
        order("--sort", "val_los")
    assert "val_loss" in capsys.readouterr().err
    assert "0.5  " in h.run_python("-m", "keras_adamtype", "report", tmp_path)


def test_our_adam_and_keras_are_told_apart(tmp_path, capsys):
    for name, optimizer in {"a": Adam(), "b": "adam"}.items():
        h.fit(h.small_model(optimizer), ConvergenceMonitor(tmp_path / name, verbose=0))
    rows = report(capsys, tmp_path).out.splitlines()[1:3]
    assert [row.split()[1] for row in rows] == ["Adam", "keras.Adam"]
    assert [run["is_keras"] for run in as_json(capsys, tmp_path)] == [False, True]


def test_csv_holds_every_number_under_names_that_match_between_runs(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    runs = "first", '=sum(1,"é")'
    for run in runs:
        layers = [
            keras.layers.Dense(4, trainable=False),
            keras.layers.Dense(4, name="block_7"),
            keras.layers.Dense(2),
        ]
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile("adam", "mse")
        history = h.fit(model, ConvergenceMonitor(run, 4, verbose=False), epochs=2)
    capsys.readouterr()
    assert main(["report", *runs, "--csv"]) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert [*table] == ["run", "step", "variable", "name", "value"]
    assert {*table.run} == {"first", "'" + runs[1]}
    curves = table[table.name == "layer_oscillation_weighted"]
    curves = curves.pivot(index="step", columns=["variable", "run"], values="value")
    assert curves.shape == (4, 8)
    assert {x for x, _ in curves} == {
        f"sequential/{layer}/{x}"
        for layer in ("block_7", "dense_1")
        for x in ("kernel", "bias")
    }
    last = table[(table.run != "first") & table.variable.isna()].set_index("name")
    assert [*last.value["epoch/loss"]] == pytest.approx(history.history["loss"])
    logged = Logs(tmp_path / runs[1]).last("sum/oscillation")
    assert last.value["sum/oscillation"].iloc[-1] == pytest.approx(logged)


def csv_rows(capsys, folder):
    text = report(capsys, folder, "--csv").out
    return list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.filterwarnings("ignore:The guard is skipping")
def test_csv_has_a_row_for_each_of_twelve_epochs_with_equal_logs(
    guard, tmp_path, capsys
):
    x, y = h.regression_data(4)
    monitor = ConvergenceMonitor(tmp_path, verbose=False)
    h.small_model(Adam(guard=guard)).fit(x, y * np.nan, 4, 12, 0, [monitor])
    rows = [row for row in csv_rows(capsys, tmp_path) if row["name"] == "epoch/loss"]
    steps = [0] * 12 if guard else [*range(1, 13)]
    assert [int(row["step"]) for row in rows] == steps


@pytest.mark.parametrize(
    ("folder", "name", "label"),
    [
        (b"a\rb", "a\rb", r"a\rb"),
        (b'a\n"b\x1b', 'a\n"b\x1b', r'a\n"b\x1b'),
        (b"caf\xe9", r"caf\xe9", r"caf\xe9"),
    ],
)
def test_odd_folder_names_work_in_every_format(
    folder, name, label, trained, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    try:
        shutil.copytree(trained[0], os.fsdecode(folder))
    except (OSError, UnicodeError):
        pytest.skip("this file system refuses the name")
    assert {row["run"] for row in csv_rows(capsys, ".")} == {name}
    assert as_json(capsys, ".")[0]["run"] == name
    table = report(capsys, ".", "--plot", "plot.svg").out
    assert table.splitlines()[1].split()[:2] == [label, "AMSGrad"]
    assert label in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    "name",
    ["val_auc_1", "acc", "top5acc", "mean_io_u", "val_mIoU", "f1_score", "error_acc"],
)
def test_scores_are_sorted_highest_first(name):
    assert is_score(name)


@pytest.mark.parametrize(
    "name", ["previous_error", "acceleration", "score_mae", "val_iou_loss", "rmse"]
)
def test_errors_are_sorted_lowest_first_whatever_letters_they_hold(name):
    assert not is_score(name)
