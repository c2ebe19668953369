"""Whether a run has blown up, since when, and whether its rate is to blame.

Findings take what is certain, and recovery the first sign. Losses are compared above
their floor, so that adding a constant to them, or scaling them, changes nothing.
"""

import math
from collections.abc import Iterator

import numpy as np

from keras_adamtype.checks import spikes, wrecks
from keras_adamtype.checks.spikes import NEIGHBOURS
from keras_adamtype.checks.wrecks import EXPLOSION, UNLEARNT, WRECKING_STEP
from keras_adamtype.facts.journal import LONG_WINDOW
from keras_adamtype.facts.training import Training
from keras_adamtype.records.blow_up import Blame, BlowUp

_CORRUPT = 1e4  # times the largest gradient so far; a rare class's weight stays below
_GENUINE_OUTLIERS = 5
_VIOLENT_STEP = 0.1  # of the weights' size
# A level is the median of a block of losses. One lasts if it holds for a few blocks.
_BLOCK, _FEW = 10, 3
_CALM, _RELAPSED = 0.2, 0.6  # shares of the progress that are lost
_THRASHING = 60  # updates
_AGREED = 0.5


def blow_ups(training: Training, since: int = 0, is_new: bool = True) -> list[BlowUp]:
    """Return the signs after update `since`, the plainest first.

    Unless the data `is_new` to the model, its first losses and baseline tell nothing.
    """
    first = int(np.searchsorted(training.updates, since, "right"))
    if first == len(training.updates):
        return []
    with np.errstate(all="ignore"):
        found = _signs(_above_its_floor(training), first, is_new)
        return [each for each in found if each and each.step > since]


def is_calm(training: Training, since: int) -> bool:
    """Whether the loss is near its best, so that the state is worth keeping long."""
    lost = _lost_shares(
        training, int(np.searchsorted(training.updates, since, "right"))
    )
    return not lost[-1] > _CALM


def _above_its_floor(training: Training) -> Training:
    """Without a baseline, the floor is unknown. The first gradient hints at it."""
    known = training.loss[np.isfinite(training.loss)]
    if training.baseline or not known.size:
        return training
    reach = _VIOLENT_STEP * training.size * training.gradient[:_BLOCK].min()
    return training.above(training.as_logged(np.fmin(known[0] - reach, known.min())))


def _signs(training: Training, first: int, is_new: bool) -> Iterator[BlowUp | None]:
    leap = _leap(training, first)
    yield leap
    if training.broken_at is not None:
        yield _break(training, first, training.broken_at)
    elif not _is_in_a_leap(training):
        yield _soaring(training, first)
        yield _relapse(training, first)
        if is_new:
            yield _thrashing(training)
            if (at := wrecks.onset(training)) is not None:
                yield _lasting(training, at, Blame.RATE, training.first_loss, True)


def _leaps(training: Training) -> np.ndarray:
    """Return how far each gradient is above all before it. The first: all after."""
    gradient = training.gradient[: training.broken_at]
    times = np.r_[0, gradient[1:] / np.maximum.accumulate(gradient)[:-1]]
    counts = range(1, min(len(gradient), _BLOCK))
    times[0] = max((gradient[:k].min() / gradient[k:].max() for k in counts), default=0)
    return np.nan_to_num(times[: len(gradient)], posinf=0)


def _leap(training: Training, first: int) -> BlowUp | None:
    """Find a batch far beyond all others, unless the data has many of its kind."""
    targets = [each.targets for each in training.setup.outputs]
    least = _CORRUPT
    if any(each.flaw for each in targets):
        least = spikes.SPIKE
    elif any(each.outliers >= _GENUINE_OUTLIERS for each in targets):
        return None
    times = _leaps(training)
    has_thrown = np.r_[training.step_norm[1:], 0][: len(times)] > training.size
    marked = np.flatnonzero(times > np.where(has_thrown, spikes.SPIKE, least))
    is_broken, gradient = training.broken_at is not None, training.gradient
    for at in marked[marked >= first]:
        is_fatal = is_broken or has_thrown[at]
        has_passed = gradient[-1] < gradient[at] / math.sqrt(times[at])
        is_huge = times[at] > EXPLOSION * _CORRUPT
        # From a start near zero, sound gradients grow as fast, but the loss does not.
        if (is_huge and has_passed and at) or (
            spikes.stands_out(training, at)
            and (is_fatal or has_passed or at + 1 == len(gradient))
        ):
            is_suspect = (
                times[at] < least
                or training.step_norm[at] > _VIOLENT_STEP * training.size
                or (at < NEIGHBOURS and not training.optimizer.is_adaptive)
            )
            return BlowUp(
                "loss_spike" if is_suspect else "gradient_spike",
                int(training.updates[at]),
                Blame.RATE_IF_REPEATED if is_suspect else Blame.DATA,
                f"the gradient was {times[at]:.2g} times the largest of the others",
                is_certain=bool(is_fatal or is_huge),
            )
    return None


def _is_in_a_leap(training: Training) -> bool:
    """Only time tells a stretch of corrupt batches from a loss of another scale."""
    is_recent = (_leaps(training)[1:][-NEIGHBOURS:] > _CORRUPT).any()
    return bool(is_recent and training.optimizer.is_adaptive)


