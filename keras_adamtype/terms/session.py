"""One `fit` or `with` block: finds the optimizers, and gives each a `Run` and a log."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private, patches, train_function
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import (
    has_own_step,
    inner_optimizers,
    optimizers_of,
)
from keras_adamtype.backend.loss_observer import LossObserver
from keras_adamtype.backend.protocol import Context
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.records.event_log import EventLog
from keras_adamtype.records.events import PROBE_FOLDER
from keras_adamtype.records.folders import RunFolder, inside
from keras_adamtype.records.lineage import Origin, Position
from keras_adamtype.terms import charts, resuming
from keras_adamtype.terms.callback import choose_folder
from keras_adamtype.terms.keras_reader import KerasOptimizerReader
from keras_adamtype.terms.log import RunLog
from keras_adamtype.terms.marks import Mark, model_mark, weights_digest
from keras_adamtype.terms.reader import MonitoredOptimizer, OptimizerReader
from keras_adamtype.terms.run import CheckpointLoaded, Options, Run

# A reader outlasts a `fit`, because compiled training steps hold its buffers.
_READERS = weakref.WeakKeyDictionary[Any, OptimizerReader]()


class Session:
    """Logs the runs of one `fit`, or of one `with` block around a custom loop.

    Args:
        optimizer: The one to log. None stands for all that the model has.
        model: The model in `fit`. A custom loop has none.
        options: What the callback's arguments ask for.

    Attributes:
        runs: The current run of each optimizer. It is empty until `begin`.
        undo: All that must be taken off the model and the optimizers at the end.
        place: The folder of the runs.
        epoch: The latest to begin, counted from 0 as `initial_epoch` is.
        batches_left: Those still to come when that epoch began, or 0 if unknown.
        was_read: Whether a run may have changed since the callback last looked.
    """

    def __init__(self, optimizer: Any, model: Any, options: Options) -> None:
        self.model, self.options, self.failsafe = model, options, options.failsafe
        self.runs: dict[MonitoredOptimizer, Run] = {}
        self.undo = contextlib.ExitStack()
        self.place = RunFolder(options.log_dir, ())
        self.epoch, self.batches_left, self.was_read = 0, 0, False
        self._main_optimizer: Any = optimizer or model.optimizer
        self._monitored: list[MonitoredOptimizer] = []
        # The (variable, value) pairs that a stateless loop holds.
        self._loop_state: list[tuple[Any, Any]] = []
        if self._main_optimizer is not None:
            self._monitor(self._main_optimizer, "")
        for name, other in ({} if optimizer else optimizers_of(model)).items():
            if other is not self._main_optimizer:
                self._monitor(other, name)
        if model is not None:
            with self.failsafe("watch the training step"):
                self._trace_the_loss()
        self.is_chief = all(ops.is_chief(x.reader.strategy) for x in self._monitored)

    def _monitor(self, outer: Any, attribute: str, may_wait: bool = True) -> None:
        """Switch measuring on for an optimizer, or for each one that it wraps.

        Args:
            outer: The optimizer or its wrapper.
            attribute: Its name on the model; empty for the one that `compile` got.
            may_wait: Whether to try again once a wrapper that is still empty is built.
        """
        inner = inner_optimizers(outer)
        if not inner and may_wait:
            # A `MultiOptimizer` that asks a callable for its optimizers as it is built.
            again = functools.partial(self._monitor, outer, attribute, may_wait=False)
            self.undo.enter_context(patches.after_build(outer, again))
        ours = [each for each in inner if isinstance(each, GeneralizedAdam)]
        gets_loss = not attribute or self.options.loss_name is not None
        for position, each in enumerate(ours + [x for x in inner if x not in ours]):
            with self.failsafe(f"watch {type(each).__name__}"):
                reader = self._start_measuring(each)
                is_alone = position == 0 and len(ours or inner) == 1
                parts = attribute, "" if is_alone else f"{position}_{reader.name}"
                subfolder = "_".join(filter(None, parts))
                monitored = MonitoredOptimizer(reader, outer, subfolder, gets_loss)
                self._monitored.append(monitored)

    def _start_measuring(self, optimizer: Any) -> OptimizerReader:
        per_call, sums_terms = self.options.updates_per_call, self.options.sums_terms
        if optimizer not in _READERS:
            is_ours = isinstance(optimizer, GeneralizedAdam)
            kind = OptimizerReader if is_ours else KerasOptimizerReader
            _READERS[optimizer] = kind(optimizer, per_call)
        reader = _READERS[optimizer]
        reader.prepare_trace(per_call)
        reader.may_compile = ops.may_compile(self.model)
        self.undo.enter_context(reader.measuring(self.failsafe, sums_terms))
        return reader

    def _trace_the_loss(self) -> None:
        """Wrap the model's training step, so that each batch's loss joins the trace."""
        readers = [each.reader for each in self._monitored]
        loss_name = self.options.loss_name
        # A later `fit` with the same key reuses the compiled step.
        measured = [(reader.trace, reader.sums_terms) for reader in readers]
        key = (loss_name, *measured) if readers else object()
        listener = functools.partial(_loss_recorder, self._monitored, self.failsafe)
        observer = LossObserver(self.model, listener, loss_name)
        buffers = [buffer for reader in readers for buffer in reader.buffers()]
        wrapper = train_function.StepWrapper(key, observer, buffers)
        self.undo.enter_context(train_function.wrapping_the_step(self.model, wrapper))

    def begin(self, is_late: bool = False) -> None:
        """Start a run for each optimizer, in the log that it continues or a new one.

        Args:
            is_late: Whether the runs' first updates have been made already, and are
                waiting in the trace.
        """
        self._close_runs()
        subfolders = [each.subfolder for each in self._monitored]
        self.place = RunFolder(self.options.log_dir, (PROBE_FOLDER, *subfolders))
        # A stateless loop may have given the variables' values away.
        with contextlib.suppress(RuntimeError), self.current_state():
            steps = {
                each: each.reader.count_before_trace()
                if is_late
                else each.reader.update_count()
                for each in self._monitored
            }
            has_updates = any(steps.values())
            mark = self._read_mark().digest if has_updates and not is_late else None
            origin, is_same_log = None, False
            with self.failsafe("read the earlier runs"):
                origin = self._find_origin(steps, mark, is_late)
            with self.failsafe("write its log"):
                is_same_log = self.is_chief and choose_folder(self.place, origin)
            for each, step in steps.items():
                self._start_run(
                    each, Position(step, mark), origin, is_same_log, is_late
                )

    def _find_origin(
        self, steps: dict[MonitoredOptimizer, int], mark: str | None, is_late: bool
    ) -> Origin | None:
        """Return the logged run that these optimizers continue, if there is one."""
        if not steps:
            return None
        lead, log_dir = max(steps, key=steps.__getitem__), self.options.log_dir
        if self.epoch and not (steps[lead] or is_late):
            # A new optimizer, and an `initial_epoch`.
            return resuming.origin_of_new_stage(lead, log_dir, self.model)
        return resuming.origin_of(lead, log_dir, Position(steps[lead], mark), is_late)

    def _start_run(
        self,
        monitored: MonitoredOptimizer,
        start: Position,
        origin: Origin | None,
        is_same_log: bool,
        is_late: bool,
    ) -> None:
        reader, sums_terms = monitored.reader, self.options.sums_terms
        state, inherited = resuming.resume(
            monitored, start, origin, is_same_log, sums_terms
        )
        if not is_late:
            reader.drain(start.step)
            if not state.progress.count:
                reader.trace.forget_weights()
        events = self._event_log(monitored.subfolder) if self.is_chief else None
        log = RunLog(monitored, self.model, events, inherited, sums_terms)
        run = Run(monitored, state, log, self._read_mark, self.options)
        self.runs[monitored] = run
        run.may_forecast = sums_terms and self._logs_the_minimized_loss(reader)
        if self.batches_left:
            period = reader.optimizer.gradient_accumulation_steps or 1
            run.last_update = start.step + self.batches_left // period
        reader.go_on_from(state.terms, state.point.rate, is_late)
        log.start_from(*((state.terms, {}) if is_late else reader.terms()))

    def _logs_the_minimized_loss(self, reader: OptimizerReader) -> bool:
        """Whether the gradients can be taken for those of the loss that is logged."""
        if self.model is not None and len({*optimizers_of(self.model).values()}) > 1:
            # As in a GAN, where no one loss is minimized.
            return False
        has_replicas = reader.strategy and reader.strategy.num_replicas_in_sync > 1
        # Only Keras' own step is known to divide the loss among the replicas.
        return not (has_replicas and (self.model is None or has_own_step(self.model)))

    def _event_log(self, subfolder: str) -> EventLog:
        place = self.place
        return EventLog(
            lambda: inside(place.folder(), subfolder), self.failsafe, charts.add_layout
        )

    @property
    def has_new_optimizers(self) -> bool:
        """Whether some have been found since `begin`, and so have no run yet."""
        return len(self.runs) < len(self._monitored)

    def any_process(self, condition: bool) -> bool:
        """Return whether the condition holds in any process. All must call this."""
        strategy = keras_private.strategy(self._main_optimizer)
        return bool(ops.all_reduce_max(np.array([condition], "float32"), strategy)[0])

    def _read_mark(self) -> Mark:
        if self.model is not None:
            return model_mark(self.model)
        optimizer = self._main_optimizer
        variables = keras_private.model_variables(optimizer) if optimizer.built else []
        return Mark(weights_digest(variables), [])

    def current_state(self) -> Context:
        """Return a context in which the variables hold their latest values."""
        keras_private.sync_state(self.model)
        if self._loop_state:
            return keras.StatelessScope(self._loop_state)
        return contextlib.nullcontext()

    def use_loop_state(self, values: list[Any]) -> None:
        """From now on, read the values that a stateless loop holds.

        Args:
            values: Those of the optimizer's variables, and then of the trainable ones.
        """
        optimizer, is_first = self._main_optimizer, not self._loop_state
        variables = optimizer.variables + keras_private.model_variables(optimizer)
        self._loop_state = list(zip(variables, values, strict=True))
        if not is_first:
            return
        with self.failsafe("start"), self.current_state():
            # The loop may have started from other values than the variables hold.
            starts = [each.reader.count_before_trace() for each in self.runs]
            if not starts or starts != [run.step for run in self.runs.values()]:
                self.begin(is_late=True)

    def after_batch(self) -> None:
        """Count a batch, and read and log each run for which that is due."""
        if self.has_new_optimizers and not self.failsafe.has_warned:
            # The first update has built a `MultiOptimizer`.
            with self.failsafe("start"):
                self.begin(is_late=True)
        due = [action for run in self.runs.values() if (action := run.count_batch())]
        self.was_read |= bool(due)
        self._run_actions(due)

    def check_the_count(self) -> None:
        """Start new runs if a callback has loaded a checkpoint between two epochs."""
        self._run_actions([run.check_the_count for run in self.runs.values()])

    def advance(
        self, is_charted: bool, epoch_logs: dict[str, float] | None = None
    ) -> None:
        """Call `Run.advance` on each run."""
        self._run_actions(
            [
                functools.partial(run.advance, is_charted, epoch_logs)
                for run in self.runs.values()
            ]
        )

    def finish(self) -> None:
        """Log the last point, unless a checkpoint was loaded after training."""
        for run in self.runs.values():
            with (
                self.failsafe("log a point"),
                contextlib.suppress(CheckpointLoaded),
                self.current_state(),
            ):
                run.advance(is_charted=True, is_last=True)

    def _run_actions(self, actions: list[Callable[[], None]]) -> None:
        """Run each under the failsafe. A loaded checkpoint starts new runs instead."""
        for action in actions:
            with self.failsafe("log a point"), self.current_state():
                try:
                    action()
                except CheckpointLoaded:
                    self.begin()
                    return

    def epoch_figures(self) -> dict[str, float]:
        """Return the figures of `add_to_logs`, each named after its run's subfolder."""
        figures: dict[str, float] = {}
        for monitored, run in self.runs.items():
            with self.failsafe("add to the logs"), self.current_state():
                prefix = f"{monitored.subfolder}_" if monitored.subfolder else ""
                own = run.epoch_figures() if run.has_news else {}
                figures |= {prefix + name: value for name, value in own.items()}
        return figures

    def _close_runs(self) -> None:
        runs, self.runs = self.runs, {}
        for run in runs.values():
            run.close()
            if run.has_news:
                log_dir, folder = self.options.log_dir, self.place.last
                resuming.remember(run.reader, run.state, log_dir, folder)
        self.place.release()

    def close(self) -> None:
        with self.failsafe("end"), self.undo:
            self._close_runs()


def _loss_recorder(
    monitored: list[MonitoredOptimizer], failsafe: Failsafe
) -> Callable[[Any], None]:
    """Return what adds the loss of the step that is beginning to each trace.

    A compiled step keeps the result, so it must not refer to the session.
    """
    calls_before = {each: each.reader.python_calls for each in monitored}

    def record(loss: Any) -> None:
        with failsafe("read the loss"):
            for each in monitored:
                if each.gets_loss:
                    is_applied = each.reader.python_calls > calls_before.get(each, 0)
                    each.reader.trace.add_loss(loss, is_applied)

    return record
