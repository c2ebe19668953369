"""Whether a run has blown up, since when, and whether its rate is to blame.

Findings report only certain blow-ups. Recovery acts on the first sign.
Losses count from their lowest value, so an added constant or a factor changes nothing.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from keras_adamtype.diagnosis.checks import probes, stalls
from keras_adamtype.diagnosis.checks.advice import part_of
from keras_adamtype.diagnosis.facts.journal import Window
from keras_adamtype.diagnosis.facts.training import NO_BETTER, Training
from keras_adamtype.records.updates import LONG_WINDOW, SHORT_WINDOW, level

_CORRUPT = 1e4  # times the largest gradient so far; a rare class's weight stays below
_GENUINE_OUTLIERS = 5
_HUGE_STEP = 0.1  # of the weights' size
# A level is the median of a block of losses. One lasts if it holds for a few blocks.
BLOCK, _FEW = 10, 3
_NEAR_BEST, _LOST = 0.2, 0.6  # shares of the progress that are lost
_AGREED = 0.5
# By how many times it must happen before the rate is taken for the cause.
Blame = enum.IntEnum("Blame", "DATA RATE RATE_IF_AGAIN RATE_IF_REPEATED", start=0)
# In sizes of the kernels: within one window, and in one step.
DAMAGING_DISTANCE, DAMAGING_STEP = 3.0, 0.03
USUAL_STEP = 0.01
# Of the baseline. Some tasks, such as text, cannot get far below it.
KEPT_FAR_UP = 0.85
# Times an earlier loss, gradient or step
EXPLOSION, _FAR_RISEN, CLIMBED, RISEN = 100.0, 10.0, 3.0, 1.5
# Of the coordinates that got a gradient at first: in any kernel, and in most.
_STILL_ALIVE, _MOSTLY_ALIVE = 0.2, 2 / 3
KEPT_UP = 0.25  # of the baseline
SPIKE = 30.0  # times the largest of the gradients before it
HARM = 0.3  # of the loss before it
FROZEN = 0.05  # of the steps before it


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
def find(training: Training, since: int = 0, is_steady: bool = True) -> list[BlowUp]:
    """Return the signs after update `since`, the clearest first.

    Unless the task `is_steady`, its first loss and its baseline tell nothing.
    """
    if (first := training.position_after(since)) == len(training.updates):
        return []
    if not training.baseline and math.isfinite(training.first_loss):
        # The floor is unknown. The first gradients hint at how far the loss can fall.
        reach = _HUGE_STEP * training.size * training.gradient[:BLOCK].min()
        floor = np.fmin(training.first_loss - reach, np.nanmin(training.loss))
        training = training.above(training.as_logged(floor))
    found = [_huge_gradient(training, first)]
    if training.broken_at is not None:
        found.append(_non_finite(training, first, training.broken_at))
    else:
        found += [_exploding_loss(training, first), _lost_progress(training, first)]
        found += [_oversized_steps(training)] if is_steady else []
    return [each for each in found if each and each.step > since]


def is_near_best(training: Training, since: int) -> bool:
    """Whether the loss is near its best, so that the state is worth keeping long."""
    return not _levels(training, training.position_after(since))[1][-1] > _NEAR_BEST


def _huge_gradient(training: Training, first: int) -> BlowUp | None:
    """Find a batch far beyond all others, unless the data has many such batches."""
    targets = [each.targets for each in training.setup.outputs]
    least = SPIKE if any(each.flaw for each in targets) else _CORRUPT
    if any(each.outliers >= _GENUINE_OUTLIERS for each in targets):
        return None
    gradient, steps = training.gradient[: training.broken_at], training.step_norm
    # The first batches have nothing before them, so compare them with later ones.
    counts = range(1, min(len(gradient), BLOCK))
    opening = max((gradient[:k].min() / gradient[k:].max() for k in counts), default=0)
    times = np.r_[opening, gradient[1:] / np.maximum.accumulate(gradient)[:-1]]
    has_huge_step = np.r_[steps[1:], 0][: len(times)] > training.size
    is_marked = (times > np.where(has_huge_step, SPIKE, least)) & (times < math.inf)
    for at in first + np.flatnonzero(is_marked[first:]):
        is_fatal = training.broken_at is not None or has_huge_step[at]
        # Only time tells a stretch of corrupt batches from a loss of another scale.
        has_passed = gradient[-1] < gradient[at] / math.sqrt(times[at])
        is_due = is_fatal or has_passed or at + 1 == len(gradient)
        # From a start near zero, healthy gradients grow as fast, but the loss does not.
        is_isolated = at and has_passed and times[at] > _CORRUPT
        if is_isolated or (is_due and stands_out(training, int(at))):
            is_early = at < SHORT_WINDOW and not training.optimizer.is_adaptive
            kind, blame = "gradient_spike", Blame.DATA
            if is_early or times[at] < least or steps[at] > _HUGE_STEP * training.size:
                kind, blame = "loss_spike", Blame.RATE_IF_REPEATED
            sign = f"the gradient was {times[at]:.2g} times the largest of the others"
            is_certain = bool(is_fatal or times[at] > EXPLOSION * _CORRUPT)
            return BlowUp(kind, int(training.updates[at]), blame, sign, is_certain)
    return None


def _non_finite(training: Training, first: int, at: int) -> BlowUp:
    kind, blame = "non_finite", Blame.DATA
    sign = "the loss or the gradient was NaN or infinite"
    if (onset := explosion(training)) is not None:
        at, sign = onset, "the gradient began to grow until it was NaN or infinite"
        kind, blame = _cause(training, at, is_rate=True)
    elif training.step_norm[at] > training.size:
        kind, blame = "loss_spike", Blame.RATE_IF_REPEATED
    return BlowUp(kind, int(training.updates[max(at, first)]), blame, sign, True)


def _cause(training: Training, at: int, is_rate: bool) -> tuple[str, Blame]:
    """Return the kind and the blame of harm that began at this position."""
    if (is_spike := bool(spikes_near(training, at))) or not is_rate:
        return "gradient_spike" if is_spike else "loss_spike", Blame.RATE_IF_AGAIN
    # A corrupt first batch gives a huge step too, so try again before a cut.
    least = (1 if len(training.loss) < SHORT_WINDOW else SPIKE) * training.size
    has_huge_step = training.step_norm[:2].max() > least
    is_unsure = has_huge_step and not (at or training.optimizer.is_adaptive)
    return "rate_too_high", Blame.RATE_IF_REPEATED if is_unsure else Blame.RATE


def _lasting(
    training: Training, at: int, before: float, is_rate: bool, is_certain: bool
) -> BlowUp | None:
    """Describe a loss that has stayed up since a position, and was `before` then."""
    if any(stands_out(training, k) for k in spikes_near(training, at)):
        # Learning rare rows raises the loss of the others, and may well be worth it.
        return None
    now = float(np.median(training.loss[at:][-_FEW * BLOCK :]))
    old, new, rise = training.as_logged(before), training.as_logged(now), now - before
    sign = f"the loss began to rise from {old:.3g} to {new:.3g}"
    if not now > (before if at else RISEN * before):
        rise, sign = 0, f"very large steps began, and left the loss up at {new:.3g}"
    kind, blame = _cause(training, at, is_rate)
    return BlowUp(kind, int(training.updates[at]), blame, sign, is_certain, rise, new)


def _exploding_loss(training: Training, first: int) -> BlowUp | None:
    loss = training.loss[first:]
    before = max(training.first_loss, training.baseline or 0, loss[0])
    if not loss[-_FEW:].min() > EXPLOSION * before > 0:
        return None
    at = first + int(np.flatnonzero(~(loss > RISEN * before))[-1])
    return _lasting(training, at if at > SHORT_WINDOW else first, before, True, False)


@np.errstate(all="ignore")
def _levels(training: Training, first: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first loss and the later levels, and what each lacks of the best."""
    loss = training.loss[min(first, len(training.loss) - 1) :]
    blocks = loss[len(loss) % BLOCK :].reshape(-1, BLOCK)
    levels = np.r_[loss[0], np.median(blocks, 1)]
    best, whole = np.fmin.reduce(levels), training.baseline
    if not (whole and best < KEPT_FAR_UP * whole):
        whole = max(training.first_loss, loss[0])
    return levels, (levels - best) / (whole - best)


