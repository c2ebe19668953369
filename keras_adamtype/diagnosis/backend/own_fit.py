"""Runs an overridden `fit`, on a copy of the model, as far as Keras' own."""

import inspect
from typing import Any

import keras

from keras_adamtype.backend.fit_hook import FitReached, stopping_at_fit


def has_own_fit(model: keras.Model) -> bool:
    """Whether the model's class overrides `fit`."""
    return type(model).fit is not keras.Model.fit


def arguments_passed_on(copy: Any, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Run an overridden `fit` until it calls Keras' own, and return what that gets.

    A KerasHub task's `fit` prepares the data so. It is the user's code, so `copy` must
    be a copy of their model. Return None if the `fit` has a loop of its own instead.
    """
    # One that never names `fit` would only train at length.
    if "fit" not in inspect.unwrap(type(copy).fit).__code__.co_names:
        return None
    try:
        with stopping_at_fit(copy):
            copy.fit(**arguments)
    except FitReached as reached:
        return dict(reached.args[0])
    return None
