"""The table of runs whose files `tests/data/releases/<version>` holds.

To store a new release's files, add rows for it, and run this on each back end that the
rows name, with that release installed. It never overwrites a run.

    KERAS_BACKEND=jax python tests/stored/runs.py 0.4.0
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import keras
import numpy as np
from keras.optimizers import schedules

import keras_adamtype as ours
from keras_adamtype.cli import main

RELEASES = Path(__file__).parents[1] / "data/releases"


@keras.saving.register_keras_serializable(package="a_user")
class Blend(ours.GeneralizedAdam):
    """A user's rule, with both kinds of state and an argument of its own."""

    coordinate_state = ("fast", "slow")
    shared_state = ("norm_sum",)
    needs_gradient_norm = True

    def __init__(self, learning_rate=0.02, beta_1=0.5, mix=0.3, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.beta_1, self.mix, self.epsilon = beta_1, mix, 1e-3

    def update_shared_state(self, state, grad_norm_sq, t):
        return {"norm_sum": state["norm_sum"] + grad_norm_sq}

    def update_state(self, state, gradient, t):
        square = gradient * gradient
        return {
            "fast": 0.5 * (state["fast"] + square),
            "slow": 0.9 * state["slow"] + 0.1 * square,
        }

    def denominator(self, state, t):
        v = self.mix * state["fast"] + (1 - self.mix) * state["slow"]
        return keras.ops.sqrt(v + 0.01 * state["norm_sum"] / t) + self.epsilon


def data():
    x = np.sin(np.arange(96.0) ** 2).reshape(32, 3).astype("float32")
    return x, x[:, :2] * x[:, 1:]


def data_with_a_nan_sample():
    x, y = data()
    x[5] = np.nan
    return x, y


def linear_data():
    x = np.random.default_rng(0).normal(size=(256, 3)).astype("float32")
    return x, x[:, :1] - x[:, 1:2]


def other_targets():
    """Validation data that training does not fit, so that "auto" adds weight decay."""
    x, y = data()
    return x[::-1] + 0.1, y + 1


@dataclass(frozen=True)
class StoredRun:
    """How to build a stored run's model again, and how the run was resumed.

    Attributes:
        layers: Each `Dense` layer's name, units and activation.
        is_newly_initialized: Whether it starts from Keras' initializers, and not from
            fixed weights. Only then does "auto" add weight decay.
        initial_epoch: That of the resumed `fit`, which trains up to `epochs`. Since
            0.3, the run was saved in mid-run, at this epoch.
        loads_unbuilt: Whether the weights file is loaded into an unbuilt optimizer.
        atol: Of the resumed weights, against those that the release reached.
        rtol: Of the resumed terms.
        has_same_steps: False where later releases take other steps from the same state.
        added_zeros: The number of state entries that later releases have appended.
        in_ci: Whether CI resumes it. CI opens every file.
    """

    release: str
    optimizer: Callable
    layers: tuple = (("hidden", 4, "tanh"), ("out", 2, None))
    is_newly_initialized: bool = False
    data: Callable = data
    validation_data: Callable = lambda: None
    callbacks: Callable = list
    batch_size: int = 4
    initial_epoch: int = 0
    epochs: int = 1
    update_freq: int = 50
    recover: bool = False
    saved_on: str = "jax"
    loads_unbuilt: bool = False
    atol: float = 1e-5
    rtol: float = 1e-3
    has_same_steps: bool = True
    added_zeros: int = 0
    in_ci: bool = False


def _scheduled_amsgrad():
    rate = schedules.InverseTimeDecay(0.02, 50, 1.0)
    return ours.AMSGrad(rate, schedules.CosineDecay(0.9, 200), bias_correction=True)


def _too_high():
    return schedules.CosineDecay(30.0, 400)


def _adamw_with_exclusions():
    optimizer = ours.AdamW(0.01, weight_decay=0.3, guard=True)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def _keeps_the_highest_loss():
    options = {"mode": "max", "patience": 99, "restore_best_weights": True}
    return [keras.callbacks.EarlyStopping("loss", **options)]


# Two commits were released as 0.1.0. The first one's logs have no findings.
_early_0_1 = partial(StoredRun, "0.1.0", update_freq=4, loads_unbuilt=True)
_late_0_1 = partial(StoredRun, "0.1.0", atol=1e-6)
_of_0_2 = partial(StoredRun, "0.2.0", recover=True, rtol=1e-2)
_of_0_3 = partial(
    StoredRun,
    "0.3.0",
    layers=(("hidden", 6, "relu"), ("out", 1, None)),
    data=linear_data,
    batch_size=16,
    initial_epoch=4,
    epochs=8,
    update_freq=16,
    atol=2e-5,
    rtol=1e-2,
)
_of_0_4 = partial(
    StoredRun, "0.4.0", initial_epoch=6, epochs=12, update_freq=8, saved_on="tensorflow"
)
_auto_of_0_4 = partial(
    _of_0_4,
    is_newly_initialized=True,
    validation_data=other_targets,
    has_same_steps=False,
)

RUNS = {
    "AMSGrad": _early_0_1(_scheduled_amsgrad, saved_on="tensorflow", in_ci=True),
    "Adam": _early_0_1(
        lambda: ours.Adam(
            0.02, bias_correction=False, weight_decay=0.1, gradient_accumulation_steps=3
        )
    ),
    "NosAdam": _early_0_1(
        lambda: ours.NosAdam(0.05, gamma=0.5, use_ema=True, ema_momentum=0.5),
        saved_on="torch",
    ),
    "ClippedSGD": _early_0_1(
        lambda: ours.ClippedSGD(0.05, gamma=0.3), saved_on="tensorflow"
    ),
    # Keras' LossScaleOptimizer takes state only once it is built.
    "AdaGrad": _early_0_1(
        lambda: keras.optimizers.LossScaleOptimizer(ours.AdaGrad(0.05), 8.0),
        loads_unbuilt=False,
    ),
    "Blend": _early_0_1(lambda: Blend(mix=0.6), saved_on="torch"),
    "guarded": _late_0_1(
        lambda: ours.Adam(1e-6, bias_correction=False, guard=True),
        data=data_with_a_nan_sample,
    ),
    "keras_adam": _late_0_1(lambda: keras.optimizers.Adam(1e-6)),
    "not_finite": _late_0_1(lambda: ours.SGD(50.0)),
    # Back ends differ in the last bit, which 16-bit state may round either way.
    "small_state": _of_0_2(
        lambda: ours.AMSGrad(0.01, state_dtype="bfloat16", guard=True), atol=1e-3
    ),
    "lowered_schedule": _of_0_2(lambda: ours.HeavyBall(_too_high()), in_ci=True),
    "keras_lowered_schedule": _of_0_2(lambda: keras.optimizers.SGD(_too_high())),
    "bad_batch": _of_0_2(lambda: keras.optimizers.Adam(0.01)),
    "auto": _of_0_3(
        lambda: ours.AMSGrad("auto"), has_same_steps=False, added_zeros=6, in_ci=True
    ),
    "AdamW": _of_0_3(lambda: ours.AdamW(0.01, amsgrad=True)),
    "RMSprop": _of_0_3(lambda: ours.RMSprop(0.003, momentum=0.9, centered=True)),
    # No signal gets past its first layer, so its log holds the scores of linear probes.
    "scores": _of_0_3(lambda: keras.optimizers.Adam(0.01)),
    "auto_with_decay": _auto_of_0_4(lambda: ours.AMSGrad("auto"), in_ci=True),
    "auto_with_guard": _auto_of_0_4(
        lambda: ours.Adam("auto", guard=True, rate_scale=0.5, total_steps=96),
        data=data_with_a_nan_sample,
        # No epoch improves on the first, so "auto" has cut its rate.
        callbacks=lambda: [keras.callbacks.EarlyStopping("loss", 9.0, patience=20)],
    ),
    "guard_with_exclusions": _of_0_4(
        _adamw_with_exclusions, data=data_with_a_nan_sample, in_ci=True
    ),
    # That release charted the first and the last of these under one tag.
    "name_collision": _of_0_4(
        lambda: ours.Adam(1e-6),
        layers=(("dense_0", 4, "tanh"), ("dense_1", 3, "tanh"), ("dense", 2, None)),
        initial_epoch=25,
        epochs=26,
        update_freq=100,
        saved_on="torch",
    ),
    "restored_weights": _of_0_4(
        lambda: ours.Adam(0.01), callbacks=_keeps_the_highest_loss, saved_on="jax"
    ),
}


def folder_of(name):
    return RELEASES / RUNS[name].release / name


def new_model(name):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(units, activation, name=layer_name)
        for layer_name, units, activation in RUNS[name].layers
    ]
    model = keras.Sequential([keras.Input((3,)), *layers], name="net")
    if not RUNS[name].is_newly_initialized:
        weights = model.get_weights()
        model.set_weights(
            [np.cos(1 + np.arange(w.size)).reshape(w.shape) for w in weights]
        )
    model.compile(RUNS[name].optimizer(), "mse")
    return model