def _lost_progress(training: Training, first: int) -> BlowUp | None:
    """Find where the loss lost most of its progress."""
    levels, lost = _levels(training, first)
    if len(lost) <= _FEW or not _LOST < lost[-_FEW:].min() < math.inf:
        return None
    calm = int(np.flatnonzero(lost < _NEAR_BEST)[-1])
    at = len(training.loss) - BLOCK * (len(lost) - calm) if calm else first
    around = training.loss[max(at - _FEW * BLOCK, first) :][: _FEW * BLOCK]
    if not levels[-_FEW:].min() > levels[calm] + _FEW * np.median(abs(np.diff(around))):
        return None
    is_large = largest_step(training, at) > DAMAGING_STEP / 2
    is_rate = is_large or training.rate[at:].max() > training.rate[at]
    is_lost = bool(training.baseline) and training.loss_left > NO_BETTER
    is_old = training.has_had_time and len(training.loss) - at > LONG_WINDOW
    return _lasting(
        training, at, levels[calm], is_rate, is_large and is_lost and is_old
    )


def _oversized_steps(training: Training) -> BlowUp | None:
    """Detect oversized steps with no fall in the loss."""
    if (at := damage_onset(training)) is not None:
        return _lasting(training, at, training.first_loss, True, True)
    large, levels = first_large_steps(training), _levels(training, 0)[0][1:]
    if not large or len(training.loss) - large.position < 2 * _FEW * BLOCK:
        return None
    levels /= training.baseline or training.first_loss
    is_unlearnt = levels.min() > KEPT_FAR_UP and levels[-_FEW:].mean() > NO_BETTER
    # Steps that all lead the same way are large as there is far to go.
    is_on_its_way = training.typical(training.late.agreement) > _AGREED
    is_harmed = large.moved(training.late) > 1 or has_lost_units(training)
    if is_on_its_way or not (is_unlearnt and is_harmed):
        return None
    return _lasting(training, large.position, training.first_loss, True, False)


