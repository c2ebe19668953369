"""Measures one optimizer at a point of its run, and logs it."""

from pathlib import Path

from keras_adamtype.callbacks.pacing import Pacer
from keras_adamtype.diagnosis.history import History
from keras_adamtype.diagnosis.status import diagnose
from keras_adamtype.monitor import charts
from keras_adamtype.monitor.inspection import Inspector, Reading
from keras_adamtype.records.event_log import EventLog
from keras_adamtype.records.events import FILE_SUFFIX, TERMS_RECORD, EventWriter
from keras_adamtype.records.failsafe import Failsafe, warn
from keras_adamtype.records.markdown import escape
from keras_adamtype.records.reading import read_records
from keras_adamtype.records.terms import leads_up_to


class Recorder:
    """Writes nothing before its first point, so an idle optimizer leaves no run."""

    def __init__(
        self,
        inspector: Inspector,
        folder: Path,
        update_freq: int | str,
        updates_per_call: int,
        failsafe: Failsafe,
    ) -> None:
        self._inspector, self._folder, self._failsafe = inspector, folder, failsafe
        self._pacer = Pacer(update_freq, updates_per_call)
        self.is_chief = inspector.is_chief()
        self.history: History = inspector.memory.setdefault("history", History())
        self.diagnosis = diagnose([])
        self._log: EventLog | None = None
        self._last: Reading | None = None
        self._first_step: int | None = None
        self._has_points = self._reported_fault = False
        self._reported_status: str | None = None

    def begin(self) -> None:
        self._last = self._inspector.read()
        self._first_step = self._last.step
        self._pacer.restart(self._last.step)

    def forget_beginning(self) -> None:
        """The variables that `begin` read were not the run's."""
        self._last = self._first_step = None
        self._pacer.restart(None)

    def may_be_due(self) -> bool:
        return self._pacer.may_be_due()

    def record(self, only_if_due: bool) -> bool:
        """Log a point, unless there has been no change since the last one."""
        inspector = self._inspector
        if only_if_due:
            step = inspector.updates()
            if self._first_step is None:
                self._first_step = max(step - 1, 0)
            if not self._pacer.is_due(step):
                return False
        now, last = inspector.read(), self._last
        if last and now.step > last.step and now.terms["steps"] == last.terms["steps"]:
            raise RuntimeError(
                "The updates are not tracked, as the training step was compiled before "
                "monitoring began. Create the optimizer with `track_terms=True`."
            )
        if not now.terms["steps"] or (last and now.is_same_as(last)):
            return False
        if not self._has_points:
            self._open(now)
        self._last = now
        self._log_point(now)
        if self.diagnosis.status != self._reported_status:
            self._log_diagnosis()
        return True

    def _open(self, now: Reading) -> None:
        self._has_points = True
        first_step = now.step - 1 if self._first_step is None else self._first_step
        if first_step and not self.history.points:
            with self._failsafe(f"read the earlier points in {self._folder}"):
                self._recall(first_step, now)
        if self._last and self._last.terms["steps"]:
            self.history.add(self._last.terms, self._last.layers)
        if not self.is_chief:
            return
        if not first_step and any(self._folder.glob(f"*{FILE_SUFFIX}")):
            warn(
                f"{self._folder} holds an earlier run, which TensorBoard will hide "
                "behind this one. Give each run its own `log_dir`."
            )
        self._log = EventLog(self._folder, first_step, self._failsafe)
        self._log.write(0, charts.add_layout)

    def _recall(self, last_step: int, now: Reading) -> None:
        for step, record in read_records(self._folder, TERMS_RECORD).items():
            # A folder may hold another run, whose sums need not lead up to ours.
            if step <= last_step and leads_up_to(record["terms"], now.terms):
                self.history.add(record["terms"])

    def _log_point(self, now: Reading) -> None:
        inspector = self._inspector
        before, layers_before = self.history.rewind(now.terms)
        first_fault = inspector.first_fault()
        fault = self._report_fault(first_fault)
        self.history.add(now.terms, now.layers)
        self.diagnosis = self.history.diagnose(first_fault[1] if first_fault else ())
        # Every process measures, since with sharded state they must do so together.
        layers = {k: x for k, x in inspector.stepsizes().items() if k in now.layers}

        def fill(writer: EventWriter) -> None:
            charts.add_terms(writer, now.terms, before)
            charts.add_stepsizes(writer, layers)
            charts.add_layer_terms(writer, layers, now.layers, layers_before)
            name = type(inspector.optimizer).__name__
            record = {"optimizer": name, "terms": now.terms}
            writer.record(TERMS_RECORD, {**record, "layers": self.diagnosis.layers})
            if fault:
                writer.text(
                    "non_finite_gradient",
                    escape(fault),
                    "Where a gradient first broke.",
                )

        if self._log:
            self._log.replace_from(now.step)
            self._log.write(now.step, fill)

    def _log_diagnosis(self) -> None:
        if self._log and self._last:
            self._reported_status = self.diagnosis.status
            self._log.write(
                self._last.step,
                lambda writer: charts.add_diagnosis(writer, self.diagnosis),
            )

    def _report_fault(self, fault: tuple[int, list[str]] | None) -> str | None:
        if fault is None or self._reported_fault:
            return None
        self._reported_fault = True
        step, names = fault
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        message = (
            f"The gradient was first NaN or infinite at step {step}, "
            f"in {', '.join(names[:10])}{more}."
        )
        warn(message)
        return message

    def close(self) -> None:
        self._log_diagnosis()
        if self._log:
            self._log.close()
