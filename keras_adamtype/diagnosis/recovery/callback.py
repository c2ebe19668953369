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
from keras_adamtype.diagnosis.recovery.messages import with_message
from keras_adamtype.diagnosis.recovery.policy import Action, Incident
from keras_adamtype.diagnosis.recovery.rates import Rates, rate_variables
from keras_adamtype.diagnosis.recovery.snapshots import CheckSchedule, Edits, Snapshots
from keras_adamtype.records.point import Recovery, is_score
from keras_adamtype.terms.run import Run, RunSnapshot
from keras_adamtype.terms.session import Session

# The updates that a run of unknown length is taken to have.
_ASSUMED_LENGTH = 10**6
# The monitor's findings that call for a check at once.
_ALARMS = "non_finite", "gradient_spike", "rate_too_high"


@dataclass(frozen=True)
class _SavedState:
    """All that a rollback restores.

    Attributes:
        snapshot: The values of the model's and the optimizers' variables.
        runs: The monitor's record of each optimizer.
        statistics: The last reading of the normalization layers.
        batches: The number of batches that had begun.
        epoch: The epoch in which the state was saved.
        last_logs: At the start of an epoch, where the running metrics are empty, the
            logs of the previous one.
    """

    snapshot: Snapshot
    runs: list[RunSnapshot]
    statistics: Statistics
    batches: int
    epoch: int
    last_logs: dict[str, float] | None


@contextlib.contextmanager
def recovering(
    model: Any,
    arguments: dict[str, Any],
    session: Callable[[], Session | None],
    report: Callable[[Recovery], None],
) -> Iterator[None]:
    """Add recovery to a `fit`, ahead of the callbacks that read its logs or weights.

    Args:
        model: The model to be fitted.
        arguments: The arguments of `fit`, whose callbacks get a `Recoverer`.
        session: Returns the monitor's session, or None if it has none.
        report: Called with each recovery.
    """
    callbacks = callbacks_of(arguments)
    if any(isinstance(x, keras.callbacks.TerminateOnNaN) for x in callbacks):
        raise ValueError(
            "`TerminateOnNaN` would end `fit` before `recover=True` could go back. "
            "Leave it out: the monitor stops a run that it cannot recover."
        )
    if sum(getattr(x, "recover", False) is True for x in callbacks) > 1:
        raise ValueError("Only one monitor in a `fit` can have `recover=True`.")
    rates = Rates(callbacks)
    recoverer = Recoverer(session, rates, report)
    # Checking is collective, so it precedes a save only if all processes save.
    saves_mid_epoch = any(
        isinstance(getattr(x, "save_freq", None), int) for x in callbacks
    )
    strategy = keras_private.strategy(model.optimizer)
    with (
        prepend_callback(recoverer, arguments),
        rates.kept_lowered(),
        contextlib.ExitStack() as undo,
    ):
        vote = np.array([not saves_mid_epoch], "float32")
        all_processes_save = not ops.all_reduce_max(vote, strategy)[0]
        if all_processes_save:
            undo.enter_context(patches.before_each_save(model, recoverer.check))
        yield


