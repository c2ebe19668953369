"""Runs that go wrong by too much: NaN, a rate, a batch, a loss or a stepsize."""

import math
from collections.abc import Iterator

import numpy as np

from keras_adamtype.diagnosis import advice
from keras_adamtype.diagnosis.advice import percent
from keras_adamtype.diagnosis.finding import CAUSES, KINDS, Finding
from keras_adamtype.diagnosis.past import Past, level
from keras_adamtype.records.updates import Window

# rate_too_high
_WRECKING_DISTANCE = 3.0  # within one window, in sizes of the kernels
_WRECKING_STEP = 0.03
# Of the loss of a constant guess. Some tasks, such as text, cannot get far below it.
_KEPT_UP, _KEPT_FAR_UP, _UNLEARNT = 0.3, 0.85, 0.95
_EXPLOSION, _RISEN = 100.0, 1.5  # times the first loss or gradient
_STILL_ALIVE = 0.2  # of the coordinates that got a gradient at first
# gradient_spike
_SPIKE = 30.0  # times the largest of the gradients before it
_NEIGHBOURS = 25
_HARM = 1.3  # times the loss before it
_FROZEN = 0.05  # of the steps before it
# unbounded_loss
_FAR_BELOW = 30.0  # times the size and the noise of the first losses
# runaway_stepsize
_RUNAWAY, _COLLAPSE = 1000.0, 100.0
_EARLY_WINDOWS = 8


def non_finite(past: Past, earlier: list[Finding]) -> Finding | None:
    if (at := past.broken_at) is None:
        return None
    step, window = int(past.updates[at]), past.window_of(at)
    layers = past.ranked(np.zeros(len(window.step)), ~np.isfinite(window.peak_gradient))
    if math.isfinite(past.gradient[at]):
        layers, message = [], f"The loss was first NaN or infinite at step {step}."
    else:
        where = ", ".join(layers[:3]) + " and more" * (len(layers) > 3)
        message = f"The gradient was first NaN or infinite at step {step}, in {where}."
    causes = [f for f in earlier if f.kind in CAUSES]
    if causes:
        message += (
            f" This follows from the finding before: {KINDS[causes[0].kind].lower()}."
        )
        todo = "Cure that first."
    elif math.isfinite(past.loss[at]):
        message += " The loss itself was finite."
        root = (
            "for a square root, a norm or a logarithm taken at 0, in the loss or a "
            "layer, and add a small constant such as 1e-7 inside it."
        )
        todo = f"Look {root}"
        # On some devices ReLU turns a NaN into 0, which spares all the layers after it.
        are_spared = np.isfinite(window.peak_gradient[past.setup.is_kernel])
        if are_spared.size and are_spared[-1]:
            todo = (
                f"Check the inputs of update {step:,} with `np.isfinite`: a ReLU can "
                f"hide a NaN from the loss. If they are clean, look {root}"
            )
    elif step == 1:
        message += " No step had been taken, so the learning rate is not the cause."
        todo = (
            "Check the inputs and targets with `np.isfinite`. A constant column that "
            "was standardized is a common source."
        )
    else:
        message += (
            " Nothing was growing before it, so the learning rate is not the cause."
        )
        todo = f"Check the batch of update {step:,} with `np.isfinite`, targets too."
    return Finding(
        "non_finite",
        step,
        layers,
        message,
        todo,
        {"loss_was_finite": float(math.isfinite(past.loss[at]))},
    )


