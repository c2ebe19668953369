"""The runs whose files `tests/data/release_686f2f4` holds, saved half-way.

They were made with that release installed:

    KERAS_BACKEND=jax python -m tests.stored.automatic_runs tests/data/release_686f2f4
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
from tests.stored.recovered_runs import state

EPOCHS, SAVED_AT = 8, 4
OPTIMIZERS = {
    "auto": lambda: ours.AMSGrad("auto"),
    "AdamW": lambda: ours.AdamW(0.01, amsgrad=True),
    "RMSprop": lambda: ours.RMSprop(0.003, momentum=0.9, centered=True),
    "scores": lambda: keras.optimizers.Adam(0.01),
}


def new_model(name):
    keras.utils.set_random_seed(0)
    # No signal gets past these biases, so the run is probed.
    bias = keras.initializers.Constant(-30.0 * (name == "scores"))
    hidden = keras.layers.Dense(6, "relu", bias_initializer=bias, name="hidden")
    layers = [keras.Input((3,)), hidden, keras.layers.Dense(1, name="out")]
    model = keras.Sequential(layers, name="net")
    model.compile(OPTIMIZERS[name](), "mse")
    return model


def fit(model, folder, *callbacks, initial_epoch=0):
    x = np.random.default_rng(0).normal(size=(256, 3)).astype("float32")
    monitor = ours.ConvergenceMonitor(folder, 16, verbose=False)
    options = {"shuffle": False, "initial_epoch": initial_epoch}
    model.fit(x, x[:, :1] - x[:, 1:2], 16, EPOCHS, 0, [monitor, *callbacks], **options)
    return monitor


def _save(name, folder):
    model = new_model(name)

    def stop(epoch, _):
        model.stop_training = epoch + 1 == SAVED_AT

    fit(model, folder / "logs", keras.callbacks.LambdaCallback(on_epoch_end=stop))
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["report", str(folder / "logs"), "--json"])
    (report,) = json.loads(printed.getvalue())
    expected = {key: report["diagnosis"][key] for key in ("findings", "scores")}
    expected |= {"state": state(model), "terms": report["terms"]}
    with tempfile.TemporaryDirectory() as logs:
        shutil.copytree(folder / "logs", logs, dirs_exist_ok=True)
        expected["resumed_terms"] = fit(model, logs, initial_epoch=SAVED_AT).history[-1]
    expected["resumed_weights"] = state(model)[: model.count_params()]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for each in OPTIMIZERS:
        Path(sys.argv[1], each).mkdir(parents=True)
        _save(each, Path(sys.argv[1], each))
