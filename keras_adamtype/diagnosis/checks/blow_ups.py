"""Detects whether a run has blown up, since when, and whether its rate is to blame.

The checks report only the blow-ups that are certain. Recovery acts on the first sign.
Losses count from their lowest value, so an added constant or a factor changes nothing.

`at` and `first` are positions in the series of a `Training`. `first` is the earliest
one that is searched. The *level* of the loss is its median over a block of updates.
"""

import enum
import math
from dataclasses import dataclass

import numpy as np

from keras_adamtype.diagnosis.checks import large_steps, spikes
from keras_adamtype.diagnosis.checks.spikes import SPIKE
from keras_adamtype.diagnosis.checks.thresholds import (
    BLOCK,
    CLIMBED,
    DAMAGING_STEP,
    EXPLOSION,
    FAR_RISEN,
    HUGE_STEP,
    KEPT_FAR_UP,
    RISEN,
)
from keras_adamtype.diagnosis.facts.training import NO_BETTER, Training
from keras_adamtype.records.updates import LONG_WINDOW, SHORT_WINDOW

# A batch is corrupt if its gradient is this many times the largest so far. The weight
# of a rare class stays below that.
_CORRUPT = 1e4
# With outliers in this many batches, they belong to the data.
_GENUINE_OUTLIERS = 5
# A loss, or a level, has lasted once it holds this many times in a row.
_LASTING = 3
# The share of its progress that a run may give up and still be near its best,
_NEAR_BEST = 0.2
# and the share at which the progress is lost.
_LOST = 0.6
# Gradients with this `Window.agreement` all lead the same way.
_AGREED = 0.5


class Blame(enum.IntEnum):
    """How soon recovery should take the learning rate for the cause of a blow-up.

    The value is the number of times that it must happen first. `DATA` means never.
    The vote between processes takes the highest value.
    """

    DATA = 0
    RATE = 1
    RATE_IF_AGAIN = 2
    RATE_IF_REPEATED = 3


@dataclass(frozen=True)
class BlowUp:
    """One sign that a run has blown up.

    Attributes:
        kind: `rate_too_high`, `gradient_spike`, `loss_spike` or `non_finite`.
        step: The first update that may have done harm.
        blame: Whether the data or the learning rate is the likely cause.
        sign: What was observed, as a clause for a message.
        is_certain: Whether the evidence is strong enough for a finding.
        rise: For a loss that stays up, by how much it rose. Harder data or another
            loss function may explain such a rise too.
        level: The value at which that loss stays, as Keras logs it.
    """

    kind: str
    step: int
    blame: Blame
    sign: str
    is_certain: bool = False
    rise: float | None = None
    level: float = 0.0


@np.errstate(all="ignore")
def find(training: Training, since: int = 0, is_steady: bool = True) -> list[BlowUp]:
    """Return the signs of a blow-up after update `since`, the clearest first.

    Pass `is_steady=False` if the task has changed during the run, so that its first
    loss and its baseline no longer apply.
    """
    first = training.position_after(since)
    if first == len(training.updates):
        return []
    if not training.baseline and math.isfinite(training.first_loss):
        # The floor is unknown. The first gradients hint at how far the loss can fall.
        reach = HUGE_STEP * training.weight_norm * training.gradient[:BLOCK].min()
        floor = np.fmin(training.first_loss - reach, np.nanmin(training.loss))
        training = training.with_lowest_loss(training.as_logged(floor))
    signs = [_huge_gradient(training, first)]
    if training.broken_at is not None:
        signs.append(_non_finite(training, first, training.broken_at))
    else:
        signs += [_exploding_loss(training, first), _lost_progress(training, first)]
        if is_steady:
            signs.append(_oversized_steps(training))
    return [sign for sign in signs if sign and sign.step > since]


def is_near_best(training: Training, since: int) -> bool:
    """Whether the loss is near its best since update `since`: a state worth keeping."""
    _, progress_lost = _loss_levels(training, training.position_after(since))
    return not progress_lost[-1] > _NEAR_BEST


