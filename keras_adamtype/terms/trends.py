"""Holds the trend of a run's sums against the conditions of Corollary 3.1.

A finite run proves nothing about a limit, so each message says what has held so far.
"""

import itertools
import math

from keras_adamtype.records.point import Terms, is_broken
from keras_adamtype.terms.history import Growth, Span, per_doubling, ratio

MIN_STEPS = 50
MIN_POINTS = 4
# Squares of float32 numbers this far below their early size are rounding.
_NEGLIGIBLE = 1e-10
# These are trends: factors per doubling of the run's length.
_KEEPS_PACE = 0.85  # above it, a term keeps pace with the stepsize
_SUMMABLE = 0.47  # below it, the stepsize has a finite sum; at 1/t its trend is 0.5
_SWINGING = 0.6  # of the oscillation, where the smallest stepsize goes up and down
_CYCLING = 0.7  # of the oscillation, where it does not
_STEADY = 0.8  # above it, a term is not falling
# Shares of the summed stepsize that the second half added.
_LITTLE_ADDED, _NOTHING_ADDED = 0.1, 0.01
_SUDDEN, _SUSTAINED = 1e3, 30  # growths of ‖g‖²
_NOISE = 2.5  # standard errors
_TURNOVER = 0.5
_GRADIENT, _STEPSIZE = "grad_norm_sq", "stepsize_min"


def judge(
    points: list[Terms],
    figures: dict[str, float],
    may_explode: bool,
    may_oscillate: bool,
) -> tuple[str, str]:
    """Return a run's status and its message.

    Args:
        points: The sums so far, in order.
        figures: Holds `steps`. The numbers that decide the status are added to it.
        may_explode: False if the loss is falling, so that larger gradients are no harm.
        may_oscillate: False if the stepsize can only fall, as AMSGrad's does.
    """
    if broken := next(filter(is_broken, points), None):
        return "diverged", f"The terms are NaN or infinite by update {broken['steps']}."
    run = Growth(points)
    if may_explode and len(points) > 1 and (growth := _explosion(run)):
        figures["gradient_growth"] = growth
        return "diverged", (
            f"The squared gradient has grown {growth:.3g}-fold, and is still growing."
        )
    if len(points) < MIN_POINTS or figures["steps"] < MIN_STEPS:
        return "too_early", (
            f"A verdict needs {MIN_STEPS} updates and {MIN_POINTS} logged points; "
            f"there are {figures['steps']} and {len(points)}."
        )

    earlier, later = run.spans(1 / 4, 1 / 2, 1)
    figures.update(_figures(run, earlier, later))
    if _is_at_rest(run, figures):
        return "converging", "The gradient has vanished, so the run is at rest."
    if _has_stalled(run, figures):
        return "stalled", (
            "The summed stepsize has all but stopped growing: the second half of the "
            f"run added {figures['late_stepsize_share']:.1%} of it, so the weights "
            "come to rest whether or not they have reached a minimum."
        )
    if may_oscillate and _oscillates(run, figures["oscillation_trend"]):
        return "oscillating", (
            "So far, the effective stepsize keeps going up and down: its oscillation "
            "grows as fast as its sum. That breaks a sufficient condition for "
            "convergence, but such a run may still train well."
        )
    keeps_pace = figures["energy_trend"] >= _KEEPS_PACE or _has_levelled(run)
    if keeps_pace and not _falls_steadily(run):
        return "needs_decay", (
            "So far, the step energy grows as fast as the summed stepsize, as it does "
            "at any steady rate until the gradients shrink."
        )
    if keeps_pace:
        return "converging", (
            "So far, the gradient is falling steadily, though so slowly that the step "
            "energy still keeps pace with the summed stepsize."
        )
    if figures["oscillation_trend"] >= _KEEPS_PACE:
        return "converging", (
            "So far, the step energy is falling behind the summed stepsize. The "
            "oscillation has not of late, but the stepsize shows no lasting swing."
        )
    return "converging", (
        "So far, the oscillation and the step energy are falling behind the summed "
        "stepsize, as Corollary 3.1 asks."
    )


