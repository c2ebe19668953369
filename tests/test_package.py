import importlib.metadata
import pkgutil
import re

import keras
import numpy as np
import pytest

import keras_adamtype
from tests import helpers as h
from tests.logs import Logs

WITHOUT_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None\n"


@pytest.mark.each_backend
def test_readme_snippet_runs_and_needs_tensorflow_only_there(tmp_path):
    snippet = re.search(
        r"```python\n(.*?)```", (h.ROOT / "README.md").read_text(), re.S
    )[1]
    setup = f"""
import os, keras, numpy as np
os.chdir({str(tmp_path)!r})
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "softmax")])
model.set_weights([0 * w for w in model.get_weights()])
y = np.arange(64) % 2
x = np.outer(2 * y - 1, np.ones(3))
"""
    block = "" if h.BACKEND == "tensorflow" else WITHOUT_TENSORFLOW
    h.run_python("-W", "error::RuntimeWarning", "-c", block + setup + snippet)
    (log,) = tmp_path.rglob("events.out.tfevents.*")
    logs = Logs(log.parent)
    assert logs.steps() == [2]
    # The kernel starts at 0 and moves little, so each of its six gradients is near ±½.
    assert logs.last("sum/grad_norm_sq") == pytest.approx(2 * 6 * 0.5**2, rel=0.05)


@h.only_on("jax")
@pytest.mark.parametrize(
    "imports",
    [
        "keras_adamtype, keras",
        "keras, keras_adamtype",
        "keras_adamtype.sampling, keras",
    ],
)
def test_importing_registers_the_optimizers(imports):
    code = f"import {imports}; print(keras.saving.get_custom_objects())"
    assert "rules.Adam" in h.run_python("-c", WITHOUT_TENSORFLOW + code)


@h.only_on("jax")
@pytest.mark.skipif(h.IS_OLD_KERAS, reason="it cannot read the saved layers")
def test_a_back_end_that_cannot_train_still_predicts():
    code = """
import keras_adamtype, keras, numpy as np
model = keras.saving.load_model("tests/data/releases/0.1.0/AMSGrad/model.keras")
print(*model.predict(np.ones((1, 3)), verbose=0)[0])
try:
    model.optimizer.apply(model.get_weights(), model.weights)
except NotImplementedError as error:
    print(error)
"""
    prediction, error = h.run_python("-c", code, KERAS_BACKEND="numpy").splitlines()
    model = keras.saving.load_model(
        h.ROOT / "tests/data/releases/0.1.0/AMSGrad/model.keras"
    )
    expected = h.flat([model(np.ones((1, 3)))])
    assert [*map(float, prediction.split())] == pytest.approx(expected, abs=1e-6)
    assert "tensorflow, jax and torch" in error


@pytest.mark.parametrize(
    "path",
    [
        "optimizers.base.GeneralizedAdam",
        "optimizers.conversion.from_keras",
        "optimizers.rules.AMSGrad",
        "sampling.iid_batches",
    ],
)
def test_released_import_paths(path):
    public = getattr(keras_adamtype, path.rpartition(".")[2])
    assert pkgutil.resolve_name(f"keras_adamtype.{path}") is public


@h.once
@pytest.mark.slow
def test_the_installed_tensorboard_starts():
    version = h.run_python("-m", "tensorboard.main", "--version").strip()
    assert version == importlib.metadata.version("tensorboard")
