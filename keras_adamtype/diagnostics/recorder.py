"""Measures one optimizer at a point of its run, and logs it."""

import weakref
from pathlib import Path

from keras_adamtype.diagnostics import charts
from keras_adamtype.diagnostics.diagnosis import Diagnosis
from keras_adamtype.diagnostics.event_log import EventLog
from keras_adamtype.diagnostics.events import FILE_SUFFIX, TERMS_RECORD, EventWriter
from keras_adamtype.diagnostics.faults import Guard, warn
from keras_adamtype.diagnostics.history import History
from keras_adamtype.diagnostics.markdown import escape
from keras_adamtype.diagnostics.reading import read_records
from keras_adamtype.optimizers.inspection import Inspector

# By optimizer, so that a further `fit` is judged together with those before it.
_histories: weakref.WeakKeyDictionary[object, History] = weakref.WeakKeyDictionary()


class Recorder:
    def __init__(self, inspector: Inspector, folder: Path, guard: Guard) -> None:
        self._inspector = inspector
        self._step = inspector.updates()
        self._terms = inspector.optimizer.terms()
        self._layer_terms = inspector.terms_by_variable()
        self._reported_fault = False
        self._reported_status: str | None = None
        self.history = _histories.setdefault(inspector.optimizer, History())
        if self._terms["steps"]:
            if not self.history.points:
                with guard(f"read the earlier points in {folder}"):
                    self._recall(folder)
            self.history.add(self._terms, self._layer_terms)
        self.diagnosis: Diagnosis = self.history.diagnose()
        self._log = (
            EventLog(folder, self._step, guard) if inspector.is_chief() else None
        )
        if self._log:
            if self._step == 0 and any(folder.glob(f"*{FILE_SUFFIX}")):
                warn(
                    f"{folder} holds an earlier run, which TensorBoard will hide "
                    "behind this one. Give each run its own `log_dir`."
                )
            self._log.write(0, charts.add_layout)

    def _recall(self, folder: Path) -> None:
        for step, record in read_records(folder, TERMS_RECORD).items():
            # A folder may hold another run, whose sums need not lead up to ours.
            terms = record["terms"]
            if step <= self._step and all(
                terms[k] <= x for k, x in self._terms.items()
            ):
                self.history.add(terms)

    def record(self) -> None:
        """Log a point, unless there has been no update since the last one."""
        inspector, optimizer = self._inspector, self._inspector.optimizer
        step = inspector.updates()
        if step == self._step:
            return
        terms, layer_terms = optimizer.terms(), inspector.terms_by_variable()
        if terms["steps"] == self._terms["steps"]:
            raise RuntimeError(
                "The updates are not tracked, as the training step was compiled before "
                "monitoring began. Create the optimizer with `track_terms=True`."
            )
        before, layers_before = self._terms, self._layer_terms
        self._step, self._terms, self._layer_terms = step, terms, layer_terms
        first_fault = inspector.first_fault()
        fault = self._report_fault(first_fault)
        self.history.add(terms, layer_terms)
        self.diagnosis = self.history.diagnose(first_fault[1] if first_fault else ())
        # Every process measures, since with sharded state they must do so together.
        layers = {k: x for k, x in inspector.stepsizes().items() if k in layer_terms}

        def fill(writer: EventWriter) -> None:
            charts.add_terms(writer, terms, before)
            charts.add_stepsizes(writer, layers)
            charts.add_layer_terms(writer, layers, layer_terms, layers_before)
            record = {"optimizer": type(optimizer).__name__, "terms": terms}
            writer.record(TERMS_RECORD, {**record, "layers": self.diagnosis.layers})
            if fault:
                writer.text(
                    "non_finite_gradient",
                    escape(fault),
                    "Where a gradient first broke.",
                )

        if self._log:
            if step < self._log.last_step:
                # A checkpoint was loaded in mid-run.
                self._log.close()
                self._log.last_step = step - 1
            self._log.write(step, fill)

    def write_diagnosis(self, is_final: bool) -> None:
        """Add the diagnosis to the Text tab, at the end or if its status is new."""
        if self._log and (is_final or self.diagnosis.status != self._reported_status):
            self._reported_status = self.diagnosis.status
            self._log.write(
                self._step, lambda writer: charts.add_diagnosis(writer, self.diagnosis)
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
        if self._log:
            self._log.close()
