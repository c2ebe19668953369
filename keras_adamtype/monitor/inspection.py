"""Reads an optimizer's sums and current stepsizes, without copying its state."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Part, arithmetic_type
from keras_adamtype.backend.types import Group, Store, Tensor
from keras_adamtype.optimizers.algorithm import Stepsize
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.optimizers.custom import settled
from keras_adamtype.optimizers.rule import Rule
from keras_adamtype.records.terms import Terms, no_terms
from keras_adamtype.tracking import sums

# Medians and histograms of larger variables come from this many coordinates.
SAMPLE_SIZE = 4096


@dataclass(frozen=True)
class Stepsizes:
    """One variable's effective stepsizes. All is exact but `sample`."""

    size: int
    smallest: float
    largest: float
    epsilon_count: float
    sample: np.ndarray
    weight_norm: float
    update_norm: float | None  # None without momentum: the gradient is gone by now


@dataclass(frozen=True)
class Reading:
    """The count of updates, and the sums over all variables and over each."""

    step: int
    terms: Terms
    layers: dict[str, Terms]

    def is_same_as(self, other: "Reading") -> bool:
        a, b = ([each.step, *each.terms.values()] for each in (self, other))
        return np.array_equal(a, b, equal_nan=True)


class Inspector:
    def __init__(self, optimizer: GeneralizedAdam) -> None:
        self.optimizer = optimizer
        self._runtime = optimizer._runtime
        self.memory = self._runtime.memory

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        self._runtime.monitors += 1
        try:
            yield
        finally:
            self._runtime.monitors -= 1

    def read(self) -> Reading:
        if saved := self._runtime.pending:
            # Loaded, and waiting for the first update to build the optimizer.
            period = self.optimizer.gradient_accumulation_steps or 1
            is_ours = saved.is_for(self.optimizer)
            return Reading(int(saved.values[0]) // period * is_ours, no_terms(), {})
        return Reading(self.updates(), self.optimizer.terms(), self.terms_by_variable())

    def is_chief(self) -> bool:
        return bool(ops.is_chief(keras_private.strategy(self.optimizer)))

    def updates(self) -> int:
        return int(keras.ops.convert_to_numpy(self.optimizer.iterations))

    def names(self) -> list[str]:
        """Return a distinct name for each model variable."""
        seen: Counter[str] = Counter()
        names = []
        for variable in keras_private.model_variables(self.optimizer):
            name = getattr(variable, "path", None) or variable.name
            seen[name] += 1
            names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
        return names

    def terms_by_variable(self) -> dict[str, Terms]:
        """Return the sums of each variable that a tracked update has reached."""
        if not self.optimizer.built:
            return {}
        rows = sums.read(self._runtime.store[0]["term_sums"])[1:]
        return {
            name: row
            for name, row in zip(self.names(), rows, strict=True)
            if row["steps"]
        }

    def first_fault(self) -> tuple[int, list[str]] | None:
        """Return the first update with a non-finite gradient, and its variables."""
        steps = keras.ops.convert_to_numpy(self._runtime.store[0]["first_fault"])
        if not steps.any():
            return None
        first = int(steps[steps > 0].min())
        return first, [
            n for n, s in zip(self.names(), steps, strict=True) if s == first
        ]

    def stepsizes(self) -> dict[str, Stepsizes]:
        """Return each variable's stepsizes at the last update."""
        store = self._runtime.store
        variables = keras_private.model_variables(self.optimizer)
        sizes = {i: math.prod(v.shape) for i, v in enumerate(variables) if store[i + 1]}
        sizes = {i: size for i, size in sizes.items() if size}
        rule = self._runtime.programs.rule or settled(self.optimizer)
        if self.memory.get("rule") is not rule:
            dtypes = [arithmetic_type(v) for v in variables]
            self.memory["rule"] = rule
            self.memory["stepsizes"] = ops.Runner(
                lambda store, _: (
                    [{} for _ in store],
                    _measure(rule, store, sizes, dtypes),
                ),
                store,
                "auto" if rule.jit_compile else False,
                keras_private.strategy(rule),
            )
        outputs = self.memory["stepsizes"].read()
        figures, samples = (
            keras.ops.convert_to_numpy(x).astype("float64") for x in outputs
        )
        ends = np.cumsum([min(size, SAMPLE_SIZE) for size in sizes.values()])
        names, result = self.names(), {}
        for (i, size), row, sample in zip(
            sizes.items(), figures, np.split(samples, ends[:-1]), strict=True
        ):
            epsilon_count, weight_sq, update_sq, smallest, negated_largest = row
            update_norm = math.sqrt(update_sq) if "momentum" in store[i + 1] else None
            result[names[i]] = Stepsizes(
                size,
                smallest,
                -negated_largest,
                epsilon_count,
                sample,
                math.sqrt(weight_sq),
                update_norm,
            )
        return result


def _measure(rule: Rule, store: Store, sizes: dict[int, int], dtypes: list[str]) -> Any:
    shared = store[0]
    t = shared["calls"] // (rule.gradient_accumulation_steps or 1)
    figures, samples = [], []
    for i, size in sizes.items():
        stepsize = Stepsize(rule, shared, t, dtypes[i])
        wanted = ("weight", "momentum", *rule.coordinate_state)
        group = {name: x for name, x in store[i + 1].items() if name in wanted}
        part = Part((i,), (size,), dtypes[i], is_divisible=bool(rule.elementwise))
        figures.append(ops.cast(_figures(stepsize, part, group), shared["rate"].dtype))
        samples.append(ops.cast(_sample(stepsize, part, group), shared["rate"].dtype))
    return ops.stack(figures), ops.concatenate(samples)


def _sample(stepsize: Stepsize, part: Part, group: Group) -> Tensor:
    indices = _sample_indices(part.size)
    if not part.is_divisible:
        return ops.take(_per_coordinate(stepsize, group)[0], indices)
    sampled = {name: ops.take(x, indices) for name, x in group.items()}
    return _per_coordinate(stepsize, sampled)[0]


def _per_coordinate(stepsize: Stepsize, block: Group) -> tuple[Tensor, Tensor]:
    """Return e and D in the shape of the weights, even where they are scalars."""
    e, denominator = stepsize.evaluate(
        {k: block[k] for k in stepsize.rule.coordinate_state}
    )
    zeros = ops.cast(ops.zeros_like(block["weight"]), e.dtype)
    return e + zeros, denominator + zeros


def _figures(stepsize: Stepsize, part: Part, group: Group) -> Tensor:
    def measure(block: Group) -> tuple[list[Tensor], list[Tensor]]:
        e, denominator = _per_coordinate(stepsize, block)
        x = ops.cast(block["weight"], e.dtype)
        update = e * block.get("momentum", 0.0)
        is_epsilon = ops.cast(denominator < stepsize.rule.epsilon_threshold, e.dtype)
        defined = ops.where(denominator == 0, math.inf, e)
        return [is_epsilon, x * x, update * update], [defined, -e]

    return ops.concatenate([x[0] for x in part.reduce(measure, group)])


def _sample_indices(size: int) -> np.ndarray:
    # Random, since an even stride could fall on one column of a matrix.
    count = min(size, SAMPLE_SIZE)
    return np.sort(np.random.default_rng(0).choice(size, count, replace=False))
