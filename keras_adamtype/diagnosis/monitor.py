"""`ConvergenceMonitor`: a `TermsLogger` that also says what is wrong with a run."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Self

import keras

from keras_adamtype import ensure
from keras_adamtype.backend.protocol import Context
from keras_adamtype.diagnosis.checks.engine import Engine
from keras_adamtype.diagnosis.checks.order import in_order
from keras_adamtype.diagnosis.inspection import Inspection
from keras_adamtype.diagnosis.observer import DiagnosingObserver, observer_of
from keras_adamtype.diagnosis.recovery.callback import recovering
from keras_adamtype.diagnosis.summary import Diagnosis, diagnose
from keras_adamtype.failsafe import warn
from keras_adamtype.records.point import Recovery, TrainingWarning
from keras_adamtype.terms.logger import TermsLogger
from keras_adamtype.terms.run import Run
from keras_adamtype.terms.session import Session
from keras_adamtype.terms.status import STATUSES


class ConvergenceMonitor(TermsLogger):
    """Says why a run fails and what to do, and charts it in TensorBoard.

    ```python
    model.fit(x, y, callbacks=[ConvergenceMonitor()])
    ```

    It logs all that a `TermsLogger` does, and also checks the data and a copy of the
    model. It works with any Keras optimizer, and leaves the training as it would have
    been. In a custom loop, use it as a context manager and call `step` after each
    update.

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
        outlook: Whether to decay the learning rate or train on, as for `TermsLogger`.
        history: The `terms()` that the status rests on: points 2% apart or more.
        recoveries: A `Recovery` for each time that this `fit` went back.
        run_dir: The folder of this run, once it has begun.
    """

    _printed_name = "ConvergenceMonitor"

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "tb_logs",
        update_freq: int | str = 100,
        *,
        optimizer: keras.Optimizer | None = None,
        verbose: bool | int = True,
        stop_on: Iterable[str] | str = (),
        add_to_logs: bool = False,
        ignore: Iterable[str] | str = (),
        checks: Iterable[Any] = (),
        terms: bool = True,
        recover: bool = False,
        loss: str | None = None,
    ) -> None:
        super().__init__(
            log_dir,
            update_freq,
            optimizer=optimizer,
            verbose=verbose,
            add_to_logs=add_to_logs,
            loss=loss,
        )
        self.checks = [checks] if callable(checks) else list(checks)
        known_kinds = Engine(self.checks).checks
        self.stop_on = _checked_kinds("stop_on", stop_on, known_kinds)
        self.ignore = _checked_kinds("ignore", ignore, known_kinds)
        self.terms = ensure.flag("terms", terms)
        self.recover = ensure.flag("recover", recover)
        self.diagnosis: Diagnosis = diagnose([])
        self.recoveries: list[Recovery] = []
        self._warned_kinds: set[str] = set()
        self._inspection: Inspection | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin()
        if self.recover and not self._is_in_fit:
            warn("`recover=True` works in Keras' own `fit` only, and is left out.")

    def on_test_begin(self, logs: Any = None) -> None:
        if self._inspection:
            self._inspection.start_sampling_validation()

    def on_test_end(self, logs: Any = None) -> None:
        if self._inspection:
            self._inspection.stop_sampling_validation()

    def __enter__(self) -> Self:
        if self.recover and self._optimizer is not None:
            raise ValueError("`recover=True` works in `model.fit` only.")
        return super().__enter__()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_inspection": None}

    def _joining_fit(self, model: Any, arguments: dict[str, Any]) -> Context:
        if not self.recover:
            return contextlib.nullcontext()
        return recovering(model, arguments, self._current_session, self._add_recovery)

    def _add_recovery(self, recovery: Recovery) -> None:
        self.recoveries.append(recovery)
        if self.verbose:
            warn(str(recovery), TrainingWarning)

    def _open_session(self, model: Any) -> None:
        self.diagnosis, self.recoveries, self._warned_kinds = diagnose([]), [], set()
        super()._open_session(model)
        if self._session:
            self._inspection = Inspection(
                self._session, Engine(self.checks), self.ignore
            )

    def _new_observer(self, run: Run) -> DiagnosingObserver:
        assert self._inspection
        return self._inspection.observe(run)

    def _begin(self) -> None:
        super()._begin()
        if not ((session := self._session) and self._inspection):
            return
        # An earlier `fit` of the same run has warned of these.
        points = [run.state.point for run in session.runs.values()]
        self._warned_kinds = {kind for point in points for kind in point.problem_kinds}
        if session.model is not None:
            self._inspection.check_setup(
                self._fit_arguments, lambda: self._publish(session)
            )

    def _end(self) -> None:
        try:
            super()._end()
        finally:
            self._inspection = None

    def _leading_run(self, session: Session) -> Run | None:
        def gravity(run: Run) -> int:
            return STATUSES.index(observer_of(run).diagnosis.status)

        runs = [run for run in session.runs.values() if run.has_news]
        return min(runs, key=gravity, default=None)

    def _publish(self, session: Session, is_last: bool = False) -> None:
        """Update the attributes, warn of new problems, and stop `fit` if asked to."""
        super()._publish(session)
        if leading_run := self._leading_run(session):
            runs = [run for run in session.runs.values() if run.has_news]
            diagnoses = [observer_of(run).diagnosis for run in runs]
            self.diagnosis = dataclasses.replace(
                observer_of(leading_run).diagnosis,
                findings=in_order(x for each in diagnoses for x in each.findings),
                outlook=self.outlook,
                hints=[hint for each in diagnoses for hint in each.hints],
            )
        for finding in self.diagnosis.findings:
            if self.verbose and finding.kind not in self._warned_kinds:
                self._warned_kinds.add(finding.kind)
                warn(str(finding), TrainingWarning)
        if self.stop_on and session.model is not None and not is_last:
            is_due = any(x.kind in self.stop_on for x in self.diagnosis.findings)
            # A process that stopped alone would leave the others waiting.
            if session.any_process(is_due):
                session.model.stop_training = True

    def _summary(self, session: Session) -> str:
        """Return the diagnosis, or what is new since an earlier `fit` of this run."""
        now = self.diagnosis
        states = [observer_of(run).state for run in session.runs.values()]
        earlier = next((state.printed for state in states if state.printed), None)
        for state in states:
            state.printed = now
        lines = [now.news_since(earlier) if earlier else str(now)]
        if self.verbose == 2 and not (earlier and earlier.status == now.status):
            lines.append(now.note)
        return "\n".join(filter(None, lines))


def _checked_kinds(
    argument: str, given: Iterable[str] | str, known: Iterable[str]
) -> list[str]:
    """Return an argument's kinds of finding as a list, or raise for an unknown one."""
    kinds = [given] if isinstance(given, str) else list(given or ())
    if not set(known) >= set(kinds):
        raise ValueError(
            f"`{argument}` takes any of {', '.join(known)}. "
            f"Received: {argument}={given!r}"
        )
    return kinds
