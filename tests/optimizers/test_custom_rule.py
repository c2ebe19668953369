import re

import keras
import numpy as np
import pytest

from keras_adamtype import ConvergenceMonitor
from tests import helpers as h
from tests.logs import Logs
from tests.reference import Reference


@pytest.fixture(scope="module")
def yogi():
    page, names = (h.ROOT / "docs/custom-rules.md").read_text(), {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    return names["Yogi"]


class YogiReference(Reference):
    def denominator(self, g, t):
        self.v = self.v + np.where(g**2 > self.v, 0.2, -0.2) * g**2
        return np.sqrt(self.v) + 1e-3


def test_documented_rule_matches_its_reference(yogi):
    weights, optimizer = h.variables(), yogi(0.05, beta_2=0.8, track_terms=True)
    reference = YogiReference("Yogi", h.flat(weights), 0.05, beta_1=0.9)
    h.train(optimizer, weights, h.gradients(25), reference)
    h.assert_matches(optimizer, weights, reference)


def test_documented_rule_is_saved_and_monitored(yogi, tmp_path):
    model = h.small_model(yogi(beta_2=0.8, sqrt_decay=True))
    h.fit(model)
    model.save(tmp_path / "m.keras")
    resumed = keras.saving.load_model(tmp_path / "m.keras")
    h.fit(model)
    h.fit(resumed, ConvergenceMonitor(tmp_path))
    np.testing.assert_allclose(
        h.flat(resumed.weights), h.flat(model.weights), atol=1e-6
    )
    assert Logs(tmp_path).steps("effective_stepsize/median") == [16]
