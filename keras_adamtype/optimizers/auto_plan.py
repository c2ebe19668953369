"""The host's side of "auto": its settings, and what a `fit` tells it of the run."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype import ensure
from keras_adamtype.backend import fit_hook, keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_data import count_batches
from keras_adamtype.backend.protocol import Group, Tensor, Variable
from keras_adamtype.backend.train_function import loss_name
from keras_adamtype.failsafe import warn
from keras_adamtype.optimizers import auto_decay
from keras_adamtype.optimizers.auto_memory import Memory
from keras_adamtype.optimizers.auto_origin import Origin, origin_of_kernels
from keras_adamtype.optimizers.auto_rate import LONGEST_RUN, Layout
from keras_adamtype.optimizers.interface import Rule
from keras_adamtype.records.format_1 import AUTO_FEEDBACK, AUTO_SCALARS

NO_LENGTH_WARNING = (
    'learning_rate="auto" does not know how long this run is, so the rate will not '
    "decay, and the result will be worse for it. Give the optimizer `total_steps=`, "
    "the number of batches in the whole run."
)
PAST_THE_END_WARNING = (
    'The run has gone past `total_steps`, where the rate of "auto" has decayed to next '
    "to nothing. Give the optimizer the number of batches in the whole run."
)


class AutoRate:
    """The learning rate of an optimizer with "auto", as seen from the host.

    Keras treats it as a callable learning rate. The rate itself is computed inside the
    update, by `auto_rate.advance`. This class reads and writes the optimizer variables
    that steer that computation.
    """

    def __init__(self) -> None:
        self._state: Group = {}
        self._pending_action: Callable[[], None] | None = None
        self._warned: set[str] = set()
        # The steps of an eager custom loop so far, counted on the host.
        self._calls: int | None = None

    def __call__(self) -> Tensor:
        """Return the rate of the last update."""
        if not self._state:
            return keras.ops.zeros((), "float32")
        scalars = keras.ops.convert_to_tensor(self._state["auto_scalars"])
        # On PyTorch it would be a view, which later updates change.
        return ops.unaliased(scalars[AUTO_SCALARS.index("rate")])

    def get_config(self) -> dict[str, Any]:
        """Return an empty config, which Keras needs. The optimizer saves "auto"."""
        return {}

    def attach(self, state: Group) -> None:
        """Take the variables of a newly built optimizer, and run any pending action."""
        self._state = state
        action, self._pending_action = self._pending_action, None
        if action:
            ops.run_once(action)

    def once_built(self, action: Callable[[], None] | None) -> None:
        """Call `action` now, or when the optimizer is built. None cancels a call."""
        self._pending_action = None if self._state else action
        if self._state and action:
            action()

    @property
    def is_built(self) -> bool:
        return bool(self._state)

    @property
    def settings(self) -> list[Variable]:
        """The variables that only the host writes."""
        names = "auto_course", "auto_limits", "auto_plan", "auto_memory"
        return [self._state[name] for name in names if self._state]

    @property
    def weight_decay(self) -> float:
        """The last update's weight decay, in the unit of Keras' `weight_decay`."""
        feedback = ops.to_host(self._state["auto_feedback"])
        return float(feedback[AUTO_FEEDBACK.index("weight_decay")])

    @property
    def span(self) -> tuple[int, int]:
        """The counts of updates at which the run begins and ends."""
        first, last = ops.to_host(self._state["auto_course"]).tolist()
        return first, last

    @span.setter
    def span(self, counts: tuple[int, int]) -> None:
        self._set("auto_course", *(min(x, LONGEST_RUN) for x in counts))

    @property
    def cut(self) -> float:
        """The factor on the rate from validations that did not improve."""
        return float(ops.to_host(self._state["auto_limits"])[0])

    @cut.setter
    def cut(self, factor: float) -> None:
        self._set("auto_limits", factor, None)

    @property
    def memory(self) -> Memory:
        """A copy of what the planner remembers. Assign it back to store a change."""
        return Memory(*ops.to_host(self._state["auto_memory"]).tolist())

    @memory.setter
    def memory(self, memory: Memory) -> None:
        self._set("auto_memory", *dataclasses.astuple(memory))

    def hold_below(self, rate: float) -> None:
        """Lower the ceiling of the learning rate to `rate`, for good."""
        ceiling = ops.to_host(self._state["auto_limits"])[1]
        self._set("auto_limits", None, min(ceiling, rate))

    def plan(self, trust: float | None = None, shrink: float | None = None) -> None:
        """Store what the planner has chosen. None leaves a value as it is.

        Args:
            trust: The factor on the bold rate, from 0 to 1.
            shrink: The share of a kernel that weight decay removes in one update at the
                peak rate.
        """
        self._set("auto_plan", trust, shrink)

    def _set(self, name: str, *values: float | None) -> None:
        """Assign the entries of a state variable. None leaves an entry as it is."""
        old = ops.to_host(self._state[name])
        pairs = zip(values, old, strict=True)
        new = [kept if x is None else x for x, kept in pairs]
        self._state[name].assign(np.array(new, old.dtype))

    def warn_if(self, condition: Any, message: str) -> None:
        """Warn if `condition` holds, but only once for each message."""
        if condition and message not in self._warned:
            self._warned.add(message)
            warn(message)

    def check_a_custom_loop(self, total_steps: int | None, gradient: Tensor) -> None:
        """Warn if a custom loop has no `total_steps`, or has gone past it.

        `gradient` only shows whether the loop is being traced.
        """
        counter = self._state["calls"]
        if not total_steps:
            self.warn_if(True, NO_LENGTH_WARNING)
        elif ops.is_traced(gradient):
            ops.print_if(
                counter.value == min(total_steps, LONGEST_RUN), PAST_THE_END_WARNING
            )
        else:
            # Reading the counter at each step would wait for the device.
            self._calls = (self._calls or int(ops.to_host(counter))) + 1
            self.warn_if(self._calls > total_steps, PAST_THE_END_WARNING)


def auto_rate_of(optimizer: Any) -> AutoRate | None:
    """Return the optimizer's `AutoRate`, or None if its rate is not "auto"."""
    source = keras_private.learning_rate_source(optimizer)
    return source if isinstance(source, AutoRate) else None


