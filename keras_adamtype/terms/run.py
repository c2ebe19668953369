"""`Run`: reads one optimizer's updates from the device, and logs points of them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Buffer
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.records.folders import Folder
from keras_adamtype.records.outlook import Outlook
from keras_adamtype.records.point import Point, Terms, no_terms
from keras_adamtype.records.updates import Updates
from keras_adamtype.terms.forecast import outlook_of
from keras_adamtype.terms.kept_epoch import kept_epoch_logs
from keras_adamtype.terms.log import RunLog
from keras_adamtype.terms.marks import Mark
from keras_adamtype.terms.means import RunningMeans
from keras_adamtype.terms.observer import RunObserver
from keras_adamtype.terms.pacer import Pacer
from keras_adamtype.terms.reader import MonitoredOptimizer
from keras_adamtype.terms.resuming import RunState
from keras_adamtype.terms.shares import LayerShares, layers_behind
from keras_adamtype.terms.status import advice_to_suppress, status_at

_UNTRACKED = (
    "The training step was compiled before monitoring began, so its updates cannot be "
    "seen. Call it first inside the `with` block."
)


class CheckpointLoaded(Exception):
    """The optimizer's count has jumped, so the updates that follow are another run."""


@dataclass(frozen=True)
class Options:
    """What the callback's arguments ask of each run of one `fit`.

    Attributes:
        updates_per_call: The model's `steps_per_execution`.
        sums_terms: False leaves the convergence terms and the stepsizes out.
        loss_name: Which of a custom step's logs is the loss, if the user has said.
        callbacks: All those of the `fit`, to ask which epoch they keep.
        new_observer: Returns the observer of a run that is beginning.
    """

    log_dir: Folder
    update_freq: int | str
    updates_per_call: int
    sums_terms: bool
    loss_name: str | None
    failsafe: Failsafe
    callbacks: list[Any]
    new_observer: Callable[["Run"], RunObserver]


@dataclass(frozen=True)
class RunSnapshot:
    """All that a run knew at one update, for `Run.restore`.

    Attributes:
        step: The optimizer's count of updates.
        read_to: The count up to which the run had taken the updates in.
        unread: The updates that had left the device, but had not been taken in.
        buffers: Each of the reader's buffers on the device, with its value.
    """

    step: int
    read_to: int
    state: RunState
    unread: list[Updates]
    buffers: list[tuple[Buffer, np.ndarray]]


