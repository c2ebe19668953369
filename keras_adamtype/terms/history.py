"""A run's sums over time: how fast they grow, and in which layers."""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_adamtype.records.point import KEYS, Terms
from keras_adamtype.records.updates import Thinned


class History:
    """A run's sums at the points that were charted, thinned as the run grows."""

    def __init__(self) -> None:
        self._totals = Thinned[Terms](1.02)
        self._layers = Thinned[dict[str, Terms]](1.3)

    @property
    def points(self) -> list[Terms]:
        return list(self._totals.items.values())

    def add(self, terms: Terms, layers: dict[str, Terms] | None = None) -> None:
        self._totals.add(terms["steps"], terms)
        if layers is not None:
            self._layers.add(terms["steps"], layers)

    def copy(self) -> "History":
        other = History()
        other._totals, other._layers = copy.copy(self._totals), copy.copy(self._layers)
        return other

    def late_sums(self, key: str) -> dict[str, float]:
        """Return what each variable added to a sum in about the second half."""
        if not self._layers.items:
            return {}
        *earlier, last = self._layers.items
        middle = min([0, *earlier], key=lambda step: abs(step - last / 2))
        before = self._layers.items.get(middle, {})
        return {
            name: terms[key] - before.get(name, {key: 0})[key]
            for name, terms in self._layers.items[last].items()
        }


@dataclass(frozen=True)
class Span:
    """The updates between two points of a history."""

    start: Terms
    end: Terms

    def total(self, key: str) -> float:
        """Return what the span has added to a sum."""
        # Rounding can make a tiny increment of a large sum negative.
        return max(self.end[key] - self.start[key], 0.0)

    def rate(self, key: str) -> float:
        """Return a term's mean per update."""
        return ratio(self.total(key), self.total("steps"))

    def against_stepsize(self, key: str) -> float:
        """Return the span's sum of a term, over its sum of the smallest stepsize."""
        return ratio(self.total(key), self.total("stepsize_min"))

    @property
    def middle(self) -> float:
        """The centre on a logarithmic scale, where powers of t are straight."""
        return math.sqrt(
            (self.start["steps"] or self.end["steps"] / 4) * self.end["steps"]
        )

    @property
    def turnover(self) -> float:
        """The sum of e's relative changes, where the gradients are.

        A stepsize that falls like 1/√t has 0.35 over any doubling of t, and rounding
        adds about 1e-7 an update. One that goes up and down has ever more.
        """
        scale = math.sqrt(self.total("step_energy")) * math.sqrt(
            self.total("grad_norm_sq")
        )
        return self.total("steps") * ratio(self.total("oscillation_weighted"), scale)


class Growth:
    """A history of sums, addressed by fractions of its length."""

    def __init__(self, points: Sequence[Terms]) -> None:
        self._points = [dict.fromkeys(KEYS, 0.0), *points]
        self._steps = np.array([point["steps"] for point in self._points])

    def _nearest(self, fraction: float) -> int:
        """Return the index of the point that is nearest to this fraction of the run."""
        return int(np.abs(self._steps - fraction * self._steps[-1]).argmin())

    def spans(self, *fractions: float) -> list[Span]:
        """Return the spans between `fractions`, none empty if there are points."""
        edges = [self._nearest(fraction) for fraction in fractions]
        for k in reversed(range(len(edges) - 1)):
            edges[k] = max(0, min(edges[k], edges[k + 1] - 1))
        return self._between(edges)

    def _between(self, edges: Sequence[int]) -> list[Span]:
        """Return the spans between the points with these indices."""
        return [
            Span(self._points[a], self._points[b]) for a, b in itertools.pairwise(edges)
        ]

    def _rates(self, key: str, first: float) -> np.ndarray:
        """Return `key`'s rate in up to 24 pieces of the run, from a fraction on."""
        edges = sorted({self._nearest(x) for x in np.linspace(first, 1, 25)})
        return np.array([piece.rate(key) for piece in self._between(edges)])

    def goes_up_and_down(self, key: str) -> bool:
        """Whether `key`'s rate often moves each way, by more than rounding."""
        rates = self._rates(key, 1 / 4)
        rises = np.mean(rates[1:] > rates[:-1] * 1.0001)
        falls = np.mean(rates[1:] < rates[:-1] * 0.9999)
        # Among a few points, rises alone may be all that shows.
        return bool(rises >= 0.2 and (falls >= 0.2 or len(rates) < 8))

    def noise(self, key: str, earlier: Span, later: Span) -> float:
        """Return the standard error of the log of `key`'s change between spans."""
        start, end = earlier.start["steps"], self._steps[-1]
        rates = self._rates(key, start / end)
        if len(rates) < 3:
            return 0.0
        # Second differences leave out any smooth trend.
        variance = np.mean(np.diff(np.log(rates.clip(1e-300)), 2) ** 2) / 6
        length = (end - start) / len(rates)
        shares = length / earlier.total("steps") + length / later.total("steps")
        return math.sqrt(variance * shares)


def ratio(numerator: float, denominator: float) -> float:
    """Divide, with 0/0 = 0."""
    if denominator:
        return numerator / denominator
    return math.inf if numerator else 0.0


def per_doubling(change: float, earlier: Span, later: Span) -> float:
    """Return a factor between two spans as the factor for each doubling of t."""
    return float(min(change, 1e30) ** (1 / math.log2(later.middle / earlier.middle)))
