"""Whether a run has blown up, since when, and whether its rate is to blame.

Findings take what is certain, and recovery the first sign. Losses are compared above
their floor, so that adding a constant to them, or scaling them, changes nothing.
"""

import enum
import math
from dataclasses import dataclass

import numpy as np

from keras_adamtype.checks import spikes, wrecks
from keras_adamtype.checks.spikes import NEIGHBOURS
from keras_adamtype.checks.wrecks import EXPLOSION, KEPT_FAR_UP, RISEN, UNLEARNT
from keras_adamtype.facts.journal import LONG_WINDOW
from keras_adamtype.facts.training import Training

_CORRUPT = 1e4  # times the largest gradient so far; a rare class's weight stays below
_GENUINE_OUTLIERS = 5
_VIOLENT_STEP = 0.1  # of the weights' size
# A level is the median of a block of losses. One lasts if it holds for a few blocks.
_BLOCK, _FEW = 10, 3
_CALM, _RELAPSED = 0.2, 0.6  # shares of the progress that are lost
_AGREED = 0.5

# By how many times it must happen before the rate is taken for the cause.
Blame = enum.IntEnum("Blame", "DATA RATE RATE_IF_AGAIN RATE_IF_REPEATED", start=0)


@dataclass(frozen=True)
class BlowUp:
    kind: str
    step: int  # the first update that may have done harm
    blame: Blame
    sign: str  # what was seen, as a clause
    is_certain: bool = False
    # Of a loss that stays up, and to where. Harder data or another loss may explain it.
    rise: float | None = None
    level: float = 0.0


@np.errstate(all="ignore")
def blow_ups(
    training: Training, since: int = 0, is_steady: bool = True
) -> list[BlowUp]:
    """Return the signs after update `since`, the plainest first.

    Unless the task `is_steady`, its first loss and its baseline tell nothing.
    """
    if (first := training.position_after(since)) == len(training.updates):
        return []
    if not training.baseline and math.isfinite(training.first_loss):
        # The floor is unknown. The first gradients hint at how far the loss can fall.
        reach = _VIOLENT_STEP * training.size * training.gradient[:_BLOCK].min()
        floor = np.fmin(training.first_loss - reach, np.nanmin(training.loss))
        training = training.above(training.as_logged(floor))
    found = [_leap(training, first)]
    if training.broken_at is not None:
        found.append(_break(training, first, training.broken_at))
    else:
        found += [_soaring(training, first), _relapse(training, first)]
        found += [_wreck(training)] if is_steady else []
    return [each for each in found if each and each.step > since]


def is_calm(training: Training, since: int) -> bool:
    """Whether the loss is near its best, so that the state is worth keeping long."""
    return not _levels(training, training.position_after(since))[1][-1] > _CALM


def _leap(training: Training, first: int) -> BlowUp | None:
    """Find a batch far beyond all others, unless the data has many such batches."""
    targets = [each.targets for each in training.setup.outputs]
    least = spikes.SPIKE if any(each.flaw for each in targets) else _CORRUPT
    if any(each.outliers >= _GENUINE_OUTLIERS for each in targets):
        return None
    gradient, steps = training.gradient[: training.broken_at], training.step_norm
    # The first batches have nothing before them, so those after must tell.
    counts = range(1, min(len(gradient), _BLOCK))
    opening = max((gradient[:k].min() / gradient[k:].max() for k in counts), default=0)
    times = np.r_[opening, gradient[1:] / np.maximum.accumulate(gradient)[:-1]]
    has_thrown = np.r_[steps[1:], 0][: len(times)] > training.size
    is_marked = (times > np.where(has_thrown, spikes.SPIKE, least)) & (times < math.inf)
    for at in first + np.flatnonzero(is_marked[first:]):
        is_fatal = training.broken_at is not None or has_thrown[at]
        # Only time tells a stretch of corrupt batches from a loss of another scale.
        has_passed = gradient[-1] < gradient[at] / math.sqrt(times[at])
        is_due = is_fatal or has_passed or at + 1 == len(gradient)
        # From a start near zero, sound gradients grow as fast, but the loss does not.
        is_a_cliff = at and has_passed and times[at] > _CORRUPT
        if is_a_cliff or (is_due and spikes.stands_out(training, int(at))):
            is_early = at < NEIGHBOURS and not training.optimizer.is_adaptive
            kind, blame = "gradient_spike", Blame.DATA
            if (
                is_early
                or times[at] < least
                or steps[at] > _VIOLENT_STEP * training.size
            ):
                kind, blame = "loss_spike", Blame.RATE_IF_REPEATED
            sign = f"the gradient was {times[at]:.2g} times the largest of the others"
            is_certain = bool(is_fatal or times[at] > EXPLOSION * _CORRUPT)
            return BlowUp(kind, int(training.updates[at]), blame, sign, is_certain)
    return None


