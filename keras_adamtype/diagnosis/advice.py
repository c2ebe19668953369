"""Numbers and phrases for the advice."""

import math

import numpy as np

from keras_adamtype.diagnosis.evidence import Setup
from keras_adamtype.diagnosis.past import Past

# An adaptive step is about the rate itself. This share of the weights' size is safe.
_ADAPTIVE_RATE = 0.03
# The share of their size by which early steps should change the kernels.
_ADAPTIVE_STEP, _PLAIN_STEP = 0.015, 0.015


def lower_rate(past: Past, rate: float) -> float:
    if past.setup.is_adaptive:
        wanted = _ADAPTIVE_RATE * past.typical(past.first.first_weight)
    elif growth := _steady_growth(past):
        # On a parabola each step multiplies the gradient by rate·curvature − 1.
        wanted = 0.5 * rate / (1 + growth)
    else:
        wanted = _plain_rate(past)
    return rounded(min(wanted, rate / 3) if wanted > 0 else rate / 10)


def higher_rate(past: Past, rate: float) -> float:
    if past.setup.is_adaptive:
        step = past.typical(past.relative(past.first.step))
        wanted = (
            float(np.median(past.first.rate)) * _ADAPTIVE_STEP / step
            if step
            else math.nan
        )
        if not math.isfinite(wanted):
            wanted = _ADAPTIVE_RATE * past.typical(past.first.first_weight)
    else:
        wanted = _plain_rate(past)
    return rounded(max(wanted, 3 * rate) if wanted > 0 else 10 * rate)


def _plain_rate(past: Past) -> float:
    """Return the rate at which the first gradient would have made a usual step."""
    first, setup = past.first, past.setup
    pull = past.typical(
        first.first_gradient / (first.first_weight * np.sqrt(setup.sizes))
    )
    return _PLAIN_STEP / (pull * setup.gain) if pull > 0 else math.nan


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
