"""Runs a program, with or without its tool, and records what its user sees."""

import contextlib
import os
import random
import tempfile

import keras

from keras_adamtype import (
    AssumptionProbe,
    ConvergenceMonitor,
    find_learning_rate,
    investigate,
    preflight,
)
from suite.generated import choices, data, interrupting, models, observing
from suite.generated.forms import BATCH

EPOCHS = 3
# About the smallest budgets at which both tools run their trials.
BEFORE_FIT = {
    "preflight": (preflight, {}),
    "investigate": (investigate, {"budget": 75, "epochs": 20}),
    "finder": (find_learning_rate, {"budget": 60}),
}
# Roughly how many of the package's functions each of those calls.
_FUNCTION_CALLS = {"preflight": 5000, "investigate": 15000, "finder": 4000}
_CALLS_IN_A_CLEAN_UP = 12
_EPOCHS_WITH_RESETS, _BATCHES_BEFORE_RESETS = 22, 64


class CtrlCAfterAnEpoch(keras.callbacks.Callback):
    def __init__(self, epochs):
        super().__init__()
        self.epochs = epochs

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epochs:
            raise KeyboardInterrupt


class LateResets(keras.callbacks.Callback):
    """Zeroes the last layer before each late batch, so that the loss rises.

    Recovery then compares the present weights with those that it has kept.
    """

    batches = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.batches += self.model.steps_per_execution
        if self.batches > _BATCHES_BEFORE_RESETS:
            head = self.model.get_layer("head")
            head.set_weights([0 * x for x in head.get_weights()])


class RolledBack(Exception):
    """Recovery rolled the run back, which is meant to change it."""


