"""Measures how much of the loss is noise from the stepsize.

A run at a steady rate jitters around the path that it would follow without noise, and
the loss pays for that. Once the jitter has settled, the fluctuation-dissipation
relation (Yaida, 2018) gives the price for Algorithm 1, with no Hessian:

    N = ¼ · (1 + β1)/(1 − β1) · Σ_j e_j·m_j²

With momentum that is a function of the optimizer's state, which is read now and then.
Without, m is the gradient, and each update adds its Σ e·g² to the trace.
"""

import copy
import dataclasses
from dataclasses import dataclass

import numpy as np

from keras_adamtype.records.updates import LONG_WINDOW, SHORT_WINDOW, Updates

# Earlier momentum holds the steep first descent, which is no noise.
_FIRST_READING = 100
# The state is read every `SHORT_WINDOW` updates until here, and less often later.
_LONG_RUN = 2000
# The mean is over the last fifth of the run, within these counts of readings.
_FEWEST_READINGS, _MOST_READINGS = 8, 32
# A rate that has risen by this factor among the readings has left them unsettled.
_RISING_RATE = 1.25


@dataclass(frozen=True)
class _Reading:
    """Each variable's N at one update, or its mean over a few."""

    step: int
    noise: np.ndarray
    rate: float = np.nan  # the learning rate, once the trace has told it
    weight: float = 1.0  # less for a mean over under `SHORT_WINDOW` updates


@dataclass(frozen=True)
class _Clipping:
    """Sums over a few updates, for each variable, of its norms around clipping."""

    step: int
    raw_by_clipped: np.ndarray
    clipped_sq: np.ndarray


class NoiseMeter:
    """Keeps the latest readings of each variable's noise, and averages them."""

    def __init__(self) -> None:
        self._readings: list[_Reading] = []
        self._clipping: list[_Clipping] = []
        self._has_gradient = np.ones(1, bool)

    def interval(self, step: int) -> int:
        """Return the updates between two readings of the optimizer's state."""
        is_long = step >= _LONG_RUN and len(self._readings) == _MOST_READINGS
        return LONG_WINDOW if is_long else SHORT_WINDOW

    def wants_a_reading(self, step: int) -> bool:
        return step >= _FIRST_READING

    def add_state(self, step: int, sums: np.ndarray, beta_1: float) -> None:
        """Add a reading of each variable's Σ e·m², as it is after update `step`."""
        self._add(_Reading(step, (1 + beta_1) / (1 - beta_1) / 4 * sums))

    def add_updates(self, updates: Updates) -> None:
        """Take the rates, the clipping and any Σ e·g² from the trace."""
        self._has_gradient = (updates.gradient != -1).any(0)
        self._readings = [self._with_rate(x, updates) for x in self._readings]
        for rows in updates.slices(SHORT_WINDOW):
            step = updates.start + rows.stop
            if updates.noise is not None and step > _FIRST_READING - SHORT_WINDOW:
                noise = updates.noise[rows].mean(0, dtype="float64") / 4
                weight = (rows.stop - rows.start) / SHORT_WINDOW
                self._add(_Reading(step, noise, updates.rate[rows].mean(), weight))
            if updates.raw_gradient is not None:
                clipped = np.maximum(updates.gradient[rows], 0, dtype="float64")
                products = updates.raw_gradient[rows] * clipped
                self._clipping.append(
                    _Clipping(step, products.sum(0), (clipped**2).sum(0))
                )
        oldest = self._readings[0].step if self._readings else updates.end
        self._clipping = [x for x in self._clipping if x.step >= oldest]

    def _with_rate(self, reading: _Reading, updates: Updates) -> _Reading:
        if not (np.isnan(reading.rate) and updates.start < reading.step <= updates.end):
            return reading
        rate = float(updates.rate[reading.step - updates.start - 1])
        return dataclasses.replace(reading, rate=rate)

    def _add(self, reading: _Reading) -> None:
        self._readings.append(reading)
        while sum(each.weight for each in self._readings[1:]) >= _MOST_READINGS:
            del self._readings[0]

    @np.errstate(all="ignore")
    def noise(self, step: int, rate: float) -> np.ndarray | None:
        """Return each variable's N at this learning rate, or None if it is not known.

        Args:
            step: The count of updates now.
            rate: The learning rate now. Readings at other rates are scaled to it.
        """
        readings = self._latest(step)
        if not readings:
            return None
        rates = np.array([each.rate for each in readings])
        if not rate <= _RISING_RATE * rates.min():
            return None
        # Settled noise is proportional to the rate.
        shares = np.divide(rate, rates, out=np.zeros_like(rates), where=rates > 0)
        scaled = shares[:, None] * np.array([each.noise for each in readings])
        noise = np.average(scaled, 0, [each.weight for each in readings])
        # The momentum of a variable that no longer gets gradients is left over.
        noise = np.where(self._has_gradient, noise, 0)
        noise = noise / self.clipping_factors(readings[0].step)
        return noise if np.isfinite(noise).all() else None

    def _latest(self, step: int) -> list[_Reading]:
        """Return the readings to average, oldest first, or none if they are too few."""
        chosen: list[_Reading] = []
        total = 0.0
        for reading in reversed(self._readings):
            is_enough = total > _FEWEST_READINGS - 1e-6
            if is_enough and reading.step < 0.8 * step:
                break
            if reading.step >= step / 3 and not np.isnan(reading.rate):
                chosen.insert(0, reading)
                total += reading.weight
        return chosen if total > _FEWEST_READINGS - 1e-6 else []

    def clipping_factors(self, since: int = 0) -> np.ndarray:
        """Return the factor by which clipping has scaled each variable's gradient.

        Clipping by a factor c acts as a stepsize of c·e on the gradient g/c, and so the
        noise is 1/c times what the clipped gradients suggest.
        """
        recent = [each for each in self._clipping if each.step >= since]
        if not recent:
            return np.ones(1)
        clipped = np.sum([each.clipped_sq for each in recent], 0)
        raw = np.sum([each.raw_by_clipped for each in recent], 0)
        return np.asarray(
            np.divide(clipped, raw, out=np.ones_like(raw), where=raw != 0)
        )

    def copy(self) -> "NoiseMeter":
        other = copy.copy(self)
        other._readings, other._clipping = [*self._readings], [*self._clipping]
        return other
