"""Records what a user can see of a model, as named arrays."""

import keras
import numpy as np

from suite.generated import parts
from suite.generated.forms import BACKEND


def as_array(value):
    if isinstance(value, keras.Variable) or keras.ops.is_tensor(value):
        value = keras.ops.convert_to_numpy(value)
    return np.array(value, "float64")


def state_of(model):
    """Return the state of the model, its layers, its loss and its optimizer."""
    seen = {f"variable {i}, {v.name}": v for i, v in enumerate(model.variables)}
    seen["update count"] = model.optimizer.iterations
    for i, variable in enumerate(model.optimizer.variables):
        # Watching turns the sums on.
        if "term_sums" not in variable.name:
            seen[f"optimizer variable {i}"] = variable
    for i, variable in enumerate(model.metrics_variables):
        seen[f"metric variable {i}"] = variable
    for i, layer in enumerate(model.layers):
        seen[f"layer {i} is trainable"] = layer.trainable
        if isinstance(layer, parts.PythonCounter):
            seen["layer's count"] = layer.visible_state()
        for state in getattr(layer, "states", None) or []:
            seen["recurrent state"] = state
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            seen.update(layer.module.named_buffers())
    if isinstance(model.loss, parts.StatefulLoss):
        seen["loss's count"] = model.loss.visible_state()
    if hasattr(model, "fits"):
        seen["calls of fit"], seen["scaler"] = model.fits, model.scaler.mean
    if BACKEND == "torch":
        for i, variable in enumerate(model.trainable_variables):
            if variable.value.grad is not None:
                seen[f".grad {i}"] = variable.value.grad
    return {name: as_array(value) for name, value in seen.items()}


def next_random_numbers():
    """Draw once from each global stream."""
    return {name: as_array(draw()) for name, draw in parts.GLOBAL_STREAMS.items()}
