"""Whether a run is slow. What makes it so is for a trial to say, as a rule."""

import math

import numpy as np

from keras_adamtype.diagnosis.facts.journal import Window
from keras_adamtype.diagnosis.facts.training import (
    HARDLY_BETTER,
    MUCH_LEFT,
    NO_BETTER,
    SHORTEST_RUN,
    SOLVED,
    Training,
)
from keras_adamtype.records.updates import level

# Gradients that agree this much from batch to batch still have somewhere to go.
_AGREEMENT = 0.05
# Over the whole run, in sizes of the kernels
NOWHERE, STILL, SHORT_WAY = 0.01, 0.1, 0.3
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


def reach(training: Training) -> float:
    """Return how far they will have come, if all further steps lead the same way."""
    step = training.typical(training.relative(training.late.step))
    return distance(training) + training.updates_left * step


def is_too_slow(training: Training) -> bool:
    """Whether at this pace the run will end near where it began."""
    is_due = training.has_had_time and not training.is_warming_up
    if not (is_due and training.kernels.any()) or is_over_regularized(training):
        return False
    late, half_way, loss = training.late, training.half_way, training.late_loss
    fall = (training.loss_in(half_way) - loss) / max(late.end - half_way.end, 1)
    end, baseline = loss - fall * training.updates_left, training.baseline
    will_learn = baseline and loss < NO_BETTER * baseline and end < MUCH_LEFT * baseline
    is_short = reach(training) < SHORT_WAY
    if not baseline:
        # As in a GAN, large steps may lead back and forth on purpose.
        step = training.typical(training.relative(np.fmax(late.step, half_way.step)))
        is_short &= not step * (training.count + training.updates_left) > SHORT_WAY
    return is_short and has_consistent_gradient(training) and not will_learn


def suspects(training: Training) -> list[str]:
    """Return the parts, beside the rate and the run's length, that may hold it back."""
    setup, decay = training.setup, training.optimizer.weight_decay
    # A new head makes a pretrained model look fresh.
    is_trained = training.is_pretrained or not training.is_fresh
    is_there = {
        "your loss": setup.has_own_loss,
        "the weights of the losses": len(setup.outputs) > 1,
        "the penalty": setup.has_penalty or decay > STRONG_DECAY,
        "the schedule": setup.rate_setter,
        "the frozen layers": setup.is_partly_frozen,
        "the dropout or augmentation": setup.has_strong_noise,
        "a rate too high for trained weights": is_trained,
    }
    return [name for name in is_there if is_there[name]]


def has_schedule_ended(training: Training) -> bool:
    return bool(training.late.rate.max() < SCHEDULE_ENDED * training.rate.max())


def is_level(training: Training) -> bool:
    third = training.late.end - training.count / 3
    earlier = training.full[:-1] or training.full
    recent = training.loss_in(next((w for w in earlier if w.end >= third), earlier[-1]))
    return abs(recent - training.late_loss) < _LEVEL * abs(training.late_loss)


def has_ended_early(training: Training) -> bool:
    """Whether `fit` has used up its epochs with the loss still falling steadily."""
    is_at_the_end = training.is_over and training.step >= (training.last_update or 0)
    # One `fit` after another is a loop, which has not stopped.
    is_at_the_end &= not (training.is_continued or training.setup.is_stopped)
    # An automatic decay lowers the loss to the very end, however long the run is.
    is_due = training.count >= SHORTEST_RUN and not training.optimizer.is_auto
    return is_at_the_end and is_due and is_falling_steadily(training)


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
