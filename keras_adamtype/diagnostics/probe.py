"""`AssumptionProbe`: measures Faw et al.'s assumptions at the right moments."""

import dataclasses
import os
from typing import Any

import keras
import numpy as np

from keras_adamtype import checks
from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.diagnostics import assumptions, charts, events
from keras_adamtype.diagnostics.assumptions import Estimate, Measurement
from keras_adamtype.diagnostics.event_log import EventLog
from keras_adamtype.diagnostics.faults import Guard
from keras_adamtype.diagnostics.gradients import ProbeSet, flat_weights
from keras_adamtype.diagnostics.pacing import Pacer, check_frequency
from keras_adamtype.sampling import as_arrays


class AssumptionProbe(keras.callbacks.Callback):
    """Estimates (L0, L1) smoothness and affine variance (σ0, σ1) during `fit`.

    It works with any optimizer, and leaves the training as it would have been.

    ```python
    probe = AssumptionProbe(x, y, batch_size=32)
    model.fit(x, y, batch_size=32, callbacks=[probe])
    print(probe.estimate)
    ```

    Args:
        x: The training inputs, as arrays.
        y: Their targets, or None.
        batch_size: The batch size that σ0 and σ1 are for.
        log_dir: The folder of this run. The probe writes to `probe` inside it.
        update_freq: The number of updates between measurements, or `"epoch"`. The
            first update is always measured.
        probe_size: The most samples to use. They are evaluated an eighth at a time.

    Attributes:
        measurements: The `Measurement`s so far.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        batch_size: int,
        log_dir: str | os.PathLike[str] = "tb_logs",
        update_freq: int | str = 400,
        *,
        probe_size: int = 512,
    ) -> None:
        super().__init__()
        self.log_dir = events.as_folder(log_dir)
        self.update_freq = check_frequency(update_freq)
        self.measurements: list[Measurement] = []
        data, samples = as_arrays(x, y)
        if samples < 2:
            raise ValueError("A variance needs at least 2 samples. Received: 1")
        self._set = ProbeSet(
            data,
            samples,
            checks.integer("probe_size", probe_size, minimum=2),
            checks.integer("batch_size", batch_size),
        )
        self._guard = Guard("AssumptionProbe")
        self._log: EventLog | None = None
        self._pacer: Pacer | None = None
        self._before: tuple[int, np.ndarray] | None = None

    @property
    def estimate(self) -> Estimate | None:
        """The constants that fit `measurements`, or None before the first."""
        return assumptions.estimate(self.measurements)

    def on_train_begin(self, logs: Any = None) -> None:
        self._stop()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not at `on_train_begin`: a later callback may yet restore a checkpoint.
        if self._pacer is None:
            with self._guard("start"):
                self._start()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        with self._guard("measure"):
            if self._before and (step := self._updates()) > self._before[0]:
                (_, weights), self._before = self._before, None
                self._measure(weights, step)
        with self._guard("measure"):
            if self._pacer and self._pacer.is_due():
                self._remember_weights()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.update_freq == "epoch":
            with self._guard("measure"):
                self._remember_weights()

    def on_train_end(self, logs: Any = None) -> None:
        with self._guard("estimate"):
            if self._log and (estimate := self.estimate):
                self._log.write(
                    self._updates(),
                    lambda writer: charts.add_estimate(writer, estimate),
                )
        self._stop()

    def _start(self) -> None:
        model, step = self.model, self._updates()
        # One update early, since the direction comes from the weights before it.
        self._pacer = Pacer(
            self.update_freq, lambda: self._updates() + 1, model.steps_per_execution
        )
        self.measurements = [m for m in self.measurements if m.step <= step]
        self._set.attach(model)
        if ops.is_chief(keras_private.strategy(model.optimizer)):
            self._log = EventLog(self.log_dir / events.PROBE_FOLDER, step, self._guard)
        if model.built:
            self._remember_weights()

    def _updates(self) -> int:
        return int(keras.ops.convert_to_numpy(self.model.optimizer.iterations))

    def _remember_weights(self) -> None:
        self._before = self._updates(), flat_weights(self.model)

    def _measure(self, before: np.ndarray, step: int) -> None:
        measurement = self._set.measure(self.model, before, step)
        if measurement is None:
            return
        self.measurements.append(measurement)

        def fill(writer: events.EventWriter) -> None:
            charts.add_measurement(writer, measurement)
            record = {"measurement": dataclasses.asdict(measurement)}
            writer.record(events.PROBE_RECORD, record)

        if self._log:
            self._log.write(step, fill)

    def _stop(self) -> None:
        if self._log:
            self._log.close()
        self._log = self._pacer = self._before = None
