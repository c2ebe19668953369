import pytest


@pytest.fixture(autouse=True)
def _no_swallowed_fault(capsys):
    yield
    assert "could not" not in capsys.readouterr().err
