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
from keras_adamtype.backend.protocol import Context
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.measure.inspector import Inspector
from keras_adamtype.model import arrays
from keras_adamtype.model.batches import Batches
from keras_adamtype.model.building import build_layers
from keras_adamtype.monitor import charts, resuming
from keras_adamtype.monitor.base import Mark, choose_folder, model_mark, weights_digest
from keras_adamtype.monitor.log import RunLog
from keras_adamtype.monitor.run import CheckpointLoaded, Options, Run
from keras_adamtype.monitor.watch import StockWatch, Watch, Watched
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.records.event_log import EventLog
from keras_adamtype.records.events import PROBE_FOLDER
from keras_adamtype.records.folders import RunFolder, inside
from keras_adamtype.records.lineage import Origin, Position

_WATCHES: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()


class Session:
    """Watches `optimizer`, or else all of the model's. A custom loop has no model.

    Attributes:
        undo: All that must be taken off the model and the optimizers at the end.
        batches: Those that are still to come, or 0 if that is unknown.
        epoch: The latest to begin, counted from 0 as `initial_epoch` is.
        was_checked: Whether the findings may have changed since they were last shown.
    """

    def __init__(self, optimizer: Any, model: Any, options: Options) -> None:
        self.model, self.options, self.failsafe = model, options, options.failsafe
        self._main: Any = optimizer or model.optimizer
        self.undo = contextlib.ExitStack()
        self._validating = self.undo.enter_context(contextlib.ExitStack())
        self._watched: list[Watched] = []
        self._inspector: Inspector | None = None
        self._loop_state: list[tuple[Any, Any]] = []
        self.runs: dict[Watched, Run] = {}
        self.place = RunFolder(options.log_dir, ())
        self.batches, self.epoch, self.was_checked = 0, 0, False
        others = {} if optimizer else optimizers_of(model)
        for name, each in {"": self._main, **others}.items():
            if each is not None and (not name or each is not self._main):
                self._watch(each, name)
        if model is not None:
            with self.failsafe("watch the training step"):
                self._watch_the_loss()
        self.is_chief = all(ops.is_chief(x.watch.strategy) for x in self._watched)

    def _watch(self, outer: Any, name: str, may_wait: bool = True) -> None:
        if not (inner := inner_optimizers(outer)) and may_wait:
            # A `MultiOptimizer` that asks a callable for its optimizers as it is built.
            again = functools.partial(self._watch, outer, name, may_wait=False)
            self.undo.enter_context(patches.after_build(outer, again))
        ours = [each for each in inner if isinstance(each, GeneralizedAdam)]
        for position, each in enumerate(ours + [x for x in inner if x not in ours]):
            with self.failsafe(f"watch {type(each).__name__}"):
                if each not in _WATCHES:
                    kind = Watch if each in ours else StockWatch
                    _WATCHES[each] = kind(each, self.options.updates_per_call)
                watch = _WATCHES[each]
                watch.make_room_for(self.options.updates_per_call)
                watch.may_compile = ops.may_compile(self.model)
                self.undo.enter_context(
                    watch.tracking(self.failsafe, self.options.terms)
                )
                is_alone = position == 0 and len(ours or inner) == 1
                parts = [name, "" if is_alone else f"{position}_{watch.name}"]
                part = "_".join(filter(None, parts))
                gets_loss = not name or self.options.loss is not None
                self._watched.append(Watched(watch, outer, self.model, part, gets_loss))

    def _watch_the_loss(self) -> None:
        watches, loss = [each.watch for each in self._watched], self.options.loss
        listener = functools.partial(_loss_recorder, self._watched, self.failsafe)
        key = (
            (loss, *((w.trace, w.sums_terms) for w in watches)) if watches else object()
        )
        observer = train_function.LossObserver(self.model, listener, loss)
        buffers = [buffer for watch in watches for buffer in watch.buffers()]
        wrapper = train_function.StepWrapper(key, observer, buffers)
        self.undo.enter_context(train_function.wrapping_the_step(self.model, wrapper))

    def begin(self, is_stale: bool = False) -> None:
        """Start runs from here. If `is_stale`, the trace holds their first updates."""
        self._close_runs()
        log_dir, watched = self.options.log_dir, self._watched
        self.place = RunFolder(log_dir, (PROBE_FOLDER, *(w.part for w in watched)))
        # A stateless loop may have given the variables' values away.
        with contextlib.suppress(RuntimeError), self.current_state():
            steps = {
                w: w.watch.updates() - is_stale * w.watch.trace.count() for w in watched
            }
            has_updates = any(steps.values())
            mark = self._mark().digest if has_updates and not is_stale else None
            origin, is_same_log = None, False
            if lead := max(watched, key=steps.__getitem__, default=None):
                with self.failsafe("read the earlier runs"):
                    at = Position(steps[lead], mark)
                    origin = resuming.origin_of(lead, log_dir, at, is_stale)
                    if self.epoch and not (has_updates or is_stale):
                        origin = resuming.origin_of_new_stage(lead, log_dir, self.model)
            with self.failsafe("write its log"):
                is_same_log = self.is_chief and choose_folder(self.place, origin)
            for each, step in steps.items():
                self._start(each, Position(step, mark), origin, is_same_log, is_stale)

    def _start(
        self,
        watched: Watched,
        at: Position,
        origin: Origin | None,
        is_same_log: bool,
        is_stale: bool,
    ) -> None:
        watch, place, events = watched.watch, self.place, None
        state, inherited = resuming.resume(
            watched, at, origin, is_same_log, self.options.terms
        )
        if not is_stale:
            watch.drain(at.step)
            if not state.journal.windows:
                watch.trace.forget_weights()
        if self.is_chief:
            events = EventLog(
                lambda: inside(place.folder(), watched.part),
                self.failsafe,
                charts.add_layout,
            )
        log = RunLog(watch, self.model, events, inherited, self.options.terms)
        period = watch.optimizer.gradient_accumulation_steps or 1
        run = self.runs[watched] = Run(watched, state, log, self._mark, self.options)
        run.last_update = at.step + self.batches // period if self.batches else None
        run.inspector = self._inspector if watched.gets_loss else None
        watched.begin(at.step)
        watch.go_on_from(state.terms, state.point.rate, is_stale)
        log.start_from(*((state.terms, {}) if is_stale else watch.terms()))

    def inspect(self, arguments: dict[str, Any], show: Callable[[], None]) -> None:
        """Check the set-up and `show` the findings, as soon as there is a sample."""

        def check() -> None:
            self.advance(is_charted=False)
            show()

        def take(batch: Any) -> bool:
            with self.failsafe("inspect the model"):
                is_first, wants_more = not inspector.has_sample, inspector.take(batch)
                if is_first:
                    check()
                return wants_more
            return False

        with self.failsafe("inspect the model"):
            inspector = Inspector(self.model, Batches(arguments), self.failsafe, True)
            self._inspector = inspector
            for watched, run in self.runs.items():
                run.inspector = inspector if watched.gets_loss else None
            if inspector.take_arrays():
                check()
            else:
                self.peek(take)

    def before_validation(self) -> None:
        """Sample a validation dataset from the first batches that pass."""
        if self._inspector and self._inspector.wants_validation:
            with self.failsafe("inspect the model"):
                take = self._inspector.take_validation
                self._validating.enter_context(
                    train_function.peeking_at_tests(self.model, take)
                )

    def after_validation(self) -> None:
        """A callback may go on to evaluate other data."""
        self._validating.close()

    def peek(self, take: Callable[[Any], bool]) -> None:
        """Give `take` each training batch, for as long as it returns True."""
        self.undo.enter_context(train_function.peeking(self.model, take))

    def once_built(self, action: Callable[[], None]) -> None:
        """TensorFlow leaves building a model to its first batch."""

        def build(batch: Any) -> bool:
            with self.failsafe("build the model"):
                build_layers(self.model, arrays.copied(batch))
                action()
            return False

        # A model with only a `train_step` is never built itself.
        inner = keras_private.all_layers(self.model)[1:]
        if self.model.built or (
            has_own_step(self.model) and all(x.built for x in inner)
        ):
            action()
        else:
            self.peek(build)

    @property
    def has_new_optimizers(self) -> bool:
        return len(self.runs) < len(self._watched)

    def any_process(self, condition: bool) -> bool:
        """Whether it holds in any process. This is collective: all must call it."""
        strategy = keras_private.strategy(self._main)
        return bool(ops.all_reduce_max(np.array([condition], "float32"), strategy)[0])

    def _mark(self) -> Mark:
        if self.model is not None:
            return model_mark(self.model)
        is_built = self._main.built
        variables = keras_private.model_variables(self._main) if is_built else []
        return Mark(weights_digest(variables), [])

    def current_state(self) -> Context:
        """Return a context in which the variables hold their latest values."""
        keras_private.sync_state(self.model)
        if self._loop_state:
            return keras.StatelessScope(self._loop_state)
        return contextlib.nullcontext()

    def take_state(self, values: list[Any]) -> None:
        """Read from now on the values that a stateless loop holds."""
        variables = self._main.variables + keras_private.model_variables(self._main)
        is_first = not self._loop_state
        self._loop_state = list(zip(variables, values, strict=True))
        if is_first:
            with self.failsafe("start"), self.current_state():
                starts = [w.watch.updates() - w.watch.trace.count() for w in self.runs]
                if not starts or starts != [run.step for run in self.runs.values()]:
                    self.begin(is_stale=True)

    def after_batch(self) -> None:
        """Check and log, if that is due."""
        if self.has_new_optimizers and not self.failsafe.has_warned:
            # The first update has built a `MultiOptimizer`.
            with self.failsafe("start"):
                self.begin(is_stale=True)
        due = [action for run in self.runs.values() if (action := run.count_batch())]
        self.was_checked |= bool(due)
        self._do(due)

    def check_the_count(self) -> None:
        """Between epochs, a callback may have loaded a checkpoint."""
        self._do([run.check_the_count for run in self.runs.values()])

    def advance(self, is_charted: bool, epoch: dict[str, float] | None = None) -> None:
        runs = self.runs.values()
        self._do([functools.partial(run.advance, is_charted, epoch) for run in runs])

    def finish(self) -> None:
        """Log the last point, unless a checkpoint was loaded after training."""
        for run in self.runs.values():
            with (
                self.failsafe("log a point"),
                contextlib.suppress(CheckpointLoaded),
                self.current_state(),
            ):
                run.advance(True, is_last=True)

    def _do(self, actions: list[Callable[[], None]]) -> None:
        for action in actions:
            with self.failsafe("log a point"), self.current_state():
                try:
                    action()
                except CheckpointLoaded:
                    self.begin()
                    return

    def epoch_figures(self) -> dict[str, float]:
        """Return each optimizer's, under its subfolder's name if it has one."""
        figures: dict[str, float] = {}
        for watched, run in self.runs.items():
            with self.failsafe("add to the logs"), self.current_state():
                prefix = f"{watched.part}_" if watched.part else ""
                own = run.epoch_figures() if run.has_news else {}
                figures |= {prefix + name: x for name, x in own.items()}
        return figures

    def _close_runs(self) -> None:
        runs, self.runs = self.runs, {}
        for run in runs.values():
            run.close()
            if run.has_news:
                resuming.remember(
                    run.watch, run.state, self.options.log_dir, self.place.last
                )
        self.place.release()

    def close(self) -> None:
        with self.failsafe("end"), self.undo:
            if self._inspector:
                # A finding of the set-up has the step 0.
                steps = [
                    f.step for run in self.runs.values() for f in run.state.findings
                ]
                self._inspector.finish(is_sound=all(steps))
            self._close_runs()


def _loss_recorder(watched: list[Watched], failsafe: Failsafe) -> Callable[[Any], None]:
    """A compiled step keeps this, so it must not keep the session."""
    calls = {each: each.watch.calls for each in watched}

    def record(loss: Any) -> None:
        with failsafe("read the loss"):
            for each in watched:
                if each.gets_loss:
                    each.watch.trace.add_loss(
                        loss, each.watch.calls > calls.get(each, 0)
                    )

    return record
