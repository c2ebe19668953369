"""`AssumptionProbe`: measures the constants of Faw et al.'s assumptions."""

import dataclasses
import functools
import math
import os
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype import ensure
from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import arithmetic_type
from keras_adamtype.backend.protocol import Tensor
from keras_adamtype.diagnosis.backend import own_fit
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch, checked
from keras_adamtype.diagnosis.model.passes import ForwardPass, loss_of
from keras_adamtype.diagnosis.model.stand_in import standing_in
from keras_adamtype.papers import assumptions
from keras_adamtype.papers.assumptions import Estimate, Measurement
from keras_adamtype.records import events
from keras_adamtype.records.event_log import EventLog
from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.folders import Folder, RunFolder
from keras_adamtype.records.lineage import Position, find_origin
from keras_adamtype.terms.callback import LoggingCallback, choose_folder
from keras_adamtype.terms.marks import weights_digest
from keras_adamtype.terms.pacer import Pacer

# The probe set is evaluated in this many parts, whose scatter gives the variance.
PARTS = 8
# ‖d‖ as a share of ‖w‖: shorter drowns in rounding, and longer is not local.
_SHORTEST, _LONGEST = 1e-3, 1e-2
Weights = list[Tensor]


class Gradients:
    """A model's gradient, and arithmetic on lists of its weights, compiled once."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._forward_pass = functools.cache(lambda: ForwardPass(model, loss_of))
        self._copy = ops.compiled(lambda weights: [w * 1 for w in weights])
        self.zeros = ops.compiled(lambda weights: [_wide(w) * 0 for w in weights])
        self.distance_and_size = ops.compiled(_distance_and_size)
        self.shift = ops.compiled(_shift)
        self.add = ops.compiled(_add)

    def gradient(self, weights: Weights, batch: Batch) -> Weights:
        return self._forward_pass().gradient(weights, batch)

    def weights(self) -> Weights:
        """Return a copy, which the next update leaves alone."""
        return self._copy(_values(self._model.trainable_variables))


@dataclass
class _Run:
    gradients: Gradients
    pacer: Pacer
    log: EventLog | None
    place: RunFolder  # held only where no monitor holds one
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

    _session: _Run | None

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
        if self._session and self.update_freq == "epoch":
            with self._failsafe("measure"):
                self._remember_weights(self._session)

    def _begin(self) -> None:
        model, step = self.model, self._updates()
        self._set.prepare_for(model)
        self.measurements = [m for m in self.measurements if m.step <= step]
        place = RunFolder(self.log_dir, (events.PROBE_FOLDER,))
        log = EventLog(lambda: self._folder(place), self._failsafe)
        is_chief = ops.is_chief(keras_private.strategy(model.optimizer))
        if is_chief and not self._leader():
            with self._failsafe("write its log"):
                here = Position(
                    step, weights_digest(model.trainable_variables) if step else None
                )
                where = self.log_dir, events.PROBE_FOLDER, events.MARK_RECORD
                choose_folder(
                    place,
                    find_origin(
                        *where, here, self.run_dir if self.measurements else None
                    ),
                )
        pacer = Pacer(self.update_freq, model.steps_per_execution)
        self._session = _Run(Gradients(model), pacer, log if is_chief else None, place)
        # One update early, since the direction comes from the weights before it.
        pacer.restart(step + 1)
        if model.built:
            self._remember_weights(self._session)

    def _folder(self, place: RunFolder) -> Folder:
        leader = self._leader()
        self.run_dir = leader.run_dir if leader else place.folder()
        return self.run_dir / events.PROBE_FOLDER

    def _step_in_the_log(self, updates: int) -> int:
        """A monitor's log goes on counting where a new optimizer starts from 0."""
        return updates + (self._leader() or self)._stage_start

    def _after_batch(self) -> None:
        if not (run := self._session):
            return
        with self._failsafe("measure"):
            if run.before and (step := self._updates()) > run.before[0]:
                (_, weights), run.before = run.before, None
                self._measure(run, weights, step)
        with self._failsafe("measure"):
            if run.pacer.may_be_due() and run.pacer.is_due(self._updates() + 1):
                self._remember_weights(run)

    def _end(self) -> None:
        run, self._session = self._session, None
        if not (run and run.log):
            return
        with self._failsafe("estimate"):
            estimate = self.estimate
            mark = weights_digest(self.model.trainable_variables)

            def fill(writer: events.EventWriter) -> None:
                writer.record(events.MARK_RECORD, {"mark": mark})
                if estimate:
                    add_estimate(writer, estimate)

            run.log.write(self._step_in_the_log(self._updates()), fill)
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
            add_measurement(writer, measurement)
            record = {"measurement": dataclasses.asdict(measurement)}
            writer.record(events.PROBE_RECORD, record)

        if run.log:
            run.log.write(self._step_in_the_log(step), fill)


