"""One `fit` or `with` block: finds the optimizers, tracks them, and undoes that."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from keras_adamtype.backend import instrumenting, keras_private
from keras_adamtype.backend.fit_hook import inner_optimizers, optimizers_of
from keras_adamtype.diagnosis.evidence import Task
from keras_adamtype.diagnosis.findings import in_order
from keras_adamtype.diagnosis.status import STATUSES, Diagnosis
from keras_adamtype.monitor.examiner import Examiner
from keras_adamtype.monitor.recorder import Recorder
from keras_adamtype.monitor.skips import Skips
from keras_adamtype.monitor.watches import OurWatch, StockWatch, Watch
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.records import folders
from keras_adamtype.records.events import PROBE_FOLDER
from keras_adamtype.records.failsafe import Failsafe
from keras_adamtype.records.folders import Folder
from keras_adamtype.records.terms import Terms


class Run:
    """Watches `optimizer`, or else all of the model's."""

    def __init__(
        self,
        optimizer: Any,
        model: Any,
        log_dir: Folder,
        update_freq: int | str,
        failsafe: Failsafe,
        loop_watches: dict[int, Watch],
    ) -> None:
        self._model, self._log_dir, self._update_freq = model, log_dir, update_freq
        self._failsafe = failsafe
        self._main: Any = optimizer or getattr(model, "optimizer", None)
        self._updates_per_call = getattr(model, "steps_per_execution", 1)
        self._undo = contextlib.ExitStack()
        self._loop_state: list[tuple[Any, Any]] = []
        self._task, self._batches = Task(), 0
        self.recorders: list[Recorder] = []
        self.run_dir: Folder | None = None
        # Other optimizers keep nothing of ours, so the model's train function does.
        plain = getattr(model, "train_function", None)
        self._kept = vars(plain).setdefault("adamtype", {}) if plain else {}
        self._watches = self._kept.setdefault("watches", {}) if plain else loop_watches

        others = {} if optimizer else optimizers_of(model)
        for name, each in {"": self._main, **others}.items():
            if each is not None and (not name or each is not self._main):
                self._watch_once_known(each, name)
        if plain:
            with failsafe("switch tracking on"):
                self._swap_train_function()

    def _watch_once_known(self, optimizer: Any, name: str) -> None:
        if inner_optimizers(optimizer):
            self._watch(optimizer, name)
            return
        # A `MultiOptimizer` that asks a callable for its optimizers as it is built.
        build = optimizer.build

        def build_and_watch(variables: Any) -> None:
            del vars(optimizer)["build"]
            build(variables)
            self._watch(optimizer, name)

        vars(optimizer)["build"] = build_and_watch
        self._undo.callback(vars(optimizer).pop, "build", None)

    def _watch(self, optimizer: Any, name: str) -> None:
        inner = inner_optimizers(optimizer)
        ours = [each for each in inner if isinstance(each, GeneralizedAdam)]
        for position, each in enumerate(ours + [x for x in inner if x not in ours]):
            with self._failsafe(f"watch {type(each).__name__}"):
                watch = self._watch_of(each)
                is_alone = position == 0 and len(ours or inner) == 1
                parts = [name, "" if is_alone else f"{position}_{watch.name}"]
                self._undo.enter_context(watch.tracking(self._failsafe))
                recorder = Recorder(
                    watch,
                    Examiner(watch, Skips(watch, optimizer, self._model)),
                    "_".join(filter(None, parts)),
                    self._update_freq,
                    self._updates_per_call,
                    self._failsafe,
                )
                recorder.gets_loss = not name
                self._undo.callback(recorder.close)
                self.recorders.append(recorder)

    def _watch_of(self, optimizer: Any) -> Watch:
        if isinstance(optimizer, GeneralizedAdam):
            return OurWatch.of(optimizer, self._updates_per_call)
        if id(optimizer) not in self._watches:
            self._watches[id(optimizer)] = StockWatch(optimizer, self._updates_per_call)
        watch: Watch = self._watches[id(optimizer)]
        return watch

    def _swap_train_function(self) -> None:
        """Replace the model's train function, which is compiled without tracking."""
        model, plain, kept = self._model, self._model.train_function, self._kept
        if "plain" in kept:
            # Another monitor's, which now has to serve both.
            kept = self._kept = kept["plain"]
        watches = [r.watch for r in self.recorders] + kept.setdefault("active", [])
        hearing = [r.watch for r in self.recorders if r.gets_loss] + kept["active"]
        key = [*map(id, watches)], bool(watches)
        # Kept, so that a series of fits compiles each function just once.
        if kept.get("key") != key or not watches:
            watches = [*dict.fromkeys(watches)]
            buffers = [buffer for watch in watches for buffer in watch.buffers()]
            listener = self._loss_listener([*dict.fromkeys(hearing)])
            kept["key"] = key
            kept["function"] = instrumenting.train_function(model, buffers, listener)
            vars(kept["function"])["adamtype"] = {
                "plain": kept,
                "watches": self._watches,
            }
        model.train_function = tracked = kept["function"]
        before, kept["active"] = kept["active"], watches

        def restore() -> None:
            kept["active"] = before
            if model.train_function is tracked:
                model.train_function = plain
            elif model.train_function is not None:
                # A change of settings replaced it, with another that tracks.
                keras_private.remake_train_function(model)

        self._undo.callback(restore)

    def _loss_listener(self, watches: list[Watch]) -> instrumenting.LossListener:
        def listen() -> Callable[[Any], None]:
            calls = {watch: watch.calls for watch in watches}

            def hear(loss: Any) -> None:
                with self._failsafe("read the loss"):
                    for watch in watches or [r.watch for r in self.recorders]:
                        watch.trace.add_loss(loss, watch.calls > calls.get(watch, 0))

            return hear

        return listen

    def begin(self, task: Task, batches: int | None) -> None:
        """Note where training stands, with `batches` to come if that is known."""
        self._task, self._batches = task, batches or 0
        # A stateless loop may have given the variables' values away.
        with contextlib.suppress(RuntimeError), self._current_state():
            for recorder in self.recorders:
                self._begin(recorder, recorder.watch.updates(), is_stale=False)
        if self._model is not None:
            self._open()

    def _begin(self, recorder: Recorder, step: int, is_stale: bool) -> None:
        recorder.begin(step, is_stale)
        period = recorder.watch.optimizer.gradient_accumulation_steps or 1
        last = step + self._batches // period if self._batches else None
        task = self._task if recorder.gets_loss else Task()
        recorder.examiner.task = dataclasses.replace(task, last_update=last)

    def _open(self) -> None:
        """Choose the folder: a new one for a run from update 0, else the latest."""
        log_dir, recorders = self._log_dir, self.recorders
        parts = (PROBE_FOLDER, *(r.subfolder for r in recorders if r.subfolder))
        self.run_dir = log_dir
        with self._failsafe(f"read {log_dir}"):
            if any(recorder.first_step for recorder in recorders):
                known = recorders[0].watch.run_dirs.get(log_dir)
                self.run_dir = known or folders.latest_run(log_dir, parts)
            else:
                self.run_dir = folders.next_run(log_dir, parts)
        for recorder in recorders:
            self._open_one(recorder, self.run_dir)

    def _open_one(self, recorder: Recorder, run_dir: Folder) -> None:
        recorder.watch.run_dirs[self._log_dir] = run_dir
        with self._failsafe("start"), self._current_state():
            recorder.open(run_dir)

    def take_state(self, values: list[Any]) -> None:
        """Read from now on the values that a stateless loop holds."""
        variables = self._main.variables + keras_private.model_variables(self._main)
        is_first = not self._loop_state
        self._loop_state = list(zip(variables, values, strict=True))
        for recorder in self.recorders if is_first else ():
            with self._failsafe("start"), self._current_state():
                watch = recorder.watch
                step = watch.updates() - max(watch.trace.count(), 1)
                self._begin(recorder, max(step, 0), is_stale=True)

    def take_loss(self, loss: Any) -> None:
        for recorder in self.recorders:
            recorder.examiner.losses.append(
                keras.ops.stop_gradient(loss) if keras.ops.is_tensor(loss) else loss
            )

    def _current_state(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the variables hold their latest values."""
        keras_private.sync_state(self._model)
        if self._loop_state:
            return keras.StatelessScope(self._loop_state)
        return contextlib.nullcontext()

    def _ready(self) -> list[Recorder]:
        """Return the recorders, with any that the first update brought to light."""
        for recorder in self.recorders:
            if recorder.first_step is None:
                self._begin(recorder, 0, is_stale=True)
                if self.run_dir:
                    self._open_one(recorder, self.run_dir)
        if self.run_dir is None:
            self._open()
        return self.recorders

    def after_batch(self) -> bool:
        """Log and examine what is due, and return whether anything may have been."""
        has_looked = False
        for recorder in self._ready():
            if any(due := recorder.may_be_due()):
                has_looked = True
                with self._failsafe("log a point"), self._current_state():
                    recorder.look(*due)
        return has_looked

    def record(self, is_final: bool) -> None:
        for recorder in self._ready():
            with self._failsafe("log a point"), self._current_state():
                recorder.record(is_final)

    def epoch_logs(self) -> dict[str, float]:
        """Return each optimizer's figures, under its subfolder's name if it has one."""
        logs: dict[str, float] = {}
        for recorder in self._ready():
            with self._failsafe("add to the logs"), self._current_state():
                prefix = f"{recorder.subfolder}_" if recorder.subfolder else ""
                figures = recorder.epoch_logs()
                if recorder.has_news:
                    logs |= {prefix + name: x for name, x in figures.items()}
        return logs

    def known_kinds(self) -> set[str]:
        return {
            finding.kind
            for recorder in self.recorders
            for finding in recorder.watch.findings
            if finding.step <= (recorder.first_step or 0)
        }

    def verdict(self) -> tuple[Diagnosis, list[Terms]] | None:
        """Return the gravest status with all findings, and the terms behind it."""
        if not (active := [r for r in self.recorders if r.has_news]):
            return None
        order = (*STATUSES, "not_applicable")
        gravest = min(active, key=lambda r: order.index(r.diagnosis.status))
        findings = in_order([f for r in active for f in r.diagnosis.findings])
        watch = gravest.watch
        return (
            dataclasses.replace(gravest.diagnosis, findings=findings),
            watch.history.points if watch.has_stepsize else [],
        )

    def close(self) -> None:
        with self._failsafe("end"):
            self._undo.close()
