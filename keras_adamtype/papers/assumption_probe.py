"""`AssumptionProbe`: measures the constants of Faw et al.'s assumptions."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import keras

from keras_adamtype import ensure
from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.diagnosis.model.arrays import checked
from keras_adamtype.papers import assumptions
from keras_adamtype.papers.assumptions import Estimate, Measurement
from keras_adamtype.papers.probe_set import Gradients, ProbeSet, Weights
from keras_adamtype.records import events
from keras_adamtype.records.event_log import EventLog
from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.folders import Folder, RunFolder
from keras_adamtype.records.lineage import Position, find_origin
from keras_adamtype.terms.callback import LoggingCallback, choose_folder
from keras_adamtype.terms.marks import weights_digest
from keras_adamtype.terms.pacer import Pacer


@dataclass
class _ProbeSession:
    """What the probe holds during one call of `fit`.

    Attributes:
        gradients: Takes the model's gradients.
        pacer: Says when a measurement is due.
        log: The probe's event file, or None in a process that does not write logs.
        place: The run's folder. The probe takes one only where no monitor has.
        before: The count of updates and the weights, if the next update is to be
            measured. They give that update's direction.
    """

    gradients: Gradients
    pacer: Pacer
    log: EventLog | None
    place: RunFolder
    before: tuple[int, Weights] | None = None


class AssumptionProbe(LoggingCallback):
    """Estimates (L0, L1) smoothness and affine variance (σ0, σ1) during `fit`.

    The probe works with any optimizer, and does not change the training.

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

    _session: _ProbeSession | None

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
        self._probe_set = ProbeSet(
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
        if self._session and self.update_freq == "epoch":
            with self._failsafe("measure"):
                self._remember_weights(self._session)

    def _begin(self) -> None:
        model = self.model
        step = self._update_count()
        self._probe_set.prepare_for(model)
        # A restored checkpoint takes back the measurements that came after it.
        self.measurements = [m for m in self.measurements if m.step <= step]
        place = RunFolder(self.log_dir, (events.PROBE_FOLDER,))
        log = EventLog(lambda: self._log_folder(place), self._failsafe)
        is_chief = ops.is_chief(keras_private.strategy(model.optimizer))
        if is_chief and not self._leader():
            with self._failsafe("write its log"):
                self._choose_run_folder(place, step)
        pacer = Pacer(self.update_freq, model.steps_per_execution)
        self._session = _ProbeSession(
            Gradients(model), pacer, log if is_chief else None, place
        )
        # One update early, since the direction comes from the weights before it.
        pacer.restart(step + 1)
        if model.built:
            self._remember_weights(self._session)

    def _choose_run_folder(self, place: RunFolder, step: int) -> None:
        """Go on in the folder whose log ends at these weights, or take a new one."""
        digest = weights_digest(self.model.trainable_variables) if step else None
        origin = find_origin(
            self.log_dir,
            events.PROBE_FOLDER,
            events.MARK_RECORD,
            Position(step, digest),
            self.run_dir if self.measurements else None,
        )
        choose_folder(place, origin)

    def _log_folder(self, place: RunFolder) -> Folder:
        """Set `run_dir`, to a monitor's if there is one. Return the log's folder."""
        leader = self._leader()
        self.run_dir = leader.run_dir if leader else place.folder()
        return self.run_dir / events.PROBE_FOLDER

    def _step_in_the_log(self, updates: int) -> int:
        """Return the TensorBoard step that belongs to the optimizer's count.

        A monitor's log goes on counting where a new optimizer starts from 0.
        """
        return updates + (self._leader() or self)._stage_start

    def _after_batch(self) -> None:
        if not (session := self._session):
            return
        with self._failsafe("measure"):
            if session.before:
                step_before, weights_before = session.before
                step = self._update_count()
                # Under gradient accumulation, not every batch ends in an update.
                if step > step_before:
                    session.before = None
                    self._measure_and_log(session, weights_before, step)
        with self._failsafe("measure"):
            pacer = session.pacer
            if pacer.may_be_due() and pacer.is_due(self._update_count() + 1):
                self._remember_weights(session)

    def _end(self) -> None:
        session, self._session = self._session, None
        if not (session and session.log):
            return
        with self._failsafe("estimate"):
            estimate = self.estimate
            mark = weights_digest(self.model.trainable_variables)

            def fill(writer: EventWriter) -> None:
                writer.record(events.MARK_RECORD, {"mark": mark})
                if estimate:
                    _add_estimate(writer, estimate)

            session.log.write(self._step_in_the_log(self._update_count()), fill)
        session.log.close()
        session.place.release()

    def _update_count(self) -> int:
        # On JAX, reading `self.model` fetches the variables from the training loop.
        return int(keras.ops.convert_to_numpy(self.model.optimizer.iterations))

    def _remember_weights(self, session: _ProbeSession) -> None:
        """Keep a copy of the weights, so that the next update is measured."""
        session.before = self._update_count(), session.gradients.weights()

    def _measure_and_log(
        self, session: _ProbeSession, weights_before: Weights, step: int
    ) -> None:
        measurement = self._probe_set.measure(session.gradients, weights_before, step)
        if measurement is None:
            return
        self.measurements.append(measurement)

        def fill(writer: EventWriter) -> None:
            _add_measurement(writer, measurement)
            record = {"measurement": dataclasses.asdict(measurement)}
            writer.record(events.PROBE_RECORD, record)

        if session.log:
            session.log.write(self._step_in_the_log(step), fill)


def _add_measurement(writer: EventWriter, measurement: Measurement) -> None:
    """Add a point to each of the probe's three charts."""
    for name, meaning in {
        "grad_norm": "‖∇F‖ on the probe set.",
        "smoothness": "‖∇F(w + d) − ∇F(w)‖/‖d‖, for a short d along the last update.",
        "variance": "E‖g − ∇F‖², the noise in the gradient of one batch.",
    }.items():
        writer.scalar(f"probe/{name}", getattr(measurement, name), meaning)


def _add_estimate(writer: EventWriter, estimate: Estimate) -> None:
    """Add the estimate and its advice to TensorBoard's Text tab."""
    writer.text(
        "assumptions",
        f"{estimate.message}\n\n{estimate.advice}",
        "The constants of Faw et al. along this run, and what follows from them.",
    )
