"""Follows one optimizer through one `fit`: when to look, and what to log."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.callbacks.pacing import Pacer
from keras_adamtype.diagnosis.finding import Finding
from keras_adamtype.diagnosis.findings import in_order
from keras_adamtype.diagnosis.status import Diagnosis, diagnose, not_applicable
from keras_adamtype.monitor import charts, stepsizes
from keras_adamtype.monitor.examiner import Examiner
from keras_adamtype.monitor.skips import is_about_skips
from keras_adamtype.monitor.tally import Tally
from keras_adamtype.monitor.watches import Reading, StockWatch, Watch
from keras_adamtype.records.event_log import EventLog
from keras_adamtype.records.events import TERMS_RECORD, EventWriter
from keras_adamtype.records.failsafe import Failsafe
from keras_adamtype.records.folders import Folder
from keras_adamtype.records.reading import read_records
from keras_adamtype.records.terms import leads_up_to, no_terms

# A larger model has its variables charted less often, so that a point stays cheap.
_ALWAYS_CHARTED, _CHARTED_PER_POINT = 50, 8
_UNTRACKED = (
    "The training step was compiled before monitoring began, so its updates cannot be "
    "seen. Call it first inside the `with` block."
)


def points_per_layer_chart(variable_count: int) -> int:
    is_small = variable_count <= _ALWAYS_CHARTED
    return 1 if is_small else variable_count // _CHARTED_PER_POINT


class Recorder:
    """Writes nothing before its first point, so an idle optimizer leaves no run."""

    def __init__(
        self,
        watch: Watch,
        examiner: Examiner,
        subfolder: str,
        update_freq: int | str,
        updates_per_call: int,
        failsafe: Failsafe,
    ) -> None:
        self.watch, self.examiner, self.subfolder = watch, examiner, subfolder
        self._failsafe = failsafe
        self._point_pacer = Pacer(update_freq, updates_per_call)
        self._trace_pacer = Pacer(25, updates_per_call)
        self.is_chief = ops.is_chief(watch.strategy)
        # False for a GAN's own optimizers, whose losses are not known.
        self.gets_loss = True
        self.first_step: int | None = None
        self.fault: tuple[int, list[str]] | None = None
        self.epoch_tally, self._chart_tally = Tally(), Tally()
        watch.tallies += [self.epoch_tally, self._chart_tally]
        self._status = diagnose([]) if watch.has_stepsize else not_applicable()
        self._folder: Folder | None = None
        self._log: EventLog | None = None
        self._last: Reading | None = None
        self._charted: Reading | None = None
        self._step = self._points = 0
        self._logged_verdict: Any = None
        self._verdict_step: int | None = None

    @property
    def has_news(self) -> bool:
        has_moved = self._step != self.first_step
        return bool(has_moved or self._points or self.examiner.skips.findings)

    @property
    def diagnosis(self) -> Diagnosis:
        evidence = self.watch.evidence
        return dataclasses.replace(
            self._status,
            findings=in_order(self.watch.findings + self.examiner.skips.findings),
            guard=self._last.guard if self._last else {},
            examined=evidence.end - evidence.start if evidence else 0,
        )

    def begin(self, step: int, is_stale: bool) -> None:
        """Start after update `step`. If `is_stale`, the state is already beyond it."""
        self.first_step = self._step = step
        self._point_pacer.restart(step)
        self._trace_pacer.restart(step)
        if not is_stale:
            self._last = self._charted = self.watch.read()
            evidence = self.watch.evidence
            if not evidence or evidence.end != step:
                self.watch.trace.forget_weights()

    def open(self, run_dir: Folder) -> None:
        """Take up the run in this folder, if it has begun."""
        self._folder = run_dir / self.subfolder if self.subfolder else run_dir
        watch, step = self.watch, self.first_step or 0
        if not (watch.evidence and watch.evidence.end == step):
            self._recall(step)
        if self.is_chief:
            self._log = EventLog(self._folder, step, self._failsafe)

    def _recall(self, step: int) -> None:
        watch, records = self.watch, {}
        if step and self._folder:
            with self._failsafe(f"read the earlier points in {self._folder}"):
                records = read_records(self._folder, TERMS_RECORD)
        records = {s: record for s, record in records.items() if s <= step}
        last = records.get(max(records, default=0), {})
        if isinstance(watch, StockWatch):
            rate = last.get("rate", -1) if step in records else -1
            if watch.evidence is None and watch.trace.count():
                # A custom loop tells where it began only after its first update.
                watch.add_earlier(last.get("terms") or no_terms())
            else:
                watch.go_on_from(last.get("terms") or no_terms(), rate)
            self._last = self._charted = None
        now = watch.read().terms if watch.optimizer.built else None
        # A folder may hold another run, whose sums need not lead up to ours.
        points = [record["terms"] for record in records.values() if record["terms"]]
        if not watch.history.points:
            for terms in points:
                if now is None or leads_up_to(terms, now):
                    watch.history.add(terms)
        if watch.evidence is None:
            logged = [Finding(**each) for each in last.get("findings", [])]
            watch.findings = [each for each in logged if not is_about_skips(each)]

    def may_be_due(self) -> tuple[bool, bool]:
        """Count a batch. Return whether a point, or the trace, may be due."""
        return self._point_pacer.may_be_due(), self._trace_pacer.may_be_due()

    def look(self, may_be_point: bool, may_be_trace: bool) -> None:
        step = self.watch.updates()
        is_trace_due = may_be_trace and self._trace_pacer.is_due(step)
        if may_be_point and self._point_pacer.is_due(step):
            self.record()
            return
        self.examiner.skips.look(step)
        if is_trace_due:
            self._examine(step)
        self._log_verdict()

    def _examine(self, step: int) -> None:
        watch, before = self.watch, self._step
        self._step, known = step, watch.evidence.end if watch.evidence else before
        count = self.examiner.collect(step)
        if count and step - count < known and isinstance(watch, StockWatch):
            # A checkpoint was loaded, and it holds none of these sums.
            self._recall(step - count)
        if watch.evidence:
            self._trace_pacer.set_period(watch.evidence.period)
        if step > before and not (watch.evidence and watch.evidence.end == step):
            self._complain("look for findings", _UNTRACKED)

    def _complain(self, activity: str, reason: str) -> None:
        # An earlier fault is the likelier reason, and has been told.
        if not self._failsafe.has_warned:
            with self._failsafe(activity):
                raise RuntimeError(reason)

    def record(self, is_final: bool = False) -> None:
        """Log a point, unless there has been no change since the last one."""
        step, last = self.watch.updates(), self._last
        is_stuck = self.examiner.skips.look(step, is_final)
        is_idle = step == self._step == self.first_step and not (
            self._points or is_stuck
        )
        if is_idle and (not last or self.watch.read().is_same_as(last)):
            return
        if step < self._step and isinstance(self.watch, StockWatch):
            self._recall(step)
        self._examine(step)
        now = self.watch.read()
        if last and step > last.step and now.terms["steps"] == last.terms["steps"]:
            self._complain("log a point", _UNTRACKED)
            return
        if not (now.terms["steps"] or is_stuck):
            return
        if is_stuck or not (last and now.is_same_as(last)):
            if not self._points and last and last.terms["steps"]:
                self.watch.history.add(last.terms, last.layers)
            self._last = now
            self._log_point(now, is_final)
        elif is_final and self._points and self._charted is not last:
            self._log_layers(now, stepsizes.measure(self.watch))
        self._log_verdict()

    def _log_point(self, now: Reading, is_final: bool) -> None:
        watch = self.watch
        before, _ = watch.history.rewind(now.terms)
        watch.history.add(now.terms, now.layers)
        is_first_fault, self.fault = not self.fault, watch.first_fault()
        fault = self.fault if is_first_fault else None
        if watch.has_stepsize:
            self._status = watch.history.diagnose(self.fault[1] if self.fault else ())
        # Every process measures, since with sharded state they must do so together.
        spreads = stepsizes.measure(watch)
        diagnosis, rate = self.diagnosis, float(watch.store[0]["rate"].numpy())
        record = {
            "optimizer": watch.name,
            "terms": now.terms if watch.has_stepsize else None,
            "layers": diagnosis.layers,
            "findings": [dataclasses.asdict(each) for each in diagnosis.findings],
            "examined": diagnosis.examined,
            "guard": now.guard,
            "rate": rate,
        }

        def fill(writer: EventWriter) -> None:
            charts.add_terms(writer, now.terms, before, watch.has_stepsize)
            charts.add_guard(writer, now.guard)
            if spreads:
                charts.add_stepsizes(writer, spreads)
            writer.record(TERMS_RECORD, record)
            if fault:
                charts.add_fault(writer, *fault)

        if self._log:
            if not self._points:
                self._log.write(0, charts.add_layout)
            self._log.write(now.step, fill, replaces_later=True)
        if is_final or self._points % points_per_layer_chart(len(now.layers)) == 0:
            self._log_layers(now, spreads)
        self._points += 1

    def _log_layers(self, now: Reading, spreads: stepsizes.Spreads | None) -> None:
        before, self._charted = self._charted, now
        is_before = (
            before and before.step < now.step and leads_up_to(before.terms, now.terms)
        )
        earlier = before.layers if before and is_before else {}
        names, means = self.watch.names(), self._means(self._chart_tally)

        def fill(writer: EventWriter) -> None:
            if means:
                charts.add_overview(writer, names, means)
            if spreads:
                charts.add_layers(writer, spreads, now.layers, earlier)
            elif means:
                charts.add_measured_updates(writer, names, means)

        if self._log:
            self._log.write(now.step, fill)

    def _means(self, tally: Tally) -> Any:
        if tally.is_empty or not self.watch.evidence:
            return None
        means = tally.means(self.watch.evidence.setup.sizes)
        tally.clear()
        return means

    def epoch_logs(self) -> dict[str, float]:
        """Return the figures for `add_to_logs`, since the last call."""
        self._examine(self.watch.updates())
        means = self._means(self.epoch_tally)
        logs = {
            "grad_norm": means.total_gradient_norm if means else math.nan,
            "update_to_weight": means.total_update_to_weight if means else math.nan,
        }
        if self.watch.has_stepsize:
            spreads = stepsizes.measure(self.watch) if self.watch.evidence else None
            logs["effective_stepsize"] = spreads.median() if spreads else np.nan
        return logs

    def _log_verdict(self, is_final: bool = False) -> None:
        diagnosis = self.diagnosis
        verdict = diagnosis.status, [finding.kind for finding in diagnosis.findings]
        is_new = verdict != self._logged_verdict and (
            self._points or diagnosis.findings
        )
        is_stale = is_final and self._points and self._step != self._verdict_step
        if self._log and (is_new or is_stale):
            self._logged_verdict, self._verdict_step = verdict, self._step
            self._log.write(
                self._step, lambda writer: charts.add_diagnosis(writer, diagnosis)
            )

    def close(self) -> None:
        self.watch.tallies.remove(self.epoch_tally)
        self.watch.tallies.remove(self._chart_tally)
        self._log_verdict(is_final=True)
        if self._log:
            self._log.close()
