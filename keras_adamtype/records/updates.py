"""A stretch of updates as it is read from the device, and a way to keep few of them."""

import dataclasses
import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")
# Windows are short at first, where most goes wrong.
SHORT_WINDOW, LONG_WINDOW = 25, 100


class Thinned(Generic[T]):
    """Keeps items by step: all of the first and latest, and ever fewer in between.

    Verdicts rest on fractions of a run, so its past need be no denser.

    Args:
        spacing: The least ratio between the steps of two items that are kept for good.
        first: How many of the first items are always kept.
        latest: How many of the latest ones are.
    """

    def __init__(self, spacing: float, first: int = 1, latest: int = 1) -> None:
        self._spacing, self._first, self._latest = spacing, first, latest
        self.items: dict[float, T] = {}

    def add(self, step: float, item: T) -> None:
        """Add an item. It replaces any at this step or later."""
        steps, ageing = [s for s in self.items if s < step], -self._latest
        is_full = len(steps) >= self._first + self._latest
        if is_full and steps[ageing] < steps[ageing - 1] * self._spacing:
            del steps[ageing]
        self.items = {**{s: self.items[s] for s in steps}, step: item}


@dataclass(frozen=True)
class Updates:
    """m updates of n variables, with K sampled coordinates of each. NaN is unknown."""

    start: int  # the count of updates before these
    rate: np.ndarray  # (m,) the learning rate
    loss: np.ndarray  # (m,) infinite where it was NaN
    gradient: np.ndarray  # (m, n) its norm; -1 where there was none
    step: np.ndarray  # (m, n) root mean square change since the update before
    gradient_sum: np.ndarray  # (n, K)
    gradient_sq_sum: np.ndarray  # (n, K)
    nonzero: np.ndarray  # (n, K) the count of gradients that were not zero
    moved: np.ndarray  # (n, K) the count of changes
    weight: np.ndarray  # (n, K) before the last update
    first_weight: np.ndarray  # (n, K) when watching began
    raw_gradient: np.ndarray | None = None  # (m, n) its norm before any clipping
    noise: np.ndarray | None = None  # (m, n) Σ e·g², of a rule without momentum

    def __len__(self) -> int:
        return len(self.rate)

    @property
    def end(self) -> int:
        """The count of updates after these."""
        return self.start + len(self)

    def slices(self, period: int) -> list[slice]:
        """Return their rows, cut wherever the count is a multiple of `period`."""
        cuts = [0, *range(period - self.start % period, len(self), period), len(self)]
        return [slice(*pair) for pair in itertools.pairwise(cuts)]

    def with_losses(self, losses: list[float]) -> "Updates":
        """Return the updates with a custom loop's losses, be they more or fewer."""
        values = np.where(np.isnan(losses), np.inf, losses)
        last = np.ceil(np.arange(1, len(self) + 1) * len(values) / len(self))
        return dataclasses.replace(self, loss=values[last.astype(int) - 1])

    def followed_by(self, later: "Updates") -> "Updates":
        """Return these updates and the next ones as one stretch."""
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(later, name)])
            for name in ("rate", "loss", "gradient", "step", "raw_gradient", "noise")
            if getattr(self, name) is not None and getattr(later, name) is not None
        }
        added = {
            name: getattr(self, name) + getattr(later, name)
            for name in ("gradient_sum", "gradient_sq_sum", "nonzero", "moved")
        }
        joined = dict.fromkeys(("raw_gradient", "noise")) | joined
        return dataclasses.replace(later, start=self.start, **joined, **added)


def is_a_bias(path: str) -> bool:
    """Whether the variable has one value for each unit of its layer, as a bias has."""
    return bool(re.search(r"(bias|beta)(:\d+| \(\d+\))?$", path))


MOST_EPOCHS = 10_000


_TRIMMED = 50  # one loss in this many, which a bad batch would set


def level(losses: np.ndarray) -> float:
    """Return the mean of the finite losses without the largest few, or NaN."""
    known = np.sort(losses[np.isfinite(losses)].astype("float64"))
    return (
        float(known[: len(known) - len(known) // _TRIMMED].mean())
        if known.size
        else math.nan
    )
