"""`diagnose`: which of Corollary 3.1's conditions a run breaks, and what to change.

`docs/diagnosis.md` gives the reasons for the thresholds.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from keras_adamtype.diagnosis.finding import Finding
from keras_adamtype.diagnosis.growth import Run, Window, per_doubling, ratio
from keras_adamtype.diagnosis.past import LEAST_PATIENCE
from keras_adamtype.records.terms import KEYS, Terms

MIN_STEPS = 50
MIN_POINTS = 4
# Squares of float32 numbers this far below their early size are rounding.
_NEGLIGIBLE = 1e-10
_GRADIENT, _STEPSIZE = "grad_norm_sq", "stepsize_min"

_ADVICE = {
    "diverged": "Lower the learning rate or set `global_clipnorm`, and check the "
    "data and the loss for NaN. AdaGradNorm bounds every step by its learning rate.",
    "too_early": "Train for longer, or lower `update_freq`.",
    "stalled": "Decay the learning rate more slowly (`sqrt_decay=True` is slow "
    "enough), unless the run is meant to end here. If a gradient spike shrank the "
    "stepsize, set `global_clipnorm`.",
    "oscillating": "If the loss has stopped improving, use AMSGrad or a larger "
    "`beta_2`. In place of normalized or clipped SGD, use AdaGradNorm.",
    "needs_decay": "If the loss has stopped improving, set `sqrt_decay=True` or "
    "lower the learning rate.",
    "converging": "Nothing needs to change.",
}
_NOTES = {
    "diverged": "none, as the gradients have grown manyfold.",
    "too_early": "too few points to say.",
    "stalled": "none, as the stepsize has died away. Fine, if the run ends here.",
    "oscillating": "none, as the stepsize goes up and down. Many good runs have none.",
    "needs_decay": "none at a constant rate. Many good runs have none.",
    "converging": "its conditions hold.",
    "not_applicable": "the theory does not cover this optimizer.",
}
# The first that applies is given.
STATUSES = tuple(_ADVICE)


@dataclass(frozen=True)
class Diagnosis:
    """What is wrong with a run, and whether its convergence is guaranteed.

    Attributes:
        findings: The problems, a cause before its effects. Empty if there are none.
        examined: The number of updates searched for findings. Only a monitor does so.
        status: Which of Chen et al.'s conditions the run breaks: `diverged`,
            `too_early`, `stalled`, `oscillating`, `needs_decay` or `converging`. It is
            `not_applicable` for an optimizer without a known effective stepsize.
        message: The status, in plain words.
        advice: What would restore the guarantee.
        figures: The numbers behind it. Each `…_trend` is a factor per doubling of
            the run's length: 1 means that a term keeps pace with the stepsize.
        layers: The variables most responsible, each with its share. Only a monitor
            knows them.
        guard: The updates that the guard has `skipped`, `clipped` and `floored`.
    """

    status: str
    message: str
    advice: str
    figures: dict[str, float]
    layers: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    examined: int = 0
    guard: dict[str, int] = field(default_factory=dict)

    @property
    def layers_heading(self) -> str:
        return "Most step energy" if self.status == "converging" else "Most responsible"

    @property
    def summary(self) -> str:
        count = len(self.findings)
        problems = (
            f"{count} problem{'s' * (count > 1)}" if count else "No problem found"
        )
        text = f"{problems} in {self.examined:,} update{'s' * (self.examined != 1)}."
        if not count and self.examined < LEAST_PATIENCE:
            text += " That is too few to judge progress."
        done = ", ".join(f"{what} {n:,}" for what, n in self.guard.items() if n)
        return f"{text} The guard {done}." if done else text

    @property
    def note(self) -> str:
        """The status in one line, as a remark on the guarantee."""
        return f"Convergence guarantee ({self.status}): {_NOTES[self.status]}"

    def __str__(self) -> str:
        if self.findings:
            return "\n".join([self.summary, *map(str, self.findings)])
        if self.examined:
            return f"{self.summary}\n{self.note}"
        lines = [f"{self.status}: {self.message}", self.advice]
        if self.layers:
            shares = (f"{name} ({share:.0%})" for name, share in self.layers.items())
            lines.append(f"{self.layers_heading}: {', '.join(shares)}.")
        return "\n".join(lines)


def diagnose(history: Iterable[Terms]) -> Diagnosis:
    """Say what the growth of the sums means.

    Args:
        history: The results of `optimizer.terms()`, in order. Twenty or more, spread
            over the run, let noise be told from a trend.
    """
    points = _checked(history)
    figures: dict[str, float] = {"steps": points[-1]["steps"] if points else 0}
    status, message = _judge(points, figures)
    return Diagnosis(status, message, _ADVICE[status], figures)


def not_applicable() -> Diagnosis:
    message = "This optimizer has no effective stepsize that the theory could judge."
    return Diagnosis("not_applicable", message, "Go by the findings.", {})


def _checked(history: Iterable[Terms]) -> list[Terms]:
    points: list[Terms] = []
    for position, terms in enumerate(history):
        if not hasattr(terms, "keys") or not set(KEYS) <= terms.keys():
            raise ValueError(
                "`history` must be a list of the dicts that `optimizer.terms()` "
                f"returns, with the keys {KEYS}. Received at {position}: {terms!r}"
            )
        before = points[-1]["steps"] if points else 0
        if terms["steps"] < before:
            raise ValueError(
                "`history` must be of one run, in order. Received at "
                f"{position}: steps={terms['steps']} after steps={before}"
            )
        if terms["steps"] > before:
            sums = {key: float(terms[key]) for key in KEYS}
            points.append({**sums, "steps": int(terms["steps"])})
    return points


def _judge(points: list[Terms], figures: dict[str, float]) -> tuple[str, str]:
    """Return the status and its message, and add to `figures` what decided it."""
    if broken := next(filter(_is_broken, points), None):
        return "diverged", f"The terms are NaN or infinite by update {broken['steps']}."
    run = Run(points)
    if len(points) > 1 and (growth := _explosion(run)):
        figures["gradient_growth"] = growth
        return "diverged", (
            f"The squared gradient has grown {growth:.3g}-fold, and is still growing."
        )
    if len(points) < MIN_POINTS or figures["steps"] < MIN_STEPS:
        return "too_early", (
            f"A verdict needs {MIN_STEPS} updates and {MIN_POINTS} logged points; "
            f"there are {figures['steps']} and {len(points)}."
        )

    earlier, later = run.windows(1 / 4, 1 / 2, 1)
    figures.update(_figures(run, earlier, later))
    if _is_at_rest(run, figures):
        return "converging", "The gradient has vanished: the run is at a minimum."
    if _has_stalled(run, figures):
        return "stalled", (
            "The summed stepsize has all but stopped growing: the second half of the "
            f"run added {figures['late_stepsize_share']:.1%} of it, so the weights "
            "come to rest whether or not they have reached a minimum."
        )
    if _oscillates(run, figures["oscillation_trend"]):
        return "oscillating", (
            "The effective stepsize keeps going up and down: its oscillation grows as "
            "fast as its sum, so convergence is not guaranteed. The condition is only "
            "sufficient, and such a run may still train well."
        )
    keeps_pace = figures["energy_trend"] >= 0.85 or _has_levelled(run)
    if keeps_pace and not _falls_steadily(run):
        return "needs_decay", (
            "The step energy grows as fast as the summed stepsize: the run is at a "
            "noise floor or in a cycle, and at this rate is unlikely to get closer."
        )
    if keeps_pace:
        return "converging", (
            "The gradient is falling steadily, though so slowly that the step energy "
            "still keeps pace with the summed stepsize."
        )
    if figures["oscillation_trend"] >= 0.85:
        return "converging", (
            "The step energy is falling behind the summed stepsize. The oscillation "
            "has not of late, but the stepsize shows no lasting swing up and down."
        )
    return "converging", (
        "The oscillation and the step energy are falling behind the summed stepsize, "
        "as Corollary 3.1 asks."
    )


def _is_broken(terms: Terms) -> bool:
    # With a tiny ε, (α/ε)² alone overflows in a healthy run.
    may_overflow = ("oscillation_sq", "oscillation_l2")
    return any(
        math.isnan(x) or (math.isinf(x) and key not in may_overflow)
        for key, x in terms.items()
    )


def _explosion(run: Run) -> float:
    """Return how much ‖g‖² has grown if it is exploding, else 0."""
    windows = run.windows(0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
    rates = [w.rate(_GRADIENT) for w in windows if w.total("steps")]
    if not rates[0] or rates[-1] <= rates[-2]:
        return 0.0
    growth = rates[-1] / rates[0]
    is_sudden = rates[-1] >= 1e3 * max(rates[:-2], default=1e3 * rates[0])
    is_sustained = len(rates) == 5 and 4 * rates[1] <= 2 * rates[2] <= rates[3]
    return growth if is_sudden or (is_sustained and growth >= 30) else 0.0


def _gradient_change(run: Run, earlier: Window, later: Window) -> tuple[float, bool]:
    """Return the factor by which ‖g‖² changed, and whether noise can explain it."""
    change = ratio(later.rate(_GRADIENT), earlier.rate(_GRADIENT))
    noise = run.noise(_GRADIENT, earlier, later)
    return change, change > 0 and abs(math.log(change)) < min(2.5 * noise, 1)


def _change(key: str, earlier: Window, later: Window) -> float:
    return ratio(later.against_stepsize(key), earlier.against_stepsize(key))


def _trend(run: Run, key: str, earlier: Window, later: Window) -> float:
    """Return the trend of a term against the stepsize, less the gradient's noise."""
    change = _change(key, earlier, later)
    gradient_change, is_noise = _gradient_change(run, earlier, later)
    return per_doubling(
        change / gradient_change if is_noise else change, earlier, later
    )


