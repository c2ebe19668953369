"""A learning rate that is too high, in the four ways that it shows."""

import math

import numpy as np

from keras_adamtype.diagnosis import advice
from keras_adamtype.diagnosis.advice import percent
from keras_adamtype.diagnosis.checks.spikes import KEPT_UP, NEIGHBOURS, spikes
from keras_adamtype.diagnosis.evidence import LONG
from keras_adamtype.diagnosis.finding import Finding
from keras_adamtype.diagnosis.past import Past
from keras_adamtype.records.updates import Window

_WRECKING_DISTANCE = 3.0  # within one window, in sizes of the kernels
_WRECKING_STEP = 0.03
# Of the loss of a constant guess. Some tasks, such as text, cannot get far below it.
_KEPT_FAR_UP, _UNLEARNT = 0.85, 0.95
_EXPLOSION, _SOARED, _RISEN = 100.0, 10.0, 1.5  # times the first loss or gradient
# Of the coordinates that got a gradient at first: in any kernel, and in most.
_STILL_ALIVE, _THINNED = 0.2, 2 / 3


def rate_too_high(past: Past, earlier: list[Finding]) -> Finding | None:
    """Steps that are large beside the weights, and a loss that is the worse for it."""
    if past.broken_at is not None:
        onset = _explosion(past)
    else:
        found = (find(past) for find in (_wreck, _relapse, _setback))
        onset = next((each for each in found if each is not None), None)
    if onset is None or any(
        f.kind in ("unbounded_loss", "runaway_stepsize") for f in earlier
    ):
        return None
    # A later onset is known only to within a window or two.
    reach = 2 * LONG if onset else NEIGHBOURS
    if any(-LONG < at - onset <= reach for at, _ in spikes(past)):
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
    message = f"One update changes {layers[0]} by {percent(share)} of its size, "
    message += "where 0.1–1% is usual" if share > 0.01 else "which overshoots here"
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
        if len(gradient) < 2 * NEIGHBOURS
        else np.median(gradient[:NEIGHBOURS])
    )
    if len(gradient) < NEIGHBOURS and past.first_step > 10 * _WRECKING_STEP:
        return 0
    if not gradient[-10:].max() > _EXPLOSION * usual:
        return None
    onset = int(np.flatnonzero(gradient <= 3 * usual)[-1])
    return 0 if onset < NEIGHBOURS else onset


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
    has_thinned = past.typical(alive) < _THINNED
    is_dead = past.typical(past.late.dead_share) == 1
    peak = np.nanmax(past.loss[position:][:100], initial=0)
    has_risen = peak > _RISEN * past.first_loss > 0
    has_suffered = (moved > 1 and (has_died or has_risen)) or (is_dead and has_risen)
    if not (moved > _WRECKING_DISTANCE or has_suffered):
        return None
    is_plain = has_died or has_thinned or moved > 3 * _WRECKING_DISTANCE
    is_kept_up = past.loss_left > (KEPT_UP if is_plain else _KEPT_FAR_UP)
    if not past.guess:
        # The loss may have any floor, so the weights must bear it out.
        has_soared = peak > _SOARED * abs(past.first_loss)
        is_kept_up |= (moved > _WRECKING_DISTANCE and has_died) or (
            has_thinned and has_soared
        )
    is_hopeless = past.loss_left > _EXPLOSION or (
        is_dead and (soon is past.late or is_kept_up)
    )
    if not (is_hopeless or (past.has_had_time and is_kept_up)):
        return None
    steps = past.step[position:][: len(window)]
    onset = position + int(np.argmax(steps > _WRECKING_STEP * past.size)) - 1
    return onset if onset > NEIGHBOURS else 0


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


def _setback(past: Past) -> int | None:
    """Return 0 if the first steps raised the loss for good, to well above the guess."""
    if past.task.has_penalty or not (past.guess and past.has_had_time):
        return None
    lowest = min(map(past.loss_in, past.full[1:]), default=math.nan)
    return 0 if lowest > _RISEN * max(past.first_loss, past.guess) else None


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
