"""`ConvergenceMonitor`: switches tracking on and logs at the right moments."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, Self

import keras

from keras_adamtype.backend import keras_private
from keras_adamtype.diagnostics import events
from keras_adamtype.diagnostics.diagnosis import STATUSES, Diagnosis, diagnose
from keras_adamtype.diagnostics.faults import Guard
from keras_adamtype.diagnostics.pacing import Pacer, check_frequency
from keras_adamtype.diagnostics.recorder import Recorder
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.optimizers.inspection import Inspector
from keras_adamtype.terms import Terms

_REPLACEMENTS = {
    "Adam": "Adam",
    "AdamW": "Adam(weight_decay=...)",
    "RMSprop": "RMSProp",
    "Adagrad": "AdaGrad",
    "SGD": "SGD",
}


class ConvergenceMonitor(keras.callbacks.Callback):
    """Logs the convergence terms of a `keras_adamtype` optimizer to TensorBoard.

    ```python
    model.fit(x, y, callbacks=[ConvergenceMonitor("tb_logs/amsgrad")])
    ```

    In a custom loop, use it as a context manager and call `step` after each update.

    Args:
        log_dir: The folder of this run.
        update_freq: The number of updates between points, or `"epoch"`. The last
            update is always logged.
        optimizer: The optimizer to watch, if it is not `model.optimizer`.
        verbose: Whether to print the diagnosis when training ends.

    Attributes:
        diagnosis: The `Diagnosis` at the latest point. Of several optimizers inside a
            `MultiOptimizer`, it is the gravest.
        history: The `terms()` that it rests on: the logged points, 2% apart or more.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "tb_logs",
        update_freq: int | str = 100,
        *,
        optimizer: Any = None,
        verbose: bool | int = True,
    ) -> None:
        super().__init__()
        self.log_dir = events.as_folder(log_dir)
        self.update_freq = check_frequency(update_freq)
        self.verbose = verbose
        self.diagnosis: Diagnosis = diagnose([])
        self.history: list[Terms] = []
        self._optimizer = optimizer
        if optimizer is not None:
            _our_optimizers(optimizer)
        self._guard = Guard("ConvergenceMonitor")
        self._inspectors: list[Inspector] = []
        self._runs: list[tuple[Recorder, Pacer]] | None = None
        self._restore_train_function: Callable[[], None] = lambda: None
        self._loop_state: list[tuple[Any, Any]] = []

    def on_train_begin(self, logs: Any = None) -> None:
        # After an interrupted `fit`, Keras has not called `on_train_end`.
        self._stop()
        self._start(self._optimizer or getattr(self.model, "optimizer", None))
        if self.model is not None:
            with self._guard("switch tracking on"):
                self._swap_train_function()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not at `on_train_begin`: a later callback may yet restore a checkpoint.
        if self._runs is None:
            self._open(getattr(self.model, "steps_per_execution", 1))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._record(only_if_due=True)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.update_freq == "epoch":
            self._record()

    def on_train_end(self, logs: Any = None) -> None:
        self._record(is_final=True)
        with self._guard("print the diagnosis"):
            if self.verbose and self._runs and self._inspectors[0].is_chief():
                print(f"ConvergenceMonitor: {self.diagnosis}")
        self._stop()

    def __enter__(self) -> Self:
        if self._optimizer is None:
            raise ValueError(
                "In a custom loop, pass `optimizer=` to ConvergenceMonitor."
            )
        self._start(self._optimizer)
        self._open(updates_per_call=1)
        return self

    def step(
        self, optimizer_variables: Any = None, trainable_variables: Any = None
    ) -> None:
        """Log a point if one is due. Call it after each update of a custom loop.

        A loop on `stateless_apply` passes the two lists of values that it returned.
        """
        if self._runs is None:
            raise ValueError(
                "Call `step` inside `with ConvergenceMonitor(...) as monitor:`."
            )
        if (optimizer_variables is None) != (trainable_variables is None):
            raise ValueError(
                "Pass both `optimizer_variables` and `trainable_variables`."
            )
        if optimizer_variables is not None:
            variables = self._optimizer.variables + keras_private.model_variables(
                self._optimizer
            )
            values = [*optimizer_variables, *trainable_variables]
            self._loop_state = list(zip(variables, values, strict=True))
        self._record(only_if_due=True)

    def __exit__(self, *exception: object) -> None:
        self.on_train_end()

    def _start(self, optimizer: Any) -> None:
        self._inspectors = [Inspector(ours) for ours in _our_optimizers(optimizer)]
        for inspector in self._inspectors:
            inspector.start_tracking()

    def _open(self, updates_per_call: int) -> None:
        self._runs = []
        for position, inspector in enumerate(self._inspectors):
            folder = self.log_dir
            if len(self._inspectors) > 1:
                folder /= f"{position}_{type(inspector.optimizer).__name__}"
            with self._guard("start"), self._current_state():
                count = functools.partial(self._count_updates, inspector)
                pacer = Pacer(self.update_freq, count, updates_per_call)
                self._runs.append((Recorder(inspector, folder, self._guard), pacer))

    def _current_state(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the variables hold their latest values."""
        # On JAX, reading `self.model` fetches them from the training loop.
        _ = self.model
        if self._loop_state:
            return keras.StatelessScope(self._loop_state)
        return contextlib.nullcontext()

    def _count_updates(self, inspector: Inspector) -> int:
        with self._current_state():
            return inspector.updates()

    def _record(self, only_if_due: bool = False, is_final: bool = False) -> None:
        for recorder, pacer in self._runs or []:
            with self._guard("log a point"):
                if not only_if_due or pacer.is_due():
                    with self._current_state():
                        recorder.record()
                    self._take_gravest()
                    recorder.write_diagnosis(is_final)

    def _take_gravest(self) -> None:
        recorders = [recorder for recorder, _ in self._runs or []]
        gravest = min(recorders, key=lambda r: STATUSES.index(r.diagnosis.status))
        self.diagnosis, self.history = gravest.diagnosis, gravest.history.points

    def _stop(self) -> None:
        for recorder, _ in self._runs or []:
            recorder.close()
        for inspector in self._inspectors:
            inspector.stop_tracking()
        self._restore_train_function()
        self._runs, self._inspectors, self._loop_state = None, [], []
        self._restore_train_function = lambda: None

    def _swap_train_function(self) -> None:
        """Replace the model's train function, which may be compiled untracked."""
        model = self.model
        plain = model.train_function
        if plain is None or all(i.optimizer.track_terms for i in self._inspectors):
            return
        # Kept with the plain one, so that a series of fits compiles each just once.
        known = vars(plain).setdefault("adamtype_tracked", {})
        watched = tuple(id(inspector.optimizer) for inspector in self._inspectors)
        if watched not in known:
            keras_private.remake_train_function(model)
            known[watched] = model.train_function
        model.train_function = tracked = known[watched]

        def restore() -> None:
            if model.train_function is tracked:
                model.train_function = plain

        self._restore_train_function = restore


def _inner_optimizers(optimizer: Any) -> list[Any]:
    if hasattr(optimizer, "inner_optimizer"):
        return _inner_optimizers(optimizer.inner_optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def _our_optimizers(optimizer: Any) -> list[GeneralizedAdam]:
    inner = _inner_optimizers(optimizer)
    if ours := [each for each in inner if isinstance(each, GeneralizedAdam)]:
        return ours
    found = inner[0] if inner else optimizer
    name = type(found).__name__
    replacement = _REPLACEMENTS.get(name, "AMSGrad")
    if getattr(found, "amsgrad", False):
        replacement = replacement.replace("Adam", "AMSGrad")
    if name == "SGD" and found.momentum:
        replacement = "HeavyBall"
    raise ValueError(
        "ConvergenceMonitor needs a keras_adamtype optimizer. Compile the model with "
        f"`keras_adamtype.{replacement}`, or convert yours with "
        "`keras_adamtype.from_keras`. If the model trains with other optimizers than "
        f"`model.optimizer`, name one with `optimizer=`. Received: {name}"
    )
