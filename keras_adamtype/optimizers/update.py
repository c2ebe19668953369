"""One call of `apply`, as a function from stored values to new ones.

The order of things around `algorithm`: accumulate, guard, clip, choose the rate,
measure, step, average.
"""

from typing import Any

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Gradient, Part, bundles
from keras_adamtype.backend.protocol import Group, Move, Store, Tensor
from keras_adamtype.optimizers import (
    algorithm,
    auto_decay,
    auto_rate,
    clipping,
    guard,
    sums,
    trace,
)
from keras_adamtype.optimizers.algorithm import Stepsizes
from keras_adamtype.optimizers.clipping import Norms
from keras_adamtype.optimizers.interface import Rule

_KERAS_STATE = ("average", "accumulator")
_LARGEST_INT32 = 2**31 - 1


class Update:
    """Its store has the shared group, then one for each of `parts`.

    It sums the terms, and keeps the trace, if the shared group has room for them.
    """

    def __init__(self, rule: Rule, parts: list[Part], layout: auto_rate.Layout) -> None:
        self.rule = rule
        self.parts = parts
        self.layout = layout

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
        rule, old = self.rule, store[0]
        skips: Tensor | None = None
        decided: Group = {}
        if rule.guard:
            skips, decided = guard.check_gradients(rule, old, gradients)
            if is_skipped := ops.eager_value(skips):
                return [guard.skipped(rule, old, t), *store[1:]]
            skips = skips if is_skipped is None else None

        norms = self._clip(gradients, old["rate"].dtype)
        if auto_rate.is_enabled(old):
            chosen, state = auto_rate.advance(rule, self.layout, store, gradients, t)
            rates, decided = rates | chosen, decided | state
        shared, now, before = self._prepare(store, gradients, rates, t, norms, decided)
        moves: dict[Any, Move] = {}
        for part in (g.part for g in gradients):
            if (kind := self._kind_of_move(part)) not in moves:
                moves[kind] = self._move(part, now, before, rates, skips)

        def moved(g: Gradient) -> Group:
            own = {k: x for k, x in store[g.index].items() if k not in _KERAS_STATE}
            return g.part.map(moves[self._kind_of_move(g.part)], own, g.value, g.rows)

        new = [shared, *store[1:]]
        changes = ops.fused(lambda: [moved(g) for g in gradients])
        for g, change in zip(gradients, changes, strict=True):
            new[g.index] = store[g.index] | change
        if rule.use_ema:
            new[1:] = [self._average(group, t, skips) for group in new[1:]]
        if skips is not None:
            new[0] = guard.unless(skips, guard.skipped(rule, old, t), shared)
        return new

    def _kind_of_move(self, part: Part) -> tuple[str, bool, bool]:
        """Parts of one kind share a step function."""
        return part.dtype, part.decays, self._spares_unused_rows(part)

    def _spares_unused_rows(self, part: Part) -> bool:
        """Whether the part holds an embedding under the weight decay of "auto"."""
        has_embedding = any(self.layout.are_embeddings[i] for i in part.positions)
        return has_embedding and part.decays and self.rule.weight_decay is None

    def _move(
        self,
        part: Part,
        now: Stepsizes,
        before: Stepsizes,
        rates: Group,
        skips: Tensor | None,
    ) -> Move:
        rule = self.rule
        previous = before(part) if rule.normalizes_first else None
        if not self._spares_unused_rows(part):
            return algorithm.step_function(
                now(part), previous, rates, part.decays, skips
            )
        shrink = rates["learning_rate"] * rates["weight_decay"]
        if skips is not None:
            shrink = ops.where(skips, 0.0, shrink)
        move = algorithm.step_function(now(part), previous, rates, False, skips)
        return auto_decay.with_decay_where_used(
            move, rule.coordinate_state[0], ops.cast(shrink, part.dtype)
        )

    def _clip(self, gradients: list[Gradient], dtype: Any) -> tuple[Norms, Norms]:
        """Return the norms before and after."""
        raw_norms = Norms(gradients, dtype)
        if not clipping.clips(self.rule):
            return raw_norms, raw_norms
        clipping.clip(self.rule, gradients, raw_norms)
        return raw_norms, Norms(gradients, dtype)

    def _prepare(
        self,
        store: Store,
        gradients: list[Gradient],
        rates: Group,
        t: Tensor,
        both_norms: tuple[Norms, Norms],
        decided: Group,
    ) -> tuple[Group, Stepsizes, Stepsizes]:
        """Do all that reads the old state. Return the shared group, e and e_prev."""
        rule, old, (raw_norms, norms) = self.rule, store[0], both_norms
        new = algorithm.advance_scalars(rule, old, rates, norms, t) | decided
        has_terms, has_trace = "term_sums" in old, trace.is_on(old)
        bundled = bundles(gradients) if has_terms or has_trace else []
        if has_trace:
            weights = trace.sample_weights(store, bundled)
            weights, (new["rate"],) = ops.in_order(weights, [new["rate"]])
        now, before = Stepsizes(rule, new, t), Stepsizes(rule, old, t, ago=1)
        if not bundled:
            return new, now, before

        seen = [bundle.gradient() for bundle in bundled]
        if has_terms and rule.coordinate_state:
            measured = sums.by_coordinate(now, before, store, bundled, seen)
        elif has_terms:
            measured = sums.by_norm(now, before, norms.each_sq(), seen)
        squares = measured.column("grad_norm_sq") if has_terms else norms.each_sq()
        if raw_norms is not norms and raw_norms.are_known:
            # Clipping by the global norm spreads a NaN to every variable.
            squares = ops.where(ops.is_finite(squares), squares, raw_norms.each_sq())
        if has_terms:
            new |= sums.add_to_sums(old, measured, t)
        if has_trace:
            new |= trace.add_update(old, seen, weights, squares, rates["learning_rate"])
        return new, now, before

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

    def _average(self, group: Group, t: Tensor, skips: Tensor | None) -> Group:
        """Return `group` with Keras' moving average of the weights advanced."""
        if not group:
            return group
        weight, average = group["weight"], group["average"]
        x = ops.cast(weight, average.dtype)
        average = ops.where(
            t == 1, x, average + (x - average) * (1 - self.rule.ema_momentum)
        )
        if period := self.rule.ema_overwrite_frequency:
            weight = ops.where(t % period == 0, ops.cast(average, weight.dtype), weight)
        new = {**group, "weight": weight, "average": average}
        return new if skips is None else guard.unless(skips, group, new)

    def _calls_so_far(self, calls: Tensor) -> Tensor:
        """Hold a 32-bit count below its end, and in phase with what is periodic."""
        if "int32" not in str(calls.dtype):
            return calls
        rule = self.rule
        cycle = (rule.gradient_accumulation_steps or 1) * (
            rule.ema_overwrite_frequency or 1
        )
        is_at_end = calls == _LARGEST_INT32
        if ops.eager_value_on_cpu(is_at_end) is False:
            return calls
        return ops.where(is_at_end, _LARGEST_INT32 - cycle, calls)


class Observation(Update):
    """Measures the step that another optimizer is about to take, and takes none."""

    def _apply(self, store: Store, gradients: list[Gradient], rates: Group) -> Store:
        calls, period = store[0]["calls"] + 1, self.rule.gradient_accumulation_steps
        old = {name: x for name, x in store[0].items() if name != "calls"}

        def measure() -> Group:
            t = calls // period if period else calls
            norms = self._clip(gradients, old["rate"].dtype)
            return self._prepare([old, *store[1:]], gradients, rates, t, norms, {})[0]

        if not gradients:
            new = old
        elif period:
            # On JAX, Keras steps at every batch and then undoes it.
            new = ops.cond(calls % period == 0, measure, lambda: old)
        else:
            new = measure()
        return [new, *({} for _ in store[1:])]