def _huge_gradient(training: Training, first: int) -> BlowUp | None:
    """Find a gradient far beyond all others, unless the data has many outliers."""
    all_targets = [output.targets for output in training.setup.outputs]
    if any(targets.outliers >= _GENUINE_OUTLIERS for targets in all_targets):
        return None
    corrupt = SPIKE if any(targets.flaw for targets in all_targets) else _CORRUPT
    gradient = training.gradient[: training.broken_at]
    factors = _factors_over_the_others(gradient)
    # The step that a gradient causes is recorded at the next position.
    caused_steps = np.r_[training.step_norm[1:], 0][: len(factors)]
    threw_weights = caused_steps > training.weight_norm
    is_huge = (factors > np.where(threw_weights, SPIKE, corrupt)) & (factors < math.inf)
    for at in first + np.flatnonzero(is_huge[first:]):
        factor = factors[at]
        is_fatal = training.broken_at is not None or threw_weights[at]
        # Only time tells a stretch of corrupt batches from a loss of another scale.
        has_passed = gradient[-1] < gradient[at] / math.sqrt(factor)
        is_due = is_fatal or has_passed or at + 1 == len(gradient)
        is_isolated = at > 0 and has_passed and factor > _CORRUPT
        # From a start near zero, healthy gradients grow as fast, but the loss does not.
        if not (is_isolated or (is_due and spikes.loss_stands_out(training, int(at)))):
            continue
        is_early_sgd = at < SHORT_WINDOW and not training.optimizer.is_adaptive
        follows_huge_step = training.step_norm[at] > HUGE_STEP * training.weight_norm
        if is_early_sgd or factor < corrupt or follows_huge_step:
            kind, blame = "loss_spike", Blame.RATE_IF_REPEATED
        else:
            kind, blame = "gradient_spike", Blame.DATA
        sign = f"the gradient was {factor:.2g} times the largest of the others"
        is_certain = bool(is_fatal or factor > EXPLOSION * _CORRUPT)
        return BlowUp(kind, int(training.updates[at]), blame, sign, is_certain)
    return None


def _factors_over_the_others(gradient: np.ndarray) -> np.ndarray:
    """Return each gradient norm divided by the largest one before it.

    The first has none before it. Its factor is the largest by which a few opening
    gradients all exceed every later one.
    """
    counts = range(1, min(len(gradient), BLOCK))
    opening = max((gradient[:k].min() / gradient[k:].max() for k in counts), default=0)
    return np.asarray(
        np.r_[opening, gradient[1:] / np.maximum.accumulate(gradient)[:-1]]
    )


def _non_finite(training: Training, first: int, at: int) -> BlowUp:
    """Describe the NaN or infinity at `at`, dated from the climb that led to it."""
    kind, blame = "non_finite", Blame.DATA
    sign = "the loss or the gradient was NaN or infinite"
    if (onset := _explosion_onset(training)) is not None:
        at = onset
        sign = "the gradient began to grow until it was NaN or infinite"
        kind, blame = _kind_and_blame(training, at, suspects_rate=True)
    elif training.step_norm[at] > training.weight_norm:
        kind, blame = "loss_spike", Blame.RATE_IF_REPEATED
    step = int(training.updates[max(at, first)])
    return BlowUp(kind, step, blame, sign, is_certain=True)


def _explosion_onset(training: Training) -> int | None:
    """Return where the gradient began the climb that ended in NaN, if it climbed."""
    gradient = training.gradient[: training.broken_at]
    if not len(gradient):
        return None
    if len(gradient) < SHORT_WINDOW and training.first_step > FAR_RISEN * DAMAGING_STEP:
        return 0
    is_short = len(gradient) < 2 * SHORT_WINDOW
    usual = gradient[0] if is_short else np.median(gradient[:SHORT_WINDOW])
    if not gradient[-BLOCK:].max() > EXPLOSION * usual:
        return None
    onset = int(np.flatnonzero(gradient <= CLIMBED * usual)[-1])
    return 0 if onset < SHORT_WINDOW else onset


def _kind_and_blame(
    training: Training, at: int, suspects_rate: bool
) -> tuple[str, Blame]:
    """Classify harm that began at `at`. A spike nearby clears the learning rate."""
    if spikes.near(training, at):
        return "gradient_spike", Blame.RATE_IF_AGAIN
    if not suspects_rate:
        return "loss_spike", Blame.RATE_IF_AGAIN
    # Under SGD a corrupt first batch gives a huge step too, so retry before a cut.
    huge = (1 if len(training.loss) < SHORT_WINDOW else SPIKE) * training.weight_norm
    began_with_huge_step = at == 0 and training.step_norm[:2].max() > huge
    if began_with_huge_step and not training.optimizer.is_adaptive:
        return "rate_too_high", Blame.RATE_IF_REPEATED
    return "rate_too_high", Blame.RATE


