"""Runs that go wrong by too little: no gradient, no step, or nothing learnt."""

import math

import numpy as np

from keras_adamtype.diagnosis import advice
from keras_adamtype.diagnosis.advice import percent
from keras_adamtype.diagnosis.finding import Finding
from keras_adamtype.diagnosis.past import Past
from keras_adamtype.records.updates import Window

# As shares of the loss of a constant guess
_NO_BETTER, _HARDLY_BETTER, _MUCH_LEFT, _SOLVED = 0.95, 0.8, 0.5, 0.05
# Gradients that agree this much from batch to batch still have somewhere to go.
_AGREEMENT = 0.05
# Over the whole run, in sizes of the kernels
_STILL, _SHORT_WAY, _LONG_WAY = 0.1, 0.3, 1.5
_CREEP = 1e-4  # a step, in the same
_VANISHED = 1e-3  # of the last kernel's gradient
_UNDER_EPSILON = 10.0
_ROUNDED_AWAY = 0.7
_SHRUNK = 0.2  # of the first size
_SCHEDULE_ENDED = 1e-3  # of the highest rate


def no_gradient(past: Past, earlier: list[Finding]) -> Finding | None:
    """Kernels whose gradient is exactly zero, or any variable that gets none."""

    def is_cut(window: Window) -> np.ndarray:
        is_zero = (window.dead_share == 1) & (window.gradient == 0)
        return (is_zero & past.setup.is_kernel) | ~window.has_gradient

    recent = [w for w in past.full if w.end > past.late.end - 100]
    cut = np.all([is_cut(w) for w in recent], 0) & (past.setup.sizes > 0)
    if not cut.any() or past.late.end - past.start < 100:
        return None
    step = past.since(lambda w: bool(is_cut(w)[cut].all()))
    is_cut_from_birth = step == 1 and past.is_fresh
    if not (is_cut_from_birth or past.loss_left > (_SOLVED if earlier else _NO_BETTER)):
        # A loss with a margin, or a clipped one, ends this way when all is well.
        return None
    layers = past.ranked(np.zeros(len(cut)), cut)
    last = past.setup.names[np.flatnonzero(cut)[-1]]
    more = f" and {cut.sum() - 1} more" * bool(cut.sum() > 1)
    message = f"No gradient reaches {layers[0]}{more}, which therefore cannot learn."
    if any(f.step <= step for f in earlier):
        todo = "The finding before has killed these units: cure that first."
    elif not past.late.has_gradient[cut].all():
        todo = (
            f"Look between {last} and the loss for an operation with no derivative, "
            "such as `argmax`, `round` or a cast, or for an output that is not used."
        )
    else:
        todo = (
            f"Look next to {last} for ReLUs that are all off, a saturated activation, "
            "weights that all start at zero, or an operation with no derivative."
        )
    return Finding(
        "no_gradient", step, layers, message, todo, {"variables": float(cut.sum())}
    )


def vanishing_gradient(past: Past, earlier: list[Finding]) -> Finding | None:
    """From the start, the first kernels get a sliver of the last ones' gradient."""
    first, kernels = past.first, np.flatnonzero(past.kernels)
    if not past.has_had_time or len(kernels) < 3:
        return None
    # Times the weights, so that the scale of a layer's inputs drops out.
    pull = first.first_gradient * first.first_weight * np.sqrt(past.setup.sizes)
    shares = pull / pull[kernels[-2:]].max()
    faint = past.kernels & (shares > 0) & (shares < _VANISHED)
    if not (faint[kernels[0]] and faint.sum() >= 2):
        return None
    stand_still = past.relative(past.late.distance)[kernels[0]] < _STILL
    whole = past.late_loss / past.loss_left
    if past.loss_left < _MUCH_LEFT or not (
        stand_still or past.loss_in(past.half_way) > 0.9 * whole
    ):
        return None
    layers, share = past.ranked(-shares, faint), float(shares[faint].min())
    message = (
        f"The gradient fades on its way back: {layers[0]} gets {share:.0e} of what the "
        "last layers get, so the first layers hardly learn."
    )
    todo = (
        "Replace sigmoid or tanh between the layers by ReLU with "
        '`kernel_initializer="he_normal"`, or add normalization layers.'
    )
    return Finding(
        "vanishing_gradient",
        past.start + 1,
        layers,
        message,
        todo,
        {"gradient_share": share},
    )


