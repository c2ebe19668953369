"""The runs whose files `tests/data/release_c8a6ed0` holds.

They were made with that release installed:

    KERAS_BACKEND=jax python -m tests.stored.recovered_runs tests/data/release_c8a6ed0
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import keras_adamtype as ours
from keras_adamtype.cli import main
from tests.stored import runs

EPOCHS = 20


def _too_high():
    return keras.optimizers.schedules.CosineDecay(30.0, 400)


OPTIMIZERS = {
    "small_state": lambda: ours.AMSGrad(0.01, state_dtype="bfloat16", guard=True),
    "lowered_schedule": lambda: ours.HeavyBall(_too_high()),
    "keras_lowered_schedule": lambda: keras.optimizers.SGD(_too_high()),
    "bad_batch": lambda: keras.optimizers.Adam(0.01),
}


def new_model(name):
    model = runs.new_model("Adam")
    model.compile(OPTIMIZERS[name](), "mse")
    return model


def fit(model, folder, epochs=1, is_spoilt=False):
    x, y = runs.data()
    x[9] *= np.nan if is_spoilt else 1
    monitor = ours.ConvergenceMonitor(folder, 50, verbose=False, recover=True)
    model.fit(x, y, 4, epochs, 0, [monitor], shuffle=False)
    return monitor


def state(model):
    variables = model.weights + model.optimizer.variables
    wide = [keras.ops.convert_to_numpy(keras.ops.cast(v, "float32")) for v in variables]
    return np.concatenate([*map(np.ravel, wide)]).tolist()


def _save(name, folder):
    model = new_model(name)
    fit(model, folder / "logs", EPOCHS)
    if name == "bad_batch":
        fit(model, folder / "logs", 2, is_spoilt=True)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["report", str(folder / "logs"), "--json"])
    (report,) = json.loads(printed.getvalue())
    expected = {key: report["diagnosis"][key] for key in ("recoveries", "lost")}
    expected |= {"state": state(model), "terms": report["terms"]}
    with tempfile.TemporaryDirectory() as logs:
        shutil.copytree(folder / "logs", logs, dirs_exist_ok=True)
        expected["resumed_terms"] = fit(model, logs).history[-1]
    expected["resumed_weights"] = state(model)[: model.count_params()]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for each in OPTIMIZERS:
        Path(sys.argv[1], each).mkdir(parents=True)
        _save(each, Path(sys.argv[1], each))
