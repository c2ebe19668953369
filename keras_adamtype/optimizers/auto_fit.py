"""Tells "auto" about a `fit`: its length, its losses and any early stopping."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import fit_hook, keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_data import count_batches
from keras_adamtype.backend.loss_observer import loss_name
from keras_adamtype.optimizers import auto_decay
from keras_adamtype.optimizers.auto_memory import Memory
from keras_adamtype.optimizers.auto_origin import Origin, origin_of_kernels
from keras_adamtype.optimizers.auto_plan import (
    NO_LENGTH_WARNING,
    PAST_THE_END_WARNING,
    AutoRate,
)
from keras_adamtype.optimizers.auto_rate import Layout

# Over more passes than this, a bold rate memorizes the data.
_FEW_PASSES = 5
# The trust in that rate then falls by these powers of the passes: slowly if the
# automatic weight decay can correct the memorizing, and otherwise quickly.
_POWER_WITH_DECAY = 0.5
_POWER_WITHOUT_DECAY = 5
# The share of the rate that is left when `EarlyStopping` runs out of patience.
_LAST_SHARE = 1 / 3


@contextlib.contextmanager
def planned_fit(optimizer: Any, rate: AutoRate, arguments: Any) -> Iterator[None]:
    """Add the planner to the `arguments` of `fit`. Refuse callbacks that set a rate."""
    if setters := fit_hook.rate_setters(fit_hook.callbacks_of(arguments)):
        raise ValueError(
            f'`{type(setters[0]).__name__}` sets the learning rate, but with "auto" '
            "the optimizer does, decay included. Leave the callback out, or give the "
            "optimizer a number."
        )
    try:
        with fit_hook.prepend_callback(_Planner(optimizer, rate, arguments), arguments):
            yield
    finally:
        rate.once_built(None)


class _Planner(keras.callbacks.Callback):
    """Plans the length of the run, the trust in the bold rate and the weight decay.

    It plans anew after each epoch, ahead of any checkpoint, and keeps what it learns in
    the optimizer's variables.
    """

    def __init__(self, optimizer: Any, rate: AutoRate, arguments: Any) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._rate = rate
        self._arguments = arguments
        self._stoppers = [
            callback
            for callback in fit_hook.callbacks_of(arguments)
            if isinstance(callback, keras.callbacks.EarlyStopping)
        ]
        self._batches_per_update = optimizer.gradient_accumulation_steps or 1
        self._first_epoch: int | None = None
        self._calls_before_epoch = 0
        # An epoch and its logs, if they lacked the score that `EarlyStopping` monitors.
        self._epoch_without_score: tuple[int, Any] | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not at the start of `fit`, where `BackupAndRestore` has yet to load.
        if self._first_epoch is None:
            self._rate.once_built(lambda: self._plan_this_fit(epoch))
            return
        self._calls_before_epoch = self._count_calls()
        if self._epoch_without_score:
            # A later callback may have added the score.
            self._follow_early_stopping(*self._epoch_without_score)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._first_epoch is None:
            return
        logs = {} if logs is None else logs
        calls = self._count_calls()
        epochs_done = epoch + 1 - self._first_epoch
        batches_done = self._batches_in_epochs(epochs_done)
        batches = batches_done - self._batches_in_epochs(epochs_done - 1)
        # A dataset may not know its size, and a GAN's critic steps several times.
        calls_per_batch = (calls - self._calls_before_epoch) / batches
        if total := self._optimizer.total_steps:
            self._rate.warn_if(calls > total, PAST_THE_END_WARNING)
        else:
            planned = self._batches_in_epochs(self._epochs - self._first_epoch)
            self._plan_the_end(calls, calls_per_batch * (planned - batches_done))
        self._plan_weight_decay(epoch, logs, calls_per_batch)
        if self._stoppers:
            self._follow_early_stopping(epoch, logs)

    def _plan_the_end(self, calls: int, calls_left: float) -> None:
        """Set the run's last update, from the optimizer's calls so far and to come."""
        end = round(calls + calls_left) // self._batches_per_update
        first, last = self._rate.span
        if first == last:
            # Only now is there a length to warm up and decay over.
            first = calls // self._batches_per_update
        self._rate.span = first, end

    def _plan_weight_decay(self, epoch: int, logs: Any, calls_per_batch: float) -> None:
        """Record the epoch and its losses, and set the next epoch's weight decay."""
        memory = self._rate.memory
        memory.epochs_left = self._epochs - epoch - 1
        name = loss_name(self._model, logs, None)
        if memory.may_decay and name and f"val_{name}" in logs:
            losses = float(logs[name]), float(logs[f"val_{name}"])
            auto_decay.record_losses(memory, *losses)
        self._rate.memory = memory
        updates = calls_per_batch * self._batches_per_pass / self._batches_per_update
        shrink = auto_decay.shrink_per_update(memory.decay_strength, updates)
        self._rate.plan(shrink=shrink)

    def on_train_end(self, logs: Any = None) -> None:
        if self._rate.is_built and any(x.stopped_epoch for x in self._stoppers):
            # That run is over, so a further `fit` begins a new one.
            self._rate.span = (
                self._rate.span[0],
                self._count_calls() // self._batches_per_update,
            )

    def _follow_early_stopping(self, epoch: int, logs: Any) -> None:
        """Cut the rate at a validation without a gain, and raise it again at a gain.

        `EarlyStopping` forgets its best score on a resume, so this keeps its own.
        """
        stopper = min(self._stoppers, key=lambda callback: callback.patience)
        self._epoch_without_score = None if stopper.monitor in logs else (epoch, logs)
        if self._epoch_without_score or epoch < stopper.start_from_epoch:
            return
        # Rounded as it is stored, or an equal score could pass for a gain.
        score = float(np.float32(logs[stopper.monitor]))
        if math.isnan(score):
            return
        if not _is_higher_better(stopper, self._model):
            score = -score
        memory = self._rate.memory
        if not memory.has_score or score - abs(stopper.min_delta) > memory.best_score:
            # A plateau may pass, and cuts that only add up would end a run on it.
            self._rate.cut **= 1 / 2
            memory.has_score, memory.best_score = True, score
            self._rate.memory = memory
        else:
            self._rate.cut *= _LAST_SHARE ** (1 / max(stopper.patience, 1))

    def _plan_this_fit(self, epoch: int) -> None:
        """Set the run's span and the trust, as `fit` begins with this `epoch`.

        The `fit` resumes the stored run if that is unfinished, and it either starts
        after epoch 0 or ends where that run would. Otherwise it begins a new run.
        """
        calls = self._count_calls()
        self._first_epoch = epoch
        self._calls_before_epoch = calls
        now = calls // self._batches_per_update
        first, last = self._rate.span
        memory = self._rate.memory
        epochs_left = self._epochs - epoch
        left = self._batches_in_epochs(epochs_left)
        has_size = bool(self.params.get("steps"))
        total = self._optimizer.total_steps
        end = (calls + left) // self._batches_per_update if has_size else now
        is_same_plan = end == last if has_size else epochs_left == memory.epochs_left
        is_resumed = now < last and (epoch or is_same_plan)
        if not calls or not (total or is_resumed):
            first = now
            self._start_a_run(is_first=not calls)
        elif is_resumed and not has_size and memory.epochs_left:
            end = now + round((last - now) * epochs_left / memory.epochs_left)
        elif is_resumed and not has_size:
            # Saved by a release that did not count the epochs.
            end = now + now * epochs_left // epoch
        self._rate.span = first, end
        self._rate.warn_if(not total and end == first and left == 1, NO_LENGTH_WARNING)
        if not (is_resumed and is_same_plan and memory.epochs_left):
            batches = (total or calls + left) if has_size else self._epochs
            self._rate.plan(trust=self._trust(batches / self._batches_per_pass))
        if not memory.decay_strength:
            # An earlier release's file may hold a decay that it took from the gap.
            self._rate.plan(shrink=0.0)

    def _start_a_run(self, is_first: bool) -> None:
        """Forget any earlier run. Only an optimizer's first run has weight decay."""
        memory = Memory(has_loaded_weights=self._rate.memory.has_loaded_weights)
        if is_first:
            variables = keras_private.model_variables(self._optimizer)
            origin = origin_of_kernels(self._model, variables)
            memory.has_loaded_weights = origin is Origin.LOADED
            memory.may_decay = origin is Origin.FRESH
        self._rate.memory = memory
        self._rate.cut = 1
        self._rate.plan(shrink=0.0)

    def _trust(self, passes: float) -> float:
        """Return the factor on the bold rate, for a run of so many passes."""
        if len(fit_hook.optimizers_of(self._model)) > 1:
            # As in a GAN, each one moves the other's goal.
            return 0.0
        has_validation_data = self._arguments.get("validation_data") is not None
        validates = has_validation_data or self._arguments.get("validation_split")
        may_decay = self._rate.memory.may_decay and self._optimizer.weight_decay is None
        # A large embedding memorizes before a validation can call for the decay.
        layout = Layout.of(keras_private.model_variables(self._optimizer))
        decay_can_correct = validates and may_decay and not layout.is_mostly_embeddings
        power = _POWER_WITH_DECAY if decay_can_correct else _POWER_WITHOUT_DECAY
        return float(min(_FEW_PASSES / passes, 1) ** power)

    def _count_calls(self) -> int:
        """Return how often the optimizer has been called, in all of its runs."""
        return int(ops.to_host(keras_private.batch_counter(self._optimizer)))

    @property
    def _epochs(self) -> int:
        return int(self.params.get("epochs") or self._arguments.get("epochs", 1))

    @property
    def _batches_per_pass(self) -> int:
        """The batches in one pass over the data, or 1 if the size is unknown."""
        steps = self.params.get("steps")
        return int(count_batches(self._arguments) or steps) if steps else 1

    def _batches_in_epochs(self, epochs: int) -> int:
        """Return the batches in the first `epochs` of this `fit`.

        If the size of the data is unknown, each epoch counts as one batch.
        """
        if not (steps := self.params.get("steps")):
            return epochs
        per_call = self._model.steps_per_execution
        per_epoch = int(math.ceil(steps / per_call) * per_call)
        size = count_batches(self._arguments) or per_epoch
        # An epoch ends where the data does, and only the next one starts it again.
        passes, rest = divmod(epochs, math.ceil(size / per_epoch))
        return passes * size + rest * per_epoch


def _is_higher_better(stopper: Any, model: Any) -> bool:
    """Whether an `EarlyStopping` takes a higher score for a better one.

    This asks a new one, since the user's decides only at its first score.
    """
    probe = keras.callbacks.EarlyStopping(
        stopper.monitor, patience=2, mode=stopper.mode
    )
    probe.set_model(model)
    for epoch, score in enumerate([0.0, 1.0]):
        probe.on_epoch_end(epoch, {stopper.monitor: score})
    return bool(probe.best == 1)