class Run:
    """One optimizer's logged run. Loading a checkpoint starts a new one.

    Attributes:
        step: The optimizer's count of updates at the last reading.
        first_step: That count when this `fit` began.
        last_update: The count at which `fit` will end, if that is known.
        status: What the trend of the sums says, as of the last charted point.
        may_forecast: Whether the run's loss and gradients allow an outlook.
        pending_losses: Those that a custom loop has passed, still on the device.
    """

    def __init__(
        self,
        monitored: MonitoredOptimizer,
        state: RunState,
        log: RunLog,
        read_mark: Callable[[], Mark],
        options: Options,
    ) -> None:
        self.monitored, self.reader = monitored, monitored.reader
        self.state, self.log, self.options = state, log, options
        self._read_mark = read_mark
        self.first_step = self.step = self._charted_step = state.point.step
        self.last_update: int | None = None
        self.status = status_at(state.point, state.history.points)
        self.may_forecast = False
        self.pending_losses: list[Any] = []
        self._shares = LayerShares()
        self._means = RunningMeans()
        self._inbox = self.reader.inboxes.setdefault(id(self), [])
        self.observer = options.new_observer(self)
        per_call = options.updates_per_call
        self._point_pacer = Pacer(options.update_freq, per_call)
        self._reading_pacer = Pacer(self.observer.reading_interval, per_call)
        self._noise_pacer = Pacer(state.noise.interval(self.step), per_call)
        self._restart_pacers()

    @property
    def has_news(self) -> bool:
        """Whether this `fit` has given the run anything to log."""
        point = self.state.point
        return self.step != self.first_step or bool(point.findings or point.recoveries)

    def check_the_count(self) -> None:
        """Raise `CheckpointLoaded` if the count has moved since the last reading."""
        if self.reader.update_count() != self.step:
            raise CheckpointLoaded

    def count_batch(self) -> Callable[[], None] | None:
        """Count a batch, without waiting for the device.

        If a point or a reading may be due, return the function that finds out.
        """
        may_chart = self._point_pacer.may_be_due()
        may_read = self._reading_pacer.may_be_due()
        may_read_noise = self._reads_momentum and self._noise_pacer.may_be_due()

        def advance_if_due() -> None:
            step = self.reader.update_count()
            if may_read_noise and self._noise_pacer.is_due(step):
                self._read_noise(step)
            is_charted = may_chart and self._point_pacer.is_due(step)
            is_read = may_read and self._reading_pacer.is_due(step)
            is_urgent = (may_chart or may_read) and self.observer.wants_a_reading(step)
            if is_charted or is_read or is_urgent:
                self.advance(is_charted)

        return advance_if_due if may_chart or may_read or may_read_noise else None

    @property
    def _reads_momentum(self) -> bool:
        """Whether the noise is read off the optimizer's state, and not the trace."""
        return self.may_forecast and self.reader.reads_noise_from_state

    def _read_noise(self, step: int) -> None:
        meter, reader = self.state.noise, self.reader
        if meter.wants_a_reading(step):
            with self.options.failsafe("measure the noise"):
                meter.add_state(step, reader.momentum_sums(), reader.beta_1())
        self._noise_pacer.set_period(meter.interval(step))

    def advance(
        self,
        is_charted: bool,
        epoch_logs: dict[str, float] | None = None,
        is_last: bool = False,
    ) -> None:
        """Read the new updates from the device, and log what there is to log.

        Args:
            is_charted: Whether TensorBoard's charts get a point.
            epoch_logs: Keras' logs and the `epoch`, if one has just ended.
            is_last: Whether the `fit` is ending.
        """
        self._read_updates()
        if epoch_logs is not None:
            self._end_epoch(epoch_logs)
        self.observer.examine(is_last)
        terms, layer_terms = self._read_terms()
        has_data = (
            terms["steps"] if self.options.sums_terms else self.state.progress.count
        )
        is_charted = is_charted and self.step > self._charted_step and has_data > 0
        if is_charted:
            self._charted_step = self.step
            if self.options.sums_terms:
                self.state.history.add(terms, layer_terms)
        self._make_point(terms, is_charted, judges=is_charted)
        if self.has_news:
            point, is_kept = self.state.point, is_last or epoch_logs is not None
            self.log.add_point(
                point, terms, layer_terms, self._shares, self._means, is_kept, is_last
            )
            if epoch_logs is not None:
                self.log.add_epoch(point)
            self.observer.on_logged(point)
            if self.log.needs_texts(point, self.status):
                self._write_texts()

    def _read_updates(self) -> None:
        step = self.reader.update_count()
        self.reader.drain(step)
        arrived = self._inbox.copy()
        self._inbox.clear()
        # A count that has reached the end of its 32 bits stands still.
        if step < self.step or (arrived and arrived[0].start < self.step < step):
            raise CheckpointLoaded
        failsafe = self.options.failsafe
        if step > self.step and arrived:
            updates = functools.reduce(Updates.followed_by, arrived)
            self._take_in(updates, missed=max(step - self.step - len(updates), 0))
        # An earlier fault is the likelier reason, and has been reported.
        elif step > self.step and not failsafe.has_warned:
            with failsafe("read the updates"):
                raise RuntimeError(_UNTRACKED)
        self._reading_pacer.set_period(self.observer.reading_interval)
        self.step = step

    def _take_in(self, updates: Updates, missed: int) -> None:
        if self.pending_losses:
            losses = [float(np.mean(ops.to_host(x))) for x in self.pending_losses]
            updates, self.pending_losses = updates.with_losses(losses), []
        self.state.progress.add(updates)
        self.state.noise.add_updates(updates)
        self._means.add(updates, self.reader.variable_sizes())
        self.observer.on_updates(updates, missed)

    def _end_epoch(self, logs: dict[str, float]) -> None:
        epoch, point = {**logs, "step": self.step}, self.state.point
        self.state.progress.epochs.append(epoch)
        self.observer.on_epoch_end(epoch)
        metrics = {name: value for name, value in logs.items() if name != "epoch"}
        self.state.point = dataclasses.replace(
            point, logs=metrics, epochs=point.epochs + 1
        )

    def _read_terms(self) -> tuple[Terms, dict[str, Terms]]:
        return self.reader.terms() if self.options.sums_terms else (no_terms(), {})

    def _make_point(self, terms: Terms, is_charted: bool, judges: bool) -> None:
        """Bring `state.point` up to date. If it `judges`, the status too."""
        state, reader, before = self.state, self.reader, self.state.point
        counts, mark = reader.guard_counts(), self._read_mark()
        has_terms = reader.has_stepsize and self.options.sums_terms
        point = dataclasses.replace(
            before,
            step=self.step,
            terms=terms if has_terms else None,
            guard={k: counts[k] for k in ("skipped", "clipped", "floored") if counts},
            rate=reader.last_rate(),
            weight_decay=reader.automatic_decay(),
            mark=mark.digest,
            marked=mark.positions,
            is_charted=is_charted,
            is_keras=reader.is_keras,
            kept_logs=kept_epoch_logs(
                self.options.callbacks, state.progress.epochs, self.first_step, before
            ),
        )
        point = self._with_progress(point)
        if judges:
            point = dataclasses.replace(point, outlook=self._outlook())
        point = self.observer.annotate(point)
        if judges or point.problem_kinds != before.problem_kinds:
            self.status = status_at(point, state.history.points)
            point = dataclasses.replace(point, layers=self._rank_layers(point))
        state.point = point

    def _outlook(self) -> Outlook | None:
        """Return the outlook now, or None if the noise is not known well enough."""
        meter, progress, reader = self.state.noise, self.state.progress, self.reader
        if not (self.may_forecast and reader.has_stepsize):
            return None
        noise = meter.noise(self.step, progress.last_rate)
        if noise is None or not reader.allows_forecast(meter.clipping_factors()):
            return None
        by_name = dict(zip(self.log.tags.values(), noise.tolist(), strict=True))
        return outlook_of(by_name, progress)

    def _rank_layers(self, point: Point) -> dict[str, float]:
        """Work out the variables' shares, and return those behind the status."""
        if not self.reader.optimizer.built or point.terms is None:
            return {}
        history, tags = self.state.history, self.log.tags
        self._shares = LayerShares.of(history, point.outlook, tags)
        status = self.status.status
        return layers_behind(status, self._shares, history, point.broken_layers, tags)

    def _with_progress(self, point: Point) -> Point:
        progress = self.state.progress
        if not progress.count:
            return point
        is_first, settings = math.isnan(point.first_loss), self.reader.settings()
        is_steady = (
            progress.last_rate == progress.peak_rate and not progress.rate_swings
        )
        return dataclasses.replace(
            point,
            learning_rate=float(np.fmax(point.learning_rate, progress.peak_rate)),
            first_loss=progress.first_loss if is_first else point.first_loss,
            loss=progress.recent_loss,
            last_learning_rate=progress.last_rate,
            is_guaranteed=settings.is_guaranteed and is_steady,
            remedies=advice_to_suppress(settings, progress, self.step),
        )

    def _write_texts(self) -> None:
        point = self.state.point
        self.log.add_texts(point, self.status, self.observer.texts(point, self.status))

    def epoch_figures(self) -> dict[str, float]:
        """Return the figures of `add_to_logs`, over the updates since the last call."""
        means = self._means.take("epoch")
        figures = {
            "grad_norm": means.total_gradient_norm if means else math.nan,
            "update_to_weight": means.total_update_to_weight if means else math.nan,
        }
        if self.reader.has_stepsize and self.options.sums_terms:
            spreads = self.reader.stepsizes()
            figures["effective_stepsize"] = spreads.median() if spreads else math.nan
        return figures

    def unread_updates(self) -> Updates | None:
        """Return the updates since the last reading, which will still get them."""
        self.reader.drain(self.reader.update_count())
        return (
            functools.reduce(Updates.followed_by, self._inbox) if self._inbox else None
        )

    def snapshot(self) -> RunSnapshot:
        buffers = [(buffer, buffer.numpy()) for buffer in self.reader.buffers()]
        step = self.reader.update_count()
        return RunSnapshot(step, self.step, self.state.copy(), [*self._inbox], buffers)

    def restore(self, snapshot: RunSnapshot) -> None:
        """Forget the updates since the snapshot, once the optimizer has gone back.

        The log keeps them, and counts them in its steps. Call `record_restored` next.
        """
        lost = self.step - snapshot.step
        all_lost = self.state.point.lost + lost
        for buffer, value in snapshot.buffers:
            buffer.assign(value.copy())
        self.state, self._inbox[:] = snapshot.state.copy(), snapshot.unread
        self.step, self._means = snapshot.read_to, RunningMeans()
        self._read_updates()
        self._charted_step = self.step
        self.last_update = self.last_update and self.last_update - lost
        self._restart_pacers()
        self.state.point = dataclasses.replace(self.state.point, lost=all_lost)
        self.log.start_from(*self.reader.terms())

    def record_restored(self) -> None:
        """Record the point that `restore` has gone back to."""
        self._make_point(self._read_terms()[0], is_charted=False, judges=True)
        self.log.add_restored(self.state.point)

    def _restart_pacers(self) -> None:
        self._point_pacer.restart(self.step)
        self._reading_pacer.restart(self.step)
        self._noise_pacer.restart(self.step)

    def close(self) -> None:
        del self.reader.inboxes[id(self)]
        if self.log.has_texts_before(self.step):
            self._write_texts()
        self.log.close()