class Run:
    """One execution of a program.

    Args:
        chosen: The option of each choice.
        uses_tool: Whether to use the program's tool, or run the baseline.
        is_monitored: Whether a run that is resumed has a monitor too.

    Attributes:
        seen: An array for each thing that the user saw, under a (moment, name) pair.
    """

    def __init__(self, chosen, uses_tool, is_monitored=True):
        self.chosen, self.is_monitored = chosen, is_monitored
        self.tool = chosen["tool"] if uses_tool else None
        self.resumes = chosen["tool"] in choices.RESUMING_TOOLS
        self.seen = {}

    def execute(self):
        """Return `seen`."""
        with tempfile.TemporaryDirectory() as self.folder:
            try:
                self._start()
                self._train()
            finally:
                keras.config.set_dtype_policy("float32")
        return self.seen

    def _start(self):
        """Do all that comes before the tool, as in a new process."""
        chosen = self.chosen
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(chosen["precision"])
        self.sample = data.arrays(chosen, BATCH, seed=2)[0]
        self.model = models.build(chosen, self.sample)
        models.compile_model(self.model, chosen)
        if chosen["before"] == "called_once":
            self.model(self.sample)
        elif chosen["before"] == "earlier_fit":
            self.model.fit(**data.fit_arguments(chosen), verbose=0)

    def _train(self):
        chosen = self.chosen
        arguments, watchers = self._arguments(), self._watchers()
        if self.tool in choices.TOOLS_BEFORE_FIT:
            self._call_the_tool(arguments)
        # A tool may build an unbuilt model.
        if chosen["structure"] != "unbuilt":
            self._record("before fit", observing.state_of(self.model))
        if self.tool in choices.RESUMING_TOOLS:
            self._fit_with_a_break()
        elif chosen["after"] == "interrupted_fit":
            with contextlib.suppress(KeyboardInterrupt):
                self._fit("in fit", arguments, [*watchers, CtrlCAfterAnEpoch(1)])
        else:
            self._fit("in fit", arguments, watchers)
        if chosen["after"] != "one_fit":
            self._record("between the fits", observing.state_of(self.model))
            if chosen["after"] == "new_compile":
                models.compile_model(self.model, chosen)
            self._fit("in the second fit", self._arguments() | {"epochs": 1}, watchers)
        self._record("after fit", observing.state_of(self.model))
        outputs = self.model.predict(self.sample, BATCH, verbose=0)
        self._record("at the end", {"predictions": observing.as_array(outputs)})
        if not self.resumes:
            self._record("in the next random number", observing.next_random_numbers())

    def _record(self, moment, arrays):
        self.seen.update({(moment, name): x for name, x in arrays.items()})

    def _arguments(self):
        callbacks = {
            "no_callback": [],
            "early_stopping": [keras.callbacks.EarlyStopping(patience=EPOCHS)],
            "rate_scheduler": [
                keras.callbacks.LearningRateScheduler(lambda i: models.RATE / (1 + i))
            ],
        }[self.chosen["callback"]]
        others = {"epochs": EPOCHS, "verbose": 0, "callbacks": callbacks}
        if self.chosen["tool"] == "recovery_after_resets":
            callbacks.append(LateResets())
            others["epochs"] = _EPOCHS_WITH_RESETS
        return data.fit_arguments(self.chosen) | others

    def _watchers(self):
        """Return the callbacks of ours that the tool adds to `fit`."""
        if self.tool == "probe":
            x, y = data.arrays(self.chosen, 8 * BATCH)
            return [AssumptionProbe(x, y, BATCH, self.folder, update_freq=8)]
        if self.tool in (None, *choices.TOOLS_BEFORE_FIT) or not self.is_monitored:
            return []
        recover = self.tool in ("recovery", "recovery_after_resets")
        return [ConvergenceMonitor(self.folder, 8, verbose=False, recover=recover)]

    def _fit(self, moment, arguments, more_callbacks):
        callbacks = [*arguments["callbacks"], *more_callbacks]
        history = self.model.fit(**arguments | {"callbacks": callbacks}).history
        if self.tool == "recovery_after_resets" and more_callbacks[0].recoveries:
            raise RolledBack
        # A resumed run has only the last epoch in its history.
        epochs = slice(-1, None) if self.resumes else slice(None)
        self._record(
            moment, {k: observing.as_array(x[epochs]) for k, x in history.items()}
        )

    def _call_the_tool(self, arguments):
        function, own_arguments = BEFORE_FIT[self.tool]
        # The docs say that a generator is refused. A `fit` that never reaches Keras'
        # may be too. The program must be unchanged all the same.
        may_refuse = (
            self.chosen["data"] == "generator" or self.chosen["fit"] == "looping_fit"
        )
        refusals = [ValueError] if may_refuse else []
        with self._interruption(), contextlib.suppress(*refusals):
            function(self.model, **arguments | own_arguments)

    def _interruption(self):
        if self.chosen["interrupt"] == "no_interrupt":
            return contextlib.nullcontext()
        rng = random.Random(choices.id_of(self.chosen))
        first = rng.randint(1, _FUNCTION_CALLS[self.tool])
        if self.chosen["interrupt"] == "ctrl_c":
            return interrupting.ctrl_c(first)
        return interrupting.ctrl_c(first, rng.randint(1, _CALLS_IN_A_CLEAN_UP))

    def _fit_with_a_break(self):
        """Stop before the last epoch, and finish with a new model."""
        path, last = os.path.join(self.folder, "last.weights.h5"), EPOCHS - 1

        def callbacks():
            if self.tool == "resume_backup":
                backup = os.path.join(self.folder, "backup")
                return [*self._watchers(), keras.callbacks.BackupAndRestore(backup)]
            saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
            return [*self._watchers(), saver]

        with contextlib.suppress(KeyboardInterrupt):
            stop = CtrlCAfterAnEpoch(last)
            self._fit("in fit", self._arguments(), [*callbacks(), stop])
        self._start()
        arguments = self._arguments()
        if self.tool == "resume_weights":
            if not self.model.optimizer.built:
                self.model.optimizer.build(self.model.trainable_variables)
            self.model.load_weights(path)
            arguments["initial_epoch"] = last
        self._fit("in fit", arguments, callbacks())
