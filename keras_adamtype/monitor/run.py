"""One `fit` or `with` block: finds the optimizers, tracks them, and undoes that."""

import contextlib
from pathlib import Path
from typing import Any

import keras

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.fit_hook import inner_optimizers
from keras_adamtype.diagnosis.status import STATUSES
from keras_adamtype.monitor.inspection import Inspector
from keras_adamtype.monitor.recorder import Recorder
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.records.failsafe import Failsafe

_REPLACEMENTS = {
    "Adam": "Adam",
    "AdamW": "Adam(weight_decay=...)",
    "RMSprop": "RMSProp",
    "Adagrad": "AdaGrad",
    "SGD": "SGD",
}


class Run:
    def __init__(
        self,
        optimizer: Any,
        model: Any,
        folder: Path,
        update_freq: int | str,
        failsafe: Failsafe,
    ) -> None:
        self._optimizer, self._model = optimizer, model
        self._folder, self._update_freq = folder, update_freq
        self._failsafe = failsafe
        self._undo = contextlib.ExitStack()
        self._recorders: list[Recorder] = []
        self._loop_state: list[tuple[Any, Any]] = []
        if _is_undecided(optimizer):
            self._track_once_built()
        else:
            self._track()
        if model is not None:
            with failsafe("switch tracking on"):
                self._swap_train_function()

    def _track(self) -> None:
        optimizers = watchable(self._optimizer)
        for position, optimizer in enumerate(optimizers):
            folder = self._folder
            if len(optimizers) > 1:
                folder /= f"{position}_{type(optimizer).__name__}"
            inspector = Inspector(optimizer)
            self._undo.enter_context(inspector.tracking())
            recorder = Recorder(
                inspector,
                folder,
                self._update_freq,
                getattr(self._model, "steps_per_execution", 1),
                self._failsafe,
            )
            self._undo.callback(recorder.close)
            self._recorders.append(recorder)

    def _track_once_built(self) -> None:
        optimizer, build = self._optimizer, self._optimizer.build

        def build_and_track(variables: Any) -> None:
            del vars(optimizer)["build"]
            build(variables)
            with self._failsafe("start"):
                self._track()

        vars(optimizer)["build"] = build_and_track
        self._undo.callback(vars(optimizer).pop, "build", None)

    def _swap_train_function(self) -> None:
        """Replace the model's train function, which may be compiled untracked."""
        model, plain = self._model, self._model.train_function
        inner = inner_optimizers(self._optimizer)
        if plain is None or (
            inner and all(getattr(each, "track_terms", False) for each in inner)
        ):
            return
        # Kept with the plain one, so that a series of fits compiles each just once.
        known = vars(plain).setdefault("adamtype_tracked", {})
        if id(self._optimizer) not in known:
            keras_private.remake_train_function(model)
            known[id(self._optimizer)] = model.train_function
        model.train_function = tracked = known[id(self._optimizer)]

        def restore() -> None:
            if model.train_function is tracked:
                model.train_function = plain
            elif model.train_function is not None:
                # A change of settings replaced it, with another that tracks.
                keras_private.remake_train_function(model)

        self._undo.callback(restore)

    def begin(self) -> None:
        for recorder in self._recorders:
            # A stateless loop may have given the variables' values away.
            with contextlib.suppress(RuntimeError):
                recorder.begin()

    def take_state(self, values: list[Any]) -> None:
        """Read from now on the values that a stateless loop holds."""
        optimizer = self._optimizer
        variables = optimizer.variables + keras_private.model_variables(optimizer)
        if not self._loop_state:
            for recorder in self._recorders:
                recorder.forget_beginning()
        self._loop_state = list(zip(variables, values, strict=True))

    def _current_state(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the variables hold their latest values."""
        keras_private.sync_state(self._model)
        if self._loop_state:
            return keras.StatelessScope(self._loop_state)
        return contextlib.nullcontext()

    def record(self, only_if_due: bool) -> Recorder | None:
        """Log the points that are wanted. If any was, return the gravest's recorder."""
        is_new = False
        for recorder in self._recorders:
            if not only_if_due or recorder.may_be_due():
                with self._failsafe("log a point"), self._current_state():
                    is_new |= recorder.record(only_if_due)
        if not is_new:
            return None
        return min(
            (recorder for recorder in self._recorders if recorder.history.points),
            key=lambda recorder: STATUSES.index(recorder.diagnosis.status),
        )

    def should_print(self) -> bool:
        return any(recorder.is_chief for recorder in self._recorders)

    def close(self) -> None:
        with self._failsafe("end"):
            self._undo.close()


def _is_undecided(optimizer: Any) -> bool:
    """Whether it is a `MultiOptimizer` that has yet to ask for its optimizers."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return hasattr(optimizer, "optimizers") and not optimizer.optimizers


def watchable(optimizer: Any) -> list[GeneralizedAdam]:
    inner = inner_optimizers(optimizer)
    ours = [each for each in inner if isinstance(each, GeneralizedAdam)]
    if ours or not inner:
        return ours
    found = inner[0]
    name = type(found).__name__
    replacement = _REPLACEMENTS.get(name, "AMSGrad")
    if getattr(found, "amsgrad", False):
        replacement = replacement.replace("Adam", "AMSGrad")
    if name == "SGD" and found.momentum:
        replacement = "HeavyBall"
    raise ValueError(
        "ConvergenceMonitor needs a keras_adamtype optimizer. Compile the model with "
        f"`keras_adamtype.{replacement}`, or convert yours with "
        "`keras_adamtype.from_keras`. If the model trains with other optimizers than "
        f"`model.optimizer`, name one with `optimizer=`. Received: {name}"
    )
