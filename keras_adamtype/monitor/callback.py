"""`ConvergenceMonitor`: says what is wrong with a run, in `fit` or a custom loop."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

import keras

from keras_adamtype import checks
from keras_adamtype.callbacks.base import LoggingCallback
from keras_adamtype.diagnosis.evidence import Task
from keras_adamtype.diagnosis.finding import KINDS, TrainingWarning
from keras_adamtype.diagnosis.status import Diagnosis, diagnose
from keras_adamtype.monitor.charts import describe_fault
from keras_adamtype.monitor.run import Run
from keras_adamtype.monitor.targets import describe_task
from keras_adamtype.monitor.watches import Watch
from keras_adamtype.records.failsafe import warn
from keras_adamtype.records.terms import Terms


class ConvergenceMonitor(LoggingCallback):
    """Says why a run fails and what to do, and charts it in TensorBoard.

    ```python
    model.fit(x, y, callbacks=[ConvergenceMonitor()])
    ```

    It works with any Keras optimizer, and leaves the training as it would have been.
    In a custom loop, use it as a context manager and call `step` after each update.

    Args:
        log_dir: A local or remote folder. If it holds a run already, a new one goes to
            the next free subfolder, and a resumed one continues the latest.
        update_freq: The number of updates between points, or `"epoch"`. The last
            update is always logged. Findings do not depend on it.
        optimizer: The optimizer to watch, if not all that the model has.
        verbose: Whether to raise a `TrainingWarning` for each new kind of finding, and
            to print the diagnosis when training ends.
        stop_on: The kinds of finding that end `fit`, such as `["non_finite"]`.
        add_to_logs: Whether to add `grad_norm`, `update_to_weight` and
            `effective_stepsize` to each epoch's `logs`, for `History` and trackers.

    Attributes:
        diagnosis: The latest `Diagnosis`. With several optimizers it has the findings
            of all, and the gravest status.
        history: The `terms()` that the status rests on: points 2% apart or more.
        run_dir: The folder of this run, once it has begun.
    """

    _run: Run | None

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "tb_logs",
        update_freq: int | str = 100,
        *,
        optimizer: Any = None,
        verbose: bool | int = True,
        stop_on: Iterable[str] | str = (),
        add_to_logs: bool = False,
    ) -> None:
        super().__init__(log_dir, update_freq)
        self.verbose = verbose
        self.stop_on = [stop_on] if isinstance(stop_on, str) else list(stop_on or ())
        if not KINDS.keys() >= set(self.stop_on):
            raise ValueError(
                f"`stop_on` takes any of {', '.join(KINDS)}. Received: {stop_on=}"
            )
        self.add_to_logs = checks.flag("add_to_logs", add_to_logs)
        if not isinstance(optimizer, keras.Optimizer | None):
            raise ValueError(
                f"`optimizer` must be a Keras optimizer object. Received: {optimizer=}"
            )
        self.diagnosis: Diagnosis = diagnose([])
        self.history: list[Terms] = []
        self._optimizer = optimizer
        self._warned: set[str] = set()
        self._fit_arguments: dict[str, Any] = {}
        self._loop_watches: dict[int, Watch] = {}
        self._epoch = 0

    @contextlib.contextmanager
    def _around_fit(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        if self.add_to_logs and isinstance(
            others := arguments["callbacks"], list | tuple
        ):
            # Ahead of those that read the logs.
            arguments["callbacks"] = [self, *(c for c in others if c is not self)]
        self._fit_arguments = arguments
        try:
            with super()._around_fit(model, arguments):
                yield
        finally:
            self._fit_arguments = {}

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin()
        self._watch(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch)
        if self.update_freq == "epoch":
            self._record()
        if self.add_to_logs and self._run and logs is not None:
            logs.update(self._run.epoch_logs())
            self._take_verdict()

    def on_train_end(self, logs: Any = None) -> None:
        # For later callbacks to read. One of them may still load other weights.
        self._record(is_final=True)
        super().on_train_end()

    def __enter__(self) -> Self:
        if self._optimizer is None:
            raise ValueError(
                "In a custom loop, pass `optimizer=` to ConvergenceMonitor."
            )
        self._end()
        self._watch(None)
        with self._failsafe("start"):
            if self._run:
                self._run.begin(Task(), None)
        return self

    def step(
        self,
        optimizer_variables: Any = None,
        trainable_variables: Any = None,
        *,
        loss: Any = None,
    ) -> None:
        """Log a point if one is due. Call it after each update of a custom loop.

        Args:
            optimizer_variables: In a loop on `stateless_apply`, what that returned.
            trainable_variables: Likewise.
            loss: The batch's loss, which is not waited for. Without it, the findings
                that need one stay silent.
        """
        if self._run is None:
            raise ValueError(
                "Call `step` inside `with ConvergenceMonitor(...) as monitor:`."
            )
        if (optimizer_variables is None) != (trainable_variables is None):
            raise ValueError(
                "Pass both `optimizer_variables` and `trainable_variables`."
            )
        if optimizer_variables is not None:
            self._run.take_state([*optimizer_variables, *trainable_variables])
        if loss is not None:
            self._run.take_loss(loss)
        self._after_batch()

    def __exit__(self, *exception: object) -> None:
        self._end()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fit_arguments": {}, "_loop_watches": {}}

    def _watch(self, model: Any) -> None:
        self.diagnosis, self.history, self._warned = diagnose([]), [], set()
        with self._failsafe("start"):
            self._run = Run(
                self._optimizer,
                model,
                self.log_dir,
                self.update_freq,
                self._failsafe,
                self._loop_watches,
            )

    def _begin(self) -> None:
        if not self._run:
            return
        task, params = Task(), self.params or {}
        with self._failsafe("read the targets"):
            task = describe_task(self.model, self._fit_arguments)
        epochs = (params.get("epochs") or 0) - self._epoch
        self._run.begin(task, max(epochs, 0) * (params.get("steps") or 0))
        self.run_dir = self._run.run_dir or self.log_dir
        # These were told in an earlier `fit` of the same run.
        self._warned = self._run.known_kinds()

    def _after_batch(self) -> None:
        if self._run and self._run.after_batch():
            self._take_verdict()

    def _record(self, is_final: bool = False) -> None:
        if self._run:
            self._run.record(is_final)
            self._take_verdict()

    def _take_verdict(self) -> None:
        if not (self._run and (verdict := self._run.verdict())):
            return
        self.diagnosis, self.history = verdict
        self.run_dir = self._run.run_dir or self.log_dir
        for finding in self.diagnosis.findings:
            if finding.kind not in self._warned:
                self._warned.add(finding.kind)
                if self.verbose:
                    warn(str(finding), TrainingWarning)
            if finding.kind in self.stop_on and self._model is not None:
                self._model.stop_training = True
        is_told = self.verbose and "non_finite" in self._warned
        for recorder in self._run.recorders:
            if recorder.fault and not (is_told or "fault" in self._warned):
                self._warned.add("fault")
                warn(describe_fault(*recorder.fault))

    def _end(self) -> None:
        if not (run := self._run):
            return
        try:
            self._record(is_final=True)
            with self._failsafe("print the diagnosis"):
                if self.verbose and any(r.is_chief for r in run.recorders):
                    print(f"ConvergenceMonitor: {self.diagnosis}")
        finally:
            self._run = None
            run.close()