def rate_too_high(past: Past, earlier: list[Finding]) -> Finding | None:
    """Steps that are large beside the weights, and a loss that is the worse for it."""
    if past.broken_at is not None:
        onset = _explosion(past)
    elif (onset := _wreck(past)) is None:
        onset = _relapse(past)
    if onset is None or any(
        f.kind in ("unbounded_loss", "runaway_stepsize") for f in earlier
    ):
        return None
    if any(
        at <= onset + _NEIGHBOURS
        for at, _ in _spikes(past)
        if at > onset - 4 * _NEIGHBOURS
    ):
        return None
    window, rate = past.window_of(onset), float(past.window_of(onset).rate.max())
    steps = past.relative(
        np.fmax(
            window.first_step,
            np.where(window.step < np.inf, window.step, 0) * (past.broken_at is None),
        )
    )
    layers, suggested = past.ranked(steps), advice.lower_rate(past, rate)
    if not layers:
        return None
    share = float(steps[past.setup.names.index(layers[0])])
    message = (
        f"One update changes {layers[0]} by {percent(share)} of its size, where "
        "0.1–1% is usual"
    )
    peak = np.nanmax(past.loss[: past.broken_at], initial=-math.inf)
    if peak > 3 * past.first_loss > 0:
        first, peak = past.as_logged(past.first_loss), past.as_logged(peak)
        message += f", and the loss rose from {first:.3g} to {peak:.3g}."
    elif math.isfinite(past.late_loss):
        message += f", and the loss stays up at {past.as_logged(past.late_loss):.3g}."
    else:
        message += "."
    figures = {"update_to_weight": share, "learning_rate": rate}
    if suggested is None:
        todo = (
            f"The loss was {past.as_logged(past.first_loss):.3g} before any step, so "
            "the data is far too large: standardize the inputs, and any numeric "
            "targets."
        )
    else:
        figures["suggested_learning_rate"] = suggested
        todo = f"Start again with learning_rate={suggested:g} (now {rate:.3g})."
        if not past.setup.is_adaptive and suggested < 1e-4:
            todo += (
                " It must be so low because inputs or targets are large: scale them to "
                "about 1 and a usual rate will do."
            )
    return Finding(
        "rate_too_high", int(past.updates[onset]), layers, message, todo, figures
    )


def _explosion(past: Past) -> int | None:
    """Return where the gradient began the climb that ended in NaN, if it climbed."""
    gradient = past.gradient[: past.broken_at]
    if not len(gradient):
        return None
    usual = (
        gradient[0]
        if len(gradient) < 2 * _NEIGHBOURS
        else np.median(gradient[:_NEIGHBOURS])
    )
    first_step = past.typical(past.relative(past.first.first_step))
    if len(gradient) < _NEIGHBOURS and first_step > 10 * _WRECKING_STEP:
        return 0
    if not gradient[-10:].max() > _EXPLOSION * usual:
        return None
    onset = int(np.flatnonzero(gradient <= 3 * usual)[-1])
    return 0 if onset < _NEIGHBOURS else onset


def _wreck(past: Past) -> int | None:
    """Return where the steps first were violent, if the run is the worse for it."""
    if not (violent := _first_violent_window(past)):
        return None
    window, size, distance = violent
    position = int(np.searchsorted(past.updates, window.start + 1))
    soon = next((w for w in past.full if w.end - window.start >= 100), None)
    if soon is None:
        return None
    moved = past.typical((soon.distance - distance) / size)
    alive = (1 - past.late.dead_share) / (1 - past.first.dead_share)
    has_died = bool((alive[past.kernels] < _STILL_ALIVE).any())
    is_dead = past.typical(past.late.dead_share) == 1
    peak = np.nanmax(past.loss[position:][:100], initial=0)
    has_risen = peak > _RISEN * past.first_loss > 0
    has_suffered = (moved > 1 and (has_died or has_risen)) or (is_dead and has_risen)
    if not (moved > _WRECKING_DISTANCE or has_suffered):
        return None
    is_plain = has_died or moved > 3 * _WRECKING_DISTANCE
    is_kept_up = past.loss_left > (_KEPT_UP if is_plain else _KEPT_FAR_UP)
    if not past.guess:
        # The loss may have any floor, so the weights must bear it out.
        is_kept_up = is_kept_up or (moved > _WRECKING_DISTANCE and has_died)
    is_hopeless = past.loss_left > _EXPLOSION or (
        is_dead and (soon is past.late or is_kept_up)
    )
    if not (is_hopeless or (past.has_had_time and is_kept_up)):
        return None
    steps = past.step[position:][: len(window)]
    onset = position + int(np.argmax(steps > _WRECKING_STEP * past.size)) - 1
    return onset if onset > _NEIGHBOURS else 0


def _relapse(past: Past) -> int | None:
    """Return where large steps began to undo all that had been learnt."""
    guess = past.guess
    if not (guess and past.has_had_time and past.loss_left > _UNLEARNT):
        return None
    best = min(past.full, key=past.loss_in)
    steps = past.relative(np.array([w.step for w in past.full if w.end >= best.end]))
    is_relapse = (
        past.loss_in(best) < _KEPT_FAR_UP * guess
        and past.typical_by_row(steps).max() > _WRECKING_STEP / 2
        and past.late.start > best.end
        and past.loss_in(past.full[-2]) > _UNLEARNT * guess
    )
    return int(np.searchsorted(past.updates, best.end)) if is_relapse else None


