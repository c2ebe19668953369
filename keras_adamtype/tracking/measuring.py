"""Sums the signals of one update over each variable's coordinates."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Bundle, Gradient, Part
from keras_adamtype.backend.types import Group, Measure, Store, Tensor
from keras_adamtype.backend.xla import product
from keras_adamtype.tracking.signals import SUMMED, Coordinates, integrands


class Stepsize(Protocol):
    """A rule's effective stepsize at one update."""

    state_names: tuple[str, ...]
    may_be_undefined: bool

    def advance(self, block: Group) -> Group: ...
    def evaluate(self, state: Group) -> tuple[Tensor, Tensor]: ...


Stepsizes = Callable[[Part], Stepsize]


class Measured(NamedTuple):
    """One row per variable that has a gradient."""

    positions: list[int]
    sums: Tensor  # a column for each of `SUMMED`
    smallest: Tensor  # ∞ where there is no stepsize

    def column(self, signal: str) -> Tensor:
        return self.sums[:, list(SUMMED).index(signal)]


def by_coordinate(
    now: Stepsizes,
    before: Stepsizes,
    store: Store,
    bundles: list[Bundle],
    joined: list[Gradient],
) -> Measured:
    """Take a pass over the state, which the update must not have overwritten yet."""
    dtype, sums, minima = store[0]["rate"].dtype, [], []
    for bundle, gradient in zip(bundles, joined, strict=True):
        part, stepsize = bundle.part, now(bundle.part)
        state = {name: bundle.state(store, name) for name in stepsize.state_names}
        measure = _measurer(stepsize, before(part))
        total, least = part.reduce(measure, {**state, "gradient": gradient.value})
        wait = ops.after(total)
        for member in bundle.members:
            member.value = wait(member.value)
        sums.append(ops.cast(total, dtype))
        minima.append(ops.cast(least, dtype))
    return Measured(
        positions(joined), ops.concatenate(sums), ops.concatenate(minima)[:, 0]
    )


def by_norm(
    now: Stepsizes, before: Stepsizes, norms_sq: Tensor, gradients: list[Gradient]
) -> Measured:
    """With one stepsize for all, a variable counts as `size` average coordinates."""
    by_type = {g.part.dtype: g.part for g in gradients}
    widest = by_type.get("float64", gradients[0].part)
    e, change, defined = _compare(now(widest), before(widest), {}, {})
    counts = ops.constant_like(sizes(gradients), norms_sq)
    average = Coordinates(e, change, norms_sq / counts)
    sums = [product(x) * counts for x in integrands(average)]
    smallest = defined + ops.zeros_like(counts)
    return Measured(positions(gradients), ops.stack(sums, 1), smallest)


def positions(gradients: list[Gradient]) -> list[int]:
    return [i for gradient in gradients for i in gradient.part.positions]


def sizes(gradients: list[Gradient]) -> list[int]:
    return [size for gradient in gradients for size in gradient.part.sizes]


def _measurer(now: Stepsize, before: Stepsize) -> Measure:
    def measure(block: Group) -> Any:
        g = block["gradient"]
        # Keras' own optimizers keep state in the variable's type.
        old = {name: ops.cast(block[name], g.dtype) for name in now.state_names}
        e, change, defined = _compare(now, before, now.advance(block | old), old)
        return integrands(Coordinates(e, change, g * g)), [defined]

    return measure


def _compare(
    now: Stepsize, before: Stepsize, new_state: Group, old_state: Group
) -> tuple[Tensor, Tensor, Tensor]:
    """Return e, |e − e_prev|, and e with ∞ where there is no stepsize."""
    e, denominator = now.evaluate(new_state)
    e_before, denominator_before = before.evaluate(old_state)
    change = ops.abs(e - e_before)
    if not now.may_be_undefined:
        return e, change, e
    change = ops.where((denominator == 0) | (denominator_before == 0), 0.0, change)
    return e, change, ops.where(denominator == 0, math.inf, e)
