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
    """The times of one contender.

    Attributes:
        first_call: The seconds that its first call took, with any compiling.
        rounds: The seconds per call in each round.
    """

    first_call: float
    rounds: np.ndarray

    @property
    def median(self) -> float:
        return float(np.median(self.rounds))

    def milliseconds(self, steps_per_call: int = 1) -> str:
        """Format the milliseconds per step, with quartiles."""
        return with_quartiles(self.rounds * 1e3 / steps_per_call, ".3g")

    def over(self, peer: "Timing") -> str:
        """Format the ratio to `peer`'s time in the same round, with quartiles."""
        return with_quartiles(self.rounds / peer.rounds, ".2f")


def with_quartiles(values: np.ndarray, form: str) -> str:
    """Format values as "median (lower–upper quartile)", by the format spec `form`."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{median:{form}} ({low:{form}}–{high:{form}})"


def interleave(
    steps: dict[str, Step],
    seconds: float,
    wait: Step = lambda: None,
) -> dict[str, Timing]:
    """Time several functions by turns, in a new order in each round.

    Args:
        steps: The functions to time, by name.
        seconds: About how long to spend on each.
        wait: Blocks until the device has finished. It is called at the end of a turn.
    """

    def seconds_per_call(name: str, calls: int = 1) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            steps[name]()
        wait()
        return (time.perf_counter() - start) / calls

    names = list(steps)
    first_calls = {name: seconds_per_call(name) for name in names}
    calls_per_turn = {
        name: max(1, round(TURN_SECONDS / seconds_per_call(name))) for name in names
    }
    rounds: list[list[float]] = []
    random = np.random.default_rng(0)
    deadline = time.perf_counter() + seconds * len(steps)
    while len(rounds) < MIN_ROUNDS or time.perf_counter() < deadline:
        this_round = {
            name: seconds_per_call(name, calls_per_turn[name])
            for name in random.permutation(names)
        }
        rounds.append([this_round[name] for name in names])
    columns = zip(names, np.array(rounds).T, strict=True)
    return {name: Timing(first_calls[name], column) for name, column in columns}
