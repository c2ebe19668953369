"""`DiagnosingObserver`: runs the checks on a logger's run, and adds their findings."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from keras_adamtype.diagnosis import charts
from keras_adamtype.diagnosis.checks import probes
from keras_adamtype.diagnosis.checks.engine import Engine, titled
from keras_adamtype.diagnosis.facts.journal import Journal
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.diagnosis.facts.training import Training
from keras_adamtype.diagnosis.measure.inspector import Inspector
from keras_adamtype.diagnosis.optimizer_facts import OptimizerFacts
from keras_adamtype.diagnosis.summary import Diagnosis, with_findings
from keras_adamtype.records.event_log import Fill
from keras_adamtype.records.point import Finding, Point, Recovery
from keras_adamtype.records.updates import Updates
from keras_adamtype.terms.observer import RunObserver
from keras_adamtype.terms.run import Run, RunSnapshot
from keras_adamtype.terms.status import Status

_LOGGED_RECOVERIES = 20


@dataclass
class DiagnosisState:
    """What the checks know of a run. The next `fit` of the same run takes it over.

    Attributes:
        journal: The updates so far, in windows.
        findings: Those of the last check, including the ignored ones.
        printed: The diagnosis that was last printed.
        examined: The count of updates that the checks have seen.
        missed: The count of those that the trace had no room for.
    """

    journal: Journal
    findings: list[Finding] = field(default_factory=list)
    printed: Diagnosis | None = None
    examined: int = 0
    missed: int = 0

    def copy(self) -> "DiagnosisState":
        return dataclasses.replace(self, journal=self.journal.copy())


class DiagnosingObserver(RunObserver):
    """Measures the model and runs the checks, each time that a run reads its updates.

    Attributes:
        inspector: Measures the model and the data. A custom loop has none.
    """

    def __init__(
        self, run: Run, model: Any, engine: Engine, ignored: list[str]
    ) -> None:
        self._run, self._engine, self._ignored = run, engine, ignored
        self._facts = OptimizerFacts(run.monitored, model, run.step)
        self.inspector: Inspector | None = None
        # The facts of the last `examine`, until `annotate` has used them.
        self._training: Training | None = None
        self._charted_scores: dict[str, float] = {}
        state = run.state.observed
        # A plain `TermsLogger` may have logged the updates since the last monitor.
        if not (isinstance(state, DiagnosisState) and self._is_up_to_date(state)):
            findings = titled(run.state.point.findings)
            run.state.observed = DiagnosisState(Journal(run.step), findings)

    def _is_up_to_date(self, state: DiagnosisState) -> bool:
        return state.examined == self._run.state.point.examined

    @property
    def state(self) -> DiagnosisState:
        assert isinstance(self._run.state.observed, DiagnosisState)
        return self._run.state.observed

    @property
    def diagnosis(self) -> Diagnosis:
        return with_findings(self._run.status, self._run.state.point)

    @property
    def _setup(self) -> Setup:
        return self.inspector.setup if self.inspector else Setup()

    @property
    def reading_interval(self) -> int:
        return self.state.journal.check_interval

    def wants_a_reading(self, step: int) -> bool:
        # Skipped updates hold the count back, so no interval would ever be reached.
        return self._facts.skips(step).is_stuck

    def is_stuck(self) -> bool:
        """Whether the guard or a loss scale is now skipping every update."""
        return self.wants_a_reading(self._run.reader.update_count())

    def on_updates(self, updates: Updates, missed: int) -> None:
        state = self.state
        state.journal.add(updates, self._facts.optimizer().sizes)
        state.examined += len(updates)
        state.missed += missed

    def on_epoch_end(self, logs: dict[str, float]) -> None:
        self.state.journal.epochs.append(logs)

    def examine(self, is_last: bool) -> None:
        training = self._training_from(self.state.journal, is_last)
        if training and self.inspector:
            with self._run.options.failsafe("inspect the model"):
                self.inspector.measure(training, self._run.reader.variables)
        self._training = training.with_setup(self._setup) if training else None
        self.state.findings = self._engine.examine(
            self.state.findings,
            self._ignored,
            setup=self._setup,
            training=self._training,
            skips=self._facts.skips(self._run.step),
        )

    def _training_from(
        self, journal: Journal, is_last: bool = False
    ) -> Training | None:
        if not journal.windows:
            return None
        run, optimizer = self._run, self._facts.optimizer()
        return Training(
            journal, optimizer, self._setup, run.last_update, is_last, run.first_step
        )

    def training_so_far(self) -> Training | None:
        """Return the facts up to now, and leave the new updates for the next check."""
        journal = self.state.journal.copy()
        if unread := self._run.unread_updates():
            journal.add(unread, self._facts.optimizer().sizes)
        return self._training_from(journal)

    def annotate(self, point: Point) -> Point:
        state, training, self._training = self.state, self._training, None
        unchecked = [*self._setup.unchecked, *self._engine.unchecked]
        if state.missed:
            unchecked.append(f"{state.missed:,} updates (too many ran in one call)")
        point = dataclasses.replace(
            point,
            findings=[x for x in state.findings if x.kind not in self._ignored],
            examined=state.examined,
            unchecked=unchecked,
        )
        if not training:
            return point
        probed = probes.latest_scores(training)
        scores, first_scores = probed.by_name() if probed else ({}, {})
        return dataclasses.replace(
            point,
            scores=scores,
            first_scores=first_scores,
            is_near_baseline=probes.has_learnt_nothing(training),
            # The summary quotes one loss: the outlook's, or else the checks'.
            loss=point.loss if point.outlook else training.recent_loss,
            baseline_loss=training.setup.baseline_loss,
            checked=training.checked,
            best_by=training.setup.best_by,
        )

    def on_logged(self, point: Point) -> None:
        if point.scores != self._charted_scores:
            self._charted_scores, diagnosis = point.scores, self.diagnosis
            self._run.log.write(
                point.step, lambda writer: charts.add_signal(writer, diagnosis)
            )

    def texts(self, point: Point, status: Status) -> Fill:
        diagnosis = with_findings(status, point)
        return lambda writer: charts.add_diagnosis(writer, diagnosis, point)

    def go_back(self, snapshot: RunSnapshot, recovery: Recovery) -> None:
        """Restore the run's snapshot after the optimizer has gone back, and log that.

        The list of recoveries is kept, and so are the findings if training stops here.
        """
        run, failed_findings = self._run, self.state.findings
        earlier = [x for x in run.state.point.recoveries if x is not recovery]
        # A resumed run needs each one that lowered the rate, however old.
        lowered = [x for x in earlier[:-_LOGGED_RECOVERIES] if x.learning_rate]
        recoveries = [*lowered, *earlier[-_LOGGED_RECOVERIES:], recovery]
        run.restore(snapshot)
        if recovery.action == "stopped":
            self.state.findings = failed_findings
        run.state.point = dataclasses.replace(run.state.point, recoveries=recoveries)
        run.record_restored()
        point = run.state.point
        run.log.write(point.step, lambda writer: charts.add_recovery(writer, point))


def observer_of(run: Run) -> DiagnosingObserver:
    """Return the observer of a run that a `ConvergenceMonitor` has begun."""
    assert isinstance(run.observer, DiagnosingObserver)
    return run.observer
