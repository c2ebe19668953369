"""Shows the diagnosis the batches that `fit` and `evaluate` are about to use.

A generator or a dataset cannot be read ahead without changing the run. So its batches
are looked at on their way into the model's train or test function.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.patches import model_cache
from keras_adamtype.backend.train_function import StepWrapping
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.active import model_ops


class _BatchObservers:
    """The functions that are to see a model's next training batches."""

    def __init__(self) -> None:
        self.functions: list[Callable[[Any], bool]] = []

    def show(self, batch: Any) -> bool:
        """Show a batch to every observer. Return whether any of them wants more."""
        self.functions = [observe for observe in self.functions if observe(batch)]
        return bool(self.functions)


@contextlib.contextmanager
def peeking(model: keras.Model, observe: Callable[[Any], bool]) -> Iterator[None]:
    """Show `observe` each training batch, for as long as it returns True.

    This works only while the model's train function is wrapped (`StepWrapping`).
    """
    observers = model_cache(model, _BatchObservers)
    wrapping = model_cache(model, StepWrapping)

    def peek(*arguments: Any) -> Any:
        if not observers.functions:
            return arguments
        return model_ops.peek(model, observers.show, *arguments)

    observers.functions.append(observe)
    wrapping.before_call = peek
    try:
        yield
    finally:
        observers.functions = [x for x in observers.functions if x is not observe]
        if not observers.functions:
            wrapping.before_call = None


@contextlib.contextmanager
def peeking_at_tests(
    model: keras.Model, observe: Callable[[Any], bool]
) -> Iterator[None]:
    """Show `observe` each validation batch, for as long as it returns True."""
    original = model.test_function

    def observe_one(batch: Any) -> bool:
        if not (wants_more := observe(batch)):
            model.test_function = original
        return wants_more

    def test_function(*arguments: Any) -> Any:
        return original(*model_ops.peek(model, observe_one, *arguments))

    model.test_function = test_function
    try:
        yield
    finally:
        if model.test_function is test_function:
            model.test_function = original


def is_between_steps(model: keras.Model) -> bool:
    """Whether `fit` is between steps, where only user code would set a variable."""
    wrapping = model_cache(model, StepWrapping)
    is_busy = (
        wrapping.is_running
        or wrapping.installed is None
        or keras_private.is_stateless()
    )
    return not is_busy and model_private.is_synced(model)
