"""`ConvergenceMonitor(terms=False)`."""

import keras
import pytest

from keras_adamtype import Adam, ConvergenceMonitor, cli
from tests import helpers as h
from tests.logs import Logs

pytestmark = pytest.mark.filterwarnings("error:ConvergenceMonitor")
ours_and_keras_adam = pytest.mark.parametrize(
    "make", [Adam, keras.optimizers.Adam], ids=["ours", "keras"]
)


@ours_and_keras_adam
@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"learning_rate": 1e-7}, "rate_too_low"),
        ({"epsilon": 1e3}, "epsilon_too_large"),
    ],
)
@pytest.mark.matrix
def test_the_findings_are_the_same_with_and_without_terms(
    make, options, kind, tmp_path, capsys
):
    found = []
    for terms in True, False:
        monitor = ConvergenceMonitor(tmp_path / str(terms), verbose=False, terms=terms)
        h.fit(h.small_model(make(**options)), monitor, epochs=7, batch_size=1)
        found.append([str(each) for each in monitor.diagnosis.findings])
    assert found[0] == found[1]
    assert monitor.diagnosis.findings[0].kind == kind
    assert (monitor.history, monitor.diagnosis.status) == ([], "not_applicable")
    logs = Logs(tmp_path / "False")
    assert logs.steps("0 Overview/1 log10 loss") == [100, 200, 224]
    assert logs.steps("1 Gradient norm/net/out/kernel") == [100, 200, 224]
    assert not [tag for tag in logs.tags if tag.startswith(("sum/", "effective"))]
    assert cli.main(["report", str(tmp_path / "False")]) == 0
    assert kind in capsys.readouterr().out


@ours_and_keras_adam
@pytest.mark.matrix
def test_one_model_can_alternate_between_terms_and_no_terms(make, tmp_path):
    model = h.small_model(make())
    for terms in False, True, False, True:
        monitor = ConvergenceMonitor(tmp_path, verbose=False, terms=terms)
        h.fit(model, monitor)
    assert monitor.history[-1]["steps"] == 16
    assert monitor.diagnosis.examined == 32