class Recoverer(keras.callbacks.Callback):
    """The callback that takes snapshots, checks for blow-ups and rolls back.

    With several processes, each has its own loss and statistics, and they vote on every
    decision. So `check` is collective: all processes must call it at the same time.

    Attributes:
        epoch: The present epoch of `fit`.
        batch: How many of that epoch's batches have begun.
        recoveries: The rollbacks of this `fit`, in order.
    """

    _session: Session

    def __init__(
        self,
        session: Callable[[], Session | None],
        rates: Rates,
        report: Callable[[Recovery], None],
    ) -> None:
        super().__init__()
        self._current_session = session
        self._rates = rates
        self._report = report
        self.epoch = 0
        self.batch = 0
        self.recoveries: list[Recovery] = []
        self._runs: list[Run] = []
        self._schedule = CheckSchedule()
        # Empty before the first snapshot, and once a failure has ended recovery.
        self._snapshots: Snapshots[_SavedState] = Snapshots()
        self._latest_snapshot = Snapshot([])
        self._statistics_read_at = 0  # a count of batches
        self._last_logs: dict[str, float] = {}
        # After a rollback and until the next update: the update count, and its logs.
        self._restored_logs: tuple[int, dict[str, float]] | None = None
        # A rise of the loss that awaits a comparison, and the batches collected for it.
        self._pending_rise: BlowUp | None = None
        self._compared_batches: list[Any] = []
        self._has_begun = False
        self._waits_for_first_step = False
        self._is_near_best = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Start recovery at the first batch, and later run any check that is due."""
        self.batch = batch
        if not (session := self._current_session()):
            return
        self._session = session
        self._failsafe = session.failsafe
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
        """Check the run. After a rollback, give later callbacks the restored logs."""
        self._current_session()
        self.check()
        logs = {} if logs is None else logs
        if self._restored_logs:
            # Keras took the logs before the rollback. NaN would count as the best ever.
            _, restored = self._restored_logs
            for name in [key for key in logs if not key.startswith("val_")]:
                worst = 0.0 if is_score(name) else math.inf
                logs[name] = restored.get(name, worst)
        self._last_logs = dict(logs)
        self._restored_logs = None
        self._schedule.frequent_epochs -= 1

    @property
    def _main_run(self) -> Run:
        """The run whose update count numbers the snapshots.

        With several optimizers it is the last, since a GAN's compiled one never steps.
        """
        return self._runs[-1] if len(optimizers_of(self._model)) > 1 else self._runs[0]

    @property
    def _optimizers(self) -> list[Any]:
        return [run.reader.optimizer for run in self._runs]

    @property
    def _can_compare(self) -> bool:
        """Whether a rise of the loss is pending, and its batches are collected."""
        return (
            bool(self._pending_rise)
            and len(self._compared_batches) >= damage.COMPARED_BATCHES
        )

    def _start_once_built(self) -> None:
        """Start now, or when TensorFlow's first batch lets us build the model."""
        model = self._model

        def build(batch: Any) -> bool:
            with self._failsafe("build the model"):
                build_layers(model, arrays.copied(batch))
                self._start()
            return False  # No further batch is needed.

        # A model with only a `train_step` is never built itself.
        inner = keras_private.all_layers(model)[1:]
        if model.built or (has_own_step(model) and all(x.built for x in inner)):
            self._start()
        else:
            self._session.undo.enter_context(peeking(model, build))

    def _start(self) -> None:
        """Drop any snapshots, and take the first one of the built model."""
        model = self._model
        if len(optimizers_of(model)) == 1 and not model.optimizer.built:
            with keras_private.strategy_scope(model.optimizer):
                model.optimizer.build(model.trainable_variables)
            if self._session.has_new_optimizers:
                self._session.begin()
        others = [x for x in optimizers_of(model).values() if x is not model.optimizer]
        # Only the first step knows which variables a GAN's own optimizers train.
        has_waited = self._waits_for_first_step
        are_built = all(optimizer.built for optimizer in others)
        self._waits_for_first_step = not (has_waited or are_built)
        if self._waits_for_first_step:
            return
        if not self._runs:
            self._edits = Edits(model, lambda: self._schedule.batches, self._failsafe)
            self._session.undo.enter_context(self._edits.recording())
        self._runs = [*self._session.runs.values()]
        self._snapshots = Snapshots()
        self._normalization_layers = [
            x for x in layers_with_statistics(model) if x.built
        ]
        step = self._main_run.step
        self._statistics_read_at = self._schedule.batches
        self._policy_state = policy.State(step)
        self._pending_rise = None
        self._schedule.batches_per_update = (
            self._main_run.reader.optimizer.gradient_accumulation_steps or 1
        )
        self._schedule.restart(attempts=0)

        def take_first_snapshot() -> None:
            self._statistics = Statistics.of(self._normalization_layers, step)
            earlier = self._main_run.state.point.recoveries
            self._rates.resume(model, self._optimizers, earlier, self._last_update)
            self._take_snapshot(step, is_near_best=True)

        self._run_in_all_processes(take_first_snapshot)

    def _before_batch(self) -> None:
        """Start anew if the runs have changed, check if that is due, and count."""
        runs = [*self._session.runs.values()]
        has_stepped = self._waits_for_first_step and any(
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
            self.check(can_wait=True, may_snapshot=True)
        self._schedule.batches += self._model.steps_per_execution

    def _has_alarming_finding(self) -> bool:
        """Whether the monitor has found a sign of a blow-up in any process."""
        kinds = {f.kind for run in self._runs for f in run.state.point.problems}
        return self._session.any_process(not kinds.isdisjoint(_ALARMS))

    def check(self, can_wait: bool = False, may_snapshot: bool = False) -> None:
        """Look for a blow-up, and roll back if the policy says so.

        Args:
            can_wait: False if the weights are about to be saved or validated, so that a
                doubtful sign cannot be left to the next check.
            may_snapshot: Whether to take a snapshot, if the run is healthy and one is
                due.
        """
        if not self._snapshots.states or self._runs != [*self._session.runs.values()]:
            return
        with self._failsafe("recover"), self._session.current_state():
            if self.recoveries and self.recoveries[-1].action == "stopped":
                # Keras still trains on the batch that it had begun.
                self._restore(self.recoveries[-1])
                return
            step = self._main_run.reader.update_count()
            if self._restored_logs and self._restored_logs[0] != step:
                self._restored_logs = None
            blow_up = self._agreed_blow_up(step, can_wait)
            action = Action.GO_ON
            if blow_up and not (blow_up.rise and self._pending_rise):
                action = self._respond(self._incident_of(blow_up, step))
            elif self._pending_rise and self._can_compare and self._snapshots.states:
                incident = self._incident_of(self._pending_rise, step)
                action = self._respond(self._with_comparison(incident))
            if not (may_snapshot and self._snapshots.states and action == Action.GO_ON):
                return
            if self._schedule.record_check(self._latest_snapshot.nbytes):
                self._run_in_all_processes(
                    lambda: self._take_snapshot(step, self._is_near_best)
                )

    def _max_over_processes(self, *values: float) -> list[Any]:
        """Return the largest of each value over all processes, with NaN taken as 0."""
        vote = np.array(values, "float32")
        vote = np.nan_to_num(vote, nan=0, posinf=np.inf, neginf=-np.inf)
        return list(ops.all_reduce_max(vote, self._main_run.reader.strategy).tolist())

    def _run_in_all_processes(self, action: Callable[[], Any]) -> bool:
        """Run `action`, and return whether it succeeded in at least one process.

        A failure in any process ends recovery in all of them.
        """
        is_done = False
        with self._failsafe("recover"):
            action()
            is_done = True
        some_failed, some_did = self._max_over_processes(not is_done, is_done)
        if some_failed:
            self._snapshots = Snapshots()
        return bool(some_did)

    def _local_blow_ups(self, step: int, can_wait: bool) -> list[BlowUp]:
        """Return the blow-ups that this process sees, and update `_is_near_best`."""
        blow_ups_seen = []
        state = self._policy_state
        self._is_near_best = True
        for run in self._runs:
            if observer_of(run).is_stuck():
                sign = "every gradient was NaN or infinite, and so skipped"
                blow_ups_seen.append(
                    BlowUp("non_finite", step + 1, Blame.DATA, sign, is_certain=True)
                )
            elif training := observer_of(run).training_so_far():
                is_steady = not state.has_changed
                blow_ups_seen += blow_ups.find(training, state.since, is_steady)
                self._is_near_best &= is_near_best(training, state.since)
        batches = self._schedule.batches - self._statistics_read_at
        self._statistics_read_at = self._schedule.batches
        self._statistics, corruption = self._statistics.read_again(
            self._normalization_layers, step, batches, can_wait
        )
        return [*blow_ups_seen, corruption] if corruption else blow_ups_seen

    def _agreed_blow_up(self, step: int, can_wait: bool) -> BlowUp | None:
        """Return the blow-up that all processes agree on, or None if none sees one.

        The vote takes the worst of each property: the earliest onset, for example.
        """
        # Later than any real onset, so that an age of 0 means no blow-up.
        never = step + 2
        local = BlowUp("non_finite", never, Blame.DATA, "another process blew up")
        has_failed = True
        with self._failsafe("recover"):
            signs = self._local_blow_ups(step, can_wait) or [local]
            # Prefer a sign that needs no comparison.
            local = min(signs, key=lambda sign: sign.rise is not None)
            has_failed = False
        local_age = never - local.step
        # Infinity stands for a blow-up that is no rise of the loss, and wins the vote.
        local_rise = math.inf if local_age and local.rise is None else local.rise or 0
        has_failed, is_above_best, age, blame, is_certain, rise, level = (
            self._max_over_processes(
                has_failed,
                not self._is_near_best,
                local_age,
                local.blame,
                local.is_certain,
                local_rise,
                local.level if local_age else -math.inf,
            )
        )
        self._is_near_best = not is_above_best
        if has_failed:
            self._snapshots = Snapshots()
        if has_failed or not age:
            return None
        return BlowUp(
            local.kind,
            never - int(age),
            Blame(int(blame)),
            local.sign,
            bool(is_certain),
            rise if rise < math.inf else None,
            level,
        )

    @np.errstate(all="ignore")
    def _incident_of(self, blow_up: BlowUp, now: int) -> Incident:
        """Gather what the policy needs to know of a blow-up, at update count `now`."""
        rate = lower = 0.0
        with self._failsafe("recover"):
            if blow_up.blame != Blame.DATA and (
                training := observer_of(self._main_run).training_so_far()
            ):
                rate = advice.harmful_rate(training, blow_up.step)
                lower = (
                    advice.lower_rate(training, rate) or rate / advice.DEFAULT_CHANGE
                )
        rate, lower = self._max_over_processes(rate, lower)
        return Incident(
            blow_up,
            now,
            kept=self._snapshots.before(blow_up.step),
            left=self._last_update - now,
            epoch=self.epoch,
            rate=rate,
            lower_rate=lower,
            is_uncut=self._rates.was_raised_again(rate),
        )

    def _with_comparison(self, incident: Incident) -> Incident:
        """Compare the snapshots with the present weights on the collected batches.

        Return the incident with the results, and with the best snapshot as its target.
        """
        last = incident.kept[-1]
        since = max(self._policy_state.since, incident.kept[0] + 1)
        steps = [k for k in self._snapshots.states if k >= since or k == last]
        # If the comparison fails: no gains, and an infinite loss.
        results = np.r_[np.zeros(len(steps)), math.inf]
        with (
            self._failsafe("compare with earlier weights"),
            self._edits.not_recording(),
        ):
            saved = [self._snapshots.states[k] for k in steps]
            states = [x.snapshot.by_id() | self._edits.since(x.batches) for x in saved]
            batches = self._compared_batches[: damage.COMPARED_BATCHES]
            results = damage.loss_gains(
                self._model, states, batches, self._session.options.loss_name
            )
        # The least gain of any process, and the highest loss.
        *negated_gains, loss = self._max_over_processes(*-results[:-1], results[-1])
        gains = [-x for x in negated_gains]
        best_step = steps[np.argmax(gains)]
        kept = tuple(k for k in self._snapshots.states if k <= best_step)
        last_gain = gains[steps.index(last)] if last > kept[0] else math.inf
        return dataclasses.replace(
            incident, kept=kept, loss=loss, gain=max(gains), last_gain=last_gain
        )

    def _collect_batch(self, batch: Any) -> bool:
        """Copy a training batch for the comparison. Return whether more are needed."""
        # Counted even if it fails, so that all processes compare at the same time.
        self._compared_batches.append(None)
        with self._failsafe("recover"):
            self._compared_batches[-1] = arrays.copied(batch)
        return bool(self._pending_rise) and not self._can_compare

    def _respond(self, incident: Incident) -> Action:
        """Ask the policy what to do about an incident, do it, and return the action."""
        self._policy_state, action = policy.decide(self._policy_state, incident)
        self._pending_rise = None
        self._compared_batches = []
        if action == Action.COMPARE:
            self._pending_rise = incident.blow_up
            self._session.undo.enter_context(peeking(self._model, self._collect_batch))
        elif action != Action.GO_ON:
            some_did = self._run_in_all_processes(
                lambda: self._roll_back(incident, action)
            )
            # If only some went back, the replicas no longer have equal weights.
            if action == Action.STOP or (some_did and not self._snapshots.states):
                self._model.stop_training = True
        return action

    def _roll_back(self, incident: Incident, action: Action) -> None:
        """Restore the policy's snapshot, lower the rate if asked, and report it."""
        # So that the blow-up is checked and charted.
        self._session.advance(is_charted=True)
        target = self._policy_state.back_to
        onset = max(incident.blow_up.step, incident.kept[-1] + 1)
        kind = "rate_too_high" if action == Action.LOWER else incident.blow_up.kind
        lost = incident.now - target
        recovery = Recovery(onset, target, kind, action.value, lost, "", "")
        batches_per_update = self._schedule.batches_per_update
        if action == Action.LOWER:
            peak, factor = self._rates.lower(
                self._model,
                self._optimizers,
                range(target, self._last_update),
                incident.rate,
                incident.lower_rate,
            )
            recovery = dataclasses.replace(
                recovery, learning_rate=peak, rate_factor=factor
            )
        # With accumulation, any of an update's batches may be the bad one.
        elif kind in ("non_finite", "gradient_spike") and batches_per_update == 1:
            batch = self.batch - incident.now + onset
            if 0 < batch <= self.batch:
                recovery = dataclasses.replace(
                    recovery, epoch=self.epoch + 1, batch=batch
                )
        recovery = with_message(recovery, incident, self.recoveries, self._optimizers)
        self.recoveries.append(recovery)
        batches_since_onset = (incident.now + 1 - onset) * batches_per_update
        self._edits.discard_after(self._schedule.batches - batches_since_onset)
        self._restore(recovery)
        self._schedule.restart(attempts=len(self._policy_state.blames))
        self._report(recovery)

    @property
    def _last_update(self) -> int:
        """The update count at which `fit` will end."""
        return self._main_run.last_update or _ASSUMED_LENGTH

    def _take_snapshot(self, step: int, is_near_best: bool) -> None:
        """Save all that training changes, except the learning rates, as of `step`."""
        model = self._model
        rate_ids = {id(v) for x in self._optimizers for v in rate_variables(x)}
        variables = variables_changed_by_train_step(
            model, optimizers_of(model).values()
        )
        self._latest_snapshot = Snapshot(
            [v for v in variables if id(v) not in rate_ids], self._latest_snapshot
        )
        kept = _SavedState(
            self._latest_snapshot,
            [run.snapshot() for run in self._runs],
            self._statistics,
            self._schedule.batches,
            self.epoch,
            None if self.batch else self._last_logs,
        )
        self._snapshots.add(step, kept, is_near_best)

    def _restore(self, recovery: Recovery) -> None:
        """Return the variables, metrics and monitor to the recovery's snapshot."""
        model = self._model
        kept = self._snapshots.go_back(recovery.back_to)
        # Metrics that the first step made are in no snapshot of the start.
        model.reset_metrics()
        with self._edits.not_recording():
            kept.snapshot.restore(self._edits.since(kept.batches))
        logs = kept.last_logs
        if logs is None:
            results = model.get_metrics_result()
            logs = {k: ops.to_host(x).tolist() for k, x in results.items()}
        self._restored_logs = recovery.back_to, logs
        if kept.epoch != self.epoch:
            model.reset_metrics()
        for run, snapshot in zip(self._runs, kept.runs, strict=True):
            model_private.initialize_moving_averages(run.reader.optimizer)
            observer_of(run).go_back(snapshot, recovery)
        self._statistics = kept.statistics
        self._statistics_read_at = self._schedule.batches
