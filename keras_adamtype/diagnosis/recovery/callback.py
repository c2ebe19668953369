"""Checks a `fit` for blow-ups now and then, and rolls it back as the policy says."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private, patches
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import (
    callbacks_of,
    has_own_step,
    optimizers_of,
    prepend_callback,
)
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.peeking import peeking
from keras_adamtype.diagnosis.checks import advice, blow_ups
from keras_adamtype.diagnosis.checks.blow_ups import Blame, BlowUp, is_near_best
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.building import build_layers
from keras_adamtype.diagnosis.model.state import (
    Snapshot,
    layers_with_statistics,
    variables_changed_by_train_step,
)
from keras_adamtype.diagnosis.observer import observer_of
from keras_adamtype.diagnosis.recovery import damage, policy
from keras_adamtype.diagnosis.recovery.damage import Statistics
from keras_adamtype.diagnosis.recovery.policy import Action, Incident, described
from keras_adamtype.diagnosis.recovery.rates import Rates, rate_variables
from keras_adamtype.diagnosis.recovery.snapshots import CheckSchedule, Edits, Snapshots
from keras_adamtype.records.point import Recovery, is_score
from keras_adamtype.terms.run import Run, RunSnapshot
from keras_adamtype.terms.session import Session

_ASSUMED_LENGTH = 10**6
_ALARMS = "non_finite", "gradient_spike", "rate_too_high"


@dataclass(frozen=True)
class _Checkpoint:
    snapshot: Snapshot
    runs: list[RunSnapshot]
    statistics: Statistics
    batches: int
    epoch: int
    # Replaces the running metrics at an epoch's start, where they are empty.
    last_logs: dict[str, float] | None


@contextlib.contextmanager
def recovering(
    model: Any,
    arguments: dict[str, Any],
    session: Callable[[], Session | None],
    report: Callable[[Recovery], None],
) -> Iterator[None]:
    """Add recovery to a `fit`, ahead of the callbacks that read its logs or weights."""
    callbacks = callbacks_of(arguments)
    if any(isinstance(each, keras.callbacks.TerminateOnNaN) for each in callbacks):
        raise ValueError(
            "`TerminateOnNaN` would end `fit` before `recover=True` could go back. "
            "Leave it out: the monitor stops a run that it cannot cure."
        )
    if sum(getattr(each, "recover", False) is True for each in callbacks) > 1:
        raise ValueError("Only one monitor in a `fit` can have `recover=True`.")
    rates = Rates(callbacks)
    recoverer = Recoverer(session, rates, report)
    # Checking is collective, so it precedes a save only if all processes save.
    saves = any(isinstance(getattr(each, "save_freq", None), int) for each in callbacks)
    strategy = keras_private.strategy(model.optimizer)
    with (
        prepend_callback(recoverer, arguments),
        rates.kept_lowered(),
        contextlib.ExitStack() as undo,
    ):
        if not ops.all_reduce_max(np.array([not saves], "float32"), strategy)[0]:
            undo.enter_context(patches.before_each_save(model, recoverer.check))
        yield


class Recoverer(keras.callbacks.Callback):
    """`check` is collective: all processes must call it."""

    _session: Session

    def __init__(
        self,
        session: Callable[[], Session | None],
        rates: Rates,
        report: Callable[[Recovery], None],
    ) -> None:
        super().__init__()
        self._current_session, self._rates, self._report = session, rates, report
        self._runs: list[Run] = []
        self._snapshots: Snapshots[_Checkpoint] = Snapshots()
        # Where `fit` is: the epoch, and how many of its batches have been begun.
        self.epoch = self.batch = self._read_at = 0
        self._latest, self._schedule = Snapshot([]), CheckSchedule()
        self._last_logs: dict[str, float] = {}
        self._sound_logs: tuple[int, dict[str, float]] | None = None
        # What the policy wants a comparison for, and the batches that have come since.
        self._pending_rise: BlowUp | None = None
        self._samples: list[Any] = []
        self.recoveries: list[Recovery] = []
        self._has_begun = self._waits_for_a_step = self._is_near_best = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.batch = batch
        if not (session := self._current_session()):
            return
        self._session, self._failsafe = session, session.failsafe
        with self._failsafe("recover"):
            if not self._has_begun:
                self._has_begun = True
                self._start_once_built()
            # Before the monitor warns of a finding, or stops `fit` for it.
            if session.was_read and self._has_alarming_finding():
                self.check(can_wait=True)
            self._before_batch()
        end = batch + self._model.steps_per_execution
        self.batch = min(end, self.params.get("steps") or end)

    def on_test_begin(self, logs: Any = None) -> None:
        self.check()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._current_session()
        self.check()
        logs = {} if logs is None else logs
        if self._sound_logs:
            # Keras took them before the rollback. NaN would count as the best ever.
            for name in [each for each in logs if not each.startswith("val_")]:
                worst = 0.0 if is_score(name) else math.inf
                logs[name] = self._sound_logs[1].get(name, worst)
        self._last_logs, self._sound_logs = dict(logs), None
        self._schedule.frequent_epochs -= 1

    @property
    def _lead(self) -> Run:
        """The run whose count numbers the states. A GAN's compiled optimizer idles."""
        return self._runs[-1] if len(optimizers_of(self._model)) > 1 else self._runs[0]

    @property
    def _optimizers(self) -> list[Any]:
        return [run.reader.optimizer for run in self._runs]

    @property
    def _can_compare(self) -> bool:
        return bool(self._pending_rise) and len(self._samples) >= damage.BATCHES

    def _start_once_built(self) -> None:
        """Keep the first state now, or as TensorFlow's first batch builds the model."""
        model = self._model

        def build(batch: Any) -> bool:
            with self._failsafe("build the model"):
                build_layers(model, arrays.copied(batch))
                self._start()
            return False

        # A model with only a `train_step` is never built itself.
        inner = keras_private.all_layers(model)[1:]
        if model.built or (has_own_step(model) and all(x.built for x in inner)):
            self._start()
        else:
            self._session.undo.enter_context(peeking(model, build))

    def _start(self) -> None:
        """Keep the first state, of a model that is built."""
        model = self._model
        if len(optimizers_of(model)) == 1 and not model.optimizer.built:
            with keras_private.strategy_scope(model.optimizer):
                model.optimizer.build(model.trainable_variables)
            if self._session.has_new_optimizers:
                self._session.begin()
        others = [x for x in optimizers_of(model).values() if x is not model.optimizer]
        # Only the first step knows which variables a GAN's own optimizers train.
        self._waits_for_a_step = not (
            self._waits_for_a_step or all(each.built for each in others)
        )
        if self._waits_for_a_step:
            return
        if not self._runs:
            self._edits = Edits(model, lambda: self._schedule.batches, self._failsafe)
            self._session.undo.enter_context(self._edits.noting())
        self._runs, self._snapshots = [*self._session.runs.values()], Snapshots()
        self._layers = [x for x in layers_with_statistics(model) if x.built]
        step, self._read_at = self._lead.step, self._schedule.batches
        self._policy, self._pending_rise = policy.State(step), None
        self._schedule.period = (
            self._lead.reader.optimizer.gradient_accumulation_steps or 1
        )
        self._schedule.check_often(0)

        def keep_the_start() -> None:
            self._statistics = Statistics.of(self._layers, step)
            earlier = self._lead.state.point.recoveries
            self._rates.resume(model, self._optimizers, earlier, self._length)
            self._keep(step, True)

        self._in_all_processes(keep_the_start)

    def _before_batch(self) -> None:
        runs = [*self._session.runs.values()]
        has_stepped = self._waits_for_a_step and any(
            x.reader.update_count() for x in runs
        )
        # Other runs mean that a checkpoint has been loaded.
        if has_stepped or (self._snapshots.states and self._runs != runs):
            with self._session.current_state():
                self._start()
        if not self._snapshots.states:
            return
        if self._can_compare or (
            self._schedule.is_check_due and not self._pending_rise
        ):
            self.check(can_wait=True, may_keep=True)
        self._schedule.batches += self._model.steps_per_execution

    def _has_alarming_finding(self) -> bool:
        found = [f.kind for run in self._runs for f in run.state.point.problems]
        return self._session.any_process(not {*found}.isdisjoint(_ALARMS))

    def check(self, can_wait: bool = False, may_keep: bool = False) -> None:
        """Roll back after a blow-up. Unless it `can_wait`, the weights will be read."""
        if not self._snapshots.states or self._runs != [*self._session.runs.values()]:
            return
        with self._failsafe("recover"), self._session.current_state():
            if self.recoveries and self.recoveries[-1].action == "stopped":
                # Keras still trains on the batch that it had begun.
                self._restore(self.recoveries[-1])
                return
            step = self._lead.reader.update_count()
            if self._sound_logs and self._sound_logs[0] != step:
                self._sound_logs = None
            found, action = self._agreed(step, can_wait), Action.GO_ON
            if found and not (found.rise and self._pending_rise):
                action = self._act(self._incident(found, step))
            elif self._pending_rise and self._can_compare and self._snapshots.states:
                action = self._act(
                    self._compared(self._incident(self._pending_rise, step))
                )
            is_free = may_keep and self._snapshots.states and action == Action.GO_ON
            if is_free and self._schedule.keeps_now(self._latest.nbytes):
                self._in_all_processes(lambda: self._keep(step, self._is_near_best))

    def _max_over_processes(self, *values: float) -> list[Any]:
        vote = np.nan_to_num(np.array(values, "float32"), False, 0, np.inf, -np.inf)
        return list(ops.all_reduce_max(vote, self._lead.reader.strategy).tolist())

    def _in_all_processes(self, action: Callable[[], Any]) -> bool:
        """A failure anywhere ends recovery everywhere. Return whether some did it."""
        is_done = False
        with self._failsafe("recover"):
            action()
            is_done = True
        some_failed, some_did = self._max_over_processes(not is_done, is_done)
        if some_failed:
            self._snapshots = Snapshots()
        return bool(some_did)

    def _signs(self, step: int, can_wait: bool) -> list[BlowUp]:
        found, state, self._is_near_best = [], self._policy, True
        for run in self._runs:
            if observer_of(run).is_stuck():
                sign = "every gradient was NaN or infinite, and so skipped"
                found.append(BlowUp("non_finite", step + 1, Blame.DATA, sign, True))
            elif training := observer_of(run).training_so_far():
                found += blow_ups.find(training, state.since, not state.has_changed)
                self._is_near_best &= is_near_best(training, state.since)
        batches, self._read_at = (
            self._schedule.batches - self._read_at,
            self._schedule.batches,
        )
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
        votes = has_failed, not self._is_near_best, age, own.blame, own.is_certain
        rise = math.inf if age and own.rise is None else own.rise or 0
        has_failed, is_up, age, blame, is_certain, rise, level = (
            self._max_over_processes(*votes, rise, own.level if age else -math.inf)
        )
        self._is_near_best = not is_up
        if has_failed:
            self._snapshots = Snapshots()
        if has_failed or not age:
            return None
        agreed = step + 2 - int(age), Blame(int(blame)), own.sign, bool(is_certain)
        return BlowUp(own.kind, *agreed, rise if rise < math.inf else None, level)

    @np.errstate(all="ignore")
    def _incident(self, blow_up: BlowUp, now: int) -> Incident:
        rate = lower = 0.0
        with self._failsafe("recover"):
            if blow_up.blame and (
                training := observer_of(self._lead).training_so_far()
            ):
                rate = advice.harmful_rate(training, blow_up.step)
                lower = (
                    advice.lower_rate(training, rate) or rate / advice.DEFAULT_CHANGE
                )
        rate, lower = self._max_over_processes(rate, lower)
        place = (
            now,
            self._snapshots.before(blow_up.step),
            self._length - now,
            self.epoch,
        )
        return Incident(blow_up, *place, rate, lower, self._rates.is_uncut(rate))

    def _compared(self, seen: Incident) -> Incident:
        """Pick the snapshot with the lowest loss on recent batches."""
        last, since = seen.kept[-1], max(self._policy.since, seen.kept[0] + 1)
        steps = [k for k in self._snapshots.states if k >= since or k == last]
        found = np.r_[np.zeros(len(steps)), math.inf]
        with self._failsafe("compare with earlier weights"), self._edits.unnoted():
            kept = [self._snapshots.states[k] for k in steps]
            states = [x.snapshot.by_id() | self._edits.since(x.batches) for x in kept]
            batches = self._samples[: damage.BATCHES]
            found = damage.gains(
                self._model, states, batches, self._session.options.loss_name
            )
        # The least gain of any process, and the highest loss.
        *harms, loss = self._max_over_processes(*-found[:-1], found[-1])
        best = tuple(k for k in self._snapshots.states if k <= steps[np.argmin(harms)])
        seen = dataclasses.replace(seen, kept=best, loss=loss, gain=-min(harms))
        last_gain = -harms[steps.index(last)] if last > best[0] else math.inf
        return dataclasses.replace(seen, last_gain=last_gain)

    def _observe(self, batch: Any) -> bool:
        # Counted even if it fails, so that all processes compare at the same time.
        self._samples.append(None)
        with self._failsafe("recover"):
            self._samples[-1] = arrays.copied(batch)
        return bool(self._pending_rise) and not self._can_compare

    def _act(self, seen: Incident) -> Action:
        self._policy, action = policy.decide(self._policy, seen)
        self._pending_rise, self._samples = None, []
        if action == Action.COMPARE:
            self._pending_rise = seen.blow_up
            self._session.undo.enter_context(peeking(self._model, self._observe))
        elif action != Action.GO_ON:
            some_did = self._in_all_processes(lambda: self._go_back(seen, action))
            # If only some went back, the replicas have parted.
            if action == Action.STOP or (some_did and not self._snapshots.states):
                self._model.stop_training = True
        return action

    def _go_back(self, seen: Incident, action: Action) -> None:
        # So that the blow-up is checked and charted.
        self._session.advance(is_charted=True)
        target, step = self._policy.back_to, seen.blow_up.step
        step = max(step, seen.kept[-1] + 1)
        kind = "rate_too_high" if action == Action.LOWER else seen.blow_up.kind
        # With accumulation, any of an update's batches may be the one.
        batch = (self.batch - seen.now + step) * (self._schedule.period == 1)
        facts = Recovery(step, target, kind, action.value, seen.now - target, "", "")
        if action == Action.LOWER:
            given = self._model, self._optimizers, range(target, self._length)
            peak, factor = self._rates.lower(*given, seen.rate, seen.lower_rate)
            facts = dataclasses.replace(facts, learning_rate=peak, rate_factor=factor)
        elif kind in ("non_finite", "gradient_spike") and 0 < batch <= self.batch:
            facts = dataclasses.replace(facts, epoch=self.epoch + 1, batch=batch)
        self.recoveries.append(
            described(facts, seen, self.recoveries, self._optimizers)
        )
        age = (seen.now + 1 - step) * self._schedule.period
        self._edits.discard_after(self._schedule.batches - age)
        self._restore(self.recoveries[-1])
        self._schedule.check_often(len(self._policy.blames))
        self._report(self.recoveries[-1])

    @property
    def _length(self) -> int:
        return self._lead.last_update or _ASSUMED_LENGTH

    def _keep(self, step: int, is_near_best: bool) -> None:
        model = self._model
        left = {id(v) for each in self._optimizers for v in rate_variables(each)}
        variables = variables_changed_by_train_step(
            model, optimizers_of(model).values()
        )
        self._latest = Snapshot(
            [v for v in variables if id(v) not in left], self._latest
        )
        kept = _Checkpoint(
            self._latest,
            [run.snapshot() for run in self._runs],
            self._statistics,
            self._schedule.batches,
            self.epoch,
            None if self.batch else self._last_logs,
        )
        self._snapshots.add(step, kept, is_near_best)

    def _restore(self, recovery: Recovery) -> None:
        model, kept = self._model, self._snapshots.go_back(recovery.back_to)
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
        for run, snapshot in zip(self._runs, kept.runs, strict=True):
            model_private.start_the_averages(run.reader.optimizer)
            observer_of(run).go_back(snapshot, recovery)
        self._statistics, self._read_at = kept.statistics, self._schedule.batches
