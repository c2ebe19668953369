"""`Run`: one optimizer's training while its count goes forward. Read, check, log."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_adamtype.backend.protocol import Buffer
from keras_adamtype.checks import signal
from keras_adamtype.checks.engine import Engine
from keras_adamtype.facts.setup import Setup
from keras_adamtype.facts.training import Training
from keras_adamtype.facts.updates import Updates
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.lifecycle.pacing import Pacer
from keras_adamtype.monitor.log import RunLog
from keras_adamtype.monitor.memory import Memory
from keras_adamtype.monitor.optimizer_facts import OptimizerFacts
from keras_adamtype.monitor.tally import Tally
from keras_adamtype.records.point import Point
from keras_adamtype.records.recovery import Recovery
from keras_adamtype.records.terms import no_terms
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
_READERS = "point", "layers", "epoch"
_LOGGED_RECOVERIES = 20


class WentBack(Exception):
    """A checkpoint was loaded. What follows is another run."""


@dataclass(frozen=True)
class Bookmark:
    """All that a run and its watch knew at one update."""

    step: int
    read_to: int
    memory: Memory
    unread: list[Updates]
    buffers: list[tuple[Buffer, np.ndarray]]


@dataclass(frozen=True)
class Options:
    engine: Engine
    ignore: tuple[str, ...]
    terms: bool
    update_freq: int | str
    updates_per_call: int
    failsafe: Failsafe
    mark: Callable[[], str | None]


class Run:
    def __init__(
        self,
        facts: OptimizerFacts,
        memory: Memory,
        log: RunLog,
        setup: Callable[[Training | None], Setup],
        last_update: int | None,
        options: Options,
    ) -> None:
        self.watch, self._facts = facts.watch, facts
        self.memory, self._log, self._options = memory, log, options
        self._setup, self.last_update = setup, last_update
        self._began = self._charted_step = self.step = memory.point.step
        self._status = status_at(memory.point, memory.history.points)
        self._tally = Tally(*_READERS)
        self._inbox = self.watch.inboxes.setdefault(id(self), [])
        self._losses: list[Any] = []
        self._point_pacer = Pacer(options.update_freq, options.updates_per_call)
        self._check_pacer = Pacer(
            memory.journal.check_interval, options.updates_per_call
        )
        for pacer in self._point_pacer, self._check_pacer:
            pacer.restart(self.step)

    @property
    def has_news(self) -> bool:
        point = self.memory.point
        return self.step != self._began or bool(point.findings or point.recoveries)

    def is_stuck(self) -> bool:
        return self._facts.skips(self.watch.updates()).is_stuck

    @property
    def diagnosis(self) -> Diagnosis:
        return with_findings(self._status, self.memory.point)

    def take_loss(self, loss: Any) -> None:
        """Keep a custom loop's loss, which is still on the device."""
        self._losses.append(loss)

    def due(self) -> Callable[[], None] | None:
        """Count a batch. Return what to call if a point or a check may be due."""
        may_chart, may_check = (
            self._point_pacer.may_be_due(),
            self._check_pacer.may_be_due(),
        )

        def advance_if_due() -> None:
            step = self.watch.updates()
            is_charted = may_chart and self._point_pacer.is_due(step)
            is_checked = may_check and self._check_pacer.is_due(step)
            # Skipped updates hold the count back.
            if is_charted or is_checked or self._facts.skips(step).is_stuck:
                self.advance(is_charted)

        return advance_if_due if may_chart or may_check else None

    def advance(
        self,
        is_charted: bool,
        epoch: dict[str, float] | None = None,
        is_last: bool = False,
    ) -> None:
        self._read(epoch)
        training = self._check(is_last)
        self._record(training, is_charted, epoch, is_last)

    def _read(self, epoch: dict[str, float] | None) -> None:
        step, journal = self.watch.updates(), self.memory.journal
        self.watch.drain(step)
        arrived, self._inbox[:] = self._inbox[:], []
        # A count that has reached the end of its 32 bits stands still.
        if step < self.step or (arrived and arrived[0].start < self.step < step):
            raise WentBack
        if arrived and step > self.step:
            updates = functools.reduce(Updates.followed_by, arrived)
            if losses := self._losses:
                updates, self._losses = self._facts.with_losses(updates, losses), []
            sizes = self._facts.optimizer().sizes
            journal.add(updates, sizes)
            self._tally.add(updates, sizes)
        self._check_pacer.set_period(journal.check_interval)
        failsafe = self._options.failsafe
        # An earlier fault is the likelier reason, and has been told.
        if step > self.step and not arrived and not failsafe.has_warned:
            with failsafe("look for findings"):
                raise RuntimeError(_UNTRACKED)
        self.step = step
        if epoch is not None:
            journal.epochs.append({**epoch, "step": step})

    def _check(self, is_last: bool) -> Training | None:
        memory, training = self.memory, None
        if memory.journal.windows:
            given = self._facts.optimizer(), self._setup(None), self.last_update
            training = Training(memory.journal, *given, is_last, self._began)
        setup = self._setup(training)
        training = training and training.with_setup(setup)
        skips = self._facts.skips(self.step)
        memory.findings = self._options.engine.examine(
            memory.findings,
            self._options.ignore,
            setup=setup,
            training=training,
            skips=skips,
        )
        return training

    def _record(
        self,
        training: Training | None,
        is_charted: bool,
        epoch: dict[str, float] | None,
        is_last: bool,
        has_gone_back: bool = False,
    ) -> None:
        memory, before = self.memory, self.memory.point
        wants_terms = self._options.terms
        terms, layers = self.watch.terms() if wants_terms else (no_terms(), {})
        has_data = terms["steps"] > 0 if wants_terms else training is not None
        is_charted = is_charted and self.step > self._charted_step and has_data
        counts = self.watch.guard_counts()
        point = dataclasses.replace(
            before,
            step=self.step,
            terms=terms if self.watch.has_stepsize and wants_terms else None,
            findings=[f for f in memory.findings if f.kind not in self._options.ignore],
            examined=memory.journal.end - memory.journal.start,
            guard={k: counts[k] for k in ("skipped", "clipped", "floored") if counts},
            rate=self.watch.rate(),
            mark=self._options.mark(),
            is_charted=is_charted,
            is_keras=self.watch.is_keras,
            unchecked=[*self._setup(None).unchecked, *self._options.engine.unchecked],
            logs={k: x for k, x in epoch.items() if k != "epoch"}
            if epoch
            else before.logs,
            **_progress(training, before, self.watch.rule.forgets),
        )
        if is_charted:
            self._charted_step = self.step
            if wants_terms:
                memory.history.add(terms, layers)
        if is_charted or has_gone_back or _kinds(point) != _kinds(before):
            self._status = status_at(point, memory.history.points)
            faulty = [
                x for f in point.findings if f.kind == "non_finite" for x in f.layers
            ]
            behind = memory.history.responsible(self._status.status, faulty)
            point = dataclasses.replace(point, layers=behind)
        memory.point = point
        if has_gone_back:
            self._log.add_recovery(point)
        elif self.has_news:
            is_kept = is_last or epoch is not None
            self._log.add(
                point, self.diagnosis, terms, layers, self._tally, is_kept, is_last
            )

    def epoch_figures(self) -> dict[str, float]:
        """Return those of `add_to_logs`, since the last call."""
        means = self._tally.take("epoch")
        figures = {
            "grad_norm": means.total_gradient_norm if means else math.nan,
            "update_to_weight": means.total_update_to_weight if means else math.nan,
        }
        if self.watch.has_stepsize and self._options.terms:
            spreads = self.watch.stepsizes()
            figures["effective_stepsize"] = spreads.median() if spreads else math.nan
        return figures

    def glance(self) -> Training | None:
        """Return the facts up to now, which the next check still gets as news."""
        self.watch.drain(self.watch.updates())
        journal, optimizer = self.memory.journal.copy(), self._facts.optimizer()
        if self._inbox:
            unread = functools.reduce(Updates.followed_by, self._inbox)
            journal.add(unread, optimizer.sizes)
        given = optimizer, self._setup(None), self.last_update
        return Training(journal, *given, began=self._began) if journal.windows else None

    def bookmark(self) -> Bookmark:
        buffers = [(each, each.numpy()) for each in self.watch.buffers()]
        memory, unread = self.memory.copy(), [*self._inbox]
        return Bookmark(self.watch.updates(), self.step, memory, unread, buffers)

    def go_back(self, bookmark: Bookmark, recovery: Recovery) -> None:
        """Forget the updates since, once the optimizer has. The log keeps them."""
        wreck, lost = self.memory, self.step - bookmark.step
        for buffer, value in bookmark.buffers:
            buffer.assign(value.copy())
        self.memory, self._inbox[:] = bookmark.memory.copy(), bookmark.unread
        self.step, self._tally = bookmark.read_to, Tally(*_READERS)
        self._read(None)
        self._charted_step = self.step
        self.last_update = self.last_update and self.last_update - lost
        for pacer in self._point_pacer, self._check_pacer:
            pacer.restart(self.step)
        earlier = [x for x in wreck.point.recoveries if x is not recovery]
        kept = [x for x in earlier[:-_LOGGED_RECOVERIES] if x.learning_rate]
        if recovery.action == "stopped":
            self.memory.findings = wreck.findings
        self.memory.point = dataclasses.replace(
            self.memory.point,
            lost=wreck.point.lost + lost,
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
    found = signal.of(training)
    scores, first_scores = found.by_name() if found else ({}, {})
    return {
        "scores": scores,
        "first_scores": first_scores,
        "is_near_baseline": signal.has_learnt_nothing(training),
        "learning_rate": float(np.fmax(before.learning_rate, training.rate.max())),
        "first_loss": first if math.isnan(before.first_loss) else before.first_loss,
        "loss": training.recent_loss,
        "baseline_loss": training.setup.baseline_loss,
        "checked": training.checked,
        "best_by": training.setup.best_by,
        "remedies": needless_remedies(training, forgets),
    }
