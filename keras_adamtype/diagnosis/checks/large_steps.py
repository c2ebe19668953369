"""Finds training steps that are too large, and judges whether they damaged the model.

`at` and the onsets are positions in the series of a `Training`.
"""

from dataclasses import dataclass

import numpy as np

from keras_adamtype.diagnosis.checks import probes, spikes, stalls
from keras_adamtype.diagnosis.checks.thresholds import (
    DAMAGING_STEP,
    EXPLOSION,
    FAR_RISEN,
    KEPT_FAR_UP,
    KEPT_UP,
    RISEN,
    USUAL_STEP,
)
from keras_adamtype.diagnosis.facts.journal import Window
from keras_adamtype.diagnosis.facts.training import Training
from keras_adamtype.records.updates import LONG_WINDOW, SHORT_WINDOW

# Kernels that move this many times their size within a long window are damaged.
_DAMAGING_DISTANCE = 3.0
# Shares of the coordinates that got a gradient at first, and still do. Below the
# first a kernel has died. Below the second, in the median kernel, units are lost.
_STILL_ALIVE = 0.2
_MOSTLY_ALIVE = 2 / 3


@dataclass(frozen=True)
class LargeSteps:
    """The first stretch of oversized steps in a run.

    Attributes:
        window: The window in which they began.
        position: Where they began, or 0 if that was near the start.
        size: Each variable's size before that window.
        distance: How far each variable had moved from its initial value by then.
    """

    training: Training
    window: Window
    position: int
    size: np.ndarray
    distance: np.ndarray

    def moved_by(self, later: Window) -> float:
        """Return how far the kernels had moved on by a later window, in their sizes."""
        return self.training.kernel_median((later.distance - self.distance) / self.size)


def find_first(training: Training) -> LargeSteps | None:
    """Return the first window whose steps were too large for the kernels, if any."""
    windows = training.windows
    initial = training.first.first_weight
    # These have a row for each window, and a column for each variable.
    sizes = np.fmax([initial, *(w.weight for w in windows[:-1])], initial)
    steps = np.fmax([w.step for w in windows], [w.first_step for w in windows])
    # This has one more row, for the start.
    distances = np.array([0 * initial, *(w.distance for w in windows)])
    step_shares = training.kernel_median_by_row(steps / sizes)
    moved_shares = training.kernel_median_by_row(np.diff(distances, axis=0) / sizes)
    is_too_large = (step_shares > DAMAGING_STEP) | (moved_shares > 1)
    if not is_too_large.any():
        return None
    index = int(is_too_large.argmax())
    window = windows[index]
    is_large = window.step_norm > DAMAGING_STEP * training.weight_norm
    at = training.position_after(window.start - 1) + int(is_large.argmax())
    onset = at if at > SHORT_WINDOW else 0
    return LargeSteps(training, window, onset, sizes[index], distances[index])


def largest_since(training: Training, at: int) -> float:
    """Return the largest median step of any window since `at`, in kernel sizes."""
    steps = [w.step for w in training.windows if w.end >= training.updates[at]]
    shares = training.relative_to_weights(np.array(steps))
    return float(training.kernel_median_by_row(shares).max())


def _share_alive(training: Training) -> np.ndarray:
    """Return each variable's coordinates with a gradient now, over those at first."""
    return (1 - training.late.dead_share) / (1 - training.first.dead_share)


def has_lost_units(training: Training) -> bool:
    """Whether the median kernel has lost the gradient of a third of its coordinates."""
    return training.kernel_median(_share_alive(training)) < _MOSTLY_ALIVE


def damage_onset(training: Training) -> int | None:
    """Return where large steps began to damage the model, if they surely have."""
    if (large := find_first(training)) and _has_damaged(training, large):
        return large.position
    if (
        _has_raised_the_loss(training)
        or _has_destroyed_features(training)
        or _has_killed_all_units(training)
    ):
        return 0
    return None


def _has_damaged(training: Training, large: LargeSteps) -> bool:
    """Whether the `large` steps threw the weights far, and the loss has stayed up."""
    start = large.window.start
    soon_after = next(
        (w for w in training.full_windows if w.end - start >= LONG_WINDOW), None
    )
    if soon_after is None:
        return False
    moved = large.moved_by(soon_after)
    has_dead_kernel = bool(
        (_share_alive(training)[training.kernels] < _STILL_ALIVE).any()
    )
    is_all_dead = training.kernel_median(training.late.dead_share) == 1
    losses = training.loss[training.position_after(start) :][:LONG_WINDOW]
    peak_loss = np.nanmax(losses, initial=0)
    loss_has_risen = peak_loss > RISEN * training.first_loss > 0
    if not (
        moved > _DAMAGING_DISTANCE
        or (moved > 1 and (has_dead_kernel or loss_has_risen))
        or (is_all_dead and loss_has_risen)
    ):
        return False

    shows_damage = has_dead_kernel or has_lost_units(training)
    is_kept_up = training.loss_left > (KEPT_UP if shows_damage else KEPT_FAR_UP)
    if not training.baseline:
        # The loss may have any floor, so go by the weights.
        has_exploded = peak_loss > FAR_RISEN * abs(training.first_loss)
        is_kept_up |= moved > _DAMAGING_DISTANCE and has_dead_kernel
        is_kept_up |= has_lost_units(training) and has_exploded
    is_hopeless = is_all_dead and (soon_after is training.late or is_kept_up)
    return (
        is_hopeless
        or training.loss_left > EXPLOSION
        or (training.has_had_time and is_kept_up)
    )


def _has_raised_the_loss(training: Training) -> bool:
    """Whether the first steps raised the loss for good, well above the baseline."""
    if training.setup.has_penalty or not (training.baseline and training.has_had_time):
        return False
    lowest = min(map(training.loss_in, training.full_windows[1:]), default=0)
    return lowest > RISEN * max(training.first_loss, training.baseline)


def _has_destroyed_features(training: Training) -> bool:
    """Whether linear probes show that the steps, and no single batch, did damage."""
    is_stuck_after_large_step = (
        training.first_step > DAMAGING_STEP and probes.is_stuck_by_its_steps(training)
    )
    if not (is_stuck_after_large_step or probes.destroyed_features(training)):
        return False
    return not (any(spikes.find(training)) or stalls.faint_kernels(training).any())


def _has_killed_all_units(training: Training) -> bool:
    """Whether the first steps were large, and soon left no gradient at all."""
    first = training.first
    soon_after = training.windows[: LONG_WINDOW // SHORT_WINDOW][-1]
    has_died = training.kernel_median(first.dead_share) < _STILL_ALIVE and all(
        training.kernel_median(window.dead_share) == 1
        for window in (soon_after, training.late)
    )
    step_share = training.kernel_median(training.relative_to_weights(first.step))
    return (
        has_died
        and step_share > USUAL_STEP
        and training.is_near_baseline
        and training.count >= LONG_WINDOW
    )
