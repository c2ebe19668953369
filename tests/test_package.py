import re

import pytest

from tests import helpers as h

WITHOUT_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None\n"


def test_readme_snippet_runs_and_needs_tensorflow_only_there(tmp_path):
    snippet = re.search(
        r"```python\n(.*?)```", (h.ROOT / "README.md").read_text(), re.S
    )[1]
    setup = f"""
import os, keras, numpy as np
os.chdir({str(tmp_path)!r})
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
x, y = np.ones((64, 3)), np.ones((64, 1))
"""
    block = "" if h.BACKEND == "tensorflow" else WITHOUT_TENSORFLOW
    output = h.run_python("-W", "error::RuntimeWarning", "-c", block + setup + snippet)
    assert "loss" in output
    (log,) = tmp_path.rglob("events.out.tfevents.*")
    assert b"sum/oscillation" in log.read_bytes()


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
