"""Connects one `fit` to an `Inspector`, and shows it the batches that pass."""

import contextlib
from collections.abc import Callable
from typing import Any

from keras_adamtype.diagnosis.backend.peeking import peeking, peeking_at_tests
from keras_adamtype.diagnosis.checks.engine import Engine
from keras_adamtype.diagnosis.measure.inspector import Inspector
from keras_adamtype.diagnosis.model.batches import Batches
from keras_adamtype.diagnosis.observer import DiagnosingObserver
from keras_adamtype.terms.reader import MonitoredOptimizer
from keras_adamtype.terms.run import Run
from keras_adamtype.terms.session import Session


class Inspection:
    """What the runs of one session share: the checks, and the model's inspector.

    Args:
        session: The logger's, for one `fit` or `with` block.
        engine: The checks to run.
        ignored: The kinds of finding to leave out.
    """

    def __init__(self, session: Session, engine: Engine, ignored: list[str]) -> None:
        self._session, self._failsafe = session, session.failsafe
        self._engine, self._ignored = engine, ignored
        self._inspector: Inspector | None = None
        self._observers: dict[MonitoredOptimizer, DiagnosingObserver] = {}
        self._sampling_validation = session.undo.enter_context(contextlib.ExitStack())
        session.undo.callback(self._finish)

    def observe(self, run: Run) -> DiagnosingObserver:
        """Return the observer of a run that is beginning."""
        model = self._session.model
        observer = DiagnosingObserver(run, model, self._engine, self._ignored)
        self._observers[run.monitored] = observer
        self._share_the_inspector()
        return observer

    def _share_the_inspector(self) -> None:
        for monitored, observer in self._observers.items():
            observer.inspector = self._inspector if monitored.gets_loss else None

    def check_setup(self, arguments: dict[str, Any], show: Callable[[], None]) -> None:
        """Check the model and the data, as soon as there is a sample of them.

        Args:
            arguments: Those that Keras' `fit` got.
            show: Called once the findings are in.
        """
        session = self._session

        def check() -> None:
            session.advance(is_charted=False)
            show()

        def take(batch: Any) -> bool:
            with self._failsafe("inspect the model"):
                is_first = not inspector.has_sample
                wants_more = inspector.take(batch)
                if is_first:
                    check()
                return wants_more
            return False

        with self._failsafe("inspect the model"):
            data = Batches(arguments)
            inspector = Inspector(session.model, data, self._failsafe, will_train=True)
            self._inspector = inspector
            self._share_the_inspector()
            if inspector.take_arrays():
                check()
            else:
                session.undo.enter_context(peeking(session.model, take))

    def start_sampling_validation(self) -> None:
        """Sample a validation dataset from the first batches that pass."""
        if self._inspector and self._inspector.wants_validation:
            with self._failsafe("inspect the model"):
                take = self._inspector.take_validation
                context = peeking_at_tests(self._session.model, take)
                self._sampling_validation.enter_context(context)

    def stop_sampling_validation(self) -> None:
        """End that sampling, since a callback may go on to evaluate other data."""
        self._sampling_validation.close()

    def _finish(self) -> None:
        if self._inspector:
            findings = [
                x for each in self._observers.values() for x in each.state.findings
            ]
            # A finding of the set-up has the step 0.
            has_setup_fault = any(finding.step == 0 for finding in findings)
            self._inspector.finish(is_sound=not has_setup_fault)
