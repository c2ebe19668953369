"""The guard on the host: warns of endless skips, and undoes a skipped batch."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import keras

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import prepend_callback
from keras_adamtype.backend.model_state import variables_changed_by_forward_pass
from keras_adamtype.backend.protocol import Tensor, Variable
from keras_adamtype.backend.train_function import StepWrapper, wrapping_the_step
from keras_adamtype.failsafe import Failsafe, warn
from keras_adamtype.records.format_1 import GUARD_COUNTS

FROZEN_AFTER = 20  # skips in a row
_MESSAGE = (
    "The guard is skipping every update, as the gradients are NaN or infinite, so "
    "nothing is being learnt. Check the data, the loss and the weights for NaN."
)
# Reading the counts waits for the device.
_BATCHES_PER_READING = 100
_SKIPPED, _IN_A_ROW = map(GUARD_COUNTS.index, ("skipped", "skipped_in_a_row"))


class SkipWarning:
    """Sounds once for each stretch of skips."""

    def __init__(self) -> None:
        self._has_warned = self._is_in_fit = False
        self._calls = 0

    def observe(self, streak: int, enough: int = FROZEN_AFTER) -> None:
        if streak >= enough and not self._has_warned:
            warn(_MESSAGE)
        self._has_warned = streak >= enough or (self._has_warned and streak > 0)

    def after_update(self, counts: Variable, gradient: Tensor) -> None:
        """Listen in a custom loop."""
        if self._is_in_fit:
            return
        position = GUARD_COUNTS.index("skipped_in_a_row")
        if ops.is_traced(gradient):
            ops.print_if(counts.value[position] == FROZEN_AFTER, _MESSAGE)
            return
        self._calls += 1
        if self._calls % FROZEN_AFTER == 0:
            self.observe(int(counts.numpy()[position]))

    @contextlib.contextmanager
    def in_fit(self) -> Iterator[None]:
        self._is_in_fit, self._has_warned = True, False
        try:
            yield
        finally:
            self._is_in_fit = False


@contextlib.contextmanager
def guarded_fit(optimizer: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """Add a callback to `fit`, ahead of those that read the logs."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(prepend_callback(_GuardCallback(optimizer, undo), arguments))
        undo.enter_context(optimizer._runtime.skip_warning.in_fit())
        yield


class _GuardCallback(keras.callbacks.Callback):
    def __init__(self, optimizer: Any, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._optimizer, self._undo = optimizer, undo
        self._period = optimizer.gradient_accumulation_steps or 1
        self._batches = self._epoch_start = 0

    def on_train_begin(self, logs: Any = None) -> None:
        around = functools.partial(_undoing_step, self._optimizer)
        with Failsafe("The guard")("protect the model's state"):
            wrapper = StepWrapper(self._optimizer, around)
            self._undo.enter_context(wrapping_the_step(self.model, wrapper))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self._batches % _BATCHES_PER_READING == 0:
            self._optimizer._runtime.skip_warning.observe(self._streak())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        batches, self._epoch_start = self._batches - self._epoch_start, self._batches
        if logs and self._streak() * self._period >= (
            self.params.get("steps") or batches * self._model.steps_per_execution
        ):
            # The mean of no batch is 0, which would pass for the best loss yet.
            logs.update({k: math.nan for k in logs if not k.startswith("val_")})

    def on_train_end(self, logs: Any = None) -> None:
        enough = min(FROZEN_AFTER, max(self._batches // self._period, 1))
        self._optimizer._runtime.skip_warning.observe(self._streak(), enough)

    def _streak(self) -> int:
        keras_private.sync_state(self._model)
        return int(self._optimizer.guard_counts()["skipped_in_a_row"])


def _undoing_step(optimizer: Any, model: Any, step: Any, *arguments: Any) -> Any:
    def counts() -> list[Variable]:
        return [group["guard_counts"] for group in optimizer._runtime.store[:1]]

    def remember() -> dict[int, Tensor]:
        variables = (
            variables_changed_by_forward_pass(model)
            + model.metrics_variables
            + counts()
        )
        return {id(v): ops.unaliased(_value(v)) for v in variables}

    def undo(before: dict[int, Tensor], logs: Any) -> Any:
        if not counts():
            return logs
        # Metrics and the optimizer may be built by this very step.
        for v in model.metrics_variables + counts():
            if id(v) not in before:
                before[id(v)] = ops.zeros_like(_value(v))
        state = [v for v in variables_changed_by_forward_pass(model) if id(v) in before]
        old, new = before[id(counts()[0])], _value(counts()[0])
        signs = [(new[_SKIPPED] != old[_SKIPPED]) & (new[_IN_A_ROW] > 0)]
        watched = state
        if optimizer.gradient_accumulation_steps or model.optimizer is not optimizer:
            # The guard meets this batch later, or a loss scale takes it first.
            watched = state + [
                v for m in model.metrics if m.name == "loss" for v in m.variables
            ]
        signs += [
            _is_finite(before[id(v)]) & ~_is_finite(_value(v))
            for v in watched
            if "float" in str(v.dtype)
        ]
        is_bad = functools.reduce(operator.or_, signs)
        if ops.eager_value_on_cpu(is_bad) is False:
            return logs
        for v in state + model.metrics_variables:
            ops.overwrite(v, keras.ops.where(is_bad, before[id(v)], _value(v)))
        if not isinstance(logs, dict):
            return logs
        results = model.get_metrics_result()
        return logs | {
            name: keras.ops.where(is_bad, results[name], logs[name])
            for name in logs.keys() & results.keys()
        }

    return ops.around_step(model, remember, step, undo, *arguments)


def _value(variable: Variable) -> Tensor:
    return keras.ops.convert_to_tensor(variable)


def _is_finite(x: Tensor) -> Tensor:
    return keras.ops.all(ops.is_finite(x))
