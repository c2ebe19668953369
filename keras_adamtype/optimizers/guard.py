"""`guard=True`: skips a non-finite update, clips a huge gradient, and floors D.

The guard sees only the norm of each variable's gradient. It keeps these rows in
`guard_history`, with a column per variable:

    seen       the count of non-zero gradients
    largest    the largest norm that was let through
    clips      the recent count of clipped updates, the same in every column
    log_level  the log of the *level*: the gradient's usual root mean square
    log_peak   the log of the highest level
    floor      the least D allowed, or 0, the same in every column

The floor is against a *runaway*: the gradients fade, Adam's D fades with them, and the
stepsize α/D grows until the run blows up. `docs/blow-ups.md` has the rules in words.
"""

import functools
import math
from collections.abc import Callable

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Gradient, positions, sizes, spreader
from keras_adamtype.backend.protocol import Group, Tensor
from keras_adamtype.optimizers import clipping
from keras_adamtype.optimizers.clipping import Norms
from keras_adamtype.optimizers.interface import Rule
from keras_adamtype.records.format_1 import GUARD_COUNTS, GUARD_HISTORY

# A rare class or a heavy tail gives gradients thousands of times the usual ones, so
# only one this many times the largest so far is clipped.
_OUTLIER = 1e4
# Huge gradients that keep coming are genuine, so each clip doubles that limit. This
# many doublings stay for good, and further ones fade by this factor per update.
_LASTING_CLIPS = 7.0
_CLIP_MEMORY = 0.99
# The level is a running geometric mean, so that no single batch sets its peak. The
# newest gradient has this share in it.
_LEVEL_SHARE = 0.02
# For this many gradients the level is still settling, and the peak just follows it.
_SETTLING_UPDATES = 20.0
# The floor as a share of the peak. It switches on when the level falls below it, and
# off when the level is back at the second share.
_FLOOR = 1e-3
_RECOVERED = 3e-2
# In a runaway the gradient falls because D does, so its log falls no faster than this
# per update.
_RUNAWAY_PACE = 0.02
# A log level that falls this much further has met a change of scale: the peak restarts.
_CHANGE_OF_SCALE = math.log(10)
# The rows of the history that hold one value for all variables.
_GLOBAL_ROWS = ("clips", "floor")


def check_gradients(
    rule: Rule, old: Group, gradients: list[Gradient]
) -> tuple[Tensor, Group]:
    """Scale down `gradients` in place if they are huge, and decide whether to skip.

    Args:
        old: The shared group before the update.

    Returns:
        Whether to skip the update, and the guard's new state in case it is not skipped.
    """
    past = {name: old["guard_history"][k] for k, name in enumerate(GUARD_HISTORY)}
    to_all_variables = spreader(positions(gradients), old["guard_history"].shape[1])
    norms = to_all_variables(Norms(gradients, old["rate"].dtype).each())
    variable_sizes = to_all_variables(ops.constant_like(sizes(gradients), norms))
    inverse_roots = [size**-0.5 for size in sizes(gradients)]
    rms_per_norm = to_all_variables(ops.constant_like(inverse_roots, norms))

    # Scale an outlier down to the usual norm.
    largest_now = ops.max(norms)
    largest_before = ops.max(past["largest"])
    clips = ops.max(past["clips"])
    limit = _OUTLIER * largest_before * ops.exp(math.log(2) * clips)
    is_clipped = (largest_now > limit) & (largest_before > 0)
    factor = ops.where(
        ~is_clipped, 1.0, _usual_norm(past, rms_per_norm, largest_before) / largest_now
    )
    allowed = norms * factor
    # With nothing to clip it to, a gradient whose square overflows is as bad as NaN.
    is_finite = ops.is_finite(ops.sum(norms) + ops.sum(allowed * allowed))
    finite_flag, factor = ops.materialize([ops.cast(is_finite, norms.dtype), factor])
    if ops.eager_value_on_cpu(is_clipped) is not False:
        for g in gradients:
            g.value = g.value * ops.cast(factor, g.value.dtype)

    # Advance the history.
    fading = (1 - _CLIP_MEMORY) * ops.maximum(clips - _LASTING_CLIPS, 0.0)
    rms = clipping.rms_after_clipping(rule, allowed, rms_per_norm)
    levels, excess_fall = _advance_levels(past, old["guard_floor"], rms, variable_sizes)
    new = past | levels
    new["seen"] = past["seen"] + 1
    new["largest"] = ops.maximum(past["largest"], allowed)
    new["clips"] = ops.zeros_like(norms) + clips - fading
    new["clips"] = new["clips"] + ops.cast(is_clipped, norms.dtype)
    if not _needs_floor(rule):
        new["floor"] = past["floor"]
    history = ops.stack([new[name] for name in GUARD_HISTORY])
    # A zero gradient says nothing of how large the next will be, so its variable keeps
    # its column, except in the global rows.
    global_flags = [[float(name in _GLOBAL_ROWS)] for name in GUARD_HISTORY]
    is_updated = ops.constant_like(global_flags, norms) + allowed > 0
    history = ops.where(is_updated, history, old["guard_history"])

    counts = _unpack_counts(old)
    is_floored = new["floor"][0] > 0
    for name, has_happened in (("clipped", is_clipped), ("floored", is_floored)):
        counts[name] = counts[name] + ops.cast(has_happened, counts[name].dtype)
    counts["skipped_in_a_row"] = ops.zeros_like(counts["skipped"])
    state = {
        "guard_history": history,
        "guard_floor": excess_fall,
        "guard_counts": _pack_counts(counts),
    }
    return finite_flag == 0, state


