"""Algorithm 1 of Chen et al., as a function from stored values to new ones.

It is written against `backend.active.ops`, so each back end can trace, compile or
run it as it stands.
"""

import math
from typing import TYPE_CHECKING, Any

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Group, Measure, Store, Tensor
from keras_adamtype.optimizers import sums
from keras_adamtype.optimizers.clipping import clip
from keras_adamtype.optimizers.parts import Part, squared_norms

if TYPE_CHECKING:
    from keras_adamtype.optimizers.base import GeneralizedAdam

# With an ε of at least this, D cannot round to zero and needs no check.
_SAFE_EPSILON = 1e-30


class Stepsize:
    """The effective stepsize e = α·c/D at one update, in one floating-point type."""

    def __init__(self, rule: "GeneralizedAdam", shared: Group, t: Tensor, dtype: Any):
        self.rule = rule
        self.t = ops.cast(t, dtype)
        self.rate = ops.cast(shared["rate"], dtype)
        self.shared = {
            name: ops.cast(shared[name], dtype) for name in rule.shared_state
        }
        self.may_be_undefined = rule.epsilon < _SAFE_EPSILON
        # Computed once, since it is the same for every coordinate.
        self._scalar = None
        if not rule.coordinate_state:
            self._scalar = self.evaluate({})

    def evaluate(self, state: Group) -> tuple[Tensor, Tensor]:
        """Return e and D. Where D is 0 there is no stepsize, and e is 0."""
        if self._scalar is not None:
            return self._scalar
        denominator = self.rule.denominator({**self.shared, **state}, self.t)
        if isinstance(denominator, int | float):
            denominator = ops.constant_like(denominator, self.rate)
        e = self.rate / denominator
        if self.may_be_undefined:
            e = ops.where(denominator == 0, 0.0, e)
        return e, denominator

    def advance(self, block: Group) -> Group:
        """Return the rule's state for a block of coordinates, after its gradient."""
        if not self.rule.coordinate_state:
            return {}
        state = {name: block[name] for name in self.rule.coordinate_state}
        return self.rule.update_state(
            {**self.shared, **state}, block["gradient"], self.t
        )


