"""Algorithm 1 of Chen et al., for update t and any block of coordinates.

    m_t     = β1_t·m_{t-1} + (1 − β1_t)·g_t     the momentum
    e_t     = α_t·c_t / D_t                     the effective stepsize
    x_{t+1} = x_t − e_t ⊙ m_t                   the step

g is the gradient, α the learning rate, c the bias correction, and D the rule's
denominator. `advance_scalars` computes α·c, `Stepsize` divides that by D, and
`step_function` moves the momentum and the weights.

A *block* is a dict of tensors of one shape: some coordinates' "weight", "gradient",
"momentum" and rule state. The back end decides how many coordinates it holds. All is
written against `ops`, so each back end can trace, compile or run it as it stands.
"""

import math
from typing import Any

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Part
from keras_adamtype.backend.protocol import Group, Move, Tensor
from keras_adamtype.optimizers import guard, rounding
from keras_adamtype.optimizers.clipping import Norms
from keras_adamtype.optimizers.interface import Rule

# With an ε of at least this, D cannot round to zero and needs no check.
_SAFE_EPSILON = 1e-30
# A rule that `keeps_past_rates` stores its momentum divided by the latest learning
# rate. Where that rate is 0, this takes its place.
LEAST_RATE = 1e-12


def advance_scalars(
    rule: Rule, old: Group, rates: Group, norms: Norms, t: Tensor
) -> Group:
    """Return the shared group with the scalars of update `t`.

    Those are the rule's `shared_state`, log Πβ1, and "rate", which is α_t·c_t.

    Args:
        old: The shared group before the update.
        rates: The "learning_rate", and "beta_1" if that follows a schedule.
        norms: The norms of the clipped gradients, computed only if the rule asks.
    """
    new = dict(old)
    t = ops.cast(t, old["rate"].dtype)
    if rule.shared_state:
        state = {name: old[name] for name in rule.shared_state}
        norm_sq = None
        if rule.needs_gradient_norm:
            state = {"grad_norm": norms.total(), **state}
            norm_sq = norms.total_sq
        new.update(rule.update_shared_state(state, norm_sq, t))

    rate = ops.cast(rates["learning_rate"], t.dtype)
    if rule.sqrt_decay:
        rate = rate / ops.sqrt(t)
    if "beta_1" in rates:
        log_beta_1 = ops.log(ops.cast(rates["beta_1"], t.dtype))
        new["log_beta_1_product"] = old["log_beta_1_product"] + log_beta_1
    else:
        new["log_beta_1_product"] = t * _log(rule.beta_1)
    if rule.bias_correction:
        # c = √(1 − β2^t) / (1 − Πβ1)
        momentum_bias = -ops.expm1(new["log_beta_1_product"])
        if rule.corrects_denominator:
            rate = rate * ops.sqrt(one_minus_power(rule.beta_2, t))
        rate = rate / momentum_bias
    return {**new, "rate": rate}


class Stepsize:
    """Computes the effective stepsize e = α·c/D of one update, from a block's state.

    Args:
        scalars: The shared group, as `advance_scalars` left it at that update.
        t: The number of that update.
        floor: The least D that the guard allows, or None.
        dtype: The floating-point type to compute in.
        multiplier: The block's factor on the learning rate.

    Attributes:
        count: `t` as an integer, where the attribute `t` is a float.
        rate: α·c.
        may_be_undefined: Whether D can be 0, as with ε = 0 before any gradient.
    """

    def __init__(
        self,
        rule: Rule,
        scalars: Group,
        t: Tensor,
        floor: Tensor | None,
        dtype: Any,
        multiplier: float = 1.0,
    ) -> None:
        self.rule = rule
        self.count = t
        self.t = ops.cast(t, dtype)
        self.rate = times(ops.cast(scalars["rate"], dtype), multiplier)
        self.shared = {k: ops.cast(scalars[k], dtype) for k in rule.shared_state}
        self.state_names = rule.coordinate_state
        self.may_be_undefined = rule.epsilon < _SAFE_EPSILON
        self.log_beta_1_product = scalars["log_beta_1_product"]
        self.floor = None if floor is None else ops.cast(floor, dtype)
        # Without state per coordinate, e and D are scalars, and are computed once.
        self._scalar_result = None
        if not rule.coordinate_state:
            self._scalar_result = self.evaluate({})

    def advance(self, block: Group) -> Group:
        """Return the rule's new state for a block, from its old state and gradient."""
        if not self.state_names:
            return {}
        state = {**self.shared, **{name: block[name] for name in self.state_names}}
        return self.rule.update_state(state, block["gradient"], self.t)

    def denominator(self, state: Group) -> Tensor:
        """Return the rule's D for a block's `state`, raised to the guard's floor."""
        denominator = self.rule.denominator({**self.shared, **state}, self.t)
        if isinstance(denominator, int | float):
            self.may_be_undefined = denominator == 0
            denominator = ops.constant_like(denominator, self.rate)
        if self.floor is None:
            return denominator
        return ops.maximum(denominator, self.floor)

    def evaluate(self, state: Group) -> tuple[Tensor, Tensor]:
        """Return e and D for a block's `state`. Where D is 0, e is 0: no step."""
        if self._scalar_result is not None:
            return self._scalar_result
        denominator = self.denominator(state)
        e = self.rate / denominator
        if self.may_be_undefined:
            e = ops.where(denominator == 0, 0.0, e)
        return e, denominator


