"""The table of signals: what one update adds to each sum.

A new signal is one new entry. It is stored only if a format gives it a column.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Group, Summand, Tensor


class Coordinates(NamedTuple):
    """What is known of each coordinate at an update."""

    e: Tensor  # the effective stepsize
    change: Tensor  # |e − e_prev|
    g_sq: Tensor  # the squared gradient


class Summed(NamedTuple):
    """A sum over the coordinates."""

    integrand: Callable[[Coordinates], Summand]
    needs_previous: bool = False  # so the first update adds nothing


class Derived(NamedTuple):
    """A function of the update's `Summed` signals and its `smallest` stepsize."""

    formula: Callable[[Group], Tensor]


SIGNALS: dict[str, Summed | Derived] = {
    "steps": Derived(lambda sums: ops.zeros_like(sums["smallest"]) + 1),
    "step_energy": Summed(lambda c: (c.e, c.e * c.g_sq)),
    "oscillation": Summed(lambda c: c.change, needs_previous=True),
    "oscillation_sq": Summed(lambda c: (c.change, c.change), needs_previous=True),
    "oscillation_l2": Derived(lambda sums: ops.sqrt(sums["oscillation_sq"])),
    "oscillation_weighted": Summed(lambda c: (c.change, c.g_sq), needs_previous=True),
    "stepsize_min": Derived(lambda sums: sums["smallest"]),
    "grad_norm_sq": Summed(lambda c: c.g_sq),
}

SUMMED = {name: s for name, s in SIGNALS.items() if isinstance(s, Summed)}
DERIVED = {name: s for name, s in SIGNALS.items() if isinstance(s, Derived)}


def integrands(coordinates: Coordinates) -> list[Summand]:
    return [signal.integrand(coordinates) for signal in SUMMED.values()]
