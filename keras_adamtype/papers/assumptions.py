"""Fits Faw et al.'s four constants to a probe's measurements, and advises on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# To tell a line's slope from its intercept takes this many measurements, and this ratio
# of the largest gradient norm to the smallest.
MIN_POINTS = 5
MIN_SPAN = 3.0


@dataclass(frozen=True)
class Measurement:
    """What `AssumptionProbe` measures at one point of a run.

    Attributes:
        step: The optimizer's count of updates.
        grad_norm: ‖∇F‖ on the probe set.
        smoothness: ‖∇F(w + d) − ∇F(w)‖/‖d‖ on the probe set.
        variance: E‖g − ∇F‖² for a batch of `batch_size`.
        signal: `grad_norm`², less the bias that comes from the probe set's own noise.
    """

    step: int
    grad_norm: float
    smoothness: float
    variance: float
    signal: float
    batch_size: int


@dataclass(frozen=True)
class Estimate:
    """smoothness ≈ L0 + L1·‖∇F‖ and variance ≈ σ0² + σ1²·‖∇F‖², along one run.

    These are lines through the middle of the measurements, not global bounds.

    Attributes:
        smoothness_error: The median relative error of the smoothness' line.
        variance_error: The median relative error of the variance's line.
        points: The number of measurements.
        span: The largest gradient norm over the smallest.
        batch_size: The batch size that σ0 and σ1 are for.
        reliable: Whether `points` and `span` suffice to tell slope from intercept.
    """

    L0: float
    L1: float
    sigma0: float
    sigma1: float
    smoothness_error: float
    variance_error: float
    points: int
    span: float
    batch_size: int

    @property
    def reliable(self) -> bool:
        return self.points >= MIN_POINTS and self.span >= MIN_SPAN

    @property
    def max_learning_rate(self) -> float:
        """The theorem's scale for AdaGrad-Norm's η, up to a constant."""
        return 1 / (self.L1 * (1 + self.sigma1**2)) if self.L1 else math.inf

    @property
    def min_batch_size(self) -> int:
        """The smallest batch with σ1 < 1, as the variance falls with 1/size."""
        return math.floor(self.batch_size * self.sigma1**2) + 1

    @property
    def message(self) -> str:
        """The four constants and how well they fit, in words."""
        return (
            f"L0 ≈ {self.L0:.3g} and L1 ≈ {self.L1:.3g}, with a typical miss of "
            f"{self.smoothness_error:.0%}; σ0 ≈ {self.sigma0:.3g} and σ1 ≈ "
            f"{self.sigma1:.3g} at batch size {self.batch_size}, with a typical miss "
            f"of {self.variance_error:.0%}. These are estimates along this run, not "
            "bounds."
        )

    @property
    def advice(self) -> str:
        """The learning rate and batch size that follow, or why none can be given."""
        if self.points < MIN_POINTS:
            return (
                f"Too few points to tell the constants apart: {self.points} of the "
                f"{MIN_POINTS} needed. Train for longer, or lower `update_freq`."
            )
        if not self.reliable:
            return (
                "The gradient norms span too little to tell the constants apart: a "
                f"factor of {self.span:.2g}, where {MIN_SPAN:g} is needed. Probe from "
                "the start of training, or for longer."
            )
        rate_advice = (
            "For AdaGradNorm, keep the learning rate below about 1/(L1·(1 + σ1²)) = "
            f"{self.max_learning_rate:.3g}."
            if self.L1
            else "The smoothness does not grow with the gradient, so the theorem sets "
            "no limit on AdaGradNorm's learning rate."
        )
        if self.sigma1 < 1:
            return f"{rate_advice} As σ1 < 1, this batch size is large enough."
        return (
            f"{rate_advice} As σ1 ≥ 1, clipped and normalized SGD can fail; a batch "
            f"size of {self.min_batch_size} brings σ1 under 1."
        )

    def __str__(self) -> str:
        return f"{self.message}\n{self.advice}"


def estimate(measurements: Sequence[Measurement]) -> Estimate | None:
    """Return the constants for the latest batch size, or None without measurements."""
    if not measurements:
        return None
    batch_size = measurements[-1].batch_size
    norm = np.array([m.grad_norm for m in measurements])
    smoothness = np.array([m.smoothness for m in measurements])
    signal = np.array([m.signal for m in measurements])
    # A variance falls with 1/size, so those of other batch sizes can be converted.
    variance = np.array([m.variance * m.batch_size / batch_size for m in measurements])
    l0, l1, smoothness_error = _fit_line(norm, smoothness)
    sigma0_sq, sigma1_sq, variance_error = _fit_line(signal, variance)
    span = float(norm.max() / max(norm.min(), 1e-30))
    return Estimate(
        L0=l0,
        L1=l1,
        sigma0=math.sqrt(sigma0_sq),
        sigma1=math.sqrt(sigma1_sq),
        smoothness_error=smoothness_error,
        variance_error=variance_error,
        points=len(norm),
        span=span,
        batch_size=batch_size,
    )


def _fit_line(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """Fit y ≈ a + b·x with a, b ≥ 0. Return a, b and the median relative error.

    The values span decades and their noise grows with them, so this minimizes relative
    error (the gamma deviance). For a given ratio of a to b, the best scale has a closed
    form, so only that ratio is searched for.
    """
    x, y = x[y > 0], y[y > 0]
    if not y.size:
        return 0.0, 0.0, 0.0
    candidates = _candidate_lines(x)
    predictions = candidates[:, :1] + candidates[:, 1:] * x
    scales = np.mean(y / predictions, 1)
    best = np.argmin(np.log(scales) + np.mean(np.log(predictions), 1))
    a, b = scales[best] * candidates[best]
    return float(a), float(b), float(np.median(np.abs(y / (a + b * x) - 1)))


def _candidate_lines(x: np.ndarray) -> np.ndarray:
    """Return the rows (a, b), up to scale, among which `_fit_line` chooses."""
    candidates = [[1.0, 0.0]]
    # A line through the origin would predict 0 at x = 0, an infinite relative error.
    if x.all():
        candidates.append([0.0, 1.0])
    if x.any():
        ratios = np.geomspace(x[x > 0].min() / 100, x.max() * 100, 1000)
        candidates += [[ratio, 1.0] for ratio in ratios]
    return np.array(candidates)
