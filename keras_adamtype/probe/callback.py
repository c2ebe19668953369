"""`AssumptionProbe`: measures Faw et al.'s assumptions at the right moments."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import keras

from keras_adamtype import ensure
from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.lifecycle.callback import LoggingCallback
from keras_adamtype.lifecycle.pacing import Pacer
from keras_adamtype.lifecycle.run_folder import mark_of, settle
from keras_adamtype.model.arrays import checked
from keras_adamtype.probe import charts
from keras_adamtype.probe.gradients import Gradients, ProbeSet, Weights
from keras_adamtype.records import events
from keras_adamtype.records.event_log import EventLog
from keras_adamtype.records.folders import Folder, Place
from keras_adamtype.records.lineage import Position, find_origin
from keras_adamtype.theory import assumptions
from keras_adamtype.theory.assumptions import Estimate, Measurement


@dataclass
class _Run:
    gradients: Gradients
    pacer: Pacer
    log: EventLog | None
    place: Place  # held only where no monitor holds one
    # The update count and the weights, from which the next measurement goes.
    before: tuple[int, Weights] | None = None


class AssumptionProbe(LoggingCallback):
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

    _run: _Run | None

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
        super().__init__(log_dir, update_freq)
        self.measurements: list[Measurement] = []
        data, samples = checked(x, y)
        if samples < 2:
            raise ValueError("A variance needs at least 2 samples. Received: 1")
        self._set = ProbeSet(
            data,
            samples,
            ensure.integer("probe_size", probe_size, minimum=2),
            ensure.integer("batch_size", batch_size),
        )

    @property
    def estimate(self) -> Estimate | None:
        """The constants that fit `measurements`, or None before the first."""
        return assumptions.estimate(self.measurements)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch)
        if self._run and self.update_freq == "epoch":
            with self._failsafe("measure"):
                self._remember_weights(self._run)

    def _begin(self) -> None:
        model, step = self.model, self._updates()
        self._set.prepare_for(model)
        self.measurements = [m for m in self.measurements if m.step <= step]
        place = Place(self.log_dir, (events.PROBE_FOLDER,))
        log = EventLog(lambda: self._folder(place), self._failsafe)
        is_chief = ops.is_chief(keras_private.strategy(model.optimizer))
        if is_chief and not self._leader():
            with self._failsafe("write its log"):
                here = Position(
                    step, mark_of(model.trainable_variables) if step else None
                )
                where = self.log_dir, events.PROBE_FOLDER, events.MARK_RECORD
                settle(
                    place,
                    find_origin(
                        *where, here, self.run_dir if self.measurements else None
                    ),
                )
        pacer = Pacer(self.update_freq, model.steps_per_execution)
        self._run = _Run(Gradients(model), pacer, log if is_chief else None, place)
        # One update early, since the direction comes from the weights before it.
        pacer.restart(step + 1)
        if model.built:
            self._remember_weights(self._run)

    def _folder(self, place: Place) -> Folder:
        leader = self._leader()
        self.run_dir = leader.run_dir if leader else place.folder()
        return self.run_dir / events.PROBE_FOLDER

    def _after_batch(self) -> None:
        if not (run := self._run):
            return
        with self._failsafe("measure"):
            if run.before and (step := self._updates()) > run.before[0]:
                (_, weights), run.before = run.before, None
                self._measure(run, weights, step)
        with self._failsafe("measure"):
            if run.pacer.may_be_due() and run.pacer.is_due(self._updates() + 1):
                self._remember_weights(run)

    def _end(self) -> None:
        run, self._run = self._run, None
        if not (run and run.log):
            return
        with self._failsafe("estimate"):
            estimate, mark = self.estimate, mark_of(self.model.trainable_variables)

            def fill(writer: events.EventWriter) -> None:
                writer.record(events.MARK_RECORD, {"mark": mark})
                if estimate:
                    charts.add_estimate(writer, estimate)

            run.log.write(self._updates(), fill)
        run.log.close()
        run.place.release()

    def _updates(self) -> int:
        # On JAX, reading `self.model` fetches the variables from the training loop.
        return int(keras.ops.convert_to_numpy(self.model.optimizer.iterations))

    def _remember_weights(self, run: _Run) -> None:
        run.before = self._updates(), run.gradients.weights()

    def _measure(self, run: _Run, before: Weights, step: int) -> None:
        measurement = self._set.measure(run.gradients, before, step)
        if measurement is None:
            return
        self.measurements.append(measurement)

        def fill(writer: events.EventWriter) -> None:
            charts.add_measurement(writer, measurement)
            record = {"measurement": dataclasses.asdict(measurement)}
            writer.record(events.PROBE_RECORD, record)

        if run.log:
            run.log.write(step, fill)
