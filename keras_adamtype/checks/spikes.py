"""Where one gradient dwarfs those before it, and what came of that."""

import math
from collections.abc import Iterator

import numpy as np

from keras_adamtype.checks.advice import part_of
from keras_adamtype.facts.journal import LONG_WINDOW
from keras_adamtype.facts.training import Training, level

NEIGHBOURS = 25  # the updates that one is compared with
KEPT_UP = 0.25  # of the baseline
SPIKE = 30.0  # times the largest of the gradients before it
HARM = 0.3  # of the loss before it
FROZEN = 0.05  # of the steps before it
COLLAPSE = 100.0
_STOOD_OUT = 3.0  # times the losses before it
# An ordinary step is under this many times the last ones, and this share of the size.
_ORDINARY_TIMES, _ORDINARY_SHARE = 10, 0.1


def spikes(training: Training) -> Iterator[tuple[int, float]]:
    """Yield the position of each spike after an ordinary step, and its factor."""
    if training.first_step > 1:
        # The first step has wrecked the weights, and any gradient may follow.
        return
    gradient, steps = training.gradient[: training.broken_at], training.step_norm
    for at in np.flatnonzero(gradient[3:] > SPIKE * gradient[2:-1]) + 3:
        before = just_before(int(at))
        times = gradient[at] / gradient[before].max()
        usual = _ORDINARY_TIMES * np.median(steps[before])
        is_large = steps[at] > min(usual, _ORDINARY_SHARE * training.size)
        if SPIKE < times < math.inf and not is_large:
            yield int(at), float(times)


def is_near(spike: float, onset: int) -> bool:
    # A later onset is known only to within a window or two.
    return -LONG_WINDOW < spike - onset <= (2 * LONG_WINDOW if onset else NEIGHBOURS)


def near(training: Training, onset: int) -> list[int]:
    return [at for at, _ in spikes(training) if is_near(at, onset)]


def just_before(at: int) -> slice:
    return slice(max(at - NEIGHBOURS, 0), at)


def stands_out(training: Training, at: int) -> bool:
    """Whether a spike's loss was high too. Otherwise the model met a cliff."""
    others = np.abs(training.loss[just_before(at) if at else slice(-1, None)])
    return not abs(training.loss[at]) < _STOOD_OUT * others.max(initial=0)


def is_rebound(training: Training, at: int) -> bool:
    """Whether a spike only undoes a collapse of the gradient: no batch is to blame."""
    before = training.gradient[:at]
    early, late = np.median(before[:LONG_WINDOW]), np.median(before[-NEIGHBOURS:])
    is_ordinary = training.gradient[at] < SPIKE * before.max()
    return bool(training.optimizer.forgets and late < early / COLLAPSE and is_ordinary)


def harm(training: Training, at: int) -> str | None:
    if training.broken_at is not None:
        is_soon = training.broken_at - at < 4 * NEIGHBOURS
        return "the run did not recover" if is_soon else None
    loss, steps = training.loss, training.step_norm
    before, after = just_before(at), slice(at + 2 * NEIGHBOURS, at + 4 * NEIGHBOURS)
    if len(loss[after]) < NEIGHBOURS:
        return None
    old, new = level(loss[before]), level(loss[after])
    if math.isfinite(old) and new - old > max(HARM * abs(old), np.nanstd(loss[before])):
        old, new = training.as_logged(old), training.as_logged(new)
        return f"the loss went from {old:.3g} to {new:.3g}"
    earlier = [w for w in training.full if w.end < training.updates[at]]
    later = [w for w in training.full if w.start >= training.updates[after][0]]
    slowdown = np.median(steps[after]) / np.median(steps[before])
    if earlier and later:
        # Units that were off for that batch go on learning, and so hide the others.
        each = later[0].step / earlier[-1].step
        slowdown = np.fmin(slowdown, np.nanmin(each, initial=math.inf))
    if slowdown < FROZEN and not training.loss_left < KEPT_UP:
        return f"steps have since shrunk to {part_of(slowdown)} what they were"
    return None
