"""An optimizer's current stepsizes, read without copying its state."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import (
    Gradient,
    Part,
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


@dataclass(frozen=True)
class Spread:
    """One variable's effective stepsizes. All is exact but `sample`."""

    size: int
    smallest: float
    largest: float
    epsilon_count: float
    sample: np.ndarray
    weight_norm: float
    update_norm: float | None  # None without momentum: the gradient is gone by now


class Spreads(dict[str, Spread]):
    def median(self) -> float:
        most = max(_POOLED // len(self), 64)
        samples = [(x.sample[:most], x.size) for x in self.values()]
        values = np.concatenate([sample for sample, _ in samples])
        counts = [sample.size for sample, _ in samples]
        weights = np.repeat([size / s.size for s, size in samples], counts)
        order = np.argsort(values)
        centres = np.cumsum(weights[order]) - weights[order] / 2
        return float(np.interp(weights.sum() / 2, centres, values[order]))


class Reader:
    def __init__(
        self,
        rule: Rule,
        store: Store,
        variables: list[Any],
        strategy: Any,
        may_compile: bool,
    ) -> None:
        self.rule, self._store = rule, store
        found = [
            part_of(variables, [i], False, bool(rule.elementwise))
            for i, group in enumerate(self._store[1:])
            if group
        ]
        self._parts = parts = in_bundling_order([p for p in found if p.size])
        self._runner = ops.Runner(
            lambda store, _: ([{} for _ in store], _measure(rule, store, parts)),
            self._store,
            "auto" if rule.jit_compile and may_compile else False,
            strategy,
        )

    def read(self, names: list[str]) -> Spreads:
        is_wanted = self._store[0]["term_sums"].numpy()[:, 1:, 0].any(0)
        figures, samples = map(ops.to_host, self._runner.read())
        spreads, start = {}, 0
        for part, row in zip(self._parts, figures.tolist(), strict=True):
            epsilon_count, weight_sq, update_sq, smallest, negated_largest = row
            i, end = part.positions[0], start + min(part.size, SAMPLE_SIZE)
            if is_wanted[i]:
                spreads[i] = Spread(
                    part.size,
                    smallest,
                    -negated_largest,
                    epsilon_count,
                    samples[start:end],
                    math.sqrt(weight_sq),
                    math.sqrt(update_sq) if "momentum" in self._store[i + 1] else None,
                )
            start = end
        return Spreads({names[i]: spreads[i] for i in sorted(spreads)})


def _measure(rule: Rule, store: Store, parts: list[Part]) -> Any:
    shared = store[0]
    t = shared["calls"] // (rule.gradient_accumulation_steps or 1)
    stepsizes, figures, samples = Stepsizes(rule, shared, t), [], []
    wanted = ("weight", "momentum", *rule.coordinate_state)
    for bundle in bundles([Gradient(p, p.positions[0] + 1, None) for p in parts]):
        part, stored = bundle.part, store[bundle.members[0].index]
        group = {name: bundle.state(store, name) for name in wanted if name in stored}
        stepsize = stepsizes(part)
        figures.append(ops.cast(_figures(stepsize, part, group), shared["rate"].dtype))
        samples.append(ops.cast(_sample(stepsize, part, group), shared["rate"].dtype))
    return ops.concatenate(figures), ops.concatenate(samples)


def _sample(stepsize: Stepsize, part: Part, group: Group) -> Tensor:
    starts = np.cumsum([0, *part.sizes[:-1]])
    each = zip(part.sizes, starts, strict=True)
    indices = np.concatenate(
        [random_indices(size, SAMPLE_SIZE) + start for size, start in each]
    )
    if part.is_stack or not part.is_divisible:
        return ops.take(_per_coordinate(stepsize, group)[0], indices)
    sampled = {name: ops.take(x, indices) for name, x in group.items()}
    return _per_coordinate(stepsize, sampled)[0]


def _per_coordinate(stepsize: Stepsize, block: Group) -> tuple[Tensor, Tensor]:
    """Return e and D in the shape of the weights, even where they are scalars."""
    e, denominator = stepsize.evaluate(
        {k: ops.cast(block[k], stepsize.rate.dtype) for k in stepsize.state_names}
    )
    zeros = ops.cast(ops.zeros_like(block["weight"]), e.dtype)
    return e + zeros, denominator + zeros


def _figures(stepsize: Stepsize, part: Part, group: Group) -> Tensor:
    def measure(block: Group) -> tuple[list[Summand], list[Tensor]]:
        e, denominator = _per_coordinate(stepsize, block)
        x = ops.cast(block["weight"], e.dtype)
        m = ops.cast(block["momentum"], e.dtype) if "momentum" in block else 0 * x
        update = m * (stepsize.rate if stepsize.rule.normalizes_first else e)
        is_epsilon = ops.cast(denominator < stepsize.rule.epsilon_threshold, e.dtype)
        defined = ops.where(denominator == 0, math.inf, e)
        return [is_epsilon, (x, x), (update, update)], [defined, -e]

    return ops.concatenate(part.reduce(measure, group), 1)