def _fit(model, run, log_dir, initial_epoch, *callbacks):
    monitor = ours.ConvergenceMonitor(
        log_dir, run.update_freq, verbose=False, recover=run.recover
    )
    model.fit(
        *run.data(),
        batch_size=run.batch_size,
        epochs=run.epochs,
        initial_epoch=initial_epoch,
        validation_data=run.validation_data(),
        callbacks=[monitor, *run.callbacks(), *callbacks],
        shuffle=False,
        verbose=0,
    )
    return monitor


def resume(model, name, log_dir):
    """Copy the run's logs to `log_dir`, train on, and return the monitor."""
    shutil.copytree(folder_of(name) / "logs", log_dir, dirs_exist_ok=True)
    return _fit(model, RUNS[name], log_dir, RUNS[name].initial_epoch)


def state(model):
    """Return the weights, then the optimizer's variables, as one list of floats."""
    variables = model.weights + model.optimizer.variables
    wide = [keras.ops.convert_to_numpy(keras.ops.cast(v, "float32")) for v in variables]
    return np.concatenate([*map(np.ravel, wide)]).tolist()


def report(name, *options):
    """Return what `keras-adamtype report` prints of the run's logs."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["report", str(folder_of(name) / "logs"), *options]) == 0
    return printed.getvalue()


def store(name):
    """Train up to `initial_epoch`, save everything, and write down what came of it."""
    run, folder, model = RUNS[name], folder_of(name), new_model(name)
    folder.mkdir(parents=True)

    def stop(epoch, logs):
        model.stop_training = epoch + 1 == run.initial_epoch

    stopping = keras.callbacks.LambdaCallback(on_epoch_end=stop)
    _fit(model, run, folder / "logs", 0, stopping)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    if run.saved_on == "tensorflow":
        import tensorflow as tf

        tf.train.Checkpoint(model=model).write(str(folder / "tensorflow"))
    (reported,) = json.loads(report(name, "--json"))
    # The rest of a report is worked out anew from these, which the logs hold.
    logged = "findings", "hints", "guard", "recoveries", "lost", "examined", "scores"
    expected = {
        "report": {key: reported[key] for key in ("optimizer", "step", "terms")}
        | {"diagnosis": {key: reported["diagnosis"][key] for key in logged}},
        "config": model.optimizer.get_config(),
        "history": model.history.history,
        "state": state(model),
    }
    with tempfile.TemporaryDirectory() as log_dir:
        expected["resumed_terms"] = resume(model, name, log_dir).history[-1]
    expected["resumed_weights"] = state(model)[: model.count_params()]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for each, stored in RUNS.items():
        if (stored.release, stored.saved_on) == (sys.argv[1], keras.backend.backend()):
            store(each)
