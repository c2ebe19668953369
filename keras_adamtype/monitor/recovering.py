"""`Recoverer`: looks at a `fit` now and then, and carries out the policy's actions."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import optimizers_of
from keras_adamtype.checks import advice
from keras_adamtype.checks.blow_ups import Blame, BlowUp, blow_ups, is_calm
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.model import arrays
from keras_adamtype.model.state import Snapshot, layers_with_statistics, of_a_step
from keras_adamtype.monitor.run import Bookmark, Run
from keras_adamtype.monitor.session import Session
from keras_adamtype.records.recovery import Recovery
from keras_adamtype.recovery import comparison, other_callbacks, policy
from keras_adamtype.recovery.edits import Edits
from keras_adamtype.recovery.messages import told
from keras_adamtype.recovery.pace import Pace
from keras_adamtype.recovery.policy import Action, Sighting
from keras_adamtype.recovery.rates import Rates, settings_of
from keras_adamtype.recovery.shelf import Shelf
from keras_adamtype.recovery.statistics import Statistics

_BLIND_LENGTH = 10**6
_ALARMS = "non_finite", "gradient_spike", "rate_too_high"


@dataclass(frozen=True)
class _Kept:
    snapshot: Snapshot
    bookmarks: list[Bookmark]
    statistics: Statistics
    batches: int
    epoch: int
    # Stands in for the running metrics, at an epoch's start, where they are empty.
    last_logs: dict[str, float] | None


class Recoverer:
    """Every process has one, and each `look` is a meeting of all."""

    def __init__(
        self, session: Session, rates: Rates, failsafe: Failsafe, loss: str | None
    ) -> None:
        self._session, self._model, self._rates = session, session.model, rates
        self._failsafe, self._loss = failsafe, loss
        self._runs: list[Run] = []
        self._shelf: Shelf[_Kept] = Shelf()
        # Where `fit` is: the epoch, and how many of its batches have been begun.
        self.epoch = self.batch = self._read_at = 0
        self._latest, self._pace = Snapshot([]), Pace()
        self._last_logs: dict[str, float] = {}
        self._sound_logs: tuple[int, dict[str, float]] | None = None
        # What the policy wants a comparison for, and the batches that have come since.
        self._doubt: BlowUp | None = None
        self._samples: list[Any] = []
        self.recoveries: list[Recovery] = []
        self._waits_for_a_step = self._is_calm = False

    @property
    def _lead(self) -> Run:
        """The run whose count numbers the states. A GAN's compiled optimizer idles."""
        return self._runs[-1] if len(optimizers_of(self._model)) > 1 else self._runs[0]

    @property
    def _optimizers(self) -> list[Any]:
        return [run.watch.optimizer for run in self._runs]

    @property
    def _can_compare(self) -> bool:
        return bool(self._doubt) and len(self._samples) >= comparison.BATCHES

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
        if not self._runs:
            self._edits = Edits(model, lambda: self._pace.batches, self._failsafe)
            self._session.until_the_end(self._edits.noting())
        self._runs, self._shelf = [*self._session.runs.values()], Shelf()
        self._layers = [x for x in layers_with_statistics(model) if x.built]
        step, self._read_at = self._lead.step, self._pace.batches
        self._policy, self._doubt = policy.State(step), None
        self._pace.period = self._lead.watch.optimizer.gradient_accumulation_steps or 1
        self._pace.be_watchful(0)

        def keep_the_start() -> None:
            self._statistics = Statistics.of(self._layers, step)
            earlier = self._lead.memory.point.recoveries
            self._rates.resume(model, self._optimizers, earlier, self._length)
            self._keep(step, True)

        self._together(keep_the_start)

    def before_batch(self) -> None:
        runs = [*self._session.runs.values()]
        has_stepped = self._waits_for_a_step and any(x.watch.updates() for x in runs)
        # Other runs mean that a checkpoint has been loaded.
        if has_stepped or (self._shelf.states and self._runs != runs):
            with self._session.current_state():
                self.start()
        if not self._shelf.states:
            return
        if self._can_compare or (self._pace.is_look_due and not self._doubt):
            self.look(can_wait=True, may_keep=True)
        self._pace.batches += self._model.steps_per_execution

    def after_epoch(self, logs: dict[str, Any]) -> None:
        """Keras took the metrics before the last look."""
        if self._sound_logs:
            other_callbacks.mend(logs, self._sound_logs[1])
        self._last_logs, self._sound_logs = dict(logs), None
        self._pace.watchful_epochs -= 1

    def is_alarmed(self) -> bool:
        found = [f.kind for run in self._runs for f in run.memory.point.problems]
        return self._session.is_so_anywhere(not {*found}.isdisjoint(_ALARMS))

    def look(self, can_wait: bool, may_keep: bool = False) -> None:
        """Unless it `can_wait`, others are about to read the weights."""
        if not self._shelf.states or self._runs != [*self._session.runs.values()]:
            return
        with self._session.current_state():
            if self.recoveries and self.recoveries[-1].action == "stopped":
                # Keras takes the batch that it had begun.
                self._restore(self.recoveries[-1])
                return
            step = self._lead.watch.updates()
            if self._sound_logs and self._sound_logs[0] != step:
                self._sound_logs = None
            found, action = self._agreed(step, can_wait), Action.GO_ON
            if found and not (found.rise and self._doubt):
                action = self._act(self._sighting(found, step))
            elif self._doubt and self._can_compare and self._shelf.states:
                action = self._act(self._compared(self._sighting(self._doubt, step)))
            is_free = may_keep and self._shelf.states and action == Action.GO_ON
            if is_free and self._pace.keeps_now(self._latest.nbytes):
                self._together(lambda: self._keep(step, self._is_calm))

    def _highest(self, *values: float) -> list[Any]:
        vote = np.nan_to_num(np.array(values, "float32"), False, 0, np.inf, -np.inf)
        return list(ops.highest(vote, self._lead.watch.strategy).tolist())

    def _together(self, action: Callable[[], Any]) -> bool:
        """A failure anywhere ends recovery everywhere. Return whether some did it."""
        is_done = False
        with self._failsafe("recover"):
            action()
            is_done = True
        some_failed, some_did = self._highest(not is_done, is_done)
        if some_failed:
            self._shelf = Shelf()
        return bool(some_did)

    def _signs(self, step: int, can_wait: bool) -> list[BlowUp]:
        found, state, self._is_calm = [], self._policy, True
        for run in self._runs:
            if run.is_stuck():
                sign = "every gradient was NaN or infinite, and so skipped"
                found.append(BlowUp("non_finite", step + 1, Blame.DATA, sign, True))
            elif training := run.glance():
                found += blow_ups(training, state.since, not state.has_changed)
                self._is_calm &= is_calm(training, state.since)
        batches, self._read_at = self._pace.batches - self._read_at, self._pace.batches
        self._statistics, spoilt = self._statistics.next(
            self._layers, step, batches, can_wait
        )
        return [*found, spoilt] if spoilt else found

    def _agreed(self, step: int, can_wait: bool) -> BlowUp | None:
        """Each process has its own loss and statistics."""
        own = BlowUp("non_finite", step + 2, Blame.DATA, "another process blew up")
        has_failed = True
        with self._failsafe("recover"):
            signs = self._signs(step, can_wait) or [own]
            own, has_failed = min(signs, key=lambda x: x.rise is not None), False
        age = step + 2 - own.step
        votes = has_failed, not self._is_calm, age, own.blame, own.is_certain
        rise = math.inf if age and own.rise is None else own.rise or 0
        has_failed, is_up, age, blame, is_certain, rise, level = self._highest(
            *votes, rise, own.level if age else -math.inf
        )
        self._is_calm = not is_up
        if has_failed:
            self._shelf = Shelf()
        if has_failed or not age:
            return None
        agreed = step + 2 - int(age), Blame(int(blame)), own.sign, bool(is_certain)
        return BlowUp(own.kind, *agreed, rise if rise < math.inf else None, level)

    @np.errstate(all="ignore")
    def _sighting(self, blow_up: BlowUp, now: int) -> Sighting:
        rate = lower = 0.0
        with self._failsafe("recover"):
            if blow_up.blame and (training := self._lead.glance()):
                rate = advice.harmful_rate(training, blow_up.step)
                lower = advice.lower_rate(training, rate) or rate / advice.BLIND_CHANGE
        rate, lower = self._highest(rate, lower)
        place = now, self._shelf.before(blow_up.step), self._length - now, self.epoch
        return Sighting(blow_up, *place, rate, lower, self._rates.is_uncut(rate))

    def _compared(self, seen: Sighting) -> Sighting:
        """Take the best state of this task. An untrained one tells of no new task."""
        last, since = seen.kept[-1], max(self._policy.since, seen.kept[0] + 1)
        steps = [k for k in self._shelf.states if k >= since or k == last]
        found = np.r_[np.zeros(len(steps)), math.inf]
        with self._failsafe("compare with earlier weights"), self._edits.unnoted():
            kept = [self._shelf.states[k] for k in steps]
            states = [x.snapshot.by_id() | self._edits.since(x.batches) for x in kept]
            batches = self._samples[: comparison.BATCHES]
            found = comparison.gains(self._model, states, batches, self._loss)
        # The least gain of any process, and the highest loss.
        *harms, loss = self._highest(*-found[:-1], found[-1])
        best = tuple(k for k in self._shelf.states if k <= steps[np.argmin(harms)])
        seen = dataclasses.replace(seen, kept=best, loss=loss, gain=-min(harms))
        last_gain = -harms[steps.index(last)] if last > best[0] else math.inf
        return dataclasses.replace(seen, last_gain=last_gain)

    def _hear(self, batch: Any) -> bool:
        # Counted even if it fails, so that all processes compare at the same time.
        self._samples.append(None)
        with self._failsafe("recover"):
            self._samples[-1] = arrays.copied(batch)
        return bool(self._doubt) and not self._can_compare

    def _act(self, seen: Sighting) -> Action:
        self._policy, action = policy.decide(self._policy, seen)
        self._doubt, self._samples = None, []
        if action == Action.COMPARE:
            self._doubt = seen.blow_up
            self._session.peek(self._hear)
        elif action != Action.GO_ON:
            some_did = self._together(lambda: self._go_back(seen, action))
            # If only some went back, the replicas have parted.
            if action == Action.STOP or (some_did and not self._shelf.states):
                self._model.stop_training = True
        return action

    def _go_back(self, seen: Sighting, action: Action) -> None:
        # So that the blow-up is checked and charted.
        self._session.advance(is_charted=True)
        target, step = self._policy.back_to, seen.blow_up.step
        step = max(step, seen.kept[-1] + 1)
        kind = "rate_too_high" if action == Action.LOWER else seen.blow_up.kind
        # With accumulation, any of an update's batches may be the one.
        batch = (self.batch - seen.now + step) * (self._pace.period == 1)
        facts = Recovery(step, target, kind, action.value, seen.now - target, "", "")
        if action == Action.LOWER:
            given = self._model, self._optimizers, range(target, self._length)
            peak, factor = self._rates.lower(*given, seen.rate, seen.lower_rate)
            facts = dataclasses.replace(facts, learning_rate=peak, rate_factor=factor)
        elif kind in ("non_finite", "gradient_spike") and 0 < batch <= self.batch:
            facts = dataclasses.replace(facts, epoch=self.epoch + 1, batch=batch)
        self.recoveries.append(told(facts, seen, self.recoveries, self._optimizers))
        age = (seen.now + 1 - step) * self._pace.period
        self._edits.forget_the_spoilt(self._pace.batches - age)
        self._restore(self.recoveries[-1])
        self._pace.be_watchful(len(self._policy.blames))

    @property
    def _length(self) -> int:
        return self._lead.last_update or _BLIND_LENGTH

    def _keep(self, step: int, is_calm: bool) -> None:
        model = self._model
        left = {id(v) for each in self._optimizers for v in settings_of(each)}
        variables = of_a_step(model, optimizers_of(model).values())
        self._latest = Snapshot(
            [v for v in variables if id(v) not in left], self._latest
        )
        kept = _Kept(
            self._latest,
            [run.bookmark() for run in self._runs],
            self._statistics,
            self._pace.batches,
            self.epoch,
            None if self.batch else self._last_logs,
        )
        self._shelf.add(step, kept, is_calm)

    def _restore(self, recovery: Recovery) -> None:
        model, kept = self._model, self._shelf.go_back(recovery.back_to)
        # Metrics that the first step made are in no snapshot of the start.
        model.reset_metrics()
        with self._edits.unnoted():
            kept.snapshot.restore(self._edits.since(kept.batches))
        logs = kept.last_logs
        if logs is None:
            results = model.get_metrics_result()
            logs = {k: ops.to_host(x).tolist() for k, x in results.items()}
        self._sound_logs = recovery.back_to, logs
        if kept.epoch != self.epoch:
            model.reset_metrics()
        for run, bookmark in zip(self._runs, kept.bookmarks, strict=True):
            keras_private.start_the_averages(run.watch.optimizer)
            run.go_back(bookmark, recovery)
        self._statistics, self._read_at = kept.statistics, self._pace.batches