def _usual_norm(past: Group, rms_per_norm: Tensor, largest: Tensor) -> Tensor:
    """Return the highest of the variables' levels as a norm, and at most `largest`."""
    is_known = (past["seen"] > 0) & (rms_per_norm > 0)
    norms = ops.where(~is_known, 0.0, ops.exp(past["log_level"]) / rms_per_norm)
    return ops.minimum(ops.max(norms), largest)


def _advance_levels(
    past: Group, excess_fall: Tensor, rms: Tensor, variable_sizes: Tensor
) -> tuple[Group, Tensor]:
    """Return the history's new level, peak and floor, and the new `excess_fall`.

    Args:
        past: The rows of the history before this update.
        excess_fall: How much further the log levels have fallen than a runaway could
            explain. It is stored as `guard_floor`.
        rms: The root mean square of each variable's gradient.
        variable_sizes: The count of each variable's coordinates.
    """
    weights = ops.where(rms <= 0, 0.0, variable_sizes)

    def mean(x: Tensor) -> Tensor:
        """Average over the variables with a non-zero gradient, by their sizes."""
        total = ops.sum(ops.where(rms <= 0, 0.0, x * weights))
        return total / ops.maximum(ops.sum(weights), 1.0)

    share = ops.maximum(1 / (past["seen"] + 1), _LEVEL_SHARE)
    log_level = ops.move_towards(past["log_level"], ops.log(rms), share)
    is_settling = past["seen"] < _SETTLING_UPDATES
    fall = mean(ops.where(is_settling, 0.0, past["log_level"] - log_level))
    excess_fall = ops.maximum(excess_fall + fall - _RUNAWAY_PACE, 0.0)
    restarts = is_settling | (excess_fall > _CHANGE_OF_SCALE)
    log_peak = ops.where(restarts, log_level, ops.maximum(past["log_peak"], log_level))

    share_of_peak = ops.exp(mean(log_level - log_peak))
    was_off = ops.max(past["floor"]) == 0
    is_off = (share_of_peak >= _FLOOR) & (was_off | (share_of_peak >= _RECOVERED))
    floor = ops.where(is_off, 0.0, _FLOOR * ops.exp(mean(log_peak)))
    floors = ops.zeros_like(log_level) + floor
    return {"log_level": log_level, "log_peak": log_peak, "floor": floors}, excess_fall


def _needs_floor(rule: Rule) -> bool:
    """Return whether the rule's D can collapse when the gradients fade."""
    return bool(rule.forgets and rule.coordinate_state)


def denominator_floor(rule: Rule, shared: Group) -> Tensor | None:
    """Return the least D that the guard allows, or None if it is known to set none."""
    if not (rule.guard and _needs_floor(rule)):
        return None
    floor = ops.max(shared["guard_history"][GUARD_HISTORY.index("floor")])
    return None if ops.eager_value_on_cpu(floor > 0) is False else floor


def after_skip(rule: Rule, old: Group, t: Tensor) -> Group:
    """Return the shared group as it is after update `t` has been skipped."""
    counts = _unpack_counts(old)
    counts |= {name: counts[name] + 1 for name in ("skipped", "skipped_in_a_row")}
    counts["last_skipped"] = ops.cast(t, counts["skipped"].dtype)
    # Keras counts every call, and a skipped update must not advance the schedules.
    calls = old["calls"] - (rule.gradient_accumulation_steps or 1)
    return {**old, "guard_counts": _pack_counts(counts), "calls": calls}


def select(skips: Tensor, if_skipped: Group, otherwise: Group) -> Group:
    """Return the tensors of `otherwise`, or their namesakes if the update `skips`."""
    return {
        name: x if x is if_skipped[name] else ops.where(skips, if_skipped[name], x)
        for name, x in otherwise.items()
    }


def revert_if_skipped(
    skips: Tensor | None, old: Group
) -> tuple[Group, Callable[[Group], Group]]:
    """Return a block that a step may overwrite, and a function that undoes a skip.

    The function takes new values, and returns the `old` ones if the update `skips`.
    Each new value must pass through it before the next is made from that value, or XLA
    copies the old ones. A branch would have it copy them too.
    """
    if skips is None:
        return old, lambda new: new
    block = {name: ops.unaliased(x) for name, x in old.items()}
    return block, functools.partial(select, skips, old)


def _unpack_counts(shared: Group) -> Group:
    """Return the entries of `guard_counts` by name."""
    return {name: shared["guard_counts"][k] for k, name in enumerate(GUARD_COUNTS)}


def _pack_counts(counts: Group) -> Tensor:
    """Return the value of `guard_counts`, from its entries by name."""
    return ops.stack([counts[name] for name in GUARD_COUNTS])
