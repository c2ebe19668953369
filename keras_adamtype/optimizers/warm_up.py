"""The warm-up that an optimizer applies by itself, as `ScheduleFreeAdamW` does.

A short trial would never leave it. So a trial's optimizer has it switched off, and the
trial shortens it like the warm-up of a schedule.
"""

import numbers
from typing import Any

from keras_adamtype.backend.active import ops
from keras_adamtype.optimizers.schedules import Shape


def switch_off(optimizer: Any) -> None:
    """Remove the optimizer's built-in warm-up, if it has one."""
    if _warm_up_steps(optimizer):
        # Not 0, by which an optimizer might divide.
        optimizer.warmup_steps = 1


def shape_of(optimizers: list[Any], updates: int) -> Shape:
    """Return the warm-up's factor on the learning rate over the next `updates`.

    The factor rises to 1. Among several optimizers, the longest warm-up counts.
    """
    slowest = max(optimizers, key=_warm_up_steps)
    if not (steps := _warm_up_steps(slowest)):
        return Shape.of(lambda _: 1.0, updates)
    done = int(ops.to_host(slowest.iterations))
    return Shape.of(lambda t: min((done + t + 1) / steps, 1.0), updates)


def _warm_up_steps(optimizer: Any) -> float:
    """Return the length of the optimizer's built-in warm-up, or 0 if it has none."""
    steps = vars(optimizer).get("warmup_steps")
    return float(steps) if isinstance(steps, numbers.Real) else 0.0