class Update:
    """One optimizer's update, for the settings it had when this was made.

    Its store has the shared group, then one for each of `parts`.
    """

    def __init__(self, rule: "GeneralizedAdam", parts: list[Part], track: bool) -> None:
        self.rule = rule
        self.parts = parts
        self.track = track

    def __call__(self, store: Store, inputs: Any) -> tuple[Store, None]:
        gradients, rows, rates = inputs
        gradients = [
            None if g is None or not part.size else ops.cast(g, part.dtype)
            for g, part in zip(gradients, self.parts, strict=True)
        ]
        calls = store[0]["calls"] + 1
        period = self.rule.gradient_accumulation_steps
        if not period:
            return self._step(store, gradients, rows, rates, calls), None

        totals = [
            None if g is None else group["accumulator"] + g
            for g, group in zip(gradients, store[1:], strict=True)
        ]

        def with_accumulators(store: Store, values: list[Any]) -> Store:
            return store[:1] + [
                group if x is None else {**group, "accumulator": x}
                for group, x in zip(store[1:], values, strict=True)
            ]

        def step() -> Store:
            means = [None if x is None else x / period for x in totals]
            zeros = [None if x is None else ops.zeros_like(x) for x in totals]
            stepped = self._step(store, means, rows, rates, calls // period)
            return with_accumulators(stepped, zeros)

        is_due = calls % period == 0
        return ops.cond(is_due, step, lambda: with_accumulators(store, totals)), None

    def _step(
        self,
        store: Store,
        gradients: list[Any],
        rows: list[Any],
        rates: Group,
        t: Tensor,
    ) -> Store:
        rule, (old, *groups) = self.rule, store
        dtype = old["rate"].dtype
        updated = [i for i, g in enumerate(gradients) if g is not None]
        if not updated:
            return store
        parts = [self.parts[i] for i in updated]
        gradients, raw_norms = clip(rule, parts, [gradients[i] for i in updated], dtype)

        norms = None
        if rule.needs_gradient_norm or (self.track and not rule.coordinate_state):
            norms = squared_norms(parts, gradients, dtype)
        shared = self._advance_shared(old, rates, norms, ops.cast(t, dtype))
        types = sorted({part.dtype for part in parts})
        stepsizes = {d: Stepsize(rule, shared, t, d) for d in types}

        if self.track:
            previous = {d: Stepsize(rule, old, t - 1, d) for d in types}
            if rule.coordinate_state:
                measured = []
                for k, (i, part) in enumerate(zip(updated, parts, strict=True)):
                    state = {name: groups[i][name] for name in rule.coordinate_state}
                    measure = _measurer(stepsizes[part.dtype], previous[part.dtype])
                    total, least = part.reduce(
                        measure, {**state, "gradient": gradients[k]}
                    )
                    gradients[k] = ops.after(total[0, -1], gradients[k])
                    measured.append((ops.cast(total, dtype), ops.cast(least, dtype)))
                totals = ops.concatenate([total for total, _ in measured])
                minima = ops.concatenate([least for _, least in measured])[:, 0]
            else:
                sizes = [part.size for part in parts for _ in part.positions]
                totals, minima = _measure_scalar(
                    stepsizes[types[-1]], previous[types[-1]], norms, sizes
                )
            positions = [i for part in parts for i in part.positions]
            shared.update(sums.add_update(old, positions, totals, minima, raw_norms, t))

        movers = {
            (d, decays): self._mover(stepsizes[d], rates, decays)
            for d, decays in dict.fromkeys((part.dtype, part.decays) for part in parts)
        }
        for i, part, gradient in zip(updated, parts, gradients, strict=True):
            move, group = movers[part.dtype, part.decays], groups[i]
            moving = {
                name: x
                for name, x in group.items()
                if name not in ("average", "accumulator")
            }
            if rows[i] is None:
                moved = ops.map_blocks(move, {**moving, "gradient": gradient})
            else:
                moved = ops.map_rows(move, moving, gradient, rows[i])
            groups[i] = {**group, **moved}
        if rule.use_ema:
            groups = [self._average(group, t) if group else group for group in groups]
        return [shared, *groups]

    def _advance_shared(self, old: Group, rates: Group, norms: Any, t: Tensor) -> Group:
        """Return the scalars of update t: the rule's own, and `rate` = α_t·c_t."""
        rule, shared = self.rule, dict(old)
        if rule.shared_state:
            state = {name: old[name] for name in rule.shared_state}
            norm_sq = ops.sum(norms) if rule.needs_gradient_norm else None
            shared.update(rule.update_shared_state(state, norm_sq, t))
        rate = ops.cast(rates["learning_rate"], t.dtype)
        if rule.sqrt_decay:
            rate = rate / ops.sqrt(t)
        if "beta_1" in rates:
            log_beta_1 = ops.log(ops.cast(rates["beta_1"], t.dtype))
            shared["log_beta_1_product"] = old["log_beta_1_product"] + log_beta_1
        else:
            shared["log_beta_1_product"] = t * log(rule.beta_1)
        if rule.bias_correction:
            # expm1 keeps the digits that 1 − β^t would cancel.
            seen_2 = -ops.expm1(t * log(rule.beta_2))
            rate = rate * ops.sqrt(seen_2) / -ops.expm1(shared["log_beta_1_product"])
        shared["rate"] = rate
        return shared

    def _mover(self, stepsize: Stepsize, rates: Group, decays: bool) -> Any:
        """Return the update of a block of coordinates."""
        dtype = stepsize.rate.dtype
        beta_1 = (
            ops.cast(rates["beta_1"], dtype) if "beta_1" in rates else self.rule.beta_1
        )
        share = 1 - beta_1
        decay = None
        if decays:
            decay = ops.cast(rates["learning_rate"], dtype) * self.rule.weight_decay

        def move(block: Group) -> Group:
            new = stepsize.advance(block)
            e, _ = stepsize.evaluate(new)
            m = block["gradient"]
            if "momentum" in block:
                m = new["momentum"] = ops.move_towards_(block["momentum"], m, share)
            x = ops.cast(block["weight"], dtype)
            if decay is not None:
                x = ops.subtract_product_(x, decay, x)
            x = ops.subtract_product_(x, e, m)
            new["weight"] = ops.cast(x, block["weight"].dtype)
            return new

        return move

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


def log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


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


def _measurer(now: Stepsize, before: Stepsize) -> Measure:
    def measure(block: Group) -> tuple[list[Tensor], list[Tensor]]:
        old_state = {name: block[name] for name in now.rule.coordinate_state}
        e, change, defined = _compare(now, before, now.advance(block), old_state)
        g = block["gradient"]
        return sums.integrands(e, change, g * g), [defined]

    return measure


def _measure_scalar(
    now: Stepsize, before: Stepsize, norms: Tensor, sizes: list[int]
) -> Any:
    """With one stepsize for all, a variable counts as `size` average coordinates."""
    e, change, defined = _compare(now, before, {}, {})
    counts = ops.constant_like(sizes, norms)
    totals = [x * counts for x in sums.integrands(e, change, norms / counts)]
    return ops.stack(totals, 1), defined + ops.zeros_like(counts)
