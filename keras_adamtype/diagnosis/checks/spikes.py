"""Sudden spikes: from one huge gradient, or from a stepsize that has run away."""

import math
from collections.abc import Iterator

import numpy as np

from keras_adamtype.diagnosis import advice
from keras_adamtype.diagnosis.advice import percent
from keras_adamtype.diagnosis.finding import Finding
from keras_adamtype.diagnosis.past import Past, level

NEIGHBOURS = 25  # the updates that one is compared with
KEPT_UP = 0.25  # of the loss of a constant guess
_SPIKE = 30.0  # times the largest of the gradients before it
_HARM = 1.3  # times the loss before it
_FROZEN = 0.05  # of the steps before it
_RUNAWAY, _COLLAPSE = 1000.0, 100.0
_EARLY_WINDOWS = 8


def spikes(past: Past) -> Iterator[tuple[int, float]]:
    """Yield where a gradient dwarfs those before it, after an ordinary step."""
    if past.first_step > 1:
        # The first step has wrecked the weights, and any gradient may follow.
        return
    gradient = past.gradient[: past.broken_at]
    for at in np.flatnonzero(gradient[3:] > _SPIKE * gradient[2:-1]) + 3:
        before = slice(max(at - NEIGHBOURS, 0), at)
        times = gradient[at] / gradient[before].max()
        usual_step = min(10 * np.median(past.step[before]), 0.1 * past.size)
        if _SPIKE < times < math.inf and not past.step[at] > usual_step:
            yield int(at), float(times)


def gradient_spike(past: Past, earlier: list[Finding]) -> Finding | None:
    """One gradient far above all before it, that does harm."""
    if any(
        f.kind in ("runaway_stepsize", "rate_too_high", "unbounded_loss")
        for f in earlier
    ):
        return None
    for at, times in spikes(past):
        if not _is_rebound(past, at) and (harm := _harm(past, at)):
            step, window = int(past.updates[at]), past.window_of(at)
            layers = past.ranked(window.peak_gradient, window.has_gradient)
            message = (
                f"The gradient of update {step:,} was {times:,.0f} times the largest "
                f"of those before it, most of all in {layers[0]}, and {harm}."
            )
            todo = _spike_advice(past, at, times)
            return Finding(
                "gradient_spike", step, layers, message, todo, {"times": times}
            )
    return None


def _spike_advice(past: Past, at: int, times: float) -> str:
    usual = advice.rounded(3 * past.gradient[at] / times)
    cure = advice.guard(past.setup, f"`global_clipnorm={usual:g}`")
    before = past.loss[max(at - NEIGHBOURS, 0) : at]
    if abs(past.loss[at]) < 3 * np.abs(before).max():
        todo = "Lower the rate threefold" if past.setup.is_guarded else f"Use {cure}"
        return f"{todo}: that batch's loss was ordinary, so the model met a cliff."
    todo = "Look for an outlier in that batch's inputs or targets."
    if not past.setup.is_guarded:
        todo += f" To ride out such batches, use {cure}."
    return todo


def _is_rebound(past: Past, at: int) -> bool:
    """Whether a spike only undoes a collapse of the gradient: no batch is to blame."""
    before = past.gradient[:at]
    has_collapsed = (
        np.median(before[-NEIGHBOURS:]) < np.median(before[:100]) / _COLLAPSE
    )
    is_ordinary = past.gradient[at] < _SPIKE * before.max()
    return bool(past.setup.forgets and has_collapsed and is_ordinary)


def _harm(past: Past, at: int) -> str | None:
    if past.broken_at is not None:
        return (
            "the run did not recover" if past.broken_at - at < 4 * NEIGHBOURS else None
        )
    before = slice(max(at - NEIGHBOURS, 0), at)
    after = slice(at + 2 * NEIGHBOURS, at + 4 * NEIGHBOURS)
    if len(past.loss[after]) < NEIGHBOURS:
        return None
    old, new = level(past.loss[before]), level(past.loss[after])
    if math.isfinite(old) and new - old > max(
        (_HARM - 1) * abs(old), np.nanstd(past.loss[before])
    ):
        old, new = past.as_logged(old), past.as_logged(new)
        return f"the loss went from {old:.3g} to {new:.3g}"
    earlier = [w for w in past.full if w.end < past.updates[at]]
    later = [w for w in past.full if w.start >= past.updates[after][0]]
    slowdown = np.median(past.step[after]) / np.median(past.step[before])
    if earlier and later:
        # Units that were off for that batch go on learning, and so hide the others.
        each = later[0].step / earlier[-1].step
        slowdown = np.fmin(slowdown, np.nanmin(each, initial=math.inf))
    if slowdown < _FROZEN and not past.loss_left < KEPT_UP:
        return f"steps have since shrunk to {percent(slowdown)} of what they were"
    return None


def runaway_stepsize(past: Past, earlier: list[Finding]) -> Finding | None:
    """Steps that keep their size while the gradients die away."""
    setup, windows = past.setup, past.full
    if (
        not setup.forgets
        or setup.is_guarded
        or len(windows) < _EARLY_WINDOWS
        or past.broken_at is not None
    ):
        return None
    if not past.gradient.max() > _RUNAWAY * past.late.gradient_norm.min():
        return None
    gradient = np.array([np.median(w.gradient_norm) for w in windows])
    stepsize = np.array([np.median(w.step_norm / w.rate) for w in windows]) / gradient
    # Early on, since a later peak of the gradient holds the stepsize unusually low.
    calm = int(np.argmax(gradient[:_EARLY_WINDOWS]))
    growth, fall = stepsize[-1] / stepsize[calm], gradient[calm] / gradient[-1]
    is_running = _RUNAWAY < growth < math.inf and fall > _RUNAWAY
    if not (is_running and stepsize[-1] > stepsize[-3]):
        rebounds = (at for at, _ in spikes(past) if _is_rebound(past, at))
        if not any(_harm(past, at) for at in rebounds):
            return None
        growth = np.nanmax(stepsize) / stepsize[calm]
        fall = gradient[calm] / gradient.min()
    onset = windows[int(np.argmax(stepsize > 10 * stepsize[calm]))]
    layers = past.ranked(past.late.step / past.late.active_gradient)
    message = (
        f"The gradient has shrunk {fall:,.0f}-fold, and the optimizer has raised its "
        f"stepsize {growth:,.0f}-fold to make up for it. That is when a loss suddenly "
        "explodes."
    )
    floor = gradient[calm] / _RUNAWAY / math.sqrt(setup.sizes.sum())
    epsilon = advice.rounded(floor**2 if setup.is_epsilon_squared else floor)
    cure = advice.guard(setup, f"`epsilon={epsilon:g}`")
    todo = f"Use {cure}, which holds the stepsize down."
    return Finding(
        "runaway_stepsize",
        onset.start + 1,
        layers,
        message,
        todo,
        {"stepsize_growth": float(growth), "gradient_fall": float(fall)},
    )
