"""Interleaved timing, so that a noisy machine slows all contenders alike."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Step = Callable[[], Any]

MIN_ROUNDS = 7
# A turn is long enough for the caches to hold the contender's own data.
TURN_SECONDS = 0.05


@dataclass
class Timing:
    first_call: float
    rounds: np.ndarray  # seconds per call

    @property
    def median(self) -> float:
        return float(np.median(self.rounds))

    def milliseconds(self, steps_per_call: int = 1) -> str:
        return with_quartiles(self.rounds * 1e3 / steps_per_call, ".3g")

    def over(self, peer: "Timing") -> str:
        return with_quartiles(self.rounds / peer.rounds, ".2f")


def with_quartiles(values: np.ndarray, form: str) -> str:
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{median:{form}} ({low:{form}}–{high:{form}})"


def margin(values: np.ndarray) -> np.ndarray:
    """Return half the 95% interval of each column's median, from its quartiles."""
    spread = np.subtract(*np.quantile(values, [0.75, 0.25], 0))
    return np.asarray(1.57 * spread / len(values) ** 0.5)


def interleave(
    steps: dict[str, Step],
    seconds: float,
    wait: Step = lambda: None,
    precision: float = 0.0,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Timing]:
    """Time each step in turn, in a new order each round, for about `seconds` each.

    It ends sooner once each one's ratio to the first is known to within `precision`.
    """

    def turn(name: str, calls: int = 1) -> float:
        start = clock()
        for _ in range(calls):
            steps[name]()
        wait()
        return (clock() - start) / calls

    first_calls = {name: turn(name) for name in steps}
    calls = {name: max(1, round(TURN_SECONDS / turn(name))) for name in steps}
    rounds: list[dict[str, float]] = []
    random = np.random.default_rng(0)
    deadline = time.perf_counter() + seconds * len(steps)
    while len(rounds) < MIN_ROUNDS or time.perf_counter() < deadline:
        rounds.append({n: turn(n, calls[n]) for n in random.permutation(list(steps))})
        times = np.array([[each[name] for name in steps] for each in rounds])
        if (
            len(rounds) > 2 * MIN_ROUNDS
            and margin(times / times[:, :1]).max() < precision
        ):
            break
    return {n: Timing(first_calls[n], np.array([r[n] for r in rounds])) for n in steps}