class Stepsizes:
    """Called with a part, gives one update's `Stepsize` for its type and multiplier.

    Args:
        scalars: The shared group, as it was after update `t - ago`.
        ago: 0 for the stepsizes of update `t`, and 1 for those of the update before.
    """

    def __init__(self, rule: Rule, scalars: Group, t: Tensor, ago: int = 0) -> None:
        self._rule = rule
        self._scalars = scalars
        self._t = t
        self._ago = ago
        self._known: dict[tuple[str, float], Stepsize] = {}

    def __call__(self, part: Part) -> Stepsize:
        return self.of(part.dtype, part.multiplier)

    def of(self, dtype: str, multiplier: float = 1.0) -> Stepsize:
        """Return the stepsize in a type, for a multiple of the learning rate."""
        if (key := (dtype, multiplier)) not in self._known:
            rule, scalars = self._rule, self._scalars
            t = self._t - self._ago if self._ago else self._t
            floor = guard.denominator_floor(rule, scalars)
            self._known[key] = Stepsize(rule, scalars, t, floor, dtype, multiplier)
        return self._known[key]


def times(x: Tensor, multiplier: float) -> Tensor:
    """Return `x * multiplier`, with no operation for the usual multiplier of 1."""
    return x if multiplier == 1 else x * multiplier


def decayed_share(rule: Rule, rates: Group, dtype: Any) -> Tensor:
    """Return the share of a weight that one update's weight decay takes away."""
    strength = rule.weight_decay or ops.cast(rates["weight_decay"], dtype)
    return ops.cast(rates["learning_rate"], dtype) * strength


def step_function(
    now: Stepsize,
    before: Stepsize | None,
    rates: Group,
    decays: bool,
    skips: Tensor | None,
) -> Move:
    """Return the step of Algorithm 1, as a function from a block to its new values.

    The scalars are computed here, once for all blocks.

    Args:
        now: The stepsize of this update.
        before: The stepsize of the previous update, if the rule `normalizes_first`.
        rates: The "learning_rate", and any "beta_1" or "weight_decay" that varies.
        decays: Whether to apply weight decay.
        skips: Whether the guard skips the update, which leaves every value as it was.
            None if it is known not to.
    """
    rule, dtype = now.rule, now.rate.dtype
    beta_1 = ops.cast(rates["beta_1"], dtype) if "beta_1" in rates else rule.beta_1
    gradient_share = 1 - beta_1
    nesterov_share = beta_1
    if rule.nesterov and rule.bias_correction:
        # m is a step ahead of the gradient, and so has a smaller bias than c undoes.
        bias = ops.cast(-ops.expm1(now.log_beta_1_product), dtype)
        nesterov_share = beta_1 * bias / (gradient_share + beta_1 * bias)

    decay = decayed_share(rule, rates, dtype) if decays else None

    # Converts momentum that is stored over the previous rate to the present one.
    rate_ratio = None
    if before and rule.keeps_past_rates:
        present_rate = ops.maximum(now.rate, LEAST_RATE)
        rate_ratio = ops.maximum(before.rate, LEAST_RATE) / present_rate
    open_block = rounding.block_opener(rule, now.count, dtype, skips)

    def step(block: Group) -> Group:
        # Each new value passes through `commit`, which rounds bfloat16 state and undoes
        # a skipped update. With neither of those, it does nothing.
        block, commit = open_block(block)
        new = commit(now.advance(block))

        if before is None:
            e, _ = now.evaluate(new)
            g = block["gradient"]
        else:
            # The rule divides the gradient by D itself, which leaves α·c for e.
            old = {name: block[name] for name in now.state_names}
            denominators = {
                "previous": before.denominator(old),
                "current": now.denominator(new),
            }
            e = now.rate
            g = rule.normalized_gradient(denominators, block["gradient"], now.t)

        m = g
        if "momentum" in block:
            m = block["momentum"]
            if rate_ratio is not None:
                m = m * rate_ratio
                g = g * (e / present_rate)
                e = present_rate
            new |= commit({"momentum": ops.move_towards_(m, g, gradient_share)})
            m = new["momentum"]
            if rule.nesterov:
                m = nesterov_share * m + gradient_share * g

        x = ops.cast(block["weight"], dtype)
        if decays:
            x = ops.subtract_product_(x, decay, x)
        x = ops.subtract_product_(x, e, m)
        new |= commit({"weight": ops.cast(x, block["weight"].dtype)})
        return rounding.to_state_dtype(rule, new)

    return step


def one_minus_power(beta: float, t: Tensor) -> Tensor:
    """Return 1 − β^t, keeping the digits that a plain subtraction would cancel."""
    return -ops.expm1(t * _log(beta))


def _log(beta: float) -> float:
    """Return log β, which is −∞ at β = 0."""
    return math.log(beta) if beta else -math.inf
