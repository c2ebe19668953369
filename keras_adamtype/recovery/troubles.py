"""Whether a run has blown up, since when, and whether its rate is to blame.

`suite/guard/blow_ups.py` judges the constants.
"""

import enum
import math
from dataclasses import dataclass

import numpy as np

from keras_adamtype.checks.spikes import NEIGHBOURS, SPIKE
from keras_adamtype.facts.optimizer import Optimizer
from keras_adamtype.records.finding import Finding
from keras_adamtype.recovery.outliers import CORRUPT, SURELY_CORRUPT, has_heavy_tail
from keras_adamtype.recovery.series import Series

_CORRUPT_LOSS = 100.0  # times the largest so far
# Times the untrained loss: for a few updates, and for good.
_EXPLODED, _RAISED = 1e3, 3.0
_GROWN = 5.0  # times the usual gradient
_VIOLENT_STEP = 0.1  # of the kernels' size
# A relapse loses this share of the progress, in so many blocks of so many updates.
_RELAPSE, _LASTING, _BLOCK = 0.6, 3, 10
_LEARNT, _CLEAR = 0.8, 2.0  # of the untrained loss; in spreads of the batches' losses
# Large steps move the kernels by so many sizes in so many updates, and teach nothing.
_LARGE_STEP, _THRASHED, _PATIENCE, _UNLEARNT = 0.03, 2.0, 60, 0.95
_FIRST_FEW = 8
_RISING_RATE = 1.05


class Blame(enum.IntEnum):
    DATA = 0
    RATE_IF_REPEATED = 1  # a bad batch would look the same, but not time after time
    RATE_IF_AGAIN = 2
    RATE = 3


@dataclass(frozen=True)
class Trouble:
    kind: str
    step: int  # the first update that may have done harm
    blame: Blame
    sign: str  # what was seen, as a clause
    suggested_rate: float | None = None
    is_fatal: bool = False  # no run gets over it by itself


@np.errstate(all="ignore")
def find_trouble(
    series: Series, optimizer: Optimizer, baseline: float | None, is_steady: bool
) -> Trouble | None:
    """Unless the data `is_steady`, a loss that goes back up is no sign of anything."""
    if not len(series):
        return None
    untrained = float(np.fmax(abs(series.first_loss), abs(baseline or math.nan)))
    trouble = _sudden(series, optimizer, untrained) or _corrupt_start(series)
    if trouble or not is_steady:
        return trouble
    if (trouble := _thrashing(series, baseline)) or has_heavy_tail(series):
        # Learning the rare rows raises the loss of the others.
        return trouble
    return _relapse(series, baseline, untrained)


