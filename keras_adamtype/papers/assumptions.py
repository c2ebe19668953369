"""Fits Faw et al.'s four constants to a probe's measurements, and advises on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MIN_POINTS = 5
MIN_SPAN = 3.0


@dataclass(frozen=True)
class Measurement:
    """What the probe finds at one point of a run.

    Attributes:
        grad_norm: ‖∇F‖ on the probe set.
        smoothness: ‖∇F(w + d) − ∇F(w)‖/‖d‖ on the probe set.
        variance: E‖g − ∇F‖² for a batch of `batch_size`.
        signal: `grad_norm`², less what it owes to the probe set being a sample.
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
        smoothness_error: The median relative miss of the first line.
        variance_error: The same for the second.
        span: The largest gradient norm over the smallest.
        reliable: Whether points and `span` suffice to tell slope from intercept.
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
        return (
            f"L0 ≈ {self.L0:.3g} and L1 ≈ {self.L1:.3g}, with a typical miss of "
            f"{self.smoothness_error:.0%}; σ0 ≈ {self.sigma0:.3g} and σ1 ≈ "
            f"{self.sigma1:.3g} at batch size {self.batch_size}, with a typical miss "
            f"of {self.variance_error:.0%}. These are estimates along this run, not "
            "bounds."
        )

    @property
    def advice(self) -> str:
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
        rate = (
            "For AdaGradNorm, keep the learning rate below about 1/(L1·(1 + σ1²)) = "
            f"{self.max_learning_rate:.3g}."
            if self.L1
            else "The smoothness does not grow with the gradient, so the theorem sets "
            "no limit on AdaGradNorm's learning rate."
        )
        if self.sigma1 < 1:
            return f"{rate} As σ1 < 1, this batch size is large enough."
        return (
            f"{rate} As σ1 ≥ 1, clipped and normalized SGD can fail; a batch size of "
            f"{self.min_batch_size} brings σ1 under 1."
        )

    def __str__(self) -> str:
        return f"{self.message}\n{self.advice}"


def estimate(measurements: Sequence[Measurement]) -> Estimate | None:
    """Return the constants for the latest batch size, or None without measurements."""
    if not measurements:
        return None
    batch_size = measurements[-1].batch_size
    norm, smoothness, signal, variance = np.array(
        [
            (
                m.grad_norm,
                m.smoothness,
                m.signal,
                m.variance * m.batch_size / batch_size,
            )
            for m in measurements
        ]
    ).T
    l0, l1, smoothness_error = _fit_line(norm, smoothness)
    floor, slope, variance_error = _fit_line(signal, variance)
    span = float(norm.max() / max(norm.min(), 1e-30))
    return Estimate(
        L0=l0,
        L1=l1,
        sigma0=math.sqrt(floor),
        sigma1=math.sqrt(slope),
        smoothness_error=smoothness_error,
        variance_error=variance_error,
        points=len(norm),
        span=span,
        batch_size=batch_size,
    )


def _fit_line(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """Return a, b ≥ 0 with y ≈ a + b·x, and the median relative miss.

    The values span decades and their noise grows with them, so this minimizes
    relative error (the gamma deviance), over the x at which a and b·x are equal.
    """
    x, y = x[y > 0], y[y > 0]
    if not x.any():
        x = np.zeros_like(y)
        shapes = np.array([[1.0, 0.0]])
    else:
        knees = np.geomspace(x[x > 0].min() / 100, x.max() * 100, 1000)
        ends = [[1.0, 0.0], *([[0.0, 1.0]] if x.all() else [])]
        shapes = np.array([*ends, *([knee, 1.0] for knee in knees)])
    if not y.size:
        return 0.0, 0.0, 0.0
    lines = shapes[:, :1] + shapes[:, 1:] * x
    scales = np.mean(y / lines, 1)
    best = np.argmin(np.log(scales) + np.mean(np.log(lines), 1))
    a, b = scales[best] * shapes[best]
    return float(a), float(b), float(np.median(np.abs(y / (a + b * x) - 1)))
