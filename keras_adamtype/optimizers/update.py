"""One call of `apply`, as a function from stored values to new ones.

The order of things around `algorithm`: accumulate, clip, measure, step, average.
"""

from typing import Any

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Gradient, Part
from keras_adamtype.backend.types import Group, Store, Tensor
from keras_adamtype.optimizers import algorithm, clipping
from keras_adamtype.optimizers.algorithm import Stepsize
from keras_adamtype.optimizers.norms import Norms
from keras_adamtype.optimizers.rule import Rule
from keras_adamtype.tracking import measuring, sums

_KERAS_STATE = ("average", "accumulator")
_LARGEST_INT32 = 2**31 - 1


class Update:
    """Its store has the shared group, then one for each of `parts`."""

    def __init__(self, rule: Rule, parts: list[Part], track: bool) -> None:
        self.rule = rule
        self.parts = parts
        self.track = track

    def __call__(self, store: Store, inputs: Any) -> tuple[Store, None]:
        values, rows, rates = inputs
        gradients = [
            Gradient(part, i + 1, ops.cast(values[i], part.dtype), rows[i])
            for i, part in enumerate(self.parts)
            if values[i] is not None and part.size
        ]
        calls = self._calls_so_far(store[0]["calls"])
        store = [{**store[0], "calls": calls}, *store[1:]]
        if not gradients:
            return store, None
        if self.rule.gradient_accumulation_steps:
            return self._accumulate(store, gradients, rates, calls + 1), None
        return self._step(store, gradients, rates, calls + 1), None

    def _step(
        self, store: Store, gradients: list[Gradient], rates: Group, t: Tensor
    ) -> Store:
        rule, new = self.rule, list(store)
        raw_norms = norms = Norms(gradients, store[0]["rate"].dtype)
        if clipping.clips(rule):
            clipping.clip(rule, gradients, raw_norms)
            norms = Norms(gradients, store[0]["rate"].dtype)

        new[0] = algorithm.advance_scalars(rule, store[0], rates, norms, t)
        types = sorted({g.part.dtype for g in gradients})
        stepsizes = {d: Stepsize(rule, new[0], t, d) for d in types}
        if self.track:
            new[0] |= self._sums(store, gradients, stepsizes, norms, raw_norms, t)

        kinds = dict.fromkeys((g.part.dtype, g.part.decays) for g in gradients)
        moves = {(d, k): algorithm.mover(stepsizes[d], rates, k) for d, k in kinds}
        for g in gradients:
            group, move = store[g.index], moves[g.part.dtype, g.part.decays]
            own = {name: x for name, x in group.items() if name not in _KERAS_STATE}
            new[g.index] = group | g.part.map(move, own, g.value, g.rows)
        if rule.use_ema:
            new[1:] = [self._average(group, t) if group else group for group in new[1:]]
        return new

    def _sums(
        self,
        store: Store,
        gradients: list[Gradient],
        now: dict[str, Stepsize],
        norms: Norms,
        raw_norms: Norms,
        t: Tensor,
    ) -> Group:
        before = {d: Stepsize(self.rule, store[0], t - 1, d) for d in now}
        if self.rule.coordinate_state:
            measured = measuring.by_coordinate(now, before, store, gradients)
        else:
            measured = measuring.by_norm(now, before, norms.each_sq(), gradients)
        squares = (
            raw_norms.each_sq()
            if raw_norms.are_known
            else measured.column("grad_norm_sq")
        )
        return sums.add_update(store[0], measured, squares, t)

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
