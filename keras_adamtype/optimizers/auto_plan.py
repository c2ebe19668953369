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

# Over more passes a bold rate memorizes, and the trust in it falls by these powers:
# slowly if the automatic weight decay can correct that, and otherwise quickly.
_FEW_PASSES, _WITH_DECAY, _WITHOUT_DECAY = 5, 0.5, 5
# The share of the rate that is left when `EarlyStopping` runs out of patience.
_LAST_SHARE = 1 / 3
_NO_LENGTH = (
    'learning_rate="auto" does not know how long this run is, so the rate will not '
    "decay, and the result will be worse for it. Give the optimizer `total_steps=`, "
    "the number of batches in the whole run."
)
_PAST_THE_END = (
    'The run has gone past `total_steps`, where the rate of "auto" has decayed to next '
    "to nothing. Give the optimizer the number of batches in the whole run."
)


class AutoRate:
    """Keras takes it for a callable learning rate."""

    def __init__(self) -> None:
        self._state: Group = {}
        self._waiting: Callable[[], None] | None = None
        self._warned: set[str] = set()
        self._calls: int | None = None

    def __call__(self) -> Tensor:
        """Return the rate of the last update."""
        if not self._state:
            return keras.ops.zeros((), "float32")
        scalars = keras.ops.convert_to_tensor(self._state["auto_scalars"])
        # On PyTorch it would be a view, which later updates change.
        return ops.unaliased(scalars[AUTO_SCALARS.index("rate")])

    def get_config(self) -> dict[str, Any]:
        """Keras asks a callable for one. Ours says "auto" in its place."""
        return {}

    def attach(self, state: Group) -> None:
        """Take the variables of an optimizer that has been built, and loaded."""
        self._state, waiting, self._waiting = state, self._waiting, None
        if waiting:
            ops.run_once(waiting)

    def once_built(self, action: Callable[[], None] | None) -> None:
        """Call it now, or else when the first step builds the optimizer."""
        self._waiting = None if self._state else action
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
        """That of the last update, in the unit of Keras' `weight_decay`."""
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
        """The factor of the rate that validations without a gain have brought."""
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
        ceiling = ops.to_host(self._state["auto_limits"])[1]
        self._set("auto_limits", None, min(ceiling, rate))

    def plan(self, trust: float | None = None, shrink: float | None = None) -> None:
        self._set("auto_plan", trust, shrink)

    def _set(self, name: str, *values: float | None) -> None:
        """None keeps an entry as it is."""
        pairs = zip(values, old := ops.to_host(self._state[name]), strict=True)
        new = [kept if x is None else x for x, kept in pairs]
        self._state[name].assign(np.array(new, old.dtype))

    def warn_if(self, holds: Any, message: str) -> None:
        if holds and message not in self._warned:
            self._warned.add(message)
            warn(message)

    def check_a_custom_loop(self, total_steps: int | None, gradient: Tensor) -> None:
        counter = self._state["calls"]
        if not total_steps:
            self.warn_if(True, _NO_LENGTH)
        elif ops.is_traced(gradient):
            ops.print_if(counter.value == min(total_steps, LONGEST_RUN), _PAST_THE_END)
        else:
            # Reading the counter at each step would wait for the device.
            self._calls = (self._calls or int(ops.to_host(counter))) + 1
            self.warn_if(self._calls > total_steps, _PAST_THE_END)


def auto_rate_of(optimizer: Any) -> AutoRate | None:
    source = keras_private.learning_rate_source(optimizer)
    return source if isinstance(source, AutoRate) else None


def is_asked_for(rule: Rule, learning_rate: Any, has_its_options: bool) -> bool:
    """Whether a constructor's arguments ask for it. Raise if they do so wrongly."""
    if not isinstance(learning_rate, str):
        if not has_its_options:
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


