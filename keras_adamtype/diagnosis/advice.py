"""Numbers and phrases for the advice."""

import math

import numpy as np

from keras_adamtype.diagnosis.evidence import Setup
from keras_adamtype.diagnosis.past import Past

# An adaptive step is about the rate itself. This share of the weights' size is safe.
_ADAPTIVE_RATE = 0.03
# The share of their size by which early steps should change the weights.
_ADAPTIVE_STEP, _PLAIN_STEP = 0.015, 0.03
# Times a constant guess's: a first loss above this comes from the scale of the data.
_OUT_OF_SCALE = 30.0


def lower_rate(past: Past, rate: float) -> float | None:
    """Return a rate to try, or None where the data's scale leaves no good one."""
    if past.setup.is_adaptive:
        wanted = _adaptive_rate(past, past.first.first_step)
    elif growth := _steady_growth(past):
        # On a parabola each step multiplies the gradient by rate·curvature − 1.
        wanted = 0.5 * rate / (1 + growth)
    elif past.first_loss > _OUT_OF_SCALE * (past.guess or math.inf):
        return None
    else:
        wanted = _plain_rate(past)
    return rounded(min(wanted, rate / 3) if wanted > 0 else rate / 10)


def higher_rate(past: Past, rate: float) -> float:
    is_adaptive = past.setup.is_adaptive
    wanted = _adaptive_rate(past, past.first.step) if is_adaptive else _plain_rate(past)
    return rounded(max(wanted, 3 * rate) if wanted > 0 else 10 * rate)


def _adaptive_rate(past: Past, steps: np.ndarray) -> float:
    """Go by the weights' size; or by `steps`, for a rule that takes small ones."""
    by_size = _ADAPTIVE_RATE * past.typical(past.first.first_weight)
    step, rate = past.typical(past.relative(steps)), float(np.median(past.first.rate))
    return max(by_size, rate * _ADAPTIVE_STEP / step) if step > 0 else by_size


def _plain_rate(past: Past) -> float:
    """Return the rate at which the first gradient would have made a usual step."""
    pull = past.gradient[0] * past.setup.gain
    return float(_PLAIN_STEP * past.size / pull) if pull > 0 else math.nan


def _steady_growth(past: Past) -> float | None:
    gradients = past.gradient[: past.broken_at][:6]
    factors = gradients[1:] / gradients[:-1]
    if len(factors) >= 3 and factors.min() > 1.5 and factors.max() < 2 * factors.min():
        return float(np.median(factors))
    return None


def rounded(x: float) -> float:
    return float(f"{x:.0e}")


def percent(share: float) -> str:
    if share >= 10:
        return f"{share:.2g} times" if share >= 1e6 else f"{share:,.0f} times"
    digits = np.format_float_positional(100 * share, 2, False, False, trim="-")
    return f"{digits}%"


def guard(setup: Setup, otherwise: str) -> str:
    """Return how to switch the guard on, or `otherwise` where it cannot be."""
    if setup.is_ours:
        return "`guard=True`"
    return "`from_keras(optimizer, guard=True)`" if setup.is_convertible else otherwise