@dataclass(frozen=True)
class LargeSteps:
    """The first window of oversized steps, and the sizes and distances before it."""

    training: Training
    window: Window
    position: int
    size: np.ndarray
    distance: np.ndarray

    def moved(self, later: Window) -> float:
        return self.training.typical((later.distance - self.distance) / self.size)


def first_large_steps(training: Training) -> LargeSteps | None:
    windows, first = training.windows, training.first.first_weight
    sizes = np.fmax([first, *(w.weight for w in windows[:-1])], first)
    distances = np.array([0 * first, *(w.distance for w in windows)])
    steps = np.fmax([w.step for w in windows], [w.first_step for w in windows])
    is_too_large = (training.typical_by_row(steps / sizes) > DAMAGING_STEP) | (
        training.typical_by_row(np.diff(distances, axis=0) / sizes) > 1
    )
    if not is_too_large[i := int(is_too_large.argmax())]:
        return None
    is_large = windows[i].step_norm > DAMAGING_STEP * training.size
    at = training.position_after(windows[i].start - 1) + int(is_large.argmax())
    at = at if at > SHORT_WINDOW else 0
    return LargeSteps(training, windows[i], at, sizes[i], distances[i])


def largest_step(training: Training, at: int) -> float:
    """Return the kernels' largest usual step since a position, over their size."""
    steps = [w.step for w in training.windows if w.end >= training.updates[at]]
    return float(training.typical_by_row(training.relative(np.array(steps))).max())


def _alive(training: Training) -> np.ndarray:
    return (1 - training.late.dead_share) / (1 - training.first.dead_share)


def has_lost_units(training: Training) -> bool:
    return training.typical(_alive(training)) < _MOSTLY_ALIVE


def damage_onset(training: Training) -> int | None:
    if (large := first_large_steps(training)) and _is_damaged(training, large):
        return large.position
    ways = _is_set_back, _has_destroyed, _has_died_off
    return 0 if any(way(training) for way in ways) else None


def explosion(training: Training) -> int | None:
    """Return where the gradient began the climb that ended in NaN, if it climbed."""
    gradient, few = training.gradient[: training.broken_at], SHORT_WINDOW
    if not len(gradient):
        return None
    usual = gradient[0] if len(gradient) < 2 * few else np.median(gradient[:few])
    if len(gradient) < few and training.first_step > _FAR_RISEN * DAMAGING_STEP:
        return 0
    if not gradient[-BLOCK:].max() > EXPLOSION * usual:
        return None
    onset = int(np.flatnonzero(gradient <= CLIMBED * usual)[-1])
    return 0 if onset < few else onset


