"""`Run`: one optimizer's training. Read, measure, check, record."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Buffer
from keras_adamtype.checks import probes
from keras_adamtype.checks.engine import Engine
from keras_adamtype.facts.setup import Setup
from keras_adamtype.facts.training import Training
from keras_adamtype.facts.updates import Journal, Updates
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.measure.inspector import Inspector
from keras_adamtype.monitor.base import Mark, Pacer
from keras_adamtype.monitor.charts import RunningMeans
from keras_adamtype.monitor.kept_epoch import kept_epoch_logs
from keras_adamtype.monitor.log import RunLog
from keras_adamtype.monitor.resuming import RunState
from keras_adamtype.monitor.watch import Watched
from keras_adamtype.records.folders import Folder
from keras_adamtype.records.point import Point, Recovery, no_terms
from keras_adamtype.theory.diagnosis import (
    Diagnosis,
    needless_remedies,
    status_at,
    with_findings,
)

_UNTRACKED = (
    "The training step was compiled before monitoring began, so its updates cannot be "
    "seen. Call it first inside the `with` block."
)
_LOGGED_RECOVERIES = 20


class CheckpointLoaded(Exception):
    """The optimizer's count has jumped. What follows is another run."""


@dataclass(frozen=True)
class RunSnapshot:
    """All that a run and its watch knew at one update."""

    step: int
    read_to: int
    state: RunState
    unread: list[Updates]
    buffers: list[tuple[Buffer, np.ndarray]]


@dataclass(frozen=True)
class Options:
    """What the monitor's arguments ask of one `fit`."""

    log_dir: Folder
    update_freq: int | str
    updates_per_call: int
    engine: Engine
    ignore: list[str]
    terms: bool
    loss: str | None
    failsafe: Failsafe
    callbacks: list[Any]  # all that the `fit` was given


