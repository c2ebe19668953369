"""Listens to a model's loss and an optimizer's gradients, and changes neither."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_adamtype.backend.patches import intercepted, patched

# Called as a training step begins, and returns what to call with that step's loss.
LossListener = Callable[[], Callable[[Any], None]]

_USUAL_NAMES = ("loss", "total_loss")


def loss_name(model: Any, logged: Iterable[str], wanted: str | None) -> str | None:
    """Return which of a step's logs is its loss: by default, the first so named."""
    names = {name for name in logged if not name.startswith("val_")}
    in_order = [*_USUAL_NAMES, *(m.name for m in model.metrics), *sorted(names)]
    candidates = [wanted] if wanted else [x for x in in_order if "loss" in x]
    return next((name for name in candidates if name in names), None)


class LossTap:
    """Hears the loss of each training step. Evaluation is not heard.

    It listens to what the loss's metric is given, since the logs hold a running mean.
    """

    def __init__(self, model: Any, listener: LossListener, wanted: str | None) -> None:
        self._listener, self._wanted = listener, wanted
        self._certain = (wanted,) if wanted else _USUAL_NAMES
        self._trackers = [
            m
            for m in model.metrics
            if ("loss" in m.name or m.name == wanted)
            # One that compares targets with predictions is given no loss.
            and not isinstance(m, keras.metrics.MeanMetricWrapper)
        ]
        # By thread, as TensorFlow traces each replica in its own.
        self._open: dict[int, tuple[Callable[[Any], None], dict[str, Any]]] = {}
        self._untap = contextlib.ExitStack()

    def __call__(self, model: Any, step: Any, *arguments: Any) -> Any:
        if not self._open:
            tap = intercepted(self._trackers, "update_state", self._hear)
            self._untap.enter_context(tap)
        heard: dict[str, Any] = {}
        report = self._listener()
        self._open[threading.get_ident()] = report, heard
        try:
            result = step(*arguments)
        finally:
            del self._open[threading.get_ident()]
            if not self._open:
                self._untap.close()
        logs = result[0] if isinstance(result, tuple) else result
        is_open = heard.keys().isdisjoint(self._certain) and isinstance(logs, dict)
        if is_open and (name := loss_name(model, logs, self._wanted)):
            # A step may log a metric under another name, or a value with no metric.
            others = [x for k, x in heard.items() if k not in logs]
            report(heard.get(name, (others or [logs[name]])[0]))
        return result

    def _hear(
        self, tracker: Any, update: Any, values: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if opened := self._open.get(threading.get_ident()):
            report, heard = opened
            if tracker.name in self._certain and heard.keys().isdisjoint(self._certain):
                report(values)
            heard.setdefault(tracker.name, values)
        return update(values, *args, **kwargs)


def hearing_gradients(
    optimizer: Any, hear: Callable[[list[Any], Any], None]
) -> contextlib.AbstractContextManager[None]:
    """Call `hear` before each step with the rate and the (gradient, variable) pairs."""
    step = optimizer._backend_update_step

    def heard_step(grads: Any, variables: Any, learning_rate: Any) -> Any:
        hear(list(zip(grads, variables, strict=True)), learning_rate)
        return step(grads, variables, learning_rate)

    return patched(optimizer, _backend_update_step=heard_step)