def lost_in_rounding(past: Past, earlier: list[Finding]) -> Finding | None:
    half = past.kernels & past.setup.is_half & np.isfinite(past.late.unmoved_share)
    if (
        not (half.any() and past.has_had_time and _wants_to_move(past, _MUCH_LEFT / 2))
        or past.is_warming_up
    ):
        return None

    def lost(window: Window) -> float:
        return float(np.mean(window.unmoved_share[half]))

    if lost(past.late) < _ROUNDED_AWAY or _has_schedule_ended(past):
        return None
    layers = past.ranked(past.late.unmoved_share, half)
    message = (
        f"The weights are stored in 16 bits, and {lost(past.late):.0%} of the steps "
        f"are too small to change them, most of all in {layers[0]}."
    )
    todo = 'Keep float32 weights: use the policy "mixed_bfloat16" or "mixed_float16".'
    step = past.since(lambda w: lost(w) >= _ROUNDED_AWAY)
    return Finding(
        "lost_in_rounding", step, layers, message, todo, {"lost_share": lost(past.late)}
    )


def epsilon_too_large(past: Past, earlier: list[Finding]) -> Finding | None:
    """Slow weights, of which ε is more the cause than the rate is."""
    setup, gradient = past.setup, past.typical(past.late.active_gradient)
    if not (
        setup.is_adaptive and setup.epsilon and gradient > 0 and _is_crawling(past)
    ):
        return None
    times = (
        math.sqrt(setup.epsilon) if setup.is_epsilon_squared else setup.epsilon
    ) / gradient
    shortfall = 0.01 * past.typical(past.first.first_weight) / past.rate.max()
    if times < max(_UNDER_EPSILON, shortfall):
        return None
    wanted = gradient / 100
    suggested = advice.rounded(wanted**2 if setup.is_epsilon_squared else wanted)
    layers = past.ranked(-past.late.active_gradient)
    message = (
        f"The gradients are about {gradient:.0e}, so small beside epsilon that it "
        f"shrinks every step {times:,.0f}-fold, and the weights stand still."
    )
    name = "root_epsilon" if setup.is_epsilon_squared and setup.is_ours else "epsilon"
    todo = f"Start again with {name}={suggested:g} (now {setup.epsilon:g})."
    if gradient < 1e-8:
        todo += (
            " Such gradients come from a tiny loss, so scaling that up would do too."
        )
    figures = {
        "gradient": gradient,
        "epsilon": setup.epsilon,
        "suggested_epsilon": suggested,
    }
    return Finding("epsilon_too_large", past.start + 1, layers, message, todo, figures)


def rate_too_low(past: Past, earlier: list[Finding]) -> Finding | None:
    rate = float(past.rate.max())
    layers = past.ranked(-past.relative(past.late.distance))
    moved = past.typical(past.relative(past.late.distance))
    if _has_schedule_ended(past) and _wants_to_move(past) and past.has_had_time:
        ended = (
            int(past.updates[np.flatnonzero(past.rate > _SCHEDULE_ENDED * rate)[-1]])
            + 1
        )
        last = past.task.last_update
        if ended - past.start > 0.3 * ((last or past.end) - past.start):
            return None
        message = (
            f"The schedule took the rate from {rate:.3g} to {past.rate[-1]:.3g} by "
            f"update {ended:,}, with much left to learn, and the weights have stood "
            "still since."
        )
        length = f"over all {last:,} updates" if last else "over the whole run"
        todo = f"Schedules count updates, not epochs: let this one decay {length}."
        return Finding(
            "rate_too_low",
            ended,
            layers,
            message,
            todo,
            {"learning_rate": rate, "distance": moved},
        )
    if not _is_crawling(past):
        return None
    suggested = advice.higher_rate(past, rate)
    message = (
        f"In {past.end - past.start:,} updates the kernels have moved by "
        f"{percent(moved)} of their size, {layers[0]} the least, though much is left "
        "to learn."
    )
    todo = f"Start again with learning_rate={suggested:g} (now {rate:.3g})."
    figures = {
        "distance": moved,
        "learning_rate": rate,
        "suggested_learning_rate": suggested,
    }
    return Finding("rate_too_low", past.start + 1, layers, message, todo, figures)


