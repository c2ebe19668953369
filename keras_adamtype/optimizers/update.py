"""One call of `apply`, as a function from stored values to new ones.

The order of things around `algorithm`: accumulate, clip, measure, step, average.
"""

import dataclasses
from typing import Any

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Gradient, Part
from keras_adamtype.backend.types import Group, Store, Tensor
from keras_adamtype.optimizers import algorithm, clipping
from keras_adamtype.optimizers.algorithm import Stepsize
from keras_adamtype.optimizers.norms import Norms
from keras_adamtype.optimizers.rule import Rule
from keras_adamtype.tracking import measuring, sums, trace

_KERAS_STATE = ("average", "accumulator")
_LARGEST_INT32 = 2**31 - 1


class Update:
    """Its store has the shared group, then one for each of `parts`.

    It sums the terms, and keeps the trace, if the shared group has room for them.
    """

    def __init__(self, rule: Rule, parts: list[Part]) -> None:
        self.rule = rule
        self.parts = parts

    def __call__(self, store: Store, inputs: Any) -> tuple[Store, None]:
        values, rows, rates = inputs
        gradients = [
            Gradient(part, i + 1, ops.cast(values[i], part.dtype), rows[i])
            for i, part in enumerate(self.parts)
            if values[i] is not None and part.size
        ]
        return self._apply(store, gradients, rates), None

    def _apply(self, store: Store, gradients: list[Gradient], rates: Group) -> Store:
        calls = self._calls_so_far(store[0]["calls"])
        store = [{**store[0], "calls": calls}, *store[1:]]
        if not gradients:
            return store
        if self.rule.gradient_accumulation_steps:
            return self._accumulate(store, gradients, rates, calls + 1)
        return self._step(store, gradients, rates, calls + 1)

    def _step(
        self, store: Store, gradients: list[Gradient], rates: Group, t: Tensor
    ) -> Store:
        shared, stepsizes = self._prepare(store, gradients, rates, t)
        new = [shared, *store[1:]]
        kinds = dict.fromkeys((g.part.dtype, g.part.decays) for g in gradients)
        moves = {(d, k): algorithm.mover(stepsizes[d], rates, k) for d, k in kinds}
        for g in gradients:
            group, move = store[g.index], moves[g.part.dtype, g.part.decays]
            own = {name: x for name, x in group.items() if name not in _KERAS_STATE}
            new[g.index] = group | g.part.map(move, own, g.value, g.rows)
        if self.rule.use_ema:
            new[1:] = [self._average(group, t) if group else group for group in new[1:]]
        return new

    def _prepare(
        self, store: Store, gradients: list[Gradient], rates: Group, t: Tensor
    ) -> tuple[Group, dict[str, Stepsize]]:
        """Do all that reads the old state. Return the shared group, and e by type."""
        rule, old = self.rule, store[0]
        raw_norms = norms = Norms(gradients, old["rate"].dtype)
        if clipping.clips(rule):
            clipping.clip(rule, gradients, raw_norms)
            norms = Norms(gradients, old["rate"].dtype)

        new = algorithm.advance_scalars(rule, old, rates, norms, t)
        if trace.is_on(old):
            weights = trace.sample_weights(store, gradients)
            new["rate"] = ops.after(ops.sum(ops.abs(weights)), new["rate"])
        types = sorted({g.part.dtype for g in gradients})
        now = {d: Stepsize(rule, new, t, d) for d in types}
        if "term_sums" not in old:
            return new, now

        seen = [dataclasses.replace(g) for g in gradients]
        before = {d: Stepsize(rule, old, t - 1, d) for d in types}
        if rule.coordinate_state:
            measured = measuring.by_coordinate(now, before, store, gradients)
        else:
            measured = measuring.by_norm(now, before, norms.each_sq(), gradients)
        squares = measured.column("grad_norm_sq")
        raw_squares = raw_norms.each_sq() if raw_norms.are_known else squares
        new |= sums.add_update(old, measured, raw_squares, t)
        if trace.is_on(old):
            new |= trace.add_update(old, seen, weights, squares, rates["learning_rate"])
        return new, now

    def _accumulate(
        self, store: Store, gradients: list[Gradient], rates: Group, calls: Tensor
    ) -> Store:
        period = self.rule.gradient_accumulation_steps
        totals = {g.index: store[g.index]["accumulator"] + g.value for g in gradients}

        def holding(store: Store, values: dict[int, Tensor]) -> Store:
            return [
                {**group, "accumulator": values[i]} if i in values else group
                for i, group in enumerate(store)
            ]

        def step() -> Store:
            means = [
                Gradient(g.part, g.index, totals[g.index] / period) for g in gradients
            ]
            stepped = self._step(store, means, rates, calls // period)
            return holding(stepped, {i: ops.zeros_like(x) for i, x in totals.items()})

        return ops.cond(calls % period == 0, step, lambda: holding(store, totals))

    def _average(self, group: Group, t: Tensor) -> Group:
        """Return `group` with Keras' moving average of the weights advanced."""
        weight, average = group["weight"], group["average"]
        x = ops.cast(weight, average.dtype)
        average = ops.where(
            t == 1, x, average + (x - average) * (1 - self.rule.ema_momentum)
        )
        if period := self.rule.ema_overwrite_frequency:
            weight = ops.where(t % period == 0, ops.cast(average, weight.dtype), weight)
        return {**group, "weight": weight, "average": average}

    def _calls_so_far(self, calls: Tensor) -> Tensor:
        """Hold a 32-bit count below its end, and in phase with what is periodic."""
        if "int32" not in str(calls.dtype):
            return calls
        rule = self.rule
        cycle = (rule.gradient_accumulation_steps or 1) * (
            rule.ema_overwrite_frequency or 1
        )
        return ops.where(calls == _LARGEST_INT32, _LARGEST_INT32 - cycle, calls)


class Observation(Update):
    """Measures the step that another optimizer is about to take, and takes none."""

    def _apply(self, store: Store, gradients: list[Gradient], rates: Group) -> Store:
        calls, period = store[0]["calls"] + 1, self.rule.gradient_accumulation_steps
        old = {name: x for name, x in store[0].items() if name != "calls"}

        def measure() -> Group:
            t = calls // period if period else calls
            return self._prepare([old, *store[1:]], gradients, rates, t)[0]

        if not gradients:
            new = old
        elif period:
            # On JAX, Keras steps at every batch and then undoes it.
            new = ops.cond(calls % period == 0, measure, lambda: old)
        else:
            new = measure()
        return [new, *({} for _ in store[1:])]