def _explosion(run: Growth) -> float:
    """Return how much ‖g‖² has grown if it is exploding, else 0."""
    spans = run.spans(0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
    rates = [w.rate(_GRADIENT) for w in spans if w.total("steps")]
    if not rates[0] or rates[-1] <= rates[-2]:
        return 0.0
    growth = rates[-1] / rates[0]
    is_sudden = rates[-1] >= _SUDDEN * max(rates[:-2], default=_SUDDEN * rates[0])
    is_sustained = len(rates) == 5 and 4 * rates[1] <= 2 * rates[2] <= rates[3]
    return growth if is_sudden or (is_sustained and growth >= _SUSTAINED) else 0.0


def _gradient_change(run: Growth, earlier: Span, later: Span) -> tuple[float, bool]:
    """Return the factor by which ‖g‖² changed, and whether noise can explain it."""
    change = ratio(later.rate(_GRADIENT), earlier.rate(_GRADIENT))
    noise = run.noise(_GRADIENT, earlier, later)
    return change, change > 0 and abs(math.log(change)) < min(_NOISE * noise, 1)


def _change(key: str, earlier: Span, later: Span) -> float:
    """Return the factor by which a term, over the stepsize, changed between spans."""
    return ratio(later.against_stepsize(key), earlier.against_stepsize(key))


def _trend(run: Growth, key: str, earlier: Span, later: Span) -> float:
    """Return the trend of a term against the stepsize, less the gradient's noise."""
    change = _change(key, earlier, later)
    gradient_change, is_noise = _gradient_change(run, earlier, later)
    return per_doubling(
        change / gradient_change if is_noise else change, earlier, later
    )


def _figures(run: Growth, earlier: Span, later: Span) -> dict[str, float]:
    """Return the trends and ratios of the run's second half, for `Status.figures`."""
    return {
        "oscillation_trend": _trend(run, "oscillation_weighted", earlier, later),
        "energy_trend": _trend(run, "step_energy", earlier, later),
        "stepsize_trend": _rate_trend(_STEPSIZE, earlier, later),
        "gradient_trend": _rate_trend(_GRADIENT, earlier, later),
        "late_oscillation_ratio": later.against_stepsize("oscillation_weighted"),
        "late_energy_ratio": later.against_stepsize("step_energy"),
        "late_stepsize_share": ratio(later.total(_STEPSIZE), later.end[_STEPSIZE]),
        "late_turnover": later.turnover,
    }


def _rate_trend(key: str, earlier: Span, later: Span) -> float:
    """Return the factor by which a term per update changes as the run doubles."""
    return per_doubling(ratio(later.rate(key), earlier.rate(key)), earlier, later)


def _is_at_rest(run: Growth, figures: dict[str, float]) -> bool:
    """Whether the gradient and the steps have vanished, down to rounding."""
    (first,), (last,) = run.spans(0, 1 / 8), run.spans(3 / 4, 1)
    # Beside a spike that has frozen the stepsize, any later gradient looks small.
    is_frozen = (
        figures["late_stepsize_share"] < _NOTHING_ADDED
        and figures["stepsize_trend"] > 0.6
    )
    share = 0 if is_frozen else _NEGLIGIBLE
    return all(
        last.rate(key) <= share * (first.end[key] or last.end[key])
        for key in (_GRADIENT, "step_energy")
    )


def _has_stalled(run: Growth, figures: dict[str, float]) -> bool:
    """Whether the stepsize has fallen so far, or so fast, that its sum is finite."""
    share = figures["late_stepsize_share"]
    is_summable = _rate_trend(_STEPSIZE, *run.spans(1 / 2, 3 / 4, 1)) < _SUMMABLE
    has_collapsed = share < _NOTHING_ADDED and figures["gradient_trend"] > _STEADY
    return (is_summable and share < _LITTLE_ADDED) or has_collapsed


def _oscillates(run: Growth, trend: float) -> bool:
    """Whether the stepsize keeps going up and down. `trend` is the oscillation's."""
    # In both quarters, since one drop of the learning rate is no oscillation.
    if any(w.turnover < _TURNOVER for w in run.spans(1 / 2, 3 / 4, 1)):
        return False
    if run.goes_up_and_down(_STEPSIZE):
        return trend >= _SWINGING
    # A few large gradients can lift the weighted term of a stepsize that only falls,
    # but the plain one then telescopes. In a true cycle it keeps pace throughout.
    spans = [w for w in run.spans(1 / 8, 1 / 4, 1 / 2, 1) if w.total("steps")]
    return trend >= _CYCLING and all(
        per_doubling(_change("oscillation", *pair), *pair) >= _STEADY
        for pair in itertools.pairwise(spans)
    )


def _falls_steadily(run: Growth) -> bool:
    """Whether the gradient's fall goes on, unlike the fading approach to a floor."""
    first, second, third = run.spans(1 / 4, 1 / 2, 3 / 4, 1)
    change, is_noise = _gradient_change(run, second, third)
    before = _rate_trend(_GRADIENT, first, second)
    now = per_doubling(change, second, third)
    # Rounding the rate to float32 makes an exact cycle creep, but more slowly.
    return not is_noise and before < 0.999 and now < before**0.7


def _has_levelled(run: Growth) -> bool:
    """Whether a fall of the step energy has ended within the second half."""
    first, second, third = run.spans(1 / 4, 1 / 2, 3 / 4, 1)
    before = _rate_trend(_GRADIENT, first, second)
    now = _rate_trend(_GRADIENT, second, third)
    # The two quarters are half a doubling apart, which doubles the noise.
    margin = math.exp(min(2 * 3 * run.noise(_GRADIENT, second, third), 50))
    return now > before * margin and _trend(run, "step_energy", second, third) >= 0.9
