"""Reads the loss of each training step, of which Keras logs only a running mean."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

import keras

from keras_adamtype.backend.patches import intercepted
from keras_adamtype.backend.protocol import Step, Tensor

# Is given the loss of one training step.
LossReport = Callable[[Tensor], None]
# Is called as a training step begins, and returns where to report that step's loss.
LossListener = Callable[[], LossReport]
_USUAL_NAMES = ("loss", "total_loss")


def loss_name(model: Any, logged: Iterable[str], wanted: str | None) -> str | None:
    """Return the name under which a step logs its training loss, or None.

    That is `wanted`, if the user gave a name. Otherwise it is "loss", "total_loss", or
    the first other name that contains "loss", in the order of the model's metrics.
    """
    names = {name for name in logged if not name.startswith("val_")}
    in_order = [*_USUAL_NAMES, *(m.name for m in model.metrics), *sorted(names)]
    candidates = [wanted] if wanted else [x for x in in_order if "loss" in x]
    return next((name for name in candidates if name in names), None)


class LossObserver:
    """Reports the loss of each training step, as the `around` of a `StepWrapper`.

    While a step runs or is traced, it intercepts `update_state` of the metrics that
    may track the loss. Evaluation uses the same metrics, and is not reported.

    Args:
        model: The model that is trained.
        listener: Says where to report each step's loss.
        wanted: The name of the loss in the logs, or None to find it by `loss_name`.
    """

    def __init__(self, model: Any, listener: LossListener, wanted: str | None) -> None:
        self._listener = listener
        self._wanted = wanted
        # A metric with one of these names is the loss, whatever the step logs.
        self._certain_names = (wanted,) if wanted else _USUAL_NAMES
        self._trackers = [
            m
            for m in model.metrics
            if ("loss" in m.name or m.name == wanted)
            # A metric that compares targets with predictions is given no loss.
            and not isinstance(m, keras.metrics.MeanMetricWrapper)
        ]
        # For each running step: where to report, and the first value that each tracker
        # was given. By thread, as TensorFlow traces each replica in its own.
        self._steps: dict[int, tuple[LossReport, dict[str, Tensor]]] = {}
        self._undo = contextlib.ExitStack()

    def __call__(self, model: Any, step: Step, *arguments: Any) -> Any:
        """Run one training step, report its loss, and return the step's result."""
        if not self._steps:
            observer = intercepted(self._trackers, "update_state", self._observe)
            self._undo.enter_context(observer)
        observed: dict[str, Tensor] = {}
        report = self._listener()
        self._steps[threading.get_ident()] = report, observed
        try:
            result = step(*arguments)
        finally:
            del self._steps[threading.get_ident()]
            if not self._steps:
                self._undo.close()
        # On JAX, a step returns its logs and the new state.
        logs = result[0] if isinstance(result, tuple) else result
        if self._has_reported(observed) or not isinstance(logs, dict):
            return result
        if name := loss_name(model, logs, self._wanted):
            report(_loss_of_step(name, logs, observed))
        return result

    def _has_reported(self, observed: dict[str, Tensor]) -> bool:
        """Whether `_observe` has already reported the loss of this step."""
        return any(name in observed for name in self._certain_names)

    def _observe(
        self, tracker: Any, update: Any, values: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Note the `values` that a step gives to a tracker, and pass them on to it."""
        if running := self._steps.get(threading.get_ident()):
            report, observed = running
            if tracker.name in self._certain_names and not self._has_reported(observed):
                report(values)
            observed.setdefault(tracker.name, values)
        return update(values, *args, **kwargs)


def _loss_of_step(name: str, logs: dict[str, Any], observed: dict[str, Tensor]) -> Any:
    """Return the step's own value of the loss that it logs under `name`."""
    if name in observed:
        return observed[name]
    # A step may log a tracker under another name, or log a value with no tracker.
    renamed = [value for tracker, value in observed.items() if tracker not in logs]
    return renamed[0] if renamed else logs[name]
