"""Shows the diagnosis the batches that `fit` and `evaluate` are about to use."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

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
        """Show each the batch. Return whether any of them wants more."""
        self.functions = [observe for observe in self.functions if observe(batch)]
        return bool(self.functions)


@contextlib.contextmanager
def peeking(model: Any, observe: Callable[[Any], bool]) -> Iterator[None]:
    """Show `observe` a wrapped step's batches, for as long as it returns True."""
    observers, wrapping = (
        model_cache(model, _BatchObservers),
        model_cache(model, StepWrapping),
    )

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


def is_between_steps(model: Any) -> bool:
    """Whether it is neither a step nor Keras that would now be setting a variable."""
    state = model_cache(model, StepWrapping)
    is_busy = (
        state.is_running or state.installed is None or keras_private.is_stateless()
    )
    return not is_busy and model_private.is_synced(model)


@contextlib.contextmanager
def peeking_at_tests(model: Any, observe: Callable[[Any], bool]) -> Iterator[None]:
    """Show `observe` the test function's batches, for as long as it returns True."""
    plain = model.test_function

    def observe_one(batch: Any) -> bool:
        if not (wants_more := observe(batch)):
            model.test_function = plain
        return wants_more

    def test_function(*arguments: Any) -> Any:
        return plain(*model_ops.peek(model, observe_one, *arguments))

    model.test_function = test_function
    try:
        yield
    finally:
        if model.test_function is test_function:
            model.test_function = plain