def is_asked_for(rule: Rule, learning_rate: Any, has_auto_options: bool) -> bool:
    """Whether an optimizer's arguments ask for "auto". Raise if they misuse it.

    Args:
        rule: The optimizer under construction.
        learning_rate: Its argument of that name.
        has_auto_options: Whether `total_steps` or `rate_scale` was given.
    """
    if not isinstance(learning_rate, str):
        if not has_auto_options:
            return False
        problem = '`total_steps` and `rate_scale` are only for learning_rate="auto".'
    elif learning_rate != "auto":
        problem = (
            "`learning_rate` must be a number in [0, inf), a schedule, a callable or "
            '"auto".'
        )
    elif not rule.is_scale_free:
        problem = (
            f'{type(rule).__name__} cannot take learning_rate="auto", which is for '
            "rules that divide each coordinate by the size of its gradient. Use "
            '`AMSGrad("auto")`, or take a number from `find_learning_rate`.'
        )
    else:
        return True
    raise ValueError(f"{problem} Received: {learning_rate=}")


def check_change(optimizer: Any, name: str, value: Any) -> None:
    """Raise if setting the optimizer's attribute `name` would misuse "auto"."""
    is_auto = auto_rate_of(optimizer) is not None
    # Otherwise, a user's rule may have a `total_steps` of its own.
    if is_auto and name == "total_steps" and value is not None:
        ensure.integer(name, value)
    if is_auto and name == "rate_scale":
        ensure.number(name, value, positive=True)
    if is_auto and (name == "learning_rate" or (name == "sqrt_decay" and value)):
        problem = 'With learning_rate="auto", nothing else can set the rate.'
    elif name == "learning_rate" and isinstance(value, str):
        problem = 'Only a new optimizer can take learning_rate="auto".'
    else:
        return
    raise ValueError(f"{problem} Received: {name}={value!r}")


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