def _is_damaged(training: Training, large: LargeSteps) -> bool:
    start = large.window.start
    soon = next((w for w in training.full if w.end - start >= LONG_WINDOW), None)
    if soon is None:
        return False
    moved, left = large.moved(soon), training.loss_left
    has_died = bool((_alive(training)[training.kernels] < _STILL_ALIVE).any())
    is_dead = training.typical(training.late.dead_share) == 1
    losses = training.loss[training.position_after(start) :][:LONG_WINDOW]
    peak = np.nanmax(losses, initial=0)
    has_risen = peak > RISEN * training.first_loss > 0
    has_suffered = (moved > 1 and (has_died or has_risen)) or (is_dead and has_risen)
    if not (moved > DAMAGING_DISTANCE or has_suffered):
        return False
    is_plain = has_died or has_lost_units(training)

    is_kept_up = left > (KEPT_UP if is_plain else KEPT_FAR_UP)
    if not training.baseline:
        # The loss may have any floor, so go by the weights.
        has_exploded = peak > _FAR_RISEN * abs(training.first_loss)
        is_kept_up |= moved > DAMAGING_DISTANCE and has_died
        is_kept_up |= has_lost_units(training) and has_exploded
    is_hopeless = is_dead and (soon is training.late or is_kept_up)
    return is_hopeless or left > EXPLOSION or (training.has_had_time and is_kept_up)


def _is_set_back(training: Training) -> bool:
    """Whether the first steps raised the loss for good, well above the baseline."""
    if training.setup.has_penalty or not (training.baseline and training.has_had_time):
        return False
    lowest = min(map(training.loss_in, training.full[1:]), default=0)
    return lowest > RISEN * max(training.first_loss, training.baseline)


def _has_destroyed(training: Training) -> bool:
    """Whether linear probes show that the steps, and no one batch, did the damage."""
    has_huge_step = (
        training.first_step > DAMAGING_STEP and probes.is_stuck_by_its_steps(training)
    )
    if not (has_huge_step or probes.destroyed(training)):
        return False
    return not (any(spikes(training)) or stalls.faint_kernels(training).any())


def _has_died_off(training: Training) -> bool:
    """Whether the first steps were large, and soon left no gradient at all."""
    first, soon = training.first, training.windows[:4][-1]
    has_died = training.typical(first.dead_share) < _STILL_ALIVE and all(
        training.typical(each.dead_share) == 1 for each in (soon, training.late)
    )
    is_large = training.typical(training.relative(first.step)) > USUAL_STEP
    is_lost = training.baseline and training.loss_left > NO_BETTER
    is_due = training.count >= LONG_WINDOW
    return bool(has_died and is_large and is_lost and is_due)


def spikes(training: Training) -> Iterator[tuple[int, float]]:
    """Yield the position of each spike after an ordinary step, and its factor."""
    if training.first_step > 1:
        # The first step has ruined the weights, and any gradient may follow.
        return
    gradient, steps = training.gradient[: training.broken_at], training.step_norm
    for at in np.flatnonzero(gradient[3:] > SPIKE * gradient[2:-1]) + 3:
        before = just_before(int(at))
        times = gradient[at] / gradient[before].max()
        usual = _FAR_RISEN * np.median(steps[before])
        is_large = steps[at] > min(usual, _HUGE_STEP * training.size)
        if SPIKE < times < math.inf and not is_large:
            yield int(at), float(times)


def _is_near(spike: float, onset: int) -> bool:
    # A later onset is known only to within a window or two.
    return -LONG_WINDOW < spike - onset <= (2 * LONG_WINDOW if onset else SHORT_WINDOW)


def spikes_near(training: Training, onset: int) -> list[int]:
    return [at for at, _ in spikes(training) if _is_near(at, onset)]


def just_before(at: int) -> slice:
    return slice(max(at - SHORT_WINDOW, 0), at)


def stands_out(training: Training, at: int) -> bool:
    """Whether a spike's loss was high too. If not, the loss is steep there."""
    others = np.abs(training.loss[just_before(at) if at else slice(-1, None)])
    return not abs(training.loss[at]) < CLIMBED * others.max(initial=0)


def is_rebound(training: Training, at: int) -> bool:
    """Whether a spike only undoes a collapse of the gradient: no batch is to blame."""
    before = training.gradient[:at]
    early, late = np.median(before[:LONG_WINDOW]), np.median(before[-SHORT_WINDOW:])
    is_ordinary = training.gradient[at] < SPIKE * before.max()
    return bool(training.optimizer.forgets and late < early / EXPLOSION and is_ordinary)


def spike_harm(training: Training, at: int) -> str | None:
    if training.broken_at is not None:
        is_soon = training.broken_at - at < 4 * SHORT_WINDOW
        return "the run did not recover" if is_soon else None
    loss, steps = training.loss, training.step_norm
    before, after = just_before(at), slice(at + 2 * SHORT_WINDOW, at + 4 * SHORT_WINDOW)
    if len(loss[after]) < SHORT_WINDOW:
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
