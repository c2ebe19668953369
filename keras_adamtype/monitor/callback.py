"""`ConvergenceMonitor`: says what is wrong with a run, in `fit` or a custom loop."""

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

import keras

from keras_adamtype import ensure
from keras_adamtype.backend.fit_hook import callbacks_of, led_by
from keras_adamtype.backend.train_function import loss_name
from keras_adamtype.checks.engine import Engine
from keras_adamtype.checks.order import in_order
from keras_adamtype.failsafe import warn
from keras_adamtype.monitor.base import LoggingCallback
from keras_adamtype.monitor.resuming import RunState
from keras_adamtype.monitor.run import Options
from keras_adamtype.monitor.session import Session
from keras_adamtype.records.point import Recovery, Terms, TrainingWarning
from keras_adamtype.recovery.callback import recovering
from keras_adamtype.theory.diagnosis import STATUSES, Diagnosis, diagnose


class ConvergenceMonitor(LoggingCallback):
    """Says why a run fails and what to do, and charts it in TensorBoard.

    ```python
    model.fit(x, y, callbacks=[ConvergenceMonitor()])
    ```

    It works with any Keras optimizer, and leaves the training as it would have been.
    In a custom loop, use it as a context manager and call `step` after each update.

    Args:
        log_dir: A local or remote folder. A run that is resumed from the end of its
            log continues it. Any other goes to the next free subfolder.
        update_freq: The number of updates between points, or `"epoch"`. The last
            update is always logged. Findings do not depend on it.
        optimizer: The optimizer to watch, if not all that the model has.
        verbose: Whether to raise a `TrainingWarning` for each new problem, and to
            print the diagnosis when training ends. At 2, with the convergence status.
        stop_on: The kinds of finding that end `fit`, such as `["non_finite"]`.
        add_to_logs: Whether to add `grad_norm`, `update_to_weight` and
            `effective_stepsize` to each epoch's `logs`, for `History` and trackers.
        ignore: The kinds of finding to leave out.
        checks: Checks of your own, declared with `@keras_adamtype.check`.
        terms: Whether to sum the convergence terms and chart the stepsizes. Without
            them there is no status, but every finding, at far less cost.
        recover: Whether a `fit` that blows up goes back to a sound state and carries
            on, at a lower rate if that was the cause. Without it, nothing is changed.
        loss: Which of a custom `train_step`'s logs is the loss, such as `"g_loss"`.
            By default it is `loss`, or else the first with that word in its name.

    Attributes:
        diagnosis: The latest `Diagnosis`. With several optimizers it has the findings
            of all, and the gravest status.
        history: The `terms()` that the status rests on: points 2% apart or more.
        recoveries: A `Recovery` for each time that this `fit` went back.
        run_dir: The folder of this run, once it has begun.
    """

    _run: Session | None
    _chooses_the_folder: bool = True

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "tb_logs",
        update_freq: int | str = 100,
        *,
        optimizer: Any = None,
        verbose: bool | int = True,
        stop_on: Iterable[str] | str = (),
        add_to_logs: bool = False,
        ignore: Iterable[str] | str = (),
        checks: Iterable[Any] = (),
        terms: bool = True,
        recover: bool = False,
        loss: str | None = None,
    ) -> None:
        super().__init__(log_dir, update_freq)
        self.verbose = verbose
        self.checks = [checks] if callable(checks) else list(checks)
        known = Engine(self.checks).checks
        self.stop_on = _kinds("stop_on", stop_on, known)
        self.ignore = _kinds("ignore", ignore, known)
        self.add_to_logs = ensure.flag("add_to_logs", add_to_logs)
        self.terms = ensure.flag("terms", terms)
        self.recover = ensure.flag("recover", recover)
        if not isinstance(loss, str | None):
            raise ValueError(f"`loss` must be a name in the logs. Received: {loss=}")
        self.loss = loss
        if not isinstance(optimizer, keras.Optimizer | None):
            raise ValueError(
                f"`optimizer` must be a Keras optimizer object. Received: {optimizer=}"
            )
        self.diagnosis: Diagnosis = diagnose([])
        self.history: list[Terms] = []
        self.recoveries: list[Recovery] = []
        self._is_new_epoch = False
        self._optimizer = optimizer
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def _around_fit(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self.add_to_logs:
                undo.enter_context(led_by(self, arguments))
            if self.recover:
                given = self._current_session, self._add_recovery
                undo.enter_context(recovering(model, arguments, *given))
            undo.enter_context(super()._around_fit(model, arguments))
            yield

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin()
        if self.recover and not self._is_in_fit:
            warn("`recover=True` works in Keras' own `fit` only, and is left out.")
        self._watch(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_new_epoch = self._has_begun
        if self._run:
            self._run.epoch = epoch
            params = self.params or {}
            epochs = max((params.get("epochs") or 0) - epoch, 0)
            self._run.batches = epochs * (params.get("steps") or 0)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if (session := self._current_session()) and session.was_checked:
            self._show()
        self._is_in_batch = True

    def on_test_begin(self, logs: Any = None) -> None:
        if self._run:
            self._run.before_validation()

    def on_test_end(self, logs: Any = None) -> None:
        if self._run:
            self._run.after_validation()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch)
        if not self._run:
            return
        scalars = {
            k: float(x) for k, x in (logs or {}).items() if isinstance(x, numbers.Real)
        }
        with self._failsafe("read the loss"):
            scalars |= self._under_the_usual_names(scalars)
        self._run.advance(self.update_freq == "epoch", {**scalars, "epoch": epoch + 1})
        if self.add_to_logs and logs is not None:
            logs.update(self._run.epoch_figures())
        self._show()

    def _under_the_usual_names(self, logs: dict[str, float]) -> dict[str, float]:
        name = loss_name(self._model, logs, self.loss)
        if self.loss and not name:
            raise ValueError(
                f"`loss` takes any of {', '.join(logs)}. Received: loss={self.loss!r}"
            )
        names = {"loss": name, "val_loss": f"val_{name}"}
        return {usual: logs[own] for usual, own in names.items() if own in logs}

    def on_train_end(self, logs: Any = None) -> None:
        # For later callbacks to read. One of them may still load other weights.
        if self._run:
            self._run.finish()
            self._show(may_stop=False)
        super().on_train_end()

    def __enter__(self) -> Self:
        if self._optimizer is None:
            raise ValueError(
                "In a custom loop, pass `optimizer=` to ConvergenceMonitor."
            )
        if self.recover:
            raise ValueError("`recover=True` works in `model.fit` only.")
        self._end()
        self._watch(None)
        with self._failsafe("start"):
            self._begin()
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
            for run in self._run.runs.values():
                is_tensor = keras.ops.is_tensor(loss)
                run.losses.append(keras.ops.stop_gradient(loss) if is_tensor else loss)
        self._run.after_batch()
        if self._run.was_checked:
            self._show()

    def __exit__(self, *exception: object) -> None:
        self._end()

    def _watch(self, model: Any) -> None:
        self.diagnosis, self.history, self._warned = diagnose([]), [], set()
        self.recoveries = []
        with self._failsafe("start"):
            options = Options(
                self.log_dir,
                self.update_freq,
                getattr(model, "steps_per_execution", 1),
                Engine(self.checks),
                self.ignore,
                self.terms,
                self.loss,
                self._failsafe,
                callbacks_of(self._fit_arguments),
            )
            self._run = Session(self._optimizer, model, options)

    def _begin(self) -> None:
        if not (session := self._run):
            return
        session.begin()
        self.run_dir = session.place.last
        starts = [run.state.point.stage_start for run in session.runs.values()]
        self._stage_start = max(starts, default=0)
        # An earlier `fit` of the same run has warned of these.
        runs = session.runs.values()
        self._warned = {f.kind for run in runs for f in run.diagnosis.findings}
        if session.model is not None:
            session.inspect(self._fit_arguments, self._show)

    def _current_session(self) -> Session | None:
        """Return it, once it has taken in all batches so far."""
        if self._run and self._is_new_epoch:
            self._is_new_epoch = False
            self._run.check_the_count()
        self._catch_up()
        return self._run

    def _after_batch(self) -> None:
        if self._run:
            self._run.after_batch()

    def _add_recovery(self, recovery: Recovery) -> None:
        self.recoveries.append(recovery)
        if self.verbose:
            warn(str(recovery), TrainingWarning)

    def _show(self, may_stop: bool = True) -> None:
        """Update the attributes, warn of new problems, and stop `fit` if asked to."""
        if not (session := self._run):
            return
        session.was_checked = False
        if runs := [run for run in session.runs.values() if run.has_news]:
            each = {run: run.diagnosis for run in runs}
            gravest = min(runs, key=lambda run: STATUSES.index(each[run].status))
            self.diagnosis = dataclasses.replace(
                each[gravest],
                findings=in_order(f for d in each.values() for f in d.findings),
                hints=[hint for d in each.values() for hint in d.hints],
            )
            state, self.run_dir = gravest.state, session.place.last
            self.history = state.history.points if state.point.terms else []
        for finding in self.diagnosis.findings:
            if self.verbose and finding.kind not in self._warned:
                self._warned.add(finding.kind)
                warn(str(finding), TrainingWarning)
        if may_stop and self.stop_on and session.model is not None:
            is_due = any(f.kind in self.stop_on for f in self.diagnosis.findings)
            # A process that stopped alone would leave the others waiting.
            if session.any_process(is_due):
                session.model.stop_training = True

    def _end(self) -> None:
        if not (session := self._run):
            return
        try:
            session.finish()
            self._show(may_stop=False)
            with self._failsafe("print the diagnosis"):
                if self.verbose and session.is_chief:
                    self._print([run.state for run in session.runs.values()])
        finally:
            self._run = None
            session.close()

    def _print(self, states: list[RunState]) -> None:
        """Print the diagnosis, or what is new since an earlier `fit` of this run."""
        now = self.diagnosis
        earlier = next((each.printed for each in states if each.printed), None)
        for state in states:
            state.printed = now
        lines = [now.news_since(earlier) if earlier else str(now)]
        if self.verbose == 2 and not (earlier and earlier.status == now.status):
            lines.append(now.note)
        if text := "\n".join(filter(None, lines)):
            print(f"ConvergenceMonitor: {text}")


def _kinds(name: str, given: Iterable[str] | str, known: Iterable[str]) -> list[str]:
    kinds = [given] if isinstance(given, str) else list(given or ())
    if not set(known) >= set(kinds):
        raise ValueError(
            f"`{name}` takes any of {', '.join(known)}. Received: {name}={given!r}"
        )
    return kinds