class ProbeSet:
    """A fixed sample of the data, on which a model's gradients are taken."""

    def __init__(self, data: Any, samples: int, size: int, batch_size: int) -> None:
        self._random = np.random.default_rng(0)
        self.parts = min(PARTS, size, samples)
        self._size = min(size, samples) // self.parts * self.parts
        chosen = self._random.choice(samples, self._size, replace=False)
        self._given = self._data = Batch(*arrays.rows_of(data, chosen))
        self._unseen_share = 1 - self._size / samples
        self._batch_size = batch_size

    def prepare_for(self, model: Any) -> None:
        """Let a `fit` that preprocesses its data do so."""
        if not own_fit.has_own_fit(model):
            return
        given = {"x": self._given.x, "y": self._given.y, "batch_size": self._size}
        with standing_in(model, given) as stand_in:
            data = stand_in.data
            self._data = (
                data.of_rows(slice(data.rows))
                if data.arrays
                else Batch.of(data.read(1, 0)[0])
            )

    def measure(self, at: "Gradients", before: Weights, step: int) -> Any:
        """Return a `Measurement` along the way from `before`, if there is one."""
        # Under a strategy's scope, its arithmetic would be distributed.
        return ops.run_once(lambda: self._measure(at, before, step))

    def _measure(self, at: "Gradients", before: Weights, step: int) -> Any:
        here = at.weights()
        update, size = np.sqrt(_floats(at.distance_and_size(here, before)))
        if not 0 < update < math.inf:
            return None
        length = np.clip(update, _SHORTEST * max(size, 1), _LONGEST * max(size, 1))
        shifted = at.shift(here, before, _scalar(length / update))
        distance = math.sqrt(_floats(at.distance_and_size(here, shifted))[0])

        mean = change = at.zeros(here)
        scatter = 0.0
        # A new split each time, so that the errors of the variance average out.
        parts = self._random.permutation(self._size).reshape(self.parts, -1)
        for count, rows in enumerate(parts, 1):
            inputs = Batch(*arrays.rows_of(tuple(self._data), rows))
            pair = at.gradient(here, inputs), at.gradient(shifted, inputs)
            mean, change, squares = at.add(mean, change, *pair, _scalar(1 / count))
            deviation_sq, norm_sq, change_sq = _floats(squares)
            scatter += deviation_sq * (count - 1) / count
        if not (distance and math.isfinite(scatter + change_sq)):
            return None
        part_variance = scatter / (self.parts - 1)
        return Measurement(
            step=step,
            grad_norm=math.sqrt(norm_sq),
            smoothness=math.sqrt(change_sq) / self.parts / distance,
            variance=part_variance * parts.shape[1] / self._batch_size,
            signal=max(norm_sq - part_variance / self.parts * self._unseen_share, 0),
            batch_size=self._batch_size,
        )


def _values(variables: list[Any]) -> list[Tensor]:
    return [keras.ops.convert_to_tensor(v.value) for v in variables]


def _scalar(x: float) -> Tensor:
    return keras.ops.convert_to_tensor(float(x), "float32")


def _floats(x: Tensor) -> list[float]:
    return list(keras.ops.convert_to_numpy(x).astype("float64").tolist())


def _wide(x: Tensor) -> Tensor:
    return ops.cast(x, arithmetic_type(x))


def _norm_sq(weights: Weights) -> Tensor:
    dtype = max(map(arithmetic_type, weights))
    return sum(ops.cast(ops.squared_norm(_wide(w)), dtype) for w in weights)


def _minus(a: Weights, b: Weights) -> Weights:
    return [_wide(x) - _wide(y) for x, y in zip(a, b, strict=True)]


def _plus(a: Weights, b: Weights, factor: Tensor) -> Weights:
    pairs = zip(a, b, strict=True)
    return [
        ops.cast(_wide(x) + y * ops.cast(factor, y.dtype), x.dtype) for x, y in pairs
    ]


def _distance_and_size(a: Weights, b: Weights) -> Tensor:
    return ops.stack([_norm_sq(_minus(a, b)), _norm_sq(a)])


def _shift(here: Weights, before: Weights, factor: Tensor) -> Weights:
    return _plus(here, _minus(here, before), factor)


def _add(
    mean: Weights, change: Weights, gradient: Weights, shifted: Weights, share: Tensor
) -> tuple[Weights, Weights, Tensor]:
    """Take one more part's gradients into their running mean and summed change."""
    deviation = _minus(gradient, mean)
    mean = _plus(mean, deviation, share)
    change = _minus(change, _minus(gradient, shifted))
    return mean, change, ops.stack([*map(_norm_sq, (deviation, mean, change))])


def add_measurement(writer: EventWriter, measurement: Measurement) -> None:
    for name, meaning in {
        "grad_norm": "‖∇F‖ on the probe set.",
        "smoothness": "‖∇F(w + d) − ∇F(w)‖/‖d‖, for a short d along the last update.",
        "variance": "E‖g − ∇F‖², the noise in the gradient of one batch.",
    }.items():
        writer.scalar(f"probe/{name}", getattr(measurement, name), meaning)


def add_estimate(writer: EventWriter, estimate: Estimate) -> None:
    writer.text(
        "assumptions",
        f"{estimate.message}\n\n{estimate.advice}",
        "The constants of Faw et al. along this run, and what follows from them.",
    )
