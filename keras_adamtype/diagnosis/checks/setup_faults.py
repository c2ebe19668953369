"""When a fault of the set-up is a problem, and when it is only a hint."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from keras_adamtype.diagnosis.checks import order, stalls
from keras_adamtype.diagnosis.checks.engine import Evidence
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.diagnosis.facts.training import FAR_TIMES, SHORTEST_RUN, Training

# The range of learning rates that work on data of unit scale, by whether the optimizer
# is adaptive.
_USUAL_RATES = {True: (1e-4, 0.02), False: (1e-3, 0.2)}
# An adaptive first step is tiny below this share of the kernels' size.
_USUAL_FIRST_STEP = 3e-4
# A fault in more than this share of the samples is no accident.
MANY_SAMPLES = 0.05


class Fault(NamedTuple):
    """A fault of one output. Unless it `is_certain`, training may work despite it."""

    message: str
    advice: str
    is_certain: bool = True


def certain(setup: Setup, message: str, advice: str, **more: Any) -> Evidence:
    """Return evidence of a fault that is sure to harm training.

    A custom `train_step` may correct the data, so with one the fault is only a hint
    until the run fails. `more` holds further fields of `Evidence`.
    """
    return suspect(message, advice, order.FAILURES, not setup.has_own_step, **more)


def suspect(
    message: str,
    advice: str,
    confirmed_by: Collection[str],
    is_harmful: bool = False,
    **more: Any,
) -> Evidence:
    """Return evidence at step 0: a problem if it `is_harmful`, and else a hint.

    A failure of a kind in `confirmed_by` turns the hint into a problem. `more` holds
    further fields of `Evidence`.
    """
    return Evidence(
        message,
        advice,
        step=0,
        is_hint=not is_harmful,
        confirmed_by=confirmed_by,
        **more,
    )


def unexplained_failures(training: Training | None) -> list[str]:
    """Return the kinds of failure that would point to the set-up in this run.

    A kind is left out if the learning rate or the model would account for it anyway.
    """
    if not training:
        return []
    (low, high) = _usual_rates(training)
    rate = training.rate.max()
    is_tiny = training.optimizer.is_adaptive and training.first_step < _USUAL_FIRST_STEP
    is_slow = rate < low or is_tiny or stalls.has_schedule_ended(training)
    lacked_gradient_at_first = stalls.lacks_gradient(
        training, training.full_windows[0]
    ).any()
    is_symptom = {
        "rate_too_high": rate <= high,
        "rate_too_low": not is_slow,
        "epsilon_too_large": not is_slow,
        "no_gradient": not lacked_gradient_at_first or starts_far_off(training),
        "not_learning": not stalls.is_over_regularized(training),
        "vanishing_gradient": True,
        "signal_lost": True,
        "underfit": True,
    }
    return [kind for kind, points_to_setup in is_symptom.items() if points_to_setup]


def starts_far_off(training: Training | None) -> bool:
    """Whether the first loss is far above the baseline."""
    if not (training and training.baseline):
        return False
    return training.first_loss > FAR_TIMES * training.baseline


def loss_stays_above(training: Training | None, share: float) -> bool:
    """Whether the loss stays above `share` of the baseline at a usual learning rate."""
    if not (training and training.baseline):
        return False
    low, high = _usual_rates(training)
    is_due = training.is_over and training.count >= SHORTEST_RUN
    is_due |= training.has_had_time and training.loss_left > 1
    return bool(
        is_due and training.loss_left > share and low <= training.rate.max() <= high
    )


def _usual_rates(training: Training) -> tuple[float, float]:
    """Return the lowest and highest learning rates that are usual for the optimizer."""
    optimizer = training.optimizer
    return (0, math.inf) if optimizer.is_auto else _USUAL_RATES[optimizer.is_adaptive]