def _break(training: Training, first: int, at: int) -> BlowUp:
    sign = "the loss or the gradient was NaN or infinite"
    if (onset := wrecks.explosion(training)) is not None:
        sign = "the gradient began to grow until it was NaN or infinite"
        at = max(onset, first)
        kind, blame = _cause(training, at, Blame.RATE)
    elif training.step_norm[at] > training.size:
        kind, blame = "loss_spike", Blame.RATE_IF_REPEATED
    else:
        kind, blame = "non_finite", Blame.DATA
    return BlowUp(kind, int(training.updates[max(at, first)]), blame, sign, True)


def _cause(training: Training, at: int, otherwise: Blame) -> tuple[str, Blame]:
    """Return the kind and the blame of harm that began at this position."""
    if any(wrecks.is_near(spike, at) for spike, _ in spikes.spikes(training)):
        return "gradient_spike", Blame.RATE_IF_AGAIN
    if otherwise != Blame.RATE:
        return "loss_spike", otherwise
    may_be_a_batch = not (at or training.optimizer.is_adaptive)
    is_thrown = may_be_a_batch and training.first_step > 1
    return "rate_too_high", Blame.RATE_IF_REPEATED if is_thrown else Blame.RATE


def _lasting(
    training: Training, at: int, blame: Blame, before: float, is_certain: bool = False
) -> BlowUp | None:
    """Describe a loss that has stayed up since a position, and was `before` then."""
    since = training.loss[at + 1 :]
    now = float(np.median(since[-_FEW * _BLOCK :])) if since.size else math.nan
    near = (k for k, _ in spikes.spikes(training) if wrecks.is_near(k, at))
    if any(spikes.stands_out(training, k) for k in near):
        # Learning rare rows raises the loss of the others, and may well be worth it.
        return None
    kind, blame = _cause(training, at, blame)
    old, new = training.as_logged(before), training.as_logged(now)
    has_risen = now > wrecks.RISEN * before
    sign = f"the loss began to rise from {old:.3g} to {new:.3g}"
    if not (has_risen or at):
        if training.typical(training.late.agreement) > _AGREED:
            # The steps are large as there is far to go, and all lead the same way.
            return None
        sign = f"very large steps began, and left the loss up at {new:.3g}"
    rise = max(now - before, 0) if has_risen or at else 0.0
    return BlowUp(kind, int(training.updates[at]), blame, sign, is_certain, rise, new)


def _soaring(training: Training, first: int) -> BlowUp | None:
    loss = training.loss[first:]
    untrained = max(training.first_loss, training.baseline or 0, loss[0])
    if len(loss) <= _FEW or not loss[-_FEW:].min() > EXPLOSION * untrained:
        return None
    at = first + int(np.flatnonzero(~(loss > wrecks.RISEN * untrained))[-1])
    return _lasting(training, at if at > NEIGHBOURS else 0, Blame.RATE, untrained)


def _levels(loss: np.ndarray) -> np.ndarray:
    """Return the first loss, and then the levels up to the latest update."""
    blocks = loss[len(loss) % _BLOCK :].reshape(-1, _BLOCK)
    return np.r_[loss[:1] if loss.size else math.nan, np.median(blocks, 1)]


@np.errstate(all="ignore")
def _lost_shares(training: Training, first: int) -> np.ndarray:
    """Return how much of the run's best progress each level lacks."""
    levels = _levels(training.loss[first:])
    best, whole = np.fmin.reduce(levels), training.baseline
    if not (whole and best < wrecks.KEPT_FAR_UP * whole):
        whole = max(training.first_loss, levels[0])
    return np.asarray((levels - best) / (whole - best))


def _relapse(training: Training, first: int) -> BlowUp | None:
    """Find where the loss lost most of its progress."""
    lost, loss = _lost_shares(training, first), training.loss[first:]
    if len(lost) <= _FEW or not _RELAPSED < lost[-_FEW:].min() < math.inf:
        return None
    calm, levels = int(np.flatnonzero(lost < _CALM)[-1]), _levels(loss)
    at = len(loss) - _BLOCK * (len(lost) - calm) if calm else 0
    around = loss[max(at - _FEW * _BLOCK, 0) :][: _FEW * _BLOCK]
    noise, before = np.median(np.abs(np.diff(around))), levels[calm]
    if not levels[-_FEW:].min() > before + _FEW * noise:
        return None
    at += first
    rates, largest = training.rate[at:], wrecks.largest_step(training, at)
    is_rate = rates.max() > rates[0] or largest > WRECKING_STEP / 2
    baseline, latest = training.baseline, training.full[-2:]
    is_certain = (
        bool(baseline and training.has_had_time and largest > WRECKING_STEP / 2)
        and latest[0].start >= training.updates[at] - LONG_WINDOW / 2
        and min(map(training.loss_in, latest)) > UNLEARNT * (baseline or 0) > before
    )
    blame = Blame.RATE if is_rate else Blame.RATE_IF_AGAIN
    return _lasting(training, at, blame, before, is_certain)


def _thrashing(training: Training) -> BlowUp | None:
    """Find large steps that have taught nothing so far. Going back now costs little."""
    if not (violence := wrecks.first_violence(training)):
        return None
    at, levels = violence.position, _levels(training.loss)
    untrained = training.baseline or training.first_loss
    is_due = len(training.loss) - at >= _THRASHING and violence.moved(training.late) > 1
    if not (is_due and levels[1:].min() > wrecks.KEPT_FAR_UP * untrained):
        return None
    if not levels[-_FEW:].mean() > UNLEARNT * untrained:
        return None
    return _lasting(training, at, Blame.RATE, training.first_loss)
