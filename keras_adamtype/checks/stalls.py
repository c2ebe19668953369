"""Whether a run is slow, which several kinds then explain."""

import math

import numpy as np

from keras_adamtype.facts.training import (
    FAR_ABOVE,
    HARDLY_BETTER,
    MUCH_LEFT,
    NO_BETTER,
    SOLVED,
    Training,
    level,
)
from keras_adamtype.facts.updates import Window

# Gradients that agree this much from batch to batch still have somewhere to go.
_AGREEMENT = 0.05
# Over the whole run, in sizes of the kernels
STILL, SHORT_WAY, LONG_WAY = 0.1, 0.3, 1.5
CREEP = 1e-4  # a step, in the same
SHRUNK = 0.2  # of the first size
SCHEDULE_ENDED = 1e-3  # of the highest rate
VANISHED = 1e-3  # of the last kernels' gradient
STRONG_DECAY = 0.1
# A steady fall keeps so much of its pace, and would gain so much in as long again.
PACE, GAIN = 0.7, 0.1
_NOISE = 5.0
_LEVEL = 0.1  # of the loss, over the last third


def shrunk(training: Training) -> np.ndarray:
    return training.kernels & (training.relative(training.late.weight) < SHRUNK)


def is_over_regularized(training: Training) -> bool:
    """Whether a penalty or weight decay has shrunk half the kernels to nothing."""
    has_pull = training.setup.has_penalty or training.optimizer.weight_decay
    return bool(has_pull and 2 * shrunk(training).sum() >= training.kernels.sum() > 0)


def lacks_gradient(training: Training, window: Window) -> np.ndarray:
    """Return which variables got no gradient, or which kernels got only zeros."""
    is_zero = (window.dead_share == 1) & (window.gradient == 0)
    return np.asarray((is_zero & training.optimizer.is_kernel) | ~window.has_gradient)


def gradient_shares(training: Training) -> np.ndarray:
    """Return each variable's first gradient, over that of the last kernels."""
    first, kernels = training.first, np.flatnonzero(training.kernels)
    # Times the weights, so that the scale of a layer's inputs drops out.
    pull = first.first_gradient * first.first_weight * np.sqrt(training.optimizer.sizes)
    return np.asarray(pull / pull[kernels[-2:]].max(initial=0))


def faint_kernels(training: Training) -> np.ndarray:
    """Return those whose gradient has vanished, if the first one and others have."""
    shares, kernels = gradient_shares(training), np.flatnonzero(training.kernels)
    faint = training.kernels & (shares > 0) & (shares < VANISHED)
    return np.asarray(
        faint & (len(kernels) > 2 and faint[kernels[0]] and faint.sum() > 1)
    )


def distance(training: Training) -> float:
    """Return how far the kernels have come, as a share of their size."""
    return training.typical(training.relative(training.late.distance))


def has_consistent_gradient(training: Training, much_left: float = MUCH_LEFT) -> bool:
    """Whether the loss leaves much to gain, and batches agree on a direction."""
    left, is_fresh = training.loss_left, training.is_fresh
    agreement = np.nanmax(training.late.agreement[training.kernels], initial=0)
    agrees = bool(agreement > _AGREEMENT)
    if not training.baseline:
        return is_fresh and agrees and not left < SOLVED
    if is_fresh and left > HARDLY_BETTER and abs(left - 1) > 1 - NO_BETTER:
        # Rare inputs can hide the agreement. Standing still is then sign enough.
        return agrees or distance(training) < STILL
    return agrees and left > (much_left if is_fresh else NO_BETTER)


def is_too_slow(training: Training) -> bool:
    """Whether at this pace the run will end near where it began."""
    is_due = training.has_had_time and not training.is_warming_up
    if not (is_due and training.kernels.any()) or is_over_regularized(training):
        return False
    if not has_consistent_gradient(training):
        return False
    late, half_way, baseline = training.late, training.half_way, training.baseline
    done, loss = late.end - training.start, training.late_loss
    to_go = max(training.last_update - late.end, 0) if training.last_update else done
    # As if every further step went the same way, and the loss fell no more slowly.
    reach = distance(training) + to_go * training.typical(training.relative(late.step))
    fall = (training.loss_in(half_way) - loss) / max(late.end - half_way.end, 1)
    # A schedule may have shrunk the latest steps, as it should.
    step = training.typical(training.relative(np.fmax(late.step, half_way.step)))
    if not baseline:
        return not step * (done + to_go) > SHORT_WAY and reach < SHORT_WAY
    if fall > 0 and loss - fall * to_go > FAR_ABOVE * baseline:
        return reach < LONG_WAY
    if training.is_fresh and training.loss_left > NO_BETTER:
        # Even the baseline has taken it long to learn.
        early = next(w for w in training.full if 4 * (w.end - training.start) >= done)
        if training.loss_in(early) > max(baseline, loss) / NO_BETTER:
            return reach < LONG_WAY
    if training.loss_left < NO_BETTER:
        has_one_gone_far = training.relative(late.distance)[training.kernels].max() > 1
        if has_one_gone_far or loss - fall * to_go < MUCH_LEFT * baseline:
            return False
    return reach < (LONG_WAY if step < CREEP and training.is_fresh else SHORT_WAY)


def has_schedule_ended(training: Training) -> bool:
    return bool(training.late.rate.max() < SCHEDULE_ENDED * training.rate.max())


def is_level(training: Training) -> bool:
    third = training.late.end - (training.count) / 3
    recent = training.loss_in(next(w for w in training.full if w.end >= third))
    return abs(recent - training.late_loss) < _LEVEL * abs(training.late_loss)


def is_falling_steadily(training: Training) -> bool:
    """Whether a longer run would gain much."""
    if not (baseline := training.baseline):
        return False
    parts = quarters(training)
    first, second, third, last = map(level, parts)
    error = math.sqrt(sum(np.nanvar(each) / max(len(each), 1) for each in parts[2:]))
    fall = third - last
    # A hard task, such as text, keeps much of its loss, but slows down from the start.
    earlier = max(second - third, (first - third) / 2)
    is_steady = fall + error > PACE * earlier
    is_clear = first - last > _NOISE * error and 4 * fall > GAIN * baseline
    return bool(is_steady and is_clear and last > MUCH_LEFT * baseline)


def quarters(training: Training) -> list[np.ndarray]:
    """Return the losses of each quarter of the run."""
    done = training.count
    quarter = np.ceil(4 * (training.updates - training.start) / done)
    return [training.loss[quarter == i] for i in (1, 2, 3, 4)]