@contextlib.contextmanager
def planned_fit(optimizer: Any, rate: AutoRate, arguments: Any) -> Iterator[None]:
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
        self._optimizer, self._rate, self._arguments = optimizer, rate, arguments
        given, kind = fit_hook.callbacks_of(arguments), keras.callbacks.EarlyStopping
        self._stoppers = [x for x in given if isinstance(x, kind)]
        self._period = optimizer.gradient_accumulation_steps or 1
        self._first_epoch: int | None = None
        self._calls_before_epoch = 0
        # An epoch and its logs, if they lacked the score that `EarlyStopping` monitors.
        self._unscored: tuple[int, Any] | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not at the start of `fit`, where `BackupAndRestore` has yet to load.
        if self._first_epoch is None:
            self._rate.once_built(lambda: self._begin(epoch))
            return
        self._calls_before_epoch = self._count()
        if self._unscored:
            # A later callback may have added the score.
            self._follow_early_stopping(*self._unscored)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._first_epoch is None:
            return
        logs = {} if logs is None else logs
        calls, done = self._count(), epoch + 1 - self._first_epoch
        batches = self._batches_in(done) - self._batches_in(done - 1)
        # A dataset may not know its size, and a GAN's critic steps several times.
        per_batch = (calls - self._calls_before_epoch) / batches
        if total := self._optimizer.total_steps:
            self._rate.warn_if(calls > total, _PAST_THE_END)
        else:
            planned = self._batches_in(self._epochs - self._first_epoch)
            left = planned - self._batches_in(done)
            end = round(calls + per_batch * left) // self._period
            first, last = self._rate.span
            # Only now may there be a length to warm up and decay over.
            self._rate.span = calls // self._period if first == last else first, end
        memory = self._rate.memory
        memory.epochs_left = self._epochs - epoch - 1
        name = loss_name(self._model, logs, None)
        if memory.may_decay and name and f"val_{name}" in logs:
            losses = float(logs[name]), float(logs[f"val_{name}"])
            auto_decay.record_losses(memory, *losses)
        self._rate.memory = memory
        updates = per_batch * self._batches_of_a_pass / self._period
        shrink = auto_decay.shrink_per_update(memory.decay_strength, updates)
        self._rate.plan(shrink=shrink)
        if self._stoppers:
            self._follow_early_stopping(epoch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        if self._rate.is_built and any(x.stopped_epoch for x in self._stoppers):
            # That run is over, so a further `fit` begins a new one.
            self._rate.span = self._rate.span[0], self._count() // self._period

    def _follow_early_stopping(self, epoch: int, logs: Any) -> None:
        """Cut the rate at a validation without a gain, and raise it again at a gain.

        `EarlyStopping` forgets its best score on a resume, so this keeps its own.
        """
        stopper = min(self._stoppers, key=lambda each: each.patience)
        self._unscored = None if stopper.monitor in logs else (epoch, logs)
        if self._unscored or epoch < stopper.start_from_epoch:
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

    def _begin(self, epoch: int) -> None:
        calls = self._count()
        self._first_epoch, self._calls_before_epoch = epoch, calls
        now, (first, last) = calls // self._period, self._rate.span
        epochs_left, memory = self._epochs - epoch, self._rate.memory
        left = self._batches_in(epochs_left)
        has_size, total = self.params.get("steps"), self._optimizer.total_steps
        end = (calls + left) // self._period if has_size else now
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
        self._rate.warn_if(not total and end == first and left == 1, _NO_LENGTH)
        if not (is_resumed and is_same_plan and memory.epochs_left):
            batches = (total or calls + left) if has_size else self._epochs
            self._rate.plan(trust=self._trust(batches / self._batches_of_a_pass))
        if not memory.decay_strength:
            # An earlier release's file may hold a decay that it took from the gap.
            self._rate.plan(shrink=0.0)

    def _start_a_run(self, is_first: bool) -> None:
        """Forget any earlier run. Only the first can have weights that may decay."""
        memory = Memory(has_loaded_weights=self._rate.memory.has_loaded_weights)
        if is_first:
            variables = keras_private.model_variables(self._optimizer)
            origin = origin_of_kernels(self._model, variables)
            memory.has_loaded_weights = origin is Origin.LOADED
            memory.may_decay = origin is Origin.FRESH
        self._rate.memory, self._rate.cut = memory, 1
        self._rate.plan(shrink=0.0)

    def _trust(self, passes: float) -> float:
        if len(fit_hook.optimizers_of(self._model)) > 1:
            # As in a GAN, each one moves the other's goal.
            return 0.0
        given = self._arguments.get
        validates = given("validation_data") is not None or given("validation_split")
        may_decay = self._rate.memory.may_decay and self._optimizer.weight_decay is None
        # A large embedding memorizes before a validation can call for the decay.
        layout = Layout.of(keras_private.model_variables(self._optimizer))
        decay_can_correct = validates and may_decay and not layout.is_mostly_embeddings
        power = _WITH_DECAY if decay_can_correct else _WITHOUT_DECAY
        return float(min(_FEW_PASSES / passes, 1) ** power)

    def _count(self) -> int:
        return int(ops.to_host(keras_private.batch_counter(self._optimizer)))

    @property
    def _epochs(self) -> int:
        return int(self.params.get("epochs") or self._arguments.get("epochs", 1))

    @property
    def _batches_of_a_pass(self) -> int:
        steps = self.params.get("steps")
        return int(count_batches(self._arguments) or steps) if steps else 1

    def _batches_in(self, epochs: int) -> int:
        """Return those of this `fit`'s first epochs, or one each if that is unknown."""
        if not (steps := self.params.get("steps")):
            return epochs
        per_call = self._model.steps_per_execution
        most = int(math.ceil(steps / per_call) * per_call)
        size = count_batches(self._arguments) or most
        # An epoch ends where the data does, and only the next one starts it again.
        passes, rest = divmod(epochs, math.ceil(size / most))
        return passes * size + rest * most


def _is_higher_better(stopper: Any, model: Any) -> bool:
    """Ask a new `EarlyStopping`, since the user's decides only at its first score."""
    probe = keras.callbacks.EarlyStopping(
        stopper.monitor, patience=2, mode=stopper.mode
    )
    probe.set_model(model)
    for epoch, score in enumerate([0.0, 1.0]):
        probe.on_epoch_end(epoch, {stopper.monitor: score})
    return bool(probe.best == 1)