def _lasting_rise(
    training: Training, at: int, before: float, *, suspects_rate: bool, is_certain: bool
) -> BlowUp | None:
    """Describe a loss that has stayed up since `at`, where its value was `before`."""
    if any(spikes.loss_stands_out(training, k) for k in spikes.near(training, at)):
        # Learning rare samples raises the loss of the others, and may be worth it.
        return None
    now = float(np.median(training.loss[at:][-_LASTING * BLOCK :]))
    old, new = training.as_logged(before), training.as_logged(now)
    if now > (before if at else RISEN * before):
        rise = now - before
        sign = f"the loss began to rise from {old:.3g} to {new:.3g}"
    else:
        rise = 0
        sign = f"very large steps began, and left the loss up at {new:.3g}"
    kind, blame = _kind_and_blame(training, at, suspects_rate)
    return BlowUp(kind, int(training.updates[at]), blame, sign, is_certain, rise, new)


def _exploding_loss(training: Training, first: int) -> BlowUp | None:
    """Find where the loss began a climb to a hundred times its starting value."""
    loss = training.loss[first:]
    before = max(training.first_loss, training.baseline or 0, loss[0])
    if not loss[-_LASTING:].min() > EXPLOSION * before > 0:
        return None
    last_calm = first + int(np.flatnonzero(~(loss > RISEN * before))[-1])
    at = last_calm if last_calm > SHORT_WINDOW else first
    return _lasting_rise(training, at, before, suspects_rate=True, is_certain=False)


@np.errstate(all="ignore")
def _loss_levels(training: Training, first: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the levels of the loss, and the share of the progress lost at each.

    The levels begin with the single loss at `first`. The share is 0 at the best level,
    and 1 at the baseline, or at the first loss if the run never got clear of that.
    """
    loss = training.loss[min(first, len(training.loss) - 1) :]
    blocks = loss[len(loss) % BLOCK :].reshape(-1, BLOCK)
    levels = np.r_[loss[0], np.median(blocks, axis=1)]
    best = np.fmin.reduce(levels)
    untrained = training.baseline
    if not (untrained and best < KEPT_FAR_UP * untrained):
        untrained = max(training.first_loss, loss[0])
    return levels, (levels - best) / (untrained - best)


def _lost_progress(training: Training, first: int) -> BlowUp | None:
    """Find where the loss gave up most of its progress, and has not regained it."""
    levels, lost = _loss_levels(training, first)
    if len(lost) <= _LASTING or not _LOST < lost[-_LASTING:].min() < math.inf:
        return None
    last_calm = int(np.flatnonzero(lost < _NEAR_BEST)[-1])
    at = len(training.loss) - BLOCK * (len(lost) - last_calm) if last_calm else first
    around = training.loss[max(at - _LASTING * BLOCK, first) :][: _LASTING * BLOCK]
    noise = 3 * np.median(abs(np.diff(around)))
    if not levels[-_LASTING:].min() > levels[last_calm] + noise:
        return None
    has_large_steps = large_steps.largest_since(training, at) > DAMAGING_STEP / 2
    rate_has_risen = training.rate[at:].max() > training.rate[at]
    has_lasted = training.has_had_time and len(training.loss) - at > LONG_WINDOW
    return _lasting_rise(
        training,
        at,
        levels[last_calm],
        suspects_rate=has_large_steps or rate_has_risen,
        is_certain=has_large_steps and training.is_near_baseline and has_lasted,
    )


def _oversized_steps(training: Training) -> BlowUp | None:
    """Find oversized steps that damaged the model, or that do not lower the loss."""
    before = training.first_loss
    if (at := large_steps.damage_onset(training)) is not None:
        return _lasting_rise(training, at, before, suspects_rate=True, is_certain=True)
    large = large_steps.find_first(training)
    if not large or len(training.loss) - large.position < 2 * _LASTING * BLOCK:
        return None
    levels, _ = _loss_levels(training, 0)
    shares = levels[1:] / (training.baseline or training.first_loss)
    has_not_learnt = (
        shares.min() > KEPT_FAR_UP and shares[-_LASTING:].mean() > NO_BETTER
    )
    # Steps that all lead the same way are large because there is far to go.
    is_on_its_way = training.kernel_median(training.late.agreement) > _AGREED
    is_harmed = large.moved_by(training.late) > 1 or large_steps.has_lost_units(
        training
    )
    if is_on_its_way or not (has_not_learnt and is_harmed):
        return None
    return _lasting_rise(
        training, large.position, before, suspects_rate=True, is_certain=False
    )
