"""Reads figures off an optimizer's current state, without copying that state."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import (
    Gradient,
    Part,
    Treatment,
    bundles,
    in_bundling_order,
    part_of,
)
from keras_adamtype.backend.protocol import Group, Store, Summand, Tensor
from keras_adamtype.optimizers.algorithm import Stepsize, Stepsizes
from keras_adamtype.optimizers.interface import Rule
from keras_adamtype.optimizers.trace import random_indices

# Medians and histograms of larger variables come from this many coordinates.
SAMPLE_SIZE = 4096
# The median over all variables takes about this many of those.
_POOLED = 32_768
# (a part's stepsize, the part, its state) -> tensors to join over all parts
_Measure = Callable[[Stepsize, Part, Group], list[Tensor]]


@dataclass(frozen=True)
class Spread:
    """One variable's effective stepsizes. All is exact but `sample`.

    Attributes:
        size: The count of its coordinates.
        epsilon_count: The count of those where ε is most of the denominator.
        update_norm: That of the last step. None without momentum, as the gradient is
            gone by now.
    """

    size: int
    smallest: float
    largest: float
    epsilon_count: float
    sample: np.ndarray
    weight_norm: float
    update_norm: float | None


class Spreads(dict[str, Spread]):
    """Each variable's `Spread`, by its name."""

    def median(self) -> float:
        """Return the median stepsize of all coordinates, from the samples."""
        most = max(_POOLED // len(self), 64)
        samples = [(spread.sample[:most], spread.size) for spread in self.values()]
        values = np.concatenate([sample for sample, _ in samples])
        counts = [sample.size for sample, _ in samples]
        weights = np.repeat([size / sample.size for sample, size in samples], counts)
        order = np.argsort(values)
        centres = np.cumsum(weights[order]) - weights[order] / 2
        return float(np.interp(weights.sum() / 2, centres, values[order]))


class _StateReader:
    """Runs one compiled pass over the state of all variables, and writes nothing.

    Args:
        rule: The settings of the optimizer's last update.
        store: The optimizer's variables.
        variables: The model's, in the order of the store's groups.
        strategy: TensorFlow's distribution strategy, or None.
        may_compile: Whether the pass may use XLA.
    """

    _state_names: tuple[str, ...]

    def __init__(
        self,
        rule: Rule,
        store: Store,
        variables: list[Any],
        strategy: Any,
        may_compile: bool,
    ) -> None:
        self.rule, self._store = rule, store
        parts = [
            part_of(
                variables,
                [position],
                Treatment(multiplier=rule.rate_multiplier_at(position)),
                bool(rule.elementwise),
            )
            for position, group in enumerate(store[1:])
            if group
        ]
        self._parts = parts = in_bundling_order([part for part in parts if part.size])
        # The compiled function must not refer to this reader, which holds it.
        measure, names = type(self)._measure, self._state_names

        def program(store: Store, _: Any) -> tuple[Store, list[Tensor]]:
            return [{} for _ in store], _measure_all(rule, store, parts, names, measure)

        jit_compile = "auto" if rule.jit_compile and may_compile else False
        self._runner = ops.Runner(program, store, jit_compile, strategy)

    @staticmethod
    def _measure(stepsize: Stepsize, part: Part, group: Group) -> list[Tensor]:
        """Return the figures of one part, each with a row for each of its variables."""
        raise NotImplementedError


class SpreadReader(_StateReader):
    """Reads each variable's smallest, largest and sampled stepsizes."""

    _state_names = "weight", "momentum"

    @staticmethod
    def _measure(stepsize: Stepsize, part: Part, group: Group) -> list[Tensor]:
        return [_figures(stepsize, part, group), _sample(stepsize, part, group)]

    def read(self, names: list[str]) -> Spreads:
        """Return the spreads of the variables that have had a gradient."""
        has_had_gradient = self._store[0]["term_sums"].numpy()[:, 1:, 0].any(0)
        figures, samples = map(ops.to_host, self._runner.read())
        spreads, start = {}, 0
        for part, row in zip(self._parts, figures.tolist(), strict=True):
            epsilon_count, weight_sq, update_sq, smallest, negated_largest = row
            position, end = part.positions[0], start + min(part.size, SAMPLE_SIZE)
            has_momentum = "momentum" in self._store[position + 1]
            if has_had_gradient[position]:
                spreads[position] = Spread(
                    size=part.size,
                    smallest=smallest,
                    largest=-negated_largest,
                    epsilon_count=epsilon_count,
                    sample=samples[start:end],
                    weight_norm=math.sqrt(weight_sq),
                    update_norm=math.sqrt(update_sq) if has_momentum else None,
                )
            start = end
        return Spreads({names[i]: spreads[i] for i in sorted(spreads)})


class MomentumReader(_StateReader):
    """Reads each variable's Σ e·m², with m as Algorithm 1 defines it."""

    _state_names = ("momentum",)

    @staticmethod
    def _measure(stepsize: Stepsize, part: Part, group: Group) -> list[Tensor]:
        rule, rate = stepsize.rule, stepsize.rate

        def measure(block: Group) -> tuple[list[Summand], list[Tensor]]:
            e, denominator = stepsize.evaluate(_rule_state(stepsize, block))
            stored = ops.cast(block["momentum"], e.dtype)
            # In each case this is step²/e, for the step that the momentum stands for.
            if rule.stores_steps:
                weight = ops.where(rate == 0, 0.0, denominator / rate)
            else:
                weight = rate * denominator if rule.normalizes_first else e
            # A reduction needs something to take the minimum of.
            return [(weight * stored, stored)], [stored]

        return [part.reduce(measure, group)[0][:, 0]]

    def read(self) -> np.ndarray:
        """Return the sum for each of the model's variables."""
        sums = np.zeros(len(self._store) - 1)
        (values,) = self._runner.read()
        sums[[part.positions[0] for part in self._parts]] = ops.to_host(values)
        return sums


def _measure_all(
    rule: Rule,
    store: Store,
    parts: list[Part],
    state_names: tuple[str, ...],
    measure: _Measure,
) -> list[Tensor]:
    """Measure each part, with small ones bundled, and join each figure's rows."""
    shared = store[0]
    t = shared["calls"] // (rule.gradient_accumulation_steps or 1)
    stepsizes, measured = Stepsizes(rule, shared, t), []
    wanted = (*state_names, *rule.coordinate_state)
    without_values = [Gradient(part, part.positions[0] + 1, None) for part in parts]
    for bundle in bundles(without_values):
        stored = store[bundle.members[0].index]
        group = {name: bundle.state(store, name) for name in wanted if name in stored}
        figures = measure(stepsizes(bundle.part), bundle.part, group)
        measured.append([ops.cast(x, shared["rate"].dtype) for x in figures])
    return [ops.concatenate(rows) for rows in zip(*measured, strict=True)]


def _rule_state(stepsize: Stepsize, block: Group) -> Group:
    """Return a block's `coordinate_state`, in the type of the arithmetic."""
    return {k: ops.cast(block[k], stepsize.rate.dtype) for k in stepsize.state_names}


def _per_coordinate(stepsize: Stepsize, block: Group) -> tuple[Tensor, Tensor]:
    """Return e and D in the shape of the weights, even where they are scalars."""
    e, denominator = stepsize.evaluate(_rule_state(stepsize, block))
    zeros = ops.cast(ops.zeros_like(block["weight"]), e.dtype)
    return e + zeros, denominator + zeros


def _sample(stepsize: Stepsize, part: Part, group: Group) -> Tensor:
    """Return the stepsizes of a fixed sample of each variable's coordinates."""
    starts = np.cumsum([0, *part.sizes[:-1]])
    places = zip(part.sizes, starts, strict=True)
    indices = np.concatenate(
        [random_indices(size, SAMPLE_SIZE) + start for size, start in places]
    )
    if part.is_stack or not part.is_divisible:
        return ops.take(_per_coordinate(stepsize, group)[0], indices)
    sampled = {name: ops.take(x, indices) for name, x in group.items()}
    return _per_coordinate(stepsize, sampled)[0]


def _figures(stepsize: Stepsize, part: Part, group: Group) -> Tensor:
    """Return the exact figures of a `Spread`, in a row for each variable."""

    def measure(block: Group) -> tuple[list[Summand], list[Tensor]]:
        e, denominator = _per_coordinate(stepsize, block)
        x = ops.cast(block["weight"], e.dtype)
        m = ops.cast(block["momentum"], e.dtype) if "momentum" in block else 0 * x
        update = m * (stepsize.rate if stepsize.rule.normalizes_first else e)
        is_epsilon = ops.cast(denominator < stepsize.rule.epsilon_threshold, e.dtype)
        defined = ops.where(denominator == 0, math.inf, e)
        return [is_epsilon, (x, x), (update, update)], [defined, -e]

    return ops.concatenate(part.reduce(measure, group), 1)
