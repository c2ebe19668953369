"""The guard: skips a non-finite update, clips a huge gradient, and floors D.

It sees only each variable's gradient norm. `docs/guard.md` has the rules in words.
"""

import functools
import math
from collections.abc import Callable

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Gradient
from keras_adamtype.backend.types import Group, Tensor
from keras_adamtype.optimizers import clipping
from keras_adamtype.optimizers.norms import Norms
from keras_adamtype.optimizers.rule import Rule
from keras_adamtype.records.format_1 import GUARD_COUNTS, GUARD_HISTORY
from keras_adamtype.tracking.measuring import positions
from keras_adamtype.tracking.sums import spreader

# A gradient is clipped above this many times the largest recent norm; more at first.
_OUTLIER, _EARLY_SLACK = 10.0, 20.0
_MEMORY = 0.99
# It is scaled to this many times that norm, which doubles with each clip past a few.
_ALLOWANCE, _FEW_CLIPS = 1.2, 10.0
# The level is a running geometric mean, so that no single batch sets its peak.
_LEVEL_SHARE, _SETTLING = 0.02, 20.0
# As shares of that peak: the floor, which holds once the level is below it, until this.
_FLOOR, _RECOVERED = 1e-3, 3e-2


def screen(rule: Rule, old: Group, gradients: list[Gradient]) -> tuple[Tensor, Group]:
    """Clip `gradients`. Return whether to skip, and the guard's state if not."""
    past = {name: old["guard_history"][k] for k, name in enumerate(GUARD_HISTORY)}
    present = positions(gradients)
    spread = spreader(present, old["guard_history"].shape[1])
    norm = spread(Norms(gradients, old["rate"].dtype).each())
    seen, recent = past["seen"], past["recent"]

    is_clipped = (norm > _OUTLIER * recent * (1 + _EARLY_SLACK / (seen * seen))) & (
        seen > 0
    )
    excess = ops.maximum(past["clips"] - _FEW_CLIPS, 0.0)
    allowed = ops.minimum(recent * _ALLOWANCE * ops.exp(math.log(2) * excess), norm)
    allowed = ops.where(is_clipped, allowed, norm)
    clips = ops.cast(is_clipped, norm.dtype)
    has_clipped = ops.max(clips) > 0
    if ops.known(has_clipped) is not False:
        factors = ops.where(~is_clipped, 1.0, allowed / norm)
        clipping.scale(gradients, ops.take_rows(factors, present))

    new = {
        "seen": seen + 1,
        "recent": ops.maximum(_MEMORY * recent, allowed),
        "clips": _MEMORY * past["clips"] + clips,
    }
    if rule.forgets and rule.coordinate_state:
        shares = [g.part.size**-0.5 for g in gradients for _ in g.part.positions]
        size = clipping.size_after(
            rule, allowed, spread(ops.constant_like(shares, norm))
        )
        new |= _floored(past, size)
    # A zero gradient says nothing of how large the next will be.
    history = ops.stack([(past | new)[name] for name in GUARD_HISTORY])
    history = ops.where(allowed > 0, history, old["guard_history"])
    has_floored = ops.max(history[GUARD_HISTORY.index("floor")]) > 0
    counts = _counts(old)
    counts |= {
        "clipped": counts["clipped"] + ops.cast(has_clipped, counts["clipped"].dtype),
        "floored": counts["floored"] + ops.cast(has_floored, counts["clipped"].dtype),
        "skipped_in_a_row": ops.zeros_like(counts["clipped"]),
    }
    # With nothing to clip it to, a gradient whose square overflows is as bad as NaN.
    skips = ~ops.is_finite(ops.sum(norm) + ops.sum(allowed * allowed))
    return skips, {"guard_history": history, **_packed(counts)}


def _floored(past: Group, size: Tensor) -> Group:
    """Return the new level of the gradient's `size`, its peak, and D's floor."""
    share = ops.maximum(1 / (past["seen"] + 1), _LEVEL_SHARE)
    level = ops.move_towards(past["log_level"], ops.log(size), share)
    peak = ops.where(
        past["seen"] < _SETTLING, level, ops.maximum(past["log_peak"], level)
    )
    fall = ops.exp(level - peak)
    is_off = (fall >= _FLOOR) & ((past["floor"] == 0) | (fall >= _RECOVERED))
    floor = ops.where(is_off, 0.0, _FLOOR * ops.exp(peak))
    return {"log_level": level, "log_peak": peak, "floor": floor}


def floor_scalar(rule: Rule, new: Group, t: Tensor) -> Group:
    """Return the guard's state where one D serves all coordinates."""
    if rule.coordinate_state or not (rule.forgets and rule.shared_state):
        return {}
    floor, counts = new["guard_floor"], _counts(new)
    state = {name: new[name] for name in rule.shared_state}
    denominator = rule.denominator(state, ops.cast(t, floor.dtype))
    counts["floored"] = counts["floored"] + ops.cast(
        denominator < floor, counts["floored"].dtype
    )
    is_settled = ops.max(new["guard_history"][0]) > _SETTLING
    floor = ops.where(is_settled, ops.maximum(floor, _FLOOR * denominator), floor)
    return {"guard_floor": floor, **_packed(counts)}


def floors(rule: Rule, scalars: Group) -> Tensor | None:
    """Return the least D of each variable, or None where none can have one."""
    if not (rule.guard and rule.forgets and rule.coordinate_state):
        return None
    each = scalars["guard_history"][GUARD_HISTORY.index("floor")]
    return None if ops.known(ops.max(each) > 0) is False else each


def skipped(rule: Rule, old: Group, t: Tensor) -> Group:
    """Return the shared group after a skip, which does not count as an update."""
    counts = _counts(old)
    counts |= {name: counts[name] + 1 for name in ("skipped", "skipped_in_a_row")}
    counts["last_skipped"] = ops.cast(t, counts["skipped"].dtype)
    calls = old["calls"] - (rule.gradient_accumulation_steps or 1)
    return {**old, **_packed(counts), "calls": calls}


def unless(skips: Tensor, old: Group, new: Group) -> Group:
    return {
        name: x if x is old[name] else ops.where(skips, old[name], x)
        for name, x in new.items()
    }


def holder(skips: Tensor | None, old: Group) -> tuple[Group, Callable[[Group], Group]]:
    """Return a block that may be overwritten, and what undoes a skipped change to it.

    Each new value must pass through that before the next is made from it, or XLA copies
    the old ones. A branch would have it copy them too.
    """
    if skips is None:
        return old, lambda new: new
    block = {name: ops.unaliased(x) for name, x in old.items()}
    return block, functools.partial(unless, skips, old)


def _counts(shared: Group) -> Group:
    return {name: shared["guard_counts"][k] for k, name in enumerate(GUARD_COUNTS)}


def _packed(counts: Group) -> Group:
    return {"guard_counts": ops.stack([counts[name] for name in GUARD_COUNTS])}