def _break(training: Training, first: int, at: int) -> BlowUp:
    kind, blame = "non_finite", Blame.DATA
    sign = "the loss or the gradient was NaN or infinite"
    if (onset := wrecks.explosion(training)) is not None:
        at, sign = onset, "the gradient began to grow until it was NaN or infinite"
        kind, blame = _cause(training, at, is_rate=True)
    elif training.step_norm[at] > training.size:
        kind, blame = "loss_spike", Blame.RATE_IF_REPEATED
    return BlowUp(kind, int(training.updates[max(at, first)]), blame, sign, True)


def _cause(training: Training, at: int, is_rate: bool) -> tuple[str, Blame]:
    """Return the kind and the blame of harm that began at this position."""
    if (is_spike := bool(spikes.near(training, at))) or not is_rate:
        return "gradient_spike" if is_spike else "loss_spike", Blame.RATE_IF_AGAIN
    # A corrupt first batch throws the weights too. Try again if cheap, or far enough.
    least = (1 if len(training.loss) < NEIGHBOURS else spikes.SPIKE) * training.size
    is_thrown = training.step_norm[:2].max() > least
    is_unsure = is_thrown and not (at or training.optimizer.is_adaptive)
    return "rate_too_high", Blame.RATE_IF_REPEATED if is_unsure else Blame.RATE


def _lasting(
    training: Training, at: int, before: float, is_rate: bool, is_certain: bool
) -> BlowUp | None:
    """Describe a loss that has stayed up since a position, and was `before` then."""
    if any(spikes.stands_out(training, k) for k in spikes.near(training, at)):
        # Learning rare rows raises the loss of the others, and may well be worth it.
        return None
    now = float(np.median(training.loss[at:][-_FEW * _BLOCK :]))
    old, new, rise = training.as_logged(before), training.as_logged(now), now - before
    sign = f"the loss began to rise from {old:.3g} to {new:.3g}"
    if not now > (before if at else RISEN * before):
        rise, sign = 0, f"very large steps began, and left the loss up at {new:.3g}"
    kind, blame = _cause(training, at, is_rate)
    return BlowUp(kind, int(training.updates[at]), blame, sign, is_certain, rise, new)


def _soaring(training: Training, first: int) -> BlowUp | None:
    loss = training.loss[first:]
    before = max(training.first_loss, training.baseline or 0, loss[0])
    if not loss[-_FEW:].min() > EXPLOSION * before > 0:
        return None
    at = first + int(np.flatnonzero(~(loss > RISEN * before))[-1])
    return _lasting(training, at if at > NEIGHBOURS else first, before, True, False)


@np.errstate(all="ignore")
def _levels(training: Training, first: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first loss and the later levels, and what each lacks of the best."""
    loss = training.loss[min(first, len(training.loss) - 1) :]
    blocks = loss[len(loss) % _BLOCK :].reshape(-1, _BLOCK)
    levels = np.r_[loss[0], np.median(blocks, 1)]
    best, whole = np.fmin.reduce(levels), training.baseline
    if not (whole and best < KEPT_FAR_UP * whole):
        whole = max(training.first_loss, loss[0])
    return levels, (levels - best) / (whole - best)


def _relapse(training: Training, first: int) -> BlowUp | None:
    """Find where the loss lost most of its progress."""
    levels, lost = _levels(training, first)
    if len(lost) <= _FEW or not _RELAPSED < lost[-_FEW:].min() < math.inf:
        return None
    calm = int(np.flatnonzero(lost < _CALM)[-1])
    at = len(training.loss) - _BLOCK * (len(lost) - calm) if calm else first
    around = training.loss[max(at - _FEW * _BLOCK, first) :][: _FEW * _BLOCK]
    if not levels[-_FEW:].min() > levels[calm] + _FEW * np.median(abs(np.diff(around))):
        return None
    is_large = wrecks.largest_step(training, at) > wrecks.WRECKING_STEP / 2
    is_rate = is_large or training.rate[at:].max() > training.rate[at]
    is_lost = bool(training.baseline) and training.loss_left > UNLEARNT
    is_old = training.has_had_time and len(training.loss) - at > LONG_WINDOW
    return _lasting(
        training, at, levels[calm], is_rate, is_large and is_lost and is_old
    )


def _wreck(training: Training) -> BlowUp | None:
    """Before a wreck is certain, find large steps that have taught nothing so far."""
    if (at := wrecks.onset(training)) is not None:
        return _lasting(training, at, training.first_loss, True, True)
    violence, levels = wrecks.first_violence(training), _levels(training, 0)[0][1:]
    if not violence or len(training.loss) - violence.position < 2 * _FEW * _BLOCK:
        return None
    levels /= training.baseline or training.first_loss
    is_unlearnt = levels.min() > KEPT_FAR_UP and levels[-_FEW:].mean() > UNLEARNT
    # Steps that all lead the same way are large as there is far to go.
    is_on_its_way = training.typical(training.late.agreement) > _AGREED
    is_harmed = violence.moved(training.late) > 1 or wrecks.has_thinned(training)
    if is_on_its_way or not (is_unlearnt and is_harmed):
        return None
    return _lasting(training, violence.position, training.first_loss, True, False)