def _first_violent_window(past: Past) -> tuple[Window, np.ndarray, np.ndarray] | None:
    """Return it, with the weights' sizes and distances before it."""
    windows, first = past.windows, past.first.first_weight
    sizes = np.fmax([first, *(w.weight for w in windows[:-1])], first)
    distances = np.array([0 * first, *(w.distance for w in windows)])
    steps = np.fmax([w.step for w in windows], [w.first_step for w in windows])
    is_violent = (past.typical_by_row(steps / sizes) > _WRECKING_STEP) | (
        past.typical_by_row(np.diff(distances, axis=0) / sizes) > 1
    )
    i = int(is_violent.argmax())
    return (windows[i], sizes[i], distances[i]) if is_violent[i] else None


def _spikes(past: Past) -> Iterator[tuple[int, float]]:
    """Yield where a gradient dwarfs those before it, after an ordinary step."""
    gradient = past.gradient[: past.broken_at]
    for at in np.flatnonzero(gradient[3:] > _SPIKE * gradient[2:-1]) + 3:
        before = slice(max(at - _NEIGHBOURS, 0), at)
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
    for at, times in _spikes(past):
        if not _is_rebound(past, at) and (harm := _harm(past, at)):
            step, window = int(past.updates[at]), past.window_of(at)
            layers = past.ranked(window.peak_gradient, window.has_gradient)
            message = (
                f"The gradient of update {step:,} was {times:,.0f} times the largest "
                f"of those before it, most of all in {layers[0]}, and {harm}."
            )
            todo = "Look for an outlier in that batch's inputs or targets."
            if not past.setup.is_guarded:
                usual = advice.rounded(3 * past.gradient[at] / times)
                cure = advice.guard(past.setup, f"`global_clipnorm={usual:g}`")
                todo += f" To ride out such batches, use {cure}."
            return Finding(
                "gradient_spike", step, layers, message, todo, {"times": times}
            )
    return None


def _is_rebound(past: Past, at: int) -> bool:
    """Whether a spike only undoes a collapse of the gradient: no batch is to blame."""
    before = past.gradient[:at]
    has_collapsed = (
        np.median(before[-_NEIGHBOURS:]) < np.median(before[:100]) / _COLLAPSE
    )
    is_ordinary = past.gradient[at] < _SPIKE * before.max()
    return bool(past.setup.forgets and has_collapsed and is_ordinary)


def _harm(past: Past, at: int) -> str | None:
    if past.broken_at is not None:
        return (
            "the run did not recover" if past.broken_at - at < 4 * _NEIGHBOURS else None
        )
    before = slice(max(at - _NEIGHBOURS, 0), at)
    after = slice(at + 2 * _NEIGHBOURS, at + 4 * _NEIGHBOURS)
    if len(past.loss[after]) < _NEIGHBOURS:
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
    if slowdown < _FROZEN and not past.loss_left < _KEPT_UP:
        return f"steps have since shrunk to {percent(slowdown)} of what they were"
    return None


def unbounded_loss(past: Past, earlier: list[Finding]) -> Finding | None:
    loss = past.loss[: past.broken_at]
    known = loss[np.isfinite(loss)]
    if not known.size:
        return None
    recent = float(np.median(known[-min(_NEIGHBOURS, len(known) // 3 + 1) :]))
    if past.task.is_cross_entropy and recent < -1e-3 and len(known) >= 10:
        message = f"A cross-entropy cannot be negative, but this one is {recent:.3g}."
        todo = (
            "Check the labels' range: they must lie between 0 and 1, so two classes "
            "are written 0 and 1."
        )
        at = int(np.argmax(loss < 0))
    else:
        opening = known[: min(10, len(known) // 4 + 1)]
        scale = abs(opening[0]) + np.median(
            np.abs(np.diff(opening, append=opening[-1]))
        )
        thirds = (
            [np.median(part) for part in np.array_split(known, 3)]
            if len(known) >= 3
            else [0, 0, 0]
        )
        is_speeding = thirds[1] - thirds[2] > 0.8 * (thirds[0] - thirds[1]) > 0
        has_grown = not past.typical(past.relative(past.late.weight)) < 1.5
        if not (recent < -_FAR_BELOW * scale and is_speeding and has_grown):
            return None
        message = (
            f"The loss has gone from {known[0]:.3g} to {recent:.3g}, and keeps falling "
            "as the weights grow."
        )
        todo = "Check the sign of the loss, and that the output's activation bounds it."
        at = int(np.argmax(loss < -scale))
    layers = past.ranked(past.relative(past.late.weight))
    return Finding(
        "unbounded_loss", int(past.updates[at]), layers, message, todo, {"loss": recent}
    )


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
        rebounds = (at for at, _ in _spikes(past) if _is_rebound(past, at))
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
