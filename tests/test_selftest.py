import importlib.metadata
import importlib.util
import json
import os

import keras
import numpy as np
import pytest

import keras_adamtype
from keras_adamtype import cli
from keras_adamtype.backend import platform
from keras_adamtype.optimizers import rules
from keras_adamtype.selftest import command, installation
from tests import helpers as h
from tests.logs import Logs


@h.only_on("torch")
def test_a_wrong_rule_and_a_crash_fail_the_selftest(monkeypatch, capsys):
    def crash():
        raise RuntimeError("no | kernel\nhere")

    monkeypatch.setattr(rules.SGD, "denominator", lambda *_: 1.001)
    monkeypatch.setattr(command, "speed", crash)
    assert cli.main(["selftest", "--rules", "SGD", "Adam"]) == 1
    rows = [row for row in capsys.readouterr().out.splitlines() if "FAILED" in row]
    assert [row.split()[1] for row in rows] == ["SGD", "speed"]
    assert r"RuntimeError: no \| kernel here" in rows[1]


@h.once
def test_an_unknown_rule_is_named(capsys):
    with pytest.raises(SystemExit):
        cli.main(["selftest", "--rules", "Adan"])
    assert "Received: Adan" in capsys.readouterr().err


@h.once
def test_the_selftest_knows_every_optimizer_of_the_package():
    exported = (getattr(keras_adamtype, name) for name in keras_adamtype.__all__)
    names = {
        x.__name__
        for x in exported
        if isinstance(x, type) and x.__module__ == rules.__name__
    }
    assert names == set(command.RULES)


@h.only_on("torch")
def test_the_table_is_printed_from_a_clone_that_is_not_installed(monkeypatch, capsys):
    def not_installed(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", not_installed)
    monkeypatch.setattr(command, "speed", lambda: "1 ms")
    assert cli.main(["selftest", "--rules", "AdamW", "RMSprop"]) == 0
    output = capsys.readouterr().out
    assert "keras-adamtype (not installed)" in output
    rows = [row.split("|") for row in output.splitlines() if row.startswith("| ")]
    verdicts = {row[1].strip(): row[2].strip() for row in rows}
    assert [verdicts[k] for k in ("AdamW", "RMSprop", "speed")] == ["ok", "ok", ""]


@h.once
@pytest.mark.parametrize(
    ("named", "configured", "missing", "chosen"),
    [
        ("", None, ["tensorflow"], "jax"),
        ("", "tensorflow", ["tensorflow", "jax"], "torch"),
        ("", "torch", ["tensorflow"], ""),
        ("", None, [], ""),
        ("jax", None, ["tensorflow", "jax"], "jax"),
    ],
)
def test_another_back_end_is_chosen_only_if_the_default_is_missing(
    named, configured, missing, chosen, tmp_path, monkeypatch
):
    monkeypatch.setenv("KERAS_BACKEND", named)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    if configured:
        (tmp_path / "keras.json").write_text(json.dumps({"backend": configured}))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name not in missing)
    installation.choose_backend()
    assert os.environ["KERAS_BACKEND"] == chosen


def inexact_functions(error):
    """Return a context in which PyTorch's exp, log and pow err by up to this share."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Inexact(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            result = operation(*arguments, **(keywords or {}))
            name = operation.overloadpacket.__name__
            if name in ("exp", "expm1", "log", "pow") and result.is_floating_point():
                return result * (1 + error * torch.sin(1e4 * result).nan_to_num())
            return result

    return Inexact()


@h.only_on("torch")
def test_functions_as_inexact_as_a_tpus_pass_and_worse_ones_fail():
    with inexact_functions(2e-4):
        outcomes = [command.rule_against_reference(rule) for rule in command.RULES]
        outcomes += command.guard_against_reference(), command.auto_against_reference()
    assert [outcome.measured for outcome in outcomes if not outcome.passed] == []
    with inexact_functions(2e-2):
        assert not command.rule_against_reference("AdamW").passed


@h.only_on("tensorflow")
def test_the_selftest_passes_on_a_gpu_without_xla(monkeypatch, request):
    function = h.tf.function

    def without_xla(*arguments, jit_compile=None, **options):
        if jit_compile:
            raise h.tf.errors.NotFoundError(None, None, "no registered platform")
        return function(*arguments, jit_compile=jit_compile, **options)

    from keras_adamtype.backend.tensorflow.running import xla_runs_on

    xla_runs_on.cache_clear()
    request.addfinalizer(xla_runs_on.cache_clear)
    monkeypatch.setattr(h.tf, "function", without_xla)
    monkeypatch.setattr(command, "_TIMED_SHAPES", [(4, 4)])
    with platform.pretending("gpu"):
        assert command.rule_against_reference("SGD").passed
        assert "over Keras'" in command.speed()


@pytest.mark.default_xla
@pytest.mark.slow
def test_the_notebook_passes_the_selftest_and_trains(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with np.load(h.ROOT / "examples/mnist_sample.npz") as sample:
        data = [(sample[f"x_{k}"], sample[f"y_{k}"]) for k in ("train", "test")]
    monkeypatch.setattr(keras.datasets.mnist, "load_data", lambda: data)
    names = {}
    for cell in json.loads((h.ROOT / "examples/selftest.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    output = capsys.readouterr().out
    assert output.count("| ok ") == len(command.RULES) + 5
    assert "no GPU or TPU was tested" in output
    assert names["history"].history["val_accuracy"][-1] > 0.85
    assert Logs(tmp_path / "tb_logs/notebook").steps()[-1] == 200


@pytest.mark.slow
@pytest.mark.skipif(h.BACKEND == "tensorflow", reason="TensorFlow is hidden")
@pytest.mark.parametrize(
    "arguments",
    [["benchmarks.device", "--seconds", "0"], ["keras_adamtype", "selftest"]],
)
def test_the_commands_need_no_tensorflow(arguments, tmp_path):
    script = (
        "import runpy, sys; sys.modules['tensorflow'] = None; "
        "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    )
    # JAX is the first choice, so it need not be named.
    backend = "" if h.BACKEND == "jax" else h.BACKEND
    environment = {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    output = h.run_python("-c", script, *arguments, "--rules", "SGD", **environment)
    assert output.count("| ok ") == 6
