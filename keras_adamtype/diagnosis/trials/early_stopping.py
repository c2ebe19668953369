"""Finds how long a run is that `EarlyStopping` will end, by running a copy of it."""

import math
from typing import Any

import keras

from keras_adamtype.backend import fit_hook
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.model.batches import restoring_dataset_state
from keras_adamtype.diagnosis.trials.runner import Experiment
from keras_adamtype.optimizers.schedules import Shape

_STOPPING_ARGUMENTS = "monitor", "min_delta", "patience", "baseline", "start_from_epoch"


def updates_until_stopped(run: Experiment, shape: Shape) -> int | None:
    """Train a copy of the model, and return its updates until `EarlyStopping` ends it.

    Return None if the run has no `EarlyStopping`, one epoch or no trainable weights.

    Args:
        run: The real run. Its `length` still counts all of its `epochs`.
        shape: The learning rate over that length.
    """
    arguments = run.data.arguments
    stoppers = [
        _fresh_copy(callback)
        for callback in fit_hook.callbacks_of(arguments)
        if isinstance(callback, keras.callbacks.EarlyStopping)
    ]
    first_epoch = arguments.get("initial_epoch", 0)
    epochs = arguments["epochs"] - first_epoch
    if not stoppers or epochs < 2:
        return None
    run.read(1)  # which builds the model
    if not run.model.trainable_variables:
        return None
    rates = shape.peak * shape.squeezed(epochs)
    with (
        restoring_dataset_state(arguments.get("x")),
        restoring_dataset_state(arguments.get("validation_data")),
        run.training_a_copy() as (copy, trial_optimizer, _),
    ):
        model_private.replace_optimizer(copy.model, trial_optimizer.optimizer)
        set_rate = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: trial_optimizer.set_rate(
                rates[epoch - first_epoch]
            )
        )
        callbacks = [set_rate, *stoppers]
        fit_arguments = arguments | {"callbacks": callbacks, "verbose": 0}
        # Not a subclass's `fit`, which has already prepared these arguments.
        history = keras.Model.fit(copy.model, **fit_arguments)
    return math.ceil(run.length * len(history.epoch) / epochs)


def _fresh_copy(stopper: Any) -> keras.callbacks.EarlyStopping:
    """Return an `EarlyStopping` with the same stopping rule and no history."""
    settings = {name: getattr(stopper, name) for name in _STOPPING_ARGUMENTS}
    return keras.callbacks.EarlyStopping(mode=stopper.mode, **settings)
