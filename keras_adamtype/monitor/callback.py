"""`ConvergenceMonitor`: logs at the right moments, in `fit` or in a custom loop."""

import os
from typing import Any, Self

from keras_adamtype.callbacks.base import LoggingCallback
from keras_adamtype.diagnosis.status import Diagnosis, diagnose
from keras_adamtype.monitor.run import Run, watchable
from keras_adamtype.records.terms import Terms


class ConvergenceMonitor(LoggingCallback):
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

    _run: Run | None

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "tb_logs",
        update_freq: int | str = 100,
        *,
        optimizer: Any = None,
        verbose: bool | int = True,
    ) -> None:
        super().__init__(log_dir, update_freq)
        self.verbose = verbose
        self.diagnosis: Diagnosis = diagnose([])
        self.history: list[Terms] = []
        self._optimizer = optimizer
        if optimizer is not None:
            watchable(optimizer)

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin()
        optimizer = self._optimizer or getattr(self.model, "optimizer", None)
        self._watch(optimizer, self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch)
        if self.update_freq == "epoch":
            self._record()

    def on_train_end(self, logs: Any = None) -> None:
        # For later callbacks to read. One of them may still load other weights.
        self._record()
        super().on_train_end()

    def __enter__(self) -> Self:
        if self._optimizer is None:
            raise ValueError(
                "In a custom loop, pass `optimizer=` to ConvergenceMonitor."
            )
        self._end()
        self._watch(self._optimizer, None)
        with self._failsafe("start"):
            self._begin()
        return self

    def step(
        self, optimizer_variables: Any = None, trainable_variables: Any = None
    ) -> None:
        """Log a point if one is due. Call it after each update of a custom loop.

        A loop on `stateless_apply` passes the two lists of values that it returned.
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
        self._after_batch()

    def __exit__(self, *exception: object) -> None:
        self._end()

    def _watch(self, optimizer: Any, model: Any) -> None:
        self._run = Run(
            optimizer, model, self.log_dir, self.update_freq, self._failsafe
        )

    def _begin(self) -> None:
        if self._run:
            self._run.begin()

    def _after_batch(self) -> None:
        self._record(only_if_due=True)

    def _record(self, only_if_due: bool = False) -> None:
        if self._run and (gravest := self._run.record(only_if_due)):
            self.diagnosis, self.history = gravest.diagnosis, gravest.history.points

    def _end(self) -> None:
        if not (run := self._run):
            return
        try:
            self._record()
            with self._failsafe("print the diagnosis"):
                if self.verbose and run.should_print():
                    print(f"ConvergenceMonitor: {self.diagnosis}")
        finally:
            self._run = None
            run.close()