class Run:
    """It lasts while the optimizer's count goes forward.

    Attributes:
        last_update: The count at which `fit` will end, if that is known.
        inspector: Measures the model and the data. A custom loop has none.
    """

    def __init__(
        self,
        watched: Watched,
        state: RunState,
        log: RunLog,
        mark: Callable[[], Mark],
        options: Options,
    ) -> None:
        self.watch, self._watched, self.state = watched.watch, watched, state
        self._log, self._mark, self._options = log, mark, options
        self.last_update: int | None = None
        self.inspector: Inspector | None = None
        self._began = self._charted_step = self.step = state.point.step
        self._status = status_at(state.point, state.history.points)
        self._means = RunningMeans()
        self._inbox = self.watch.inboxes.setdefault(id(self), [])
        # Those of a custom loop, which are still on the device.
        self.losses: list[Any] = []
        self._point_pacer = Pacer(options.update_freq, options.updates_per_call)
        self._check_pacer = Pacer(
            state.journal.check_interval, options.updates_per_call
        )
        for pacer in self._point_pacer, self._check_pacer:
            pacer.restart(self.step)

    @property
    def has_news(self) -> bool:
        point = self.state.point
        return self.step != self._began or bool(point.findings or point.recoveries)

    def is_stuck(self) -> bool:
        return self._watched.skips(self.watch.updates()).is_stuck

    @property
    def diagnosis(self) -> Diagnosis:
        return with_findings(self._status, self.state.point)

    @property
    def _setup(self) -> Setup:
        return self.inspector.setup if self.inspector else Setup()

    def check_the_count(self) -> None:
        if self.watch.updates() != self.step:
            raise CheckpointLoaded

    def count_batch(self) -> Callable[[], None] | None:
        """Count a batch. Return what to call if a point or a check may be due."""
        may_chart = self._point_pacer.may_be_due()
        may_check = self._check_pacer.may_be_due()

        def advance_if_due() -> None:
            step = self.watch.updates()
            is_charted = may_chart and self._point_pacer.is_due(step)
            is_checked = may_check and self._check_pacer.is_due(step)
            # Skipped updates hold the count back.
            if is_charted or is_checked or self._watched.skips(step).is_stuck:
                self.advance(is_charted)

        return advance_if_due if may_chart or may_check else None

    def advance(
        self,
        is_charted: bool,
        epoch: dict[str, float] | None = None,
        is_last: bool = False,
    ) -> None:
        self._read(epoch)
        training = self._measure(is_last)
        self._check(training)
        self._record(training, is_charted, epoch, is_last)

    def _read(self, epoch: dict[str, float] | None) -> None:
        step, journal = self.watch.updates(), self.state.journal
        self.watch.drain(step)
        arrived, self._inbox[:] = self._inbox[:], []
        # A count that has reached the end of its 32 bits stands still.
        if step < self.step or (arrived and arrived[0].start < self.step < step):
            raise CheckpointLoaded
        if arrived and step > self.step:
            updates = functools.reduce(Updates.followed_by, arrived)
            if self.losses:
                losses = [float(np.mean(ops.to_host(x))) for x in self.losses]
                updates, self.losses = updates.with_losses(losses), []
            sizes = self._watched.optimizer().sizes
            journal.add(updates, sizes)
            self._means.add(updates, sizes)
            self.state.examined += len(updates)
            self.state.missed += max(step - self.step - len(updates), 0)
        self._check_pacer.set_period(journal.check_interval)
        failsafe = self._options.failsafe
        # An earlier fault is the likelier reason, and has been reported.
        if step > self.step and not arrived and not failsafe.has_warned:
            with failsafe("look for findings"):
                raise RuntimeError(_UNTRACKED)
        self.step = step
        if epoch is not None:
            journal.epochs.append({**epoch, "step": step})

    def _training(self, journal: Journal, is_last: bool = False) -> Training | None:
        if not journal.windows:
            return None
        given = self._watched.optimizer(), self._setup, self.last_update, is_last
        return Training(journal, *given, self._began)

    def _measure(self, is_last: bool) -> Training | None:
        """Take the measurements of the model that the updates so far call for."""
        training = self._training(self.state.journal, is_last)
        if training and self.inspector:
            with self._options.failsafe("inspect the model"):
                self.inspector.measure(training, self.watch.variables)
        return training and training.with_setup(self._setup)

    def _check(self, training: Training | None) -> None:
        self.state.findings = self._options.engine.examine(
            self.state.findings,
            self._options.ignore,
            setup=self._setup,
            training=training,
            skips=self._watched.skips(self.step),
        )

    def _record(
        self,
        training: Training | None,
        is_charted: bool,
        epoch: dict[str, float] | None,
        is_last: bool,
        has_gone_back: bool = False,
    ) -> None:
        state, before = self.state, self.state.point
        wants_terms = self._options.terms
        terms, layers = self.watch.terms() if wants_terms else (no_terms(), {})
        has_data = terms["steps"] > 0 if wants_terms else training is not None
        is_charted = is_charted and self.step > self._charted_step and has_data
        counts, mark = self.watch.guard_counts(), self._mark()
        unchecked = [*self._setup.unchecked, *self._options.engine.unchecked]
        if state.missed:
            unchecked.append(f"{state.missed:,} updates (too many ran in one call)")
        point = dataclasses.replace(
            before,
            step=self.step,
            terms=terms if self.watch.has_stepsize and wants_terms else None,
            findings=[f for f in state.findings if f.kind not in self._options.ignore],
            examined=state.examined,
            guard={k: counts[k] for k in ("skipped", "clipped", "floored") if counts},
            rate=self.watch.rate(),
            weight_decay=self.watch.chosen_decay(),
            mark=mark.digest,
            marked=mark.positions,
            is_charted=is_charted,
            is_keras=self.watch.is_keras,
            unchecked=unchecked,
            logs={k: x for k, x in epoch.items() if k != "epoch"}
            if epoch
            else before.logs,
            epochs=before.epochs + bool(epoch),
            kept_logs=kept_epoch_logs(
                self._options.callbacks, state.journal.epochs, self._began, before
            ),
            **_progress(training, before, self.watch.rule.forgets),
        )
        if is_charted:
            self._charted_step = self.step
            if wants_terms:
                state.history.add(terms, layers)
        if is_charted or has_gone_back or _kinds(point) != _kinds(before):
            self._status = status_at(point, state.history.points)
            faulty = [
                x for f in point.findings if f.kind == "non_finite" for x in f.layers
            ]
            behind = state.history.responsible(self._status.status, faulty)
            point = dataclasses.replace(point, layers=behind)
        state.point = point
        if has_gone_back:
            self._log.add_recovery(point)
        elif self.has_news:
            is_kept = is_last or epoch is not None
            self._log.add(
                point, self.diagnosis, terms, layers, self._means, is_kept, is_last
            )

    def epoch_figures(self) -> dict[str, float]:
        """Return those of `add_to_logs`, since the last call."""
        means = self._means.take("epoch")
        figures = {
            "grad_norm": means.total_gradient_norm if means else math.nan,
            "update_to_weight": means.total_update_to_weight if means else math.nan,
        }
        if self.watch.has_stepsize and self._options.terms:
            spreads = self.watch.stepsizes()
            figures["effective_stepsize"] = spreads.median() if spreads else math.nan
        return figures

    def training_so_far(self) -> Training | None:
        """Return the facts up to now, and leave the new updates for the next check."""
        self.watch.drain(self.watch.updates())
        journal, optimizer = self.state.journal.copy(), self._watched.optimizer()
        if self._inbox:
            unread = functools.reduce(Updates.followed_by, self._inbox)
            journal.add(unread, optimizer.sizes)
        return self._training(journal)

    def snapshot(self) -> RunSnapshot:
        buffers = [(each, each.numpy()) for each in self.watch.buffers()]
        state, unread = self.state.copy(), [*self._inbox]
        return RunSnapshot(self.watch.updates(), self.step, state, unread, buffers)

    def go_back(self, snapshot: RunSnapshot, recovery: Recovery) -> None:
        """Forget the updates since, once the optimizer has. The log keeps them."""
        failed, lost = self.state, self.step - snapshot.step
        for buffer, value in snapshot.buffers:
            buffer.assign(value.copy())
        self.state, self._inbox[:] = snapshot.state.copy(), snapshot.unread
        self.step, self._means = snapshot.read_to, RunningMeans()
        self._read(None)
        self._charted_step = self.step
        self.last_update = self.last_update and self.last_update - lost
        for pacer in self._point_pacer, self._check_pacer:
            pacer.restart(self.step)
        earlier = [x for x in failed.point.recoveries if x is not recovery]
        kept = [x for x in earlier[:-_LOGGED_RECOVERIES] if x.learning_rate]
        if recovery.action == "stopped":
            self.state.findings = failed.findings
        self.state.point = dataclasses.replace(
            self.state.point,
            lost=failed.point.lost + lost,
            recoveries=[*kept, *earlier[-_LOGGED_RECOVERIES:], recovery],
        )
        self._log.start_from(*self.watch.terms())
        self._record(None, False, None, False, has_gone_back=True)

    def close(self) -> None:
        del self.watch.inboxes[id(self)]
        self._log.close(self.step, self.diagnosis)


def _kinds(point: Point) -> list[str]:
    return [each.kind for each in point.problems]


def _progress(
    training: Training | None, before: Point, forgets: bool
) -> dict[str, Any]:
    if not training:
        return {}
    first = training.as_logged(training.first_loss)
    found = probes.of(training)
    scores, first_scores = found.by_name() if found else ({}, {})
    return {
        "scores": scores,
        "first_scores": first_scores,
        "is_near_baseline": probes.has_learnt_nothing(training),
        "learning_rate": float(np.fmax(before.learning_rate, training.rate.max())),
        "first_loss": first if math.isnan(before.first_loss) else before.first_loss,
        "loss": training.recent_loss,
        "baseline_loss": training.setup.baseline_loss,
        "checked": training.checked,
        "best_by": training.setup.best_by,
        "remedies": needless_remedies(training, forgets),
    }
