import re
import sys

import chen_mnist
import demo
import find_the_fault
import keras
import mnist
import mnist_data
import numpy as np
import pytest
import recovery

from keras_adamtype import AMSGrad
from tests import helpers as h
from tests.logs import Logs

pytestmark = h.once


@pytest.fixture
def arrays():
    with np.load(mnist_data.SAMPLE) as sample:
        return {name: sample[name][:100] for name in sample}


def test_network_has_the_documented_size():
    assert mnist.build_model(AMSGrad()).count_params() == 249_836


def test_example_says_it_uses_a_sample_and_logs(tmp_path, monkeypatch, capsys):
    options = ["--epochs", "1", "--optimizer", "AdaFom", "--order", "cyclic"]
    monkeypatch.setattr(sys, "argv", ["mnist.py", *options, "--log-dir", str(tmp_path)])
    mnist.main()
    output = capsys.readouterr().out
    assert "sample of MNIST" in output
    assert "--logdir" in output
    (run,) = tmp_path.iterdir()
    assert Logs(run).steps() == [50, 100]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Learning rate too high")
def test_the_demo_shows_the_terms_and_a_finding(tmp_path, monkeypatch, capsys):
    options = ["--log-dir", str(tmp_path), "--epochs", "6"]
    monkeypatch.setattr(sys, "argv", ["demo.py", *options])
    demo.main()
    healthy, broken = capsys.readouterr().out.split("The broken run")
    assert healthy.count("No problem found") == 1
    forecast = float(re.search(r"About (\S+) of the training loss", healthy)[1])
    assert float(re.search(r", by (\S+)\. The forecast", healthy)[1]) > forecast / 2
    assert "Learning rate too high, from update 1." in broken
    rows = [line.split() for line in broken.splitlines()[-6:-3]]
    assert [(row[1], row[3]) for row in rows[:2]] == [
        ("Adam", "none"),
        ("AMSGrad", "-"),
    ]
    assert float(rows[1][8]) > 0.9
    assert "--logdir" in broken
    (adam,), (amsgrad,) = (tmp_path.glob(f"*/{name}") for name in ("adam", "amsgrad"))
    tag = "0 Overview/4 log10 oscillation over stepsize"
    steady = len(Logs(adam).steps(tag))
    assert Logs(amsgrad).steps(tag)[:steady] == Logs(adam).steps(tag) != []
    # The two part only after some 300 updates.
    late = [np.mean(Logs(run).values(tag)[:steady][-10:]) for run in (adam, amsgrad)]
    assert late[0] > late[1] + 0.3
    (broken,), loss = tmp_path.glob("*/broken"), "0 Overview/1 log10 loss"
    assert Logs(broken).steps(loss) == Logs(adam).steps(loss)


@pytest.mark.slow
def test_the_tf1_preset_trains_its_own_network_at_both_betas(
    tmp_path, monkeypatch, capsys
):
    options = ["--preset", "tf1", "--methods", "amsgrad", "--updates", "300"]
    folders = ["--log-dir", str(tmp_path), "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["chen_mnist.py", *options, *folders])
    chen_mnist.main()
    found = re.findall(r"(\S+) +test accuracy ([\d.]+)%", capsys.readouterr().out)
    assert [name for name, _ in found] == ["amsgrad", "amsgrad-beta2-0.999"]
    assert all(float(accuracy) > 88 for _, accuracy in found)
    assert mnist.build_mlp(AMSGrad()).count_params() == 785 * 100 + 101 * 10


@pytest.mark.parametrize(
    ("change_x", "change_y"),
    [
        (lambda x: x.reshape(-1, 784) / 255, lambda y: np.eye(10)[y]),
        (
            lambda x: x[..., None].astype("float32"),
            lambda y: y[:, None].astype("int64"),
        ),
    ],
)
def test_other_common_layouts_read_the_same(change_x, change_y, arrays, tmp_path):
    np.savez(tmp_path / "clean.npz", **arrays)
    changed = {k: (change_x if k[0] == "x" else change_y)(a) for k, a in arrays.items()}
    np.savez(tmp_path / "other.npz", **changed)
    clean, other = (
        mnist_data.read(tmp_path / f"{name}.npz") for name in ("clean", "other")
    )
    for a, b in zip(keras.tree.flatten(clean), keras.tree.flatten(other), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-7)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path, a: None, "No such file"),
        (lambda path, a: path.write_text("<html>"), "not a whole .npz"),
        (lambda path, a: np.savez(path, images=a["x_train"]), "lacks x_train"),
        (
            lambda path, a: np.savez(path, **{**a, "x_test": np.ones((100, 32, 32))}),
            "28×28",
        ),
        (
            lambda path, a: np.savez(path, **{**a, "y_train": a["y_train"][:5]}),
            "one digit",
        ),
    ],
)
def test_wrong_file_names_the_cause(write, message, arrays, tmp_path):
    write(tmp_path / "m.npz", arrays)
    with pytest.raises(mnist_data.DataError, match=message):
        mnist_data.read(tmp_path / "m.npz")


def test_failed_download_names_the_cause(monkeypatch):
    def offline():
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.datasets.mnist, "load_data", offline)
    with pytest.raises(mnist_data.DataError, match=r"URL fetch failure.*--data"):
        mnist_data.download()


@pytest.mark.slow
@pytest.mark.parametrize("accident", recovery.ACCIDENTS)
def test_the_cnn_survives_each_accident(accident, monkeypatch, capsys):
    monkeypatch.setattr(recovery, "EPOCHS", 5)
    losses, accuracy = recovery.train(*recovery.ACCIDENTS[accident], recover=True)
    assert "The run went back to" in capsys.readouterr().out
    assert losses[-1] < 1
    assert accuracy > 0.8


def test_investigate_tells_each_result_at_its_own_rate(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["find_the_fault.py"])
    find_the_fault.main()
    finding, *rows = capsys.readouterr().out.partition("1 problem")[2].split("\n")[1:]
    assert "the softmax is applied twice" in finding
    swapped = next(row for row in rows if "as the loss" in row)
    assert f"updates {swapped[swapped.index('got') :].strip()}." in finding
