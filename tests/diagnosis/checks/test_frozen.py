"""Replays some hundred recorded runs. After an intended change, run `make frozen`."""

import pytest

from suite import frozen

pytestmark = pytest.mark.only_on("tensorflow")


@pytest.mark.parametrize("name", ["seeded", "reports", "pretrained"])
def test_recorded_runs_give_their_frozen_findings(name):
    expected = (frozen.FOLDER / f"{name}.txt").read_text("utf-8")
    assert frozen.findings_in(frozen.FOLDER / f"{name}.npz") == expected
