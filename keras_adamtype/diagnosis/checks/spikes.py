"""Finds single huge gradients, and judges whether they did harm.

`at` and `onset` are positions in the series of a `Training`.
"""

import math
from collections.abc import Iterator

import numpy as np

from keras_adamtype.diagnosis.checks.advice import format_share
from keras_adamtype.diagnosis.checks.thresholds import (
    CLIMBED,
    EXPLOSION,
    FAR_RISEN,
    HUGE_STEP,
    KEPT_UP,
)
from keras_adamtype.diagnosis.facts.training import Training
from keras_adamtype.records.updates import LONG_WINDOW, SHORT_WINDOW, level

# A spike is this many times the largest of the gradients just before it.
SPIKE = 30.0
# It did harm if the loss then rose by this share,
_HARMFUL_RISE = 0.3
# or if the steps shrank to this share of what they were.
_FROZEN = 0.05


def find(training: Training) -> Iterator[tuple[int, float]]:
    """Yield each spike's position, and its factor over the gradients before it.

    A spike right after a large step is left out, as the step is then the cause.
    """
    if training.first_step > 1:
        # The first step has ruined the weights, and any gradient may follow.
        return
    gradient = training.gradient[: training.broken_at]
    steps = training.step_norm
    # A spike needs three gradients before it to be compared with.
    for at in np.flatnonzero(gradient[3:] > SPIKE * gradient[2:-1]) + 3:
        before = _just_before(int(at))
        factor = gradient[at] / gradient[before].max()
        large_step = min(
            FAR_RISEN * np.median(steps[before]), HUGE_STEP * training.weight_norm
        )
        if SPIKE < factor < math.inf and not steps[at] > large_step:
            yield int(at), float(factor)


def near(training: Training, onset: int) -> list[int]:
    """Return the positions of the spikes that could explain harm seen from `onset`."""
    # An onset after the start is known only to within a window or two.
    latest = 2 * LONG_WINDOW if onset else SHORT_WINDOW
    return [at for at, _ in find(training) if -LONG_WINDOW < at - onset <= latest]


def _just_before(at: int) -> slice:
    """Return the positions of the short window that ends before `at`."""
    return slice(max(at - SHORT_WINDOW, 0), at)


def loss_stands_out(training: Training, at: int) -> bool:
    """Whether a spike's batch had a high loss too. If not, the loss is only steep."""
    # The first batch has none before it, so it is compared with the latest.
    others = np.abs(training.loss[_just_before(at) if at else slice(-1, None)])
    return not abs(training.loss[at]) < CLIMBED * others.max(initial=0)


def is_rebound(training: Training, at: int) -> bool:
    """Whether a spike only undoes a collapse of the gradient: no batch is to blame."""
    before = training.gradient[:at]
    early = np.median(before[:LONG_WINDOW])
    late = np.median(before[-SHORT_WINDOW:])
    is_ordinary = training.gradient[at] < SPIKE * before.max()
    return bool(training.optimizer.forgets and late < early / EXPLOSION and is_ordinary)


def describe_harm(training: Training, at: int) -> str | None:
    """Return a clause on the harm that a spike did, or None if none shows yet."""
    if training.broken_at is not None:
        broke_soon = training.broken_at - at < 4 * SHORT_WINDOW
        return "the run did not recover" if broke_soon else None
    loss = training.loss
    before = _just_before(at)
    # The gap gives the run time to recover.
    after = slice(at + 2 * SHORT_WINDOW, at + 4 * SHORT_WINDOW)
    if len(loss[after]) < SHORT_WINDOW:
        return None
    old, new = level(loss[before]), level(loss[after])
    if math.isfinite(old) and new - old > max(
        _HARMFUL_RISE * abs(old), np.nanstd(loss[before])
    ):
        old, new = training.as_logged(old), training.as_logged(new)
        return f"the loss went from {old:.3g} to {new:.3g}"
    slowdown = _slowdown(training, before, after)
    if slowdown < _FROZEN and not training.loss_left < KEPT_UP:
        return f"steps have since shrunk to {format_share(slowdown)} what they were"
    return None


def _slowdown(training: Training, before: slice, after: slice) -> float:
    """Return the size of the steps after a spike, as a share of those before it."""
    steps, updates = training.step_norm, training.updates
    overall = np.median(steps[after]) / np.median(steps[before])
    earlier = [w for w in training.full_windows if w.end < updates[before.stop]]
    later = [w for w in training.full_windows if w.start >= updates[after][0]]
    if not (earlier and later):
        return float(overall)
    # Units that were off for that batch go on learning, and so hide the others.
    by_variable = later[0].step / earlier[-1].step
    return float(np.fmin(overall, np.nanmin(by_variable, initial=math.inf)))
