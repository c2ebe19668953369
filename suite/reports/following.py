"""Repeats a whole run with the cure that a trial of `investigate` has found."""

import contextlib
import re
import warnings

import keras

from keras_adamtype.diagnosis.backend import swaps
from keras_adamtype.diagnosis.measure.layers import noise_layers


def error_after(build, finding, seed):
    """Return None where the finding is not a trial's, and its cure needs a person."""
    if not finding.message.startswith("With "):
        return None
    keras.utils.set_random_seed(seed)
    program, context = build(False), contextlib.nullcontext()
    model, arguments = program.model, program.arguments
    optimizer, loss = model.optimizer, model.loss
    match finding.kind:
        case "wrong_loss":
            loss = eval(re.search(r"`loss=(.*)`", finding.advice)[1])
        case "penalty_too_strong":
            context = swaps.without_penalties(model, [optimizer])
        case "too_much_noise":
            context = swaps.in_mode(noise_layers(model), training=False)
        case "frozen_layers":
            model.trainable = True
        case "unscaled_inputs":
            norm, x = keras.layers.Normalization(), arguments["x"]
            norm.adapt(x if hasattr(x, "shape") else x.map(lambda x, *_: x))
            model = keras.Sequential([norm, model])
        case _:
            rate = float(
                re.search(r"(learning_rate=|peaks at )([\d.e-]*\d)", finding.advice)[2]
            )
            optimizer = type(optimizer).from_config(
                optimizer.get_config() | {"learning_rate": rate}
            )
            kind = keras.callbacks.LearningRateScheduler
            given = arguments.get("callbacks", [])
            arguments["callbacks"] = [x for x in given if not isinstance(x, kind)]
    with context, warnings.catch_warnings(action="ignore"):
        metrics = program.model.get_compile_config()["metrics"]
        model.compile(
            optimizer, loss, metrics=keras.saving.deserialize_keras_object(metrics)
        )
        model.fit(**arguments, verbose=0)
    return float(program.error(model))
