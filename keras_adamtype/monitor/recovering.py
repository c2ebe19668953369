"""`Recoverer`: looks at a `fit` now and then, and takes it back if it has blown up."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import optimizers_of
from keras_adamtype.model.state import Snapshot, of_a_step
from keras_adamtype.monitor.run import Bookmark, Run
from keras_adamtype.monitor.session import Session
from keras_adamtype.optimizers.rate_shape import peak_of
from keras_adamtype.optimizers.traits import is_kernel
from keras_adamtype.records.recovery import Recovery
from keras_adamtype.recovery import other_callbacks, rates, troubles
from keras_adamtype.recovery.messages import told
from keras_adamtype.recovery.outliers import Outliers
from keras_adamtype.recovery.pace import Pace
from keras_adamtype.recovery.series import Series
from keras_adamtype.recovery.shelf import Shelf
from keras_adamtype.recovery.statistics import (
    Statistics,
    have_grown,
    layers_with_statistics,
)
from keras_adamtype.recovery.troubles import Blame, Trouble

# `fit` stops after so many tries from one state, or so many updates lost on them.
_MOST_TRIES, _MOST_WASTED = 8, 300
_MOST_LOWERINGS = 8
# Harm that a run may get over is not worth undoing more than so many sound updates.
_MOST_UNDONE = 600
_CHEAP = 40  # updates
_BLIND_LENGTH = 10**6
_ALARMS = "non_finite", "gradient_spike", "rate_too_high", "runaway_stepsize"


@dataclass(frozen=True)
class _State:
    snapshot: Snapshot
    bookmarks: list[Bookmark]
    series: list[Series]
    statistics: Statistics
    epoch: int
    # Stands in for the running metrics, at an epoch's start, where they are empty.
    last_logs: dict[str, float] | None


@dataclass
class _Streak:
    """The failures since the run last got past the state that it went back to."""

    back_to: int = -1
    tries: int = 0
    wasted: int = 0
    blames: list[Blame] = field(default_factory=list)


class Recoverer:
    """Every process has one, and each `look` is a meeting of all."""

    def __init__(self, session: Session, lowered: rates.Rates) -> None:
        self._session, self._model, self._rates = session, session.model, lowered
        self._runs: list[Run] = []
        self._shelf: Shelf[_State] | None = None
        self._streak, self._lowerings = _Streak(), 0
        self._epoch = self._batch = self._batches = 0
        # By count of updates: the epoch and the batch that came next.
        self._places: dict[int, tuple[int, int]] = {}
        self._last_logs: dict[str, float] = {}
        self._sound_logs: tuple[int, dict[str, float]] | None = None
        self.recoveries: list[Recovery] = []
        self.has_stopped = self._waits_for_a_step = False

    @property
    def _lead(self) -> Run:
        """The run whose count numbers the states. A GAN's compiled optimizer idles."""
        return self._runs[-1] if len(optimizers_of(self._model)) > 1 else self._runs[0]

    @property
    def _optimizers(self) -> list[Any]:
        return [run.watch.optimizer for run in self._runs]

    @property
    def _last_snapshot(self) -> Snapshot | None:
        return [*self._shelf.states.values()][-1].snapshot if self._shelf else None

    def start(self) -> None:
        """Keep the first state, of a model that is built."""
        model = self._model
        if len(optimizers_of(model)) == 1 and not model.optimizer.built:
            with keras_private.strategy_scope(model.optimizer):
                model.optimizer.build(model.trainable_variables)
            self._session.take_up_new_optimizers()
        others = [x for x in optimizers_of(model).values() if x is not model.optimizer]
        # Only the first step knows which variables a GAN's own optimizers train.
        self._waits_for_a_step = not (
            self._waits_for_a_step or all(each.built for each in others)
        )
        if self._waits_for_a_step:
            return
        self._runs = [*self._session.runs.values()]
        step, self._layers = self._lead.step, layers_with_statistics(model)
        self._series = [Series(run.step) for run in self._runs]
        self._outliers = {run: Outliers() for run in self._runs}
        self._statistics, self._batches = Statistics.of(self._layers, step), 0
        earlier = self._lead.memory.point.recoveries
        self._rates.resume(model, self._optimizers, earlier, self._length)
        for run in self._runs:
            run.keep_for_recovery()
        state = self._state()
        self._shelf, self._places = (
            Shelf(step, state),
            {step: (self._epoch, self._batch)},
        )
        period = self._lead.watch.optimizer.gradient_accumulation_steps or 1
        self._period, self._pace = period, Pace(state.snapshot.nbytes, period)

    def arrive_at(self, epoch: int, batch: int) -> None:
        self._epoch, self._batch = epoch, batch

    def before_batch(self) -> None:
        if self._waits_for_a_step and any(
            run.watch.updates() for run in self._session.runs.values()
        ):
            with self._session.current_state():
                self.start()
        if self._shelf is None:
            return
        if self._runs != [*self._session.runs.values()]:
            # A checkpoint has been loaded.
            with self._session.current_state():
                self.start()
        elif self._pace.is_look_due:
            self.look(may_keep=True)
        if not self._batch:
            self._places[self._series[self._runs.index(self._lead)].end] = (
                self._epoch,
                0,
            )
        per_call = self._model.steps_per_execution
        self._batches += per_call
        self._pace.count(per_call)

    def after_epoch(self, logs: dict[str, Any]) -> None:
        """Keras took the metrics before the last look."""
        if self._sound_logs:
            other_callbacks.mend(logs, self._sound_logs[1])
        self._last_logs, self._sound_logs = dict(logs), None
        if self._shelf:
            self._pace.end_epoch()

    def is_alarmed(self) -> bool:
        found = [f for run in self._runs for f in run.memory.point.problems]
        return self._session.is_so_anywhere(any(f.kind in _ALARMS for f in found))

    def look(self, may_keep: bool = False) -> None:
        if self._shelf is None or self._runs != [*self._session.runs.values()]:
            return
        if self.has_stopped:
            # Keras takes the batch that it had begun.
            with self._session.current_state():
                self._restore(self.recoveries[-1])
            return
        with self._session.current_state():
            found = self._agreed(self._trouble())
            step = self._lead.watch.updates()
            if self._sound_logs and self._sound_logs[0] != step:
                self._sound_logs = None
            if found:
                self._go_back(found, step)
            elif may_keep:
                self._places = dict([*self._places.items()][-_MOST_UNDONE:]) | {
                    step: (self._epoch, self._batch)
                }
                if self._pace.keeps_now() and step not in self._shelf.states:
                    self._shelf.add(step, self._state())

    def _trouble(self) -> Trouble | None:
        found = []
        for i, run in enumerate(self._runs):
            for updates in run.take_for_recovery():
                self._series[i] = self._series[i].followed_by(updates, run.described)
            found.append(self._trouble_of(run, self._series[i]))
        step, batches, self._batches = self._lead.watch.updates(), self._batches, 0
        now = self._statistics.next(self._layers, step, batches, self._is_growing)
        if isinstance(now, Statistics):
            self._statistics = now
        else:
            found.append(now)
        return next(filter(None, found), None)

    def _is_growing(self) -> bool:
        assert self._last_snapshot
        kernels = [*filter(is_kernel, self._model.trainable_variables)]
        return have_grown(kernels, self._last_snapshot)

    def _trouble_of(self, run: Run, series: Series) -> Trouble | None:
        if run.is_stuck():
            sign = "every gradient was NaN or infinite, and so skipped"
            return Trouble("non_finite", series.end + 1, Blame.DATA, sign, None, True)
        if not len(series):
            return None
        point = run.memory.point
        is_steady = all(f.kind != "ordered_data" for f in run.memory.findings)
        for each in (
            troubles.find_trouble(
                series, run.described, point.baseline_loss, is_steady
            ),
            troubles.trouble_among(point.findings, series),
        ):
            if each and each.is_fatal:
                return each
            if (
                each
                and self._is_worth_undoing(each, series)
                and (
                    each.blame != Blame.DATA
                    or self._outliers[run].take_as_corrupt(
                        series, each.step, self._epoch, self._batch
                    )
                )
            ):
                return each
        return None

    def _is_worth_undoing(self, trouble: Trouble, series: Series) -> bool:
        assert self._shelf
        target = self._shelf.before(trouble.step)
        if trouble.step - target > _MOST_UNDONE:
            return False
        if trouble.blame == Blame.DATA and series.end - target <= _CHEAP:
            return True
        kept = self._shelf.states[target].series[self._series.index(series)]
        then, now = (x.columns[0, -30:] for x in (kept, series))
        before = np.median(then) if then.size else series.first_loss
        if trouble.kind == "runaway_stepsize":
            return bool(np.median(now) > 10 * before)
        left = self._length - series.end
        return bool(np.median(now) >= before or 2 * left > series.end - target)

    def _agreed(self, own: Trouble | None) -> Trouble | None:
        """Each process has its own loss and statistics."""
        age = self._lead.watch.updates() + 2 - own.step if own else 0
        vote = np.array([age, own.blame if own else 0], "float32")
        age, blame = map(int, ops.highest(vote, self._lead.watch.strategy))
        if not age:
            return None
        own = own or Trouble("non_finite", 0, Blame.DATA, "another process blew up")
        step = max(
            self._lead.watch.updates() + 2 - age,
            self._shelf.start + 1 if self._shelf else 0,
        )
        return dataclasses.replace(own, step=step, blame=Blame(blame))

    def _go_back(self, trouble: Trouble, now: int) -> None:
        assert self._shelf
        # So that the blow-up is checked and charted.
        self._session.advance(is_charted=True)
        target, streak = self._shelf.before(trouble.step), self._streak
        if target > streak.back_to:
            streak = self._streak = _Streak(
                blames=[b for b in streak.blames if b == Blame.RATE_IF_AGAIN]
            )
        streak.back_to, streak.tries = target, streak.tries + 1
        streak.blames.append(trouble.blame)
        needed = {Blame.RATE: 1, Blame.RATE_IF_AGAIN: 2, Blame.RATE_IF_REPEATED: 3}
        is_rate = streak.blames.count(trouble.blame) >= needed.get(
            trouble.blame, math.inf
        )
        if is_rate:
            target = self._before_the_rate_did_harm(target)
        streak.wasted += 0 if is_rate else min(now - target, _MOST_WASTED // 2)
        self.has_stopped = (
            self._lowerings >= _MOST_LOWERINGS
            if is_rate
            else streak.tries >= _MOST_TRIES or streak.wasted > _MOST_WASTED
        )
        facts = Recovery(
            trouble.step, target, trouble.kind, "skipped", now - target, "", ""
        )
        if self.has_stopped:
            facts = dataclasses.replace(facts, action="stopped")
            self._model.stop_training = True
        elif is_rate:
            facts = self._lowering(facts, trouble)
        elif trouble.kind in ("non_finite", "gradient_spike") and self._period == 1:
            facts = self._with_its_batch(facts)
        is_scheduled = not all(
            map(keras_private.has_fixed_learning_rate, self._optimizers)
        )
        self.recoveries.append(told(facts, trouble, self.recoveries, is_scheduled))
        self._restore(self.recoveries[-1])
        self._pace.be_watchful(streak.tries, is_recurring=not is_rate)

    def _before_the_rate_did_harm(self, target: int) -> int:
        """A state's momentum may hold the blow-up already, whatever the rate."""
        assert self._shelf
        if target - self._shelf.start <= _CHEAP:
            return self._shelf.start
        has_failed = any(
            x.learning_rate and x.back_to == target for x in self.recoveries
        )
        return self._shelf.before(target) if has_failed else target

    def _lowering(self, facts: Recovery, trouble: Trouble) -> Recovery:
        lead, series = self._lead, self._series[self._runs.index(self._lead)]
        for each in lead.memory.point.problems:
            if (
                each.kind == "rate_too_high"
                and each.step <= series.end - series.seen + 1
            ):
                suggested = each.figures.get("suggested_learning_rate")
                trouble = dataclasses.replace(trouble, suggested_rate=suggested)
        wanted = rates.lower_rate(trouble, series, lead.described)
        ahead = peak_of(
            [lead.watch.optimizer], self._length - facts.back_to, facts.back_to
        )
        own = np.array([max(ahead / wanted, 3) if wanted > 0 else 10], "float32")
        factor = 1 / float(ops.highest(own, lead.watch.strategy)[0])
        peak = factor * peak_of(self._optimizers, self._length, 0)
        self._rates.scale(self._model, self._optimizers, factor)
        self._lowerings += 1
        self._streak = _Streak(facts.back_to)
        return dataclasses.replace(
            facts,
            kind=facts.kind if facts.kind == "runaway_stepsize" else "rate_too_high",
            action="lowered_rate",
            learning_rate=peak,
            rate_factor=factor,
        )

    def _with_its_batch(self, facts: Recovery) -> Recovery:
        if (
            known := max((k for k in self._places if k < facts.step), default=None)
        ) is None:
            return facts
        epoch, batch = self._places[known]
        batch += facts.step - known - 1
        return dataclasses.replace(facts, epoch=epoch + 1, batch=batch + 1)

    @property
    def _length(self) -> int:
        return self._lead.last_update or _BLIND_LENGTH

    def _state(self) -> _State:
        model = self._model
        # A rate is left as it is: recovery, or another callback, may have lowered it.
        left = {id(keras_private.learning_rate_source(x)) for x in self._optimizers}
        variables = of_a_step(model, optimizers_of(model).values())
        return _State(
            Snapshot((v for v in variables if id(v) not in left), self._last_snapshot),
            [run.bookmark() for run in self._runs],
            [*self._series],
            self._statistics,
            self._epoch,
            None if self._batch else self._last_logs,
        )

    def _restore(self, recovery: Recovery) -> None:
        assert self._shelf
        model, state = self._model, self._shelf.go_back(recovery.back_to)
        # Metrics that the first step made are in no snapshot of the start.
        model.reset_metrics()
        state.snapshot.restore()
        logs = state.last_logs
        if logs is None:
            results = model.get_metrics_result()
            logs = {k: ops.to_host(x).tolist() for k, x in results.items()}
        self._sound_logs = recovery.back_to, logs
        if state.epoch != self._epoch:
            model.reset_metrics()
        for run, bookmark in zip(self._runs, state.bookmarks, strict=True):
            keras_private.start_the_averages(run.watch.optimizer)
            run.go_back(bookmark, recovery)
        self._series, self._statistics = [*state.series], state.statistics
        self._places = {k: x for k, x in self._places.items() if k < recovery.back_to}
        self._places[recovery.back_to] = self._epoch, self._batch
