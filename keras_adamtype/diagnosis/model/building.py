"""Builds the layers that TensorFlow's `fit` would leave to its first step.

The monitor needs the first weights before that step. A copy of the model is called to
find the shapes. Each of the user's layers then gets the one call of `build` that the
first step would have given it, and no other call.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from keras_adamtype.backend.fit_hook import has_own_step
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.active import model_ops
from keras_adamtype.diagnosis.backend.copying import CannotCopy
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.copies import ModelCopy, unbuilt_layers


class _ReachedTheModel(BaseException):
    """Ends a copy's call before it makes weights that would only be thrown away."""


def build_layers(model: keras.Model, data: Any) -> None:
    """Build the model's layers for `data`, a batch as `train_step` gets it."""
    while unbuilt := unbuilt_layers(model):
        for build in _pending_builds(model, unbuilt, data):
            build()
        # A layer that is never called stays unbuilt.
        if unbuilt_layers(model) == unbuilt:
            return


def _pending_builds(
    model: keras.Model, unbuilt: list[Any], data: Any
) -> list[Callable[[], None]]:
    """Call a copy of the model, and return a `build` for each unbuilt layer reached."""
    builds: list[Callable[[], None]] = []

    def record_build(layer: Any, build: Callable[[Any], None], call: Any) -> None:
        builds.append(model_private.deferred_build(layer, call))
        if layer is model:
            raise _ReachedTheModel
        build(call)

    copy = ModelCopy.sharing_variables(model)
    copy.tap_method(unbuilt, model_private.BUILD_METHOD, record_build)
    # A custom step has called its layers by the time that it wants an optimizer.
    with contextlib.suppress(_ReachedTheModel, CannotCopy), copy.calling():
        if has_own_step(model):
            model_ops.build_step(copy.model, arrays.as_tensors(data))
        else:
            x = arrays.as_tensors(Batch.of(data).x)
            model_private.call_symbolically(copy.model, x, training=True)
    return builds
