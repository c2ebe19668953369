"""Several processes on loopback."""

import json
import math

import pytest

from tests import helpers as h
from tests.logs import Logs

SCRIPTS = h.ROOT / "tests/scripts"
# Processes on one machine, and on its CPU even if it has an accelerator.
LOCAL = {
    "JAX_PLATFORMS": "cpu",
    "KERAS_TORCH_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "no_proxy": "127.0.0.1",
    "http_proxy": "",
    "https_proxy": "",
}


@h.only_on("tensorflow")
@pytest.mark.slow
def test_two_workers_equal_one_device_and_only_the_chief_logs(tmp_path):
    cluster = {"worker": h.free_ports(2)}
    chief, other = h.last_lines(
        [
            h.start_python(
                SCRIPTS / "multi_worker.py",
                tmp_path / str(index),
                TF_CONFIG=json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": index}}
                ),
                **LOCAL,
            )
            for index in (0, 1)
        ]
    )
    assert chief == other
    assert not (tmp_path / "1").exists()
    references = {
        rule: h.reference_for(rule, h.variables(), global_clipnorm=2.0)
        for rule in h.RULES
    }
    references["guarded"] = h.reference_for("Adam", h.variables())
    references["keras"] = h.reference_for("Adam", h.variables(), bias_correction=True)
    for name, reference in references.items():
        for step in h.gradients(4):
            reference.step(h.flat(step))
        weights, terms, findings = chief[name]
        assert weights == pytest.approx(reference.x, abs=5e-6)
        assert terms == pytest.approx(reference.terms, rel=1e-4)
        assert findings == []
        assert Logs(tmp_path / "0" / name).steps() == [2, 4]
    weights = h.variables()
    h.train(h.auto(total_steps=4), weights, h.gradients(4))
    assert chief["auto"][0] == pytest.approx(h.flat(weights), abs=5e-6)
    assert chief["broken"] == [["non_finite", 3]]


@h.only_on("tensorflow")
@pytest.mark.slow
def test_a_parameter_server_loses_no_step():
    script = h.start_python(SCRIPTS / "parameter_server.py", *h.free_ports(3), **LOCAL)
    assert h.last_lines([script]) == [[300, 300, pytest.approx(3, abs=0.05)]]


@h.only_on("jax")
def test_two_jax_processes_equal_one_and_only_the_first_logs(tmp_path):
    script, (address,) = SCRIPTS / "jax_processes.py", h.free_ports(1)
    options = {"JAX_NUM_CPU_DEVICES": "2", **LOCAL}
    alone, *both = h.last_lines(
        [h.start_python(script, tmp_path / "alone", **LOCAL)]
        + [h.start_python(script, tmp_path / r, address, r, **options) for r in "01"]
    )
    assert not (tmp_path / "1").exists()
    assert alone["data_guarded"]["guard"]["skipped"] == 1
    assert ["non_finite", 19] in alone["data_stopped"]["findings"]
    assert [r[:2] for r in alone["model_recovered"]["recoveries"]] == [
        ["non_finite", 19]
    ]
    for name, expected in alone.items():
        numbers = pytest.approx(expected["numbers"], 1e-3, 1e-5, nan_ok=True)
        assert [each[name] for each in both] == [expected | {"numbers": numbers}] * 2
        assert (
            Logs(tmp_path / "0" / name).steps()
            == Logs(tmp_path / "alone" / name).steps()
        )


@h.only_on("torch")
@pytest.mark.skipif(h.IS_OLD_KERAS, reason="it has no DDP")
def test_pytorch_ranks_stop_and_recover_at_the_same_step(tmp_path):
    first, second = h.last_lines(
        [
            h.start_python(SCRIPTS / "torch_ranks.py", tmp_path, rank, **LOCAL)
            for rank in "01"
        ]
    )
    assert first == second
    assert first["stopped"][0] < 64
    assert first["failed"][0] == 128
    assert 100 < first["recovered"][0] < 128
    assert all(map(math.isfinite, first["recovered"]))
