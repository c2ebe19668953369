"""When a fault of the set-up is a problem, and when it is only a hint."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from keras_adamtype.diagnosis.checks import order, stalls
from keras_adamtype.diagnosis.checks.engine import Evidence
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.diagnosis.facts.training import FAR_TIMES, SHORTEST_RUN, Training

# Rates that work on data of unit scale, by whether the optimizer is adaptive.
_USUAL_RATES = {True: (1e-4, 0.02), False: (1e-3, 0.2)}
_USUAL_FIRST_STEP = 3e-4  # of the kernels' size
MANY_ROWS = 0.05  # as a share


class Fault(NamedTuple):
    message: str
    advice: str
    is_certain: bool = True


def certain(setup: Setup, message: str, advice: str, **more: Any) -> Evidence:
    """A custom step may put the data right, so then it waits for a failure."""
    return suspect(message, advice, order.FAILURES, not setup.has_own_step, **more)


def suspect(
    message: str,
    advice: str,
    confirmed_by: Collection[str],
    is_harmful: Any = False,
    **more: Any,
) -> Evidence:
    """Return a problem at step 0 if it `is_harmful`, and else a hint."""
    more |= {"is_hint": not is_harmful, "confirmed_by": confirmed_by}
    return Evidence(message, advice, 0, **more)


def symptoms(training: Training | None) -> list[str]:
    """Return the failures that this run's rate and structure would not account for."""
    if not training:
        return []
    (low, high), rate = _usual_rates(training), training.rate.max()
    is_tiny = training.optimizer.is_adaptive and training.first_step < _USUAL_FIRST_STEP
    is_slow = rate < low or is_tiny or stalls.has_schedule_ended(training)
    was_cut = stalls.lacks_gradient(training, training.full[0]).any()
    is_symptom = {
        "rate_too_high": rate <= high,
        "rate_too_low": not is_slow,
        "epsilon_too_large": not is_slow,
        "no_gradient": not was_cut or starts_far_off(training),
        "not_learning": not stalls.is_over_regularized(training),
        "vanishing_gradient": True,
        "signal_lost": True,
        "underfit": True,
    }
    return [kind for kind, is_so in is_symptom.items() if is_so]


def starts_far_off(training: Training | None) -> bool:
    """Whether the first loss is far above the baseline."""
    if not (training and training.baseline):
        return False
    return training.first_loss > FAR_TIMES * training.baseline


def stays_above(training: Training | None, share: float) -> bool:
    """Whether the loss stays above this share of the baseline, at a usual rate."""
    if not (training and training.baseline):
        return False
    low, high = _usual_rates(training)
    is_due = training.is_over and training.count >= SHORTEST_RUN
    is_due |= training.has_had_time and training.loss_left > 1
    return bool(
        is_due and training.loss_left > share and low <= training.rate.max() <= high
    )


def _usual_rates(training: Training) -> tuple[float, float]:
    optimizer = training.optimizer
    return (0, math.inf) if optimizer.is_auto else _USUAL_RATES[optimizer.is_adaptive]
