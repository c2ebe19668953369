"""One `fit` or `with` block: a `Run` for each optimizer, in their folder."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.train_function import peek_at_next_test
from keras_adamtype.checks.engine import Engine, titled
from keras_adamtype.facts.setup import Setup
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.inspection.inspector import Inspector
from keras_adamtype.lifecycle.run_folder import mark_of, settle
from keras_adamtype.model import arrays
from keras_adamtype.model.step import build_for_a_step
from keras_adamtype.monitor import charts
from keras_adamtype.monitor.attachment import Attachment, Watched
from keras_adamtype.monitor.log import RunLog
from keras_adamtype.monitor.run import Memory, Options, Run, WentBack, recalled
from keras_adamtype.monitor.watch import Watch
from keras_adamtype.records.event_log import EventLog
from keras_adamtype.records.events import PROBE_FOLDER, TERMS_RECORD
from keras_adamtype.records.folders import Folder, Place, event_files, inside
from keras_adamtype.records.lineage import Origin, Position, find_origin
from keras_adamtype.records.point import Point
from keras_adamtype.records.reading import read_records
from keras_adamtype.records.terms import no_terms
from keras_adamtype.theory.diagnosis import Diagnosis


@dataclass
class _Past:
    """Of an optimizer in this process: its last run, and its folder in each log."""

    memory: Memory | None = None
    folders: dict[Folder, Folder] = field(default_factory=dict)


_PASTS: weakref.WeakKeyDictionary[Watch, _Past] = weakref.WeakKeyDictionary()


class Session:
    def __init__(
        self,
        optimizer: Any,
        model: Any,
        log_dir: Folder,
        update_freq: int | str,
        engine: Engine,
        ignore: tuple[str, ...],
        terms: bool,
        loss: str | None,
        failsafe: Failsafe,
    ) -> None:
        self.model, self._log_dir, self._failsafe = model, log_dir, failsafe
        self._main: Any = optimizer or getattr(model, "optimizer", None)
        self._attachment = attachment = Attachment(
            optimizer, model, failsafe, terms, loss
        )
        self._options = Options(
            engine,
            ignore,
            terms,
            update_freq,
            attachment.updates_per_call,
            failsafe,
            self._mark,
        )
        self.is_chief = all(ops.is_chief(w.watch.strategy) for w in attachment.watched)
        self.runs: dict[Watched, Run] = {}
        self.place = Place(log_dir, ())
        self._inspector: Inspector | None = None
        # Those that are still to come, if that is known.
        self.batches = 0
        self._loop_state: list[tuple[Any, Any]] = []

    def begin(self, is_stale: bool = False) -> None:
        """Start runs from here. If `is_stale`, the trace holds their first updates."""
        self._close_runs()
        watched = self._attachment.watched
        self.place = Place(self._log_dir, (PROBE_FOLDER, *(w.part for w in watched)))
        # A stateless loop may have given the variables' values away.
        with contextlib.suppress(RuntimeError), self.current_state():
            steps = {
                w: w.watch.updates() - is_stale * w.watch.trace.count() for w in watched
            }
            mark = self._mark() if any(steps.values()) and not is_stale else None
            origin, goes_on = None, False
            if lead := max(watched, key=steps.__getitem__, default=None):
                with self._failsafe("read the earlier runs"):
                    origin = self._origin(lead, steps[lead], mark, is_stale)
            with self._failsafe("write its log"):
                goes_on = self.is_chief and settle(self.place, origin)
            for each, step in steps.items():
                self._start(each, Position(step, mark), origin, goes_on, is_stale)

    def _origin(
        self, lead: Watched, step: int, mark: Any, is_stale: bool
    ) -> Origin | None:
        watch = lead.watch
        terms = watch.terms()[0] if watch.stores_sums and not is_stale else None
        known = _PASTS.get(watch, _Past()).folders.get(self._log_dir)
        position = Position(step, mark, terms, watch.name)
        return find_origin(self._log_dir, lead.part, TERMS_RECORD, position, known)

    def _start(
        self,
        watched: Watched,
        at: Position,
        origin: Origin | None,
        goes_on: bool,
        is_stale: bool,
    ) -> None:
        watch, points = watched.watch, []
        known = _PASTS.get(watch, _Past()).memory
        if known and (
            known.point.step != at.step or at.mark not in (None, known.point.mark)
        ):
            known = None
        if origin and not (known and goes_on):
            files = event_files(inside(origin.folder, watched.part))
            records = [x for x in read_records(files, TERMS_RECORD) if x[0] <= at.step]
            points = [Point.from_record(*each) for each in records]
        if known and at.step:
            memory = known.copy()
        else:
            has_terms = watch.has_stepsize and self._options.terms
            start = Point(at.step, watch.name, no_terms() if has_terms else None)
            memory = recalled(points, start, bool(origin and origin.is_exact))
            memory.findings = titled(memory.findings)
        if not is_stale:
            watch.drain(at.step)
            if not known:
                watch.trace.forget_weights()

        place, events = self.place, None
        if self.is_chief:
            events = EventLog(
                lambda: inside(place.folder(), watched.part),
                self._failsafe,
                charts.add_layout,
            )
        inherited = [] if goes_on else [p for p in points if p.is_charted]
        log = RunLog(watch, events, inherited, self._options.terms)
        period = watch.optimizer.gradient_accumulation_steps or 1
        last_update = at.step + self.batches // period if self.batches else None
        setup = functools.partial(self._setup, watched)
        self.runs[watched] = Run(
            watched.facts, memory, log, setup, last_update, self._options
        )
        watched.facts.begin(at.step)
        terms = memory.point.terms or (memory.history.points or [no_terms()])[-1]
        watch.go_on_from(terms, memory.point.rate, is_stale)
        log.start_from(*((terms, {}) if is_stale else watch.terms()))

    def inspect(self, inspector: Inspector, then: Callable[[], None]) -> None:
        """Check the set-up before the first update, as soon as there is a sample."""

        def hear(batches: list[Any]) -> bool:
            wants_more = False
            with self._failsafe("inspect the model"):
                is_first = not inspector.has_sample
                wants_more = inspector.take(batches)
                if is_first:
                    self._check_the_setup(then)
            return wants_more

        self._inspector = inspector
        with self._failsafe("inspect the model"):
            if inspector.take_arrays():
                self._check_the_setup(then)
            else:
                self._attachment.peek(hear)

    def once_built(self, action: Callable[[], None]) -> None:
        """TensorFlow leaves building a model to its first batch."""

        def hear(batches: list[Any]) -> bool:
            with self._failsafe("build the model"):
                build_for_a_step(self.model, arrays.copied(batches[0]))
                action()
            return False

        if self.model.built:
            action()
        else:
            self._attachment.peek(hear)

    def take_up_new_optimizers(self) -> None:
        if len(self.runs) < len(self._attachment.watched):
            self.begin()

    def inspect_validation(self) -> None:
        """Sample a validation dataset from the first batch that passes."""
        if self._inspector and self._inspector.wants_validation:
            with self._failsafe("inspect the model"):
                peek_at_next_test(self.model, self._inspector.take_validation)

    def _check_the_setup(self, then: Callable[[], None]) -> None:
        for run in self.runs.values():
            run.advance(is_charted=False)
        then()

    def _setup(self, watched: Watched, training: Any) -> Setup:
        if not (self._inspector and watched.gets_loss):
            return Setup()
        with self._failsafe("inspect the model"):
            if training:
                self._inspector.follow(training, watched.watch.variables)
        return self._inspector.setup

    def is_so_anywhere(self, is_so: bool) -> bool:
        """Each process inspects its own data, and one that stopped alone would hang."""
        strategy = keras_private.strategy(self._main)
        return bool(ops.highest(np.array([is_so], "float32"), strategy)[0])

    def _mark(self) -> str | None:
        if self.model is not None:
            return mark_of(self.model.trainable_variables)
        is_built = self._main.built
        return mark_of(keras_private.model_variables(self._main)) if is_built else None

    def current_state(self) -> contextlib.AbstractContextManager[Any]:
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
            with self._failsafe("start"), self.current_state():
                starts = [w.watch.updates() - w.watch.trace.count() for w in self.runs]
                if not starts or starts != [run.step for run in self.runs.values()]:
                    self.begin(is_stale=True)

    def after_batch(self) -> bool:
        """Check and log what is due, and return whether anything may have been."""
        if (
            len(self.runs) < len(self._attachment.watched)
            and not self._failsafe.has_warned
        ):
            # The first update has brought optimizers to light.
            with self._failsafe("start"):
                self.begin(is_stale=True)
        due = [action for run in self.runs.values() if (action := run.due())]
        self._do(due)
        return bool(due)

    def follow_the_count(self) -> None:
        """Between epochs, a callback may have loaded a checkpoint."""

        def compare(run: Run) -> None:
            if run.watch.updates() != run.step:
                raise WentBack

        self._do([functools.partial(compare, run) for run in self.runs.values()])

    def advance(self, is_charted: bool, epoch: dict[str, float] | None = None) -> None:
        self._do(
            [
                functools.partial(r.advance, is_charted, epoch)
                for r in self.runs.values()
            ]
        )

    def finish(self) -> None:
        """Log the last point. A checkpoint loaded since training ended is none."""
        for run in self.runs.values():
            with (
                self._failsafe("log a point"),
                contextlib.suppress(WentBack),
                self.current_state(),
            ):
                run.advance(True, is_last=True)

    def _do(self, actions: list[Callable[[], None]]) -> None:
        for action in actions:
            with self._failsafe("log a point"), self.current_state():
                try:
                    action()
                except WentBack:
                    self.begin()
                    return

    def tell(self, diagnosis: Diagnosis) -> Diagnosis | None:
        """Note what is printed. Return what an earlier `fit` of this run printed."""
        earlier = [run.memory.told for run in self.runs.values() if run.memory.told]
        for run in self.runs.values():
            run.memory.told = diagnosis
        return next(iter(earlier), None)

    def epoch_figures(self) -> dict[str, float]:
        """Return each optimizer's, under its subfolder's name if it has one."""
        figures: dict[str, float] = {}
        for watched, run in self.runs.items():
            with self._failsafe("add to the logs"), self.current_state():
                prefix = f"{watched.part}_" if watched.part else ""
                own = run.epoch_figures() if run.has_news else {}
                figures |= {prefix + name: x for name, x in own.items()}
        return figures

    def _close_runs(self) -> None:
        runs, self.runs = self.runs, {}
        for run in runs.values():
            run.close()
            if run.has_news:
                past = _PASTS.setdefault(run.watch, _Past())
                past.memory, past.folders[self._log_dir] = run.memory, self.place.last
        self.place.release()

    def close(self) -> None:
        with self._failsafe("end"), contextlib.closing(self._attachment):
            if self._inspector:
                found = [f for run in self.runs.values() for f in run.memory.findings]
                # Those of the set-up are from before the first update.
                self._inspector.finish(all(f.step for f in found))
            self._close_runs()
