"""The host's side of "auto": the plan that steers it, and checks of its arguments."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_adamtype import ensure
from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Group, Tensor, Variable
from keras_adamtype.failsafe import warn
from keras_adamtype.optimizers.auto_memory import Memory
from keras_adamtype.optimizers.auto_rate import LONGEST_RUN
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