def _figures(run: Run, earlier: Window, later: Window) -> dict[str, float]:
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


def _rate_trend(key: str, earlier: Window, later: Window) -> float:
    return per_doubling(ratio(later.rate(key), earlier.rate(key)), earlier, later)


def _is_at_rest(run: Run, figures: dict[str, float]) -> bool:
    (first,), (last,) = run.windows(0, 1 / 8), run.windows(3 / 4, 1)
    # Beside a spike that has frozen the stepsize, any later gradient looks small.
    is_frozen = (
        figures["late_stepsize_share"] < 0.01 and figures["stepsize_trend"] > 0.6
    )
    share = 0 if is_frozen else _NEGLIGIBLE
    return all(
        last.rate(key) <= share * (first.end[key] or last.end[key])
        for key in (_GRADIENT, "step_energy")
    )


def _has_stalled(run: Run, figures: dict[str, float]) -> bool:
    share = figures["late_stepsize_share"]
    # At 1/t the trend is 0.5, and the sum still grows without end.
    is_summable = _rate_trend(_STEPSIZE, *run.windows(1 / 2, 3 / 4, 1)) < 0.47
    has_collapsed = share < 0.01 and figures["gradient_trend"] > 0.8
    return (is_summable and share < 0.1) or has_collapsed


def _oscillates(run: Run, trend: float) -> bool:
    # In both quarters, since one drop of the learning rate is no oscillation.
    if any(w.turnover < 0.5 for w in run.windows(1 / 2, 3 / 4, 1)):
        return False
    if run.goes_up_and_down(_STEPSIZE):
        return trend >= 0.6
    # A few large gradients can lift the weighted term of a stepsize that only falls,
    # but the plain one then telescopes. In a true cycle it keeps pace throughout.
    windows = [w for w in run.windows(1 / 8, 1 / 4, 1 / 2, 1) if w.total("steps")]
    return trend >= 0.7 and all(
        per_doubling(_change("oscillation", *pair), *pair) >= 0.8
        for pair in itertools.pairwise(windows)
    )


def _falls_steadily(run: Run) -> bool:
    """Tell slow progress, which goes on, from the approach to a floor, which fades."""
    first, second, third = run.windows(1 / 4, 1 / 2, 3 / 4, 1)
    change, is_noise = _gradient_change(run, second, third)
    before = _rate_trend(_GRADIENT, first, second)
    now = per_doubling(change, second, third)
    # Rounding the rate to float32 makes an exact cycle creep, but more slowly.
    return not is_noise and before < 0.999 and now < before**0.7


def _has_levelled(run: Run) -> bool:
    """Whether a fall of the step energy has ended within the second half."""
    first, second, third = run.windows(1 / 4, 1 / 2, 3 / 4, 1)
    before = _rate_trend(_GRADIENT, first, second)
    now = _rate_trend(_GRADIENT, second, third)
    # The two quarters are half a doubling apart, which doubles the noise.
    margin = math.exp(min(2 * 3 * run.noise(_GRADIENT, second, third), 50))
    return now > before * margin and _trend(run, "step_energy", second, third) >= 0.9