def _sudden(series: Series, optimizer: Optimizer, untrained: float) -> Trouble | None:
    loss, gradient, _, step = series.columns
    peaks = np.column_stack([series.earlier_peaks, np.abs(series.columns[:2, :-1])])
    peak_loss, peak_gradient = np.fmax.accumulate(peaks, 1)
    is_broken = np.isinf(loss) | ~np.isfinite(gradient)
    is_corrupt = (peak_gradient > 0) & (
        (gradient > SURELY_CORRUPT * peak_gradient)
        | ((gradient > CORRUPT * peak_gradient) & (loss > _CORRUPT_LOSS * peak_loss))
    )
    is_high = loss > _EXPLODED * untrained
    has_exploded = np.convolve(is_high, np.ones(5))[: len(loss)] >= 4
    if not (marked := np.flatnonzero(is_broken | is_corrupt | has_exploded)).size:
        return None
    at = onset = int(marked[0])
    is_fatal = bool(is_broken.any())
    kind = "non_finite" if is_broken[at] else "gradient_spike"

    earlier = gradient[max(at - 4 * NEIGHBOURS, 0) : at]
    usual = np.median(earlier[: max(len(earlier) // 2, 1)]) if at else math.inf
    is_grown = (gradient > _GROWN * usual) | (loss > _RAISED * untrained)
    while is_grown[max(onset - 2, 1) : onset].any():
        onset -= 1
    if (loss[onset:at] > _RAISED * untrained).any():
        at, kind = onset, "gradient_spike"
        if not _is_jump(series, at):
            sign = f"the loss climbed to {np.nanmax(loss):.3g}"
            return Trouble(
                "rate_too_high", series.step_at(at), Blame.RATE, sign, None, is_fatal
            )

    is_early = series.seen - len(series) + at < NEIGHBOURS
    is_finite = kind != "non_finite"
    is_suspect = step[at] > _VIOLENT_STEP * (1 if is_finite else 10) or (
        is_finite and ((is_early and not optimizer.is_adaptive) or loss[at] < untrained)
    )
    sign = "the loss or the gradient was NaN or infinite"
    if is_finite:
        before = gradient[max(at - NEIGHBOURS, 0) : at].max(initial=0)
        sign = f"the gradient was {gradient[at] / before:.2g} times those before it"
    kind, blame = (
        ("loss_spike", Blame.RATE_IF_REPEATED) if is_suspect else (kind, Blame.DATA)
    )
    return Trouble(kind, series.step_at(at), blame, sign, None, is_fatal)


def _is_jump(series: Series, at: int) -> bool:
    """Whether the loss or the gradient leapt from ordinary ones, and did not grow."""
    loss, gradient = series.columns[:2, max(at - NEIGHBOURS, 0) : at + 1]
    return at > 0 and any(
        x[-1] > SPIKE * np.abs(x[:-1]).max() for x in (loss, gradient)
    )


def _corrupt_start(series: Series) -> Trouble | None:
    """The first batches have nothing before them, so those after must tell."""
    loss, gradient = series.columns[:2]
    for count in range(1, min(len(series) - 2, _FIRST_FEW)):
        if series.seen == len(series) and all(
            x[:count].min() > times * np.abs(x[count:]).max() > 0
            for x, times in [(loss, _CORRUPT_LOSS), (gradient, CORRUPT)]
        ):
            times = gradient[0] / gradient[count:].max()
            sign = f"the gradient was {times:.2g} times those after it"
            return Trouble("gradient_spike", series.step_at(0), Blame.DATA, sign)
    return None


def _thrashing(series: Series, baseline: float | None) -> Trouble | None:
    """The finding says so too, but waits until it is sure. Going back costs less."""
    loss, _, _, step = series.columns
    at = int(np.argmax(step > _LARGE_STEP))
    if len(loss) - at < _PATIENCE or step[at:][:_PATIENCE].sum() < _THRASHED:
        return None
    lately = loss[-_LASTING * _BLOCK :]
    level = min(np.mean(lately), np.median(lately))
    first = series.first_loss
    if not level > (max(_UNLEARNT * baseline, first / 2) if baseline else first):
        return None
    if any(_is_jump(series, k) for k in range(max(at - 1, 3), at + 1)):
        return None
    sign = f"very large steps began, and left the loss up at {level:.3g}"
    return Trouble("rate_too_high", series.step_at(max(at - 1, 0)), Blame.RATE, sign)


def _relapse(
    series: Series, baseline: float | None, untrained: float
) -> Trouble | None:
    """Return where the loss lost most of its progress, or rose from the start."""
    loss, _, rate, step = series.columns
    spare = len(loss) % _BLOCK
    blocks = loss[spare:].reshape(-1, _BLOCK)
    if len(blocks) <= _LASTING or np.isnan(blocks).all():
        return None
    levels = np.median(blocks, 1)
    now, best_at = levels[-_LASTING:], int(np.nan_to_num(levels, nan=np.inf).argmin())
    best, whole = levels[best_at], series.first_loss
    if baseline is not None and best < _LEARNT * baseline:
        whole = baseline
    progress, spread = whole - best, np.ptp(np.percentile(blocks[best_at], [25, 75]))
    has_learnt = progress > max((1 - _LEARNT) * abs(whole), _CLEAR * spread)
    if has_learnt and now.min() > best + _RELAPSE * progress:
        at = spare + _BLOCK * int(np.flatnonzero(levels < best + 0.2 * progress)[-1])
        sign = f"the loss went back up from {best:.3g} to {now[-1]:.3g}"
    elif now.min() > _RAISED * untrained and 2 * now[-1] > now[0]:
        at = max(int(np.argmax(loss > _RAISED * untrained)) - 1, 0)
        sign = f"the loss rose from {series.first_loss:.3g} to {now[-1]:.3g}"
    else:
        return None
    for jump in range(max(at, 3), min(at + 2 * _BLOCK, len(loss))):
        if _is_jump(series, jump) and step[jump] < _VIOLENT_STEP:
            return Trouble("gradient_spike", series.step_at(jump), Blame.DATA, sign)
    is_rate = (
        rate[at:].max() > _RISING_RATE * rate[at]
        or step[at:][: 2 * _BLOCK].max() > _VIOLENT_STEP
    )
    kind, blame = (
        ("rate_too_high", Blame.RATE)
        if is_rate
        else ("loss_spike", Blame.RATE_IF_AGAIN)
    )
    return Trouble(kind, series.step_at(at), blame, sign)


def trouble_among(findings: list[Finding], series: Series) -> Trouble | None:
    """Return the harm that took the checks some time to be sure of."""
    for each in findings:
        step = int(each.figures.get("spike", each.step))
        if each.is_hint or step <= series.end - series.seen:
            continue
        sign = each.message[0].lower() + each.message[1:-1]
        if each.kind == "gradient_spike":
            return Trouble(each.kind, step, Blame.DATA, sign)
        if each.kind == "rate_too_high" and not has_heavy_tail(series):
            rate = each.figures.get("suggested_learning_rate")
            return Trouble(
                each.kind, step, Blame.RATE if rate else Blame.RATE_IF_AGAIN, sign, rate
            )
        if each.kind == "runaway_stepsize":
            sign = (
                "the loss spiked, as the stepsize had grown while gradients died away"
            )
            return Trouble(each.kind, step - _BLOCK, Blame.RATE, sign)
    return None
