"""One `fit` or `with` block: a `Run` for each optimizer, in their folder."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import has_own_step
from keras_adamtype.checks.engine import Engine
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.lifecycle.run_folder import mark_of, settle
from keras_adamtype.model import arrays
from keras_adamtype.model.step import build_for_a_step
from keras_adamtype.monitor import charts
from keras_adamtype.monitor import memory as memories
from keras_adamtype.monitor.attachment import Attachment, Watched
from keras_adamtype.monitor.log import RunLog
from keras_adamtype.monitor.run import Options, Run, WentBack
from keras_adamtype.monitor.setup_check import SetupCheck
from keras_adamtype.records.event_log import EventLog
from keras_adamtype.records.events import PROBE_FOLDER
from keras_adamtype.records.folders import Folder, Place, inside
from keras_adamtype.records.lineage import Origin, Position
from keras_adamtype.records.terms import no_terms
from keras_adamtype.theory.diagnosis import Diagnosis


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
        self.peek, self.until_the_end = attachment.peek, attachment.undo.enter_context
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
        self.setup = SetupCheck(model, attachment, failsafe)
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
                    at = Position(steps[lead], mark)
                    origin = memories.origin_of(lead, self._log_dir, at, is_stale)
            with self._failsafe("write its log"):
                goes_on = self.is_chief and settle(self.place, origin)
            for each, step in steps.items():
                self._start(each, Position(step, mark), origin, goes_on, is_stale)

    def _start(
        self,
        watched: Watched,
        at: Position,
        origin: Origin | None,
        goes_on: bool,
        is_stale: bool,
    ) -> None:
        watch, points = watched.watch, []
        known = memories.in_this_program(watch, at)
        if origin and not (known and goes_on):
            points = memories.logged_points(origin, watched.part, at.step)
        if known and at.step:
            memory = known.copy()
        else:
            has_terms = watch.has_stepsize and self._options.terms
            is_exact = bool(origin and origin.is_exact)
            memory = memories.from_the_log(
                points, at.step, watch.name, has_terms, is_exact
            )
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
        setup = functools.partial(self.setup.facts, watched)
        self.runs[watched] = Run(
            watched.facts, memory, log, setup, last_update, self._options
        )
        watched.facts.begin(at.step)
        terms = memory.point.terms or (memory.history.points or [no_terms()])[-1]
        watch.go_on_from(terms, memory.point.rate, is_stale)
        log.start_from(*((terms, {}) if is_stale else watch.terms()))

    def once_built(self, action: Callable[[], None]) -> None:
        """TensorFlow leaves building a model to its first batch."""

        def hear(batch: Any) -> bool:
            with self._failsafe("build the model"):
                build_for_a_step(self.model, arrays.copied(batch))
                action()
            return False

        # One with only a `train_step` is never built itself.
        inner = keras_private.all_layers(self.model)[1:]
        has_parts = has_own_step(self.model) and all(each.built for each in inner)
        if self.model.built or has_parts:
            action()
        else:
            self._attachment.peek(hear)

    def take_up_new_optimizers(self) -> None:
        if len(self.runs) < len(self._attachment.watched):
            self.begin()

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
                memories.remember(run.watch, run.memory, self._log_dir, self.place.last)
        self.place.release()

    def close(self) -> None:
        with self._failsafe("end"), contextlib.closing(self._attachment):
            runs = self.runs.values()
            self.setup.finish([f for run in runs for f in run.memory.findings])
            self._close_runs()