def not_learning(past: Past, earlier: list[Finding]) -> Finding | None:
    if not past.has_had_time or past.is_warming_up or math.isnan(past.late_loss):
        return None
    setup, task = past.setup, past.task
    size = past.relative(past.late.weight)
    shrunk = past.kernels & (size < _SHRUNK)
    recent = next(
        w for w in past.full if w.end >= past.late.end - (past.end - past.start) / 3
    )
    is_level = abs(past.loss_in(recent) - past.late_loss) < 0.1 * abs(past.late_loss)
    is_crushed = _is_crushed(past)
    if past.guess:
        is_bad = past.loss_left > _NO_BETTER and (is_crushed or past.loss_left < 1.3)
        guess = f"no better than the {task.constant_loss:.3g} of a constant guess"
    else:
        is_bad = is_crushed and past.typical(size) < _SHRUNK / 4
        guess = "and has stopped falling"
    if not (is_bad and (is_level or is_crushed)):
        return None
    message = f"The loss is {past.as_logged(past.late_loss):.3g}, {guess}"
    figures = {"loss": past.as_logged(past.late_loss)}
    if task.constant_loss is not None:
        figures["constant_loss"] = task.constant_loss
    if is_crushed:
        layers = past.ranked(-size, shrunk)
        message += (
            f", and {', '.join(layers[:3])} shrank to "
            f"{percent(float(size[shrunk].max()))} of the first size or less."
        )
        todo = (
            "The penalty outweighs the data: make the regularizer 1,000 times weaker."
            if task.has_penalty
            else f"Lower `weight_decay` to {setup.weight_decay / 100:.1g} (now "
            f"{setup.weight_decay:g})."
        )
    else:
        layers, message = [], f"{message}, although the weights move freely."
        todo = (
            "Check that each target still belongs to its input, as after shuffling one "
            "and not the other, and that the loss fits the output's activation."
        )
    return Finding("not_learning", past.start + 1, layers, message, todo, figures)


def _is_crushed(past: Past) -> bool:
    """Whether a penalty or weight decay has shrunk half the kernels to nothing."""
    shrunk = past.kernels & (past.relative(past.late.weight) < _SHRUNK)
    has_pull = past.task.has_penalty or past.setup.weight_decay
    return bool(has_pull and 2 * shrunk.sum() >= past.kernels.sum() > 0)


def _wants_to_move(past: Past, much_left: float = _MUCH_LEFT) -> bool:
    """Whether the loss leaves much to gain, and batches agree on a direction."""
    agreement = np.nanmax(past.late.agreement[past.kernels], initial=0)
    if not past.guess:
        is_solved = past.loss_left < _SOLVED
        return bool(past.is_fresh and agreement > _AGREEMENT and not is_solved)
    if (
        past.is_fresh
        and past.loss_left > _HARDLY_BETTER
        and abs(past.loss_left - 1) > 1 - _NO_BETTER
    ):
        # Rare inputs can hide the agreement. Standing still is then sign enough.
        return bool(
            agreement > _AGREEMENT
            or past.typical(past.relative(past.late.distance)) < _STILL
        )
    left = much_left if past.is_fresh else _NO_BETTER
    return bool(agreement > _AGREEMENT and past.loss_left > left)


def _is_crawling(past: Past) -> bool:
    """Whether at this pace the run will end near where it began."""
    if not (past.has_had_time and _wants_to_move(past)) or past.is_warming_up:
        return False
    if _is_crushed(past) or not past.kernels.any():
        return False
    done, late = past.late.end - past.start, past.late
    to_go = max(past.task.last_update - late.end, 0) if past.task.last_update else done
    distance = past.typical(past.relative(late.distance))
    # As if every further step went the same way, and the loss fell no more slowly.
    reach = distance + to_go * past.typical(past.relative(late.step))
    half_way = past.half_way
    fall = (past.loss_in(half_way) - past.late_loss) / max(late.end - half_way.end, 1)
    guess = past.guess
    if guess and fall > 0 and past.late_loss - fall * to_go > 1.3 * guess:
        return reach < _LONG_WAY
    if guess and past.is_fresh and past.loss_left > _NO_BETTER:
        # Even a constant guess has taken it long to learn.
        early = next(w for w in past.full if 4 * (w.end - past.start) >= done)
        if past.loss_in(early) > max(guess, past.late_loss) / _NO_BETTER:
            return reach < _LONG_WAY
    if guess and past.loss_left < _NO_BETTER:
        has_one_gone_far = past.relative(late.distance)[past.kernels].max() > 1
        if has_one_gone_far or past.late_loss - fall * to_go < _MUCH_LEFT * guess:
            return False
    # A schedule may have shrunk the latest steps, as it should.
    step = past.typical(past.relative(np.fmax(late.step, half_way.step)))
    if guess and step < _CREEP and past.is_fresh:
        return reach < _LONG_WAY
    if not guess and step * (done + to_go) > _SHORT_WAY:
        return False
    return reach < _SHORT_WAY


def _has_schedule_ended(past: Past) -> bool:
    return bool(past.late.rate.max() < _SCHEDULE_ENDED * past.rate.max())
