"""One call of `optimizer.apply`, as a function from the old state to the new.

The state travels in a *store*: a list of *groups*, each a dict of named tensors.

    store[0]      the shared group: the count of `calls`, the scalars of the last
                  update, `term_sums`, and the state of the guard, the trace and "auto"
    store[i + 1]  the group of `parts[i]`: its "weight", "momentum", the rule's state
                  (such as "v"), and Keras' "average" and "accumulator"

A *part* is one model variable, or a stack of small ones that are updated as one tensor.
Nothing here assigns to a variable: the back end writes back the store that is returned.
"""

from collections.abc import Hashable
from typing import Any

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Gradient, Part, bundles, positions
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

# The entries of a part's group that Algorithm 1 neither reads nor writes.
_KERAS_STATE = ("average", "accumulator")
_LARGEST_INT32 = 2**31 - 1

# Each part's gradient or None; its row indices if it is sparse, or else None; and the
# `rates`: this update's "learning_rate", and its "beta_1" if that follows a schedule.
Inputs = tuple[list[Tensor | None], list[Tensor | None], Group]


class Update:
    """The whole update of an optimizer, as a function that a back end can compile.

    It sums the terms if the shared group has `term_sums`, and writes the trace if that
    group has the trace's buffers.

    Args:
        rule: The rule and the optimizer's settings, which are constants of the update.
        parts: The model's variables, in the order of their groups in the store.
        layout: What `learning_rate="auto"` needs to know of those variables.
    """

    def __init__(self, rule: Rule, parts: list[Part], layout: auto_rate.Layout) -> None:
        self.rule = rule
        self.parts = parts
        self.layout = layout

    @staticmethod
    def needs_shape(group: Group) -> bool:
        """Whether the variable with this state must stay out of every stack."""
        return False

    def __call__(self, store: Store, inputs: Inputs) -> tuple[Store, None]:
        """Return the store after one call of `apply`, and no other outputs."""
        values, rows, rates = inputs
        gradients = [
            Gradient(part, i + 1, ops.cast(values[i], part.dtype), rows[i])
            for i, part in enumerate(self.parts)
            if values[i] is not None and part.size
        ]
        return self._apply(store, gradients, rates), None

    def _apply(self, store: Store, gradients: list[Gradient], rates: Group) -> Store:
        """Take a step, or accumulate the gradients towards one."""
        # Keras adds the present call to this count afterwards.
        calls = self._kept_from_overflow(store[0]["calls"])
        store = [{**store[0], "calls": calls}, *store[1:]]
        if not gradients:
            return store
        if self.rule.gradient_accumulation_steps:
            return self._accumulate(store, gradients, rates, calls + 1)
        return self._step(store, gradients, rates, calls + 1)

    def _step(
        self, store: Store, gradients: list[Gradient], rates: Group, t: Tensor
    ) -> Store:
        """Return the store after update number `t`, which counts from 1."""
        rule, old_shared = self.rule, store[0]

        # 1. Guard. An eager update can return at once. A traced one computes the step
        # anyway, and discards it if `skips` turns out to be true.
        skips: Tensor | None = None
        shared_changes: Group = {}
        if rule.guard:
            skips, shared_changes = guard.check_gradients(rule, old_shared, gradients)
            skips_eagerly = ops.eager_value(skips)
            if skips_eagerly:
                return [guard.after_skip(rule, old_shared, t), *store[1:]]
            if skips_eagerly is not None:
                skips = None

        # 2. Clip the gradients.
        raw_norms, norms = self._clip(gradients, old_shared["rate"].dtype)

        # 3. Choose the learning rate, if it is "auto".
        if auto_rate.is_enabled(old_shared):
            chosen_rates, auto_state = auto_rate.advance(
                rule, self.layout, store, gradients, t
            )
            rates = rates | chosen_rates
            shared_changes = shared_changes | auto_state

        # 4. Measure the terms, while the state of the previous update is still there.
        rotated = self._rotate(store, gradients)
        shared, now, before = self._advance_and_measure(
            store, gradients, rotated, rates, t, raw_norms, norms, shared_changes
        )

        # 5. Step: advance the rule's state and the momentum, and move the weights.
        new_store = [shared, *store[1:]]
        changes = self._step_parts(store, rotated, rates, now, before, skips)
        for gradient, change in zip(gradients, changes, strict=True):
            new_store[gradient.index] = store[gradient.index] | change
        new_store = self._adapt_rotation(new_store, gradients, t, skips)

        # 6. Average the weights.
        if rule.use_ema:
            new_store[1:] = [
                self._average_weights(group, t, skips) for group in new_store[1:]
            ]

        if skips is not None:
            if_skipped = guard.after_skip(rule, old_shared, t)
            new_store[0] = guard.select(skips, if_skipped, shared)
        return new_store

    def _rotate(self, store: Store, gradients: list[Gradient]) -> list[Gradient]:
        """Return the gradients in the rule's coordinates. Only SOAP's are rotated."""
        return gradients

    def _adapt_rotation(
        self, store: Store, gradients: list[Gradient], t: Tensor, skips: Tensor | None
    ) -> Store:
        """Return the store once SOAP's coordinates have taken in these gradients."""
        return store

    def _clip(self, gradients: list[Gradient], dtype: Any) -> tuple[Norms, Norms]:
        """Clip `gradients` in place. Return their norms before and after clipping."""
        raw_norms = Norms(gradients, dtype)
        if not clipping.clips(self.rule):
            return raw_norms, raw_norms
        clipping.clip(self.rule, gradients, raw_norms)
        return raw_norms, Norms(gradients, dtype)

    def _advance_and_measure(
        self,
        store: Store,
        gradients: list[Gradient],
        rotated: list[Gradient],
        rates: Group,
        t: Tensor,
        raw_norms: Norms,
        norms: Norms,
        shared_changes: Group,
    ) -> tuple[Group, Stepsizes, Stepsizes]:
        """Advance the shared group to update `t`, with its term sums and its trace.

        This must come before the step, which may overwrite the state that it reads.

        Args:
            gradients: As they are, for the trace.
            rotated: The same in the rule's coordinates, for the terms.
            raw_norms: The norms of the gradients before clipping.
            norms: Their norms after clipping.
            shared_changes: The new state of the guard and of "auto".

        Returns:
            The new shared group, this update's stepsizes, and the previous update's.
        """
        rule, old = self.rule, store[0]
        new = algorithm.advance_scalars(rule, old, rates, norms, t) | shared_changes
        has_terms = "term_sums" in old
        has_trace = trace.is_on(old)
        bundled = bundles(rotated) if has_terms or has_trace else []
        if has_trace:
            weights = trace.sample_weights(store, bundled)
            # Every step needs the rate, so none overwrites a weight before its sample.
            weights, (new["rate"],) = ops.in_order(weights, [new["rate"]])
        now = Stepsizes(rule, new, t)
        before = Stepsizes(rule, old, t, ago=1)
        if not bundled:
            return new, now, before

        joined = [bundle.gradient() for bundle in bundled]
        if has_terms:
            with_noise = trace.NOISE in old
            if rule.coordinate_state:
                measured = sums.measure_coordinates(
                    now, before, store, bundled, joined, with_noise
                )
            else:
                measured = sums.measure_norms(
                    now, before, norms.each_sq(), joined, with_noise
                )
            if with_noise:
                new |= trace.add_extra(
                    old, trace.NOISE, measured.noise, measured.positions
                )
            norms_sq = measured.column("grad_norm_sq")
        else:
            norms_sq = norms.each_sq()
        if raw_norms is not norms and raw_norms.are_computed:
            # Clipping by the global norm spreads a NaN to every variable. The norms
            # from before clipping still show which variable it came from.
            norms_sq = ops.where(ops.is_finite(norms_sq), norms_sq, raw_norms.each_sq())
        if trace.RAW_NORMS in old:
            new |= self._trace_raw_norms(old, rates, raw_norms, positions(joined))
        if has_terms:
            new |= sums.add_to_sums(old, measured, t)
        if has_trace:
            if rotated is not gradients:
                joined = [bundle.gradient() for bundle in bundles(gradients)]
            learning_rate = rates["learning_rate"]
            new |= trace.add_update(old, joined, weights, norms_sq, learning_rate)
        return new, now, before

    def _trace_raw_norms(
        self, shared: Group, rates: Group, raw_norms: Norms, rows: list[int]
    ) -> Group:
        """Return the trace's buffer of squared norms before clipping, with these."""
        return trace.add_extra(shared, trace.RAW_NORMS, raw_norms.each_sq(), rows)

    def _step_parts(
        self,
        store: Store,
        gradients: list[Gradient],
        rates: Group,
        now: Stepsizes,
        before: Stepsizes,
        skips: Tensor | None,
    ) -> list[Group]:
        """Return the new weight, momentum and rule state of each gradient's part."""
        step_functions: dict[Hashable, Move] = {}
        for gradient in gradients:
            kind = self._kind_of_step(gradient.part)
            if kind not in step_functions:
                step_functions[kind] = self._step_function(
                    gradient.part, now, before, rates, skips
                )

        def step_part(gradient: Gradient) -> Group:
            part, group = gradient.part, store[gradient.index]
            state = {name: x for name, x in group.items() if name not in _KERAS_STATE}
            step = step_functions[self._kind_of_step(part)]
            return part.map(step, state, gradient.value, gradient.rows)

        return ops.fused(lambda: [step_part(gradient) for gradient in gradients])

    def _kind_of_step(self, part: Part) -> Hashable:
        """Return a key that is equal for parts that can share a step function."""
        only_used_rows = self._decays_only_used_rows(part)
        return part.dtype, part.multiplier, part.decays, only_used_rows

    def _decays_only_used_rows(self, part: Part) -> bool:
        """Return whether `part` holds an embedding under the weight decay of "auto"."""
        has_embedding = any(self.layout.are_embeddings[i] for i in part.positions)
        return has_embedding and part.decays and self.rule.weight_decay is None

    def _step_function(
        self,
        part: Part,
        now: Stepsizes,
        before: Stepsizes,
        rates: Group,
        skips: Tensor | None,
    ) -> Move:
        """Return the step of Algorithm 1 for `part`, with the right weight decay."""
        rule, rates = self.rule, rates_for(part, rates)
        previous = before(part) if rule.normalizes_first else None
        if not self._decays_only_used_rows(part):
            return algorithm.step_function(
                now(part), previous, rates, decays=part.decays, skips=skips
            )
        shrink = algorithm.decayed_share(rule, rates, part.dtype)
        if skips is not None:
            shrink = ops.where(skips, 0.0, shrink)
        step = algorithm.step_function(
            now(part), previous, rates, decays=False, skips=skips
        )
        return auto_decay.with_decay_where_used(step, rule.coordinate_state[0], shrink)

    def _accumulate(
        self, store: Store, gradients: list[Gradient], rates: Group, calls: Tensor
    ) -> Store:
        """Add up the gradients, and step by their mean once there are enough.

        Args:
            calls: The count of calls of `apply`, including this one.
        """
        period = self.rule.gradient_accumulation_steps
        totals = {g.index: store[g.index]["accumulator"] + g.value for g in gradients}

        def with_accumulators(store: Store, values: dict[int, Tensor]) -> Store:
            return [
                {**group, "accumulator": values[i]} if i in values else group
                for i, group in enumerate(store)
            ]

        def step_and_reset() -> Store:
            means = [
                Gradient(g.part, g.index, totals[g.index] / period) for g in gradients
            ]
            stepped = self._step(store, means, rates, calls // period)
            zeros = {i: ops.zeros_like(total) for i, total in totals.items()}
            return with_accumulators(stepped, zeros)

        def keep_totals() -> Store:
            return with_accumulators(store, totals)

        return ops.cond(calls % period == 0, step_and_reset, keep_totals)

    def _average_weights(self, group: Group, t: Tensor, skips: Tensor | None) -> Group:
        """Return a part's group with Keras' moving average of its weights advanced."""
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
        return new if skips is None else guard.select(skips, group, new)

    def _kept_from_overflow(self, calls: Tensor) -> Tensor:
        """Return the count of calls, set back if it has reached the largest int32.

        It goes back by a whole cycle of gradient accumulation and of overwriting the
        weights by their average, so that both stay in phase.
        """
        if "int32" not in str(calls.dtype):
            return calls
        calls_per_update = self.rule.gradient_accumulation_steps or 1
        cycle = calls_per_update * (self.rule.ema_overwrite_frequency or 1)
        is_at_end = calls == _LARGEST_INT32
        if ops.eager_value_on_cpu(is_at_end) is False:
            return calls
        return ops.where(is_at_end, _LARGEST_INT32 - cycle, calls)


def rates_for(part: Part, rates: Group) -> Group:
    """Return the update's rates, with the learning rate times the part's multiplier."""
    rate = algorithm.times(rates["learning_rate"], part.multiplier)
    return rates | {"learning_rate": rate}


class Observation(Update):
    """Measures the step that one of Keras' own optimizers is about to take.

    It writes the term sums and the trace, and leaves that optimizer's variables alone.
    """

    def _apply(self, store: Store, gradients: list[Gradient], rates: Group) -> Store:
        """Return the measured shared group, and no change for any other group."""
        calls = store[0]["calls"] + 1
        period = self.rule.gradient_accumulation_steps
        # The counter is the observed optimizer's, so it must not be written back.
        old = {name: x for name, x in store[0].items() if name != "calls"}

        def measure() -> Group:
            t = calls // period if period else calls
            raw_norms, norms = self._clip(gradients, old["rate"].dtype)
            shared, _, _ = self._advance_and_measure(
                [old, *store[1:]], gradients, gradients, rates, t, raw_norms, norms, {}
            )
            return shared

        if not gradients:
            new = old
        elif period:
            # On JAX, Keras steps at every batch and then undoes it.
            new = ops.cond(calls % period == 0, measure, lambda: old)
        else:
            new = measure()
        return [new, *({} for _ in store[1:])]

    def _trace_raw_norms(
        self, shared: Group, rates: Group, raw_norms: Norms, rows: list[int]
    ) -> Group:
        """Record the norms that come with the rates: the gradients arrive clipped."""
        squares = rates["raw_norms_sq"]
        everyone = [*range(squares.shape[0])]
        return trace.add_extra(shared, trace.RAW_NORMS, squares, everyone)
