import json
import socket

import pytest

from tests import helpers as h
from tests.logs import Logs


@h.only_on("tensorflow")
def test_two_processes_equal_one_device_and_only_the_chief_logs(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
    ):
        cluster = {
            "worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (first, second)]
        }
    workers = [
        h.start_python(
            h.ROOT / "tests/scripts/multi_worker.py",
            tmp_path / str(index),
            TF_CONFIG=json.dumps(
                {"cluster": cluster, "task": {"type": "worker", "index": index}}
            ),
            no_proxy="127.0.0.1",
        )
        for index in (0, 1)
    ]
    try:
        chief, other = (json.loads(h.finish(w).splitlines()[-1]) for w in workers)
    finally:
        workers[1].kill()
    assert chief == other
    assert not (tmp_path / "1").exists()
    for rule in h.RULES:
        reference = h.reference_for(rule, h.variables(), global_clipnorm=2.0)
        for step in h.gradients(4):
            reference.step(h.flat(step))
        assert chief[rule][0] == pytest.approx(reference.x, abs=5e-6)
        assert chief[rule][1] == pytest.approx(reference.terms, rel=1e-4)
        assert Logs(tmp_path / "0" / rule).steps() == [2, 4]
