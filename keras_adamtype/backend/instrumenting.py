"""Listens to a model's loss and an optimizer's gradients, and changes neither."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Buffer

# Called as a training step begins, and returns what to call with that step's loss.
LossListener = Callable[[], Callable[[Any], None]]

_LOSS_METRICS = ("loss", "total_loss")


def train_function(
    model: Any, buffers: Sequence[Buffer], listener: LossListener
) -> Any:
    """Return a train function that may write to `buffers` and reports its loss."""
    trackers = [m for m in model.metrics if m.name in _LOSS_METRICS]
    step, tap = model.train_step, _LossTap(trackers, listener)

    @functools.wraps(step)
    def reporting_step(*arguments: Any) -> Any:
        with tap.open():
            return step(*arguments)

    compile_step = functools.partial(keras_private.new_train_function, model)
    return ops.carrying(buffers, reporting_step, compile_step)


class _LossTap:
    """Hears what a training step gives the metric `loss`. Evaluation is not heard.

    `logs["loss"]` would be a running mean, and reading it waits for the device.
    """

    def __init__(self, trackers: list[Any], listener: LossListener) -> None:
        self._trackers, self._listener = trackers, listener
        # By thread, as TensorFlow traces each replica in its own.
        self._open: dict[int, Callable[[Any], None] | None] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        for tracker in self._trackers:
            vars(tracker)["update_state"] = functools.partial(self._hear, tracker)
        self._open[threading.get_ident()] = self._listener()
        try:
            yield
        finally:
            del self._open[threading.get_ident()]
            for tracker in self._trackers if not self._open else ():
                del vars(tracker)["update_state"]

    def _hear(self, tracker: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if report := self._open.get(threading.get_ident()):
            self._open[threading.get_ident()] = None
            report(values)
        return type(tracker).update_state(tracker, values, *args, **kwargs)


@contextlib.contextmanager
def hearing_gradients(
    optimizer: Any, hear: Callable[[list[Any], Any], None]
) -> Iterator[None]:
    """Call `hear` before each step with the rate and the (gradient, variable) pairs."""
    step = optimizer._backend_update_step

    def heard_step(grads: Any, variables: Any, learning_rate: Any) -> Any:
        hear(list(zip(grads, variables, strict=True)), learning_rate)
        return step(grads, variables, learning_rate)

    vars(optimizer)["_backend_update_step"] = heard_step
    try:
        yield
    finally:
        del vars(optimizer)["_backend_update_step"]
