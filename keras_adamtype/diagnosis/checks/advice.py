"""Numbers and phrases for the advice."""

import math

import numpy as np

from keras_adamtype.diagnosis.facts.setup import Flaw
from keras_adamtype.diagnosis.facts.training import Training

# An adaptive step is about the rate itself. This share of the weights' size is safe.
_ADAPTIVE_RATE, _FINE_TUNING_RATE = 0.03, 0.002
# The share of their size by which early steps should change the weights.
_ADAPTIVE_STEP, _PLAIN_STEP = 0.015, 0.03
# The least change of the rate worth a new run, and the change where nothing is known.
_LEAST_CHANGE, DEFAULT_CHANGE = 3, 10
# Times the baseline: a first loss above this comes from the scale of the data.
_OUT_OF_SCALE = 30.0
# A gradient grows steadily if this many of the first do so by this factor.
_FIRST_GRADIENTS, _GROWING = 6, 1.5
_LISTED = 3
INVESTIGATE = "Give a new model and `fit`'s arguments to `keras_adamtype.investigate`."
NORMALIZE = (
    "Start the model with `norm = keras.layers.Normalization()`, after `norm.adapt(x)`."
)


def harmful_rate(training: Training, step: int) -> float:
    """Return the highest rate since an update. A warm-up does its harm at the top."""
    return float(training.rate[training.updates >= step].max(initial=0))


def lower_rate(training: Training, rate: float) -> float | None:
    """Return a rate to try, or None where the data's scale leaves no good one."""
    if training.optimizer.is_adaptive:
        first = next(iter(training.rate[training.rate > 0]), rate)
        wanted = _adaptive_rate(training, training.first.first_step, first)
    elif growth := _steady_growth(training):
        # On a parabola each step multiplies the gradient by rate·curvature − 1.
        wanted = 0.5 * rate / (1 + growth)
    elif training.first_loss > _OUT_OF_SCALE * (training.baseline or math.inf):
        return None
    else:
        # The loss sharpens as the network learns.
        wanted = _plain_rate(training) / 2
    wanted = min(wanted, fine_tuning_rate(training))
    least = rate / (DEFAULT_CHANGE if training.is_pretrained else _LEAST_CHANGE)
    return rounded(min(wanted, least) if wanted > 0 else rate / DEFAULT_CHANGE)


def fine_tuning_rate(training: Training) -> float:
    """Return the highest safe rate for pretrained weights, or infinity."""
    if not (training.is_pretrained and training.optimizer.is_adaptive):
        return math.inf
    return _FINE_TUNING_RATE * training.typical(training.first.first_weight)


def higher_rate(training: Training, rate: float) -> float:
    wanted = _plain_rate(training)
    if training.optimizer.is_adaptive:
        usual = float(np.median(training.first.rate))
        wanted = _adaptive_rate(training, training.first.step, usual)
    wanted = min(wanted, fine_tuning_rate(training))
    least = rate * _LEAST_CHANGE
    return rounded(max(wanted, least) if wanted > 0 else rate * DEFAULT_CHANGE)


def _adaptive_rate(training: Training, steps: np.ndarray, rate: float) -> float:
    """Go by the weights' size; or by the `steps` at `rate`, where they are small."""
    by_size = _ADAPTIVE_RATE * training.typical(training.first.first_weight)
    step = training.typical(training.relative(steps))
    return max(by_size, rate * _ADAPTIVE_STEP / step) if step > 0 else by_size


def _plain_rate(training: Training) -> float:
    """Return the rate at which the first gradient would have made a usual step."""
    pull = training.gradient[0] * training.optimizer.gain
    return float(_PLAIN_STEP * training.size / pull) if pull > 0 else math.nan


def _steady_growth(training: Training) -> float | None:
    gradients = training.gradient[: training.broken_at][:_FIRST_GRADIENTS]
    factors = gradients[1:] / gradients[:-1]
    is_steady = len(factors) > 2 and factors.max() < 2 * factors.min()
    return float(np.median(factors)) if is_steady and factors.min() > _GROWING else None


def listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + " and more" * (len(names) > _LISTED)


def rounded(x: float) -> float:
    return float(f"{x:.0e}")


def part_of(share: float) -> str:
    """Return "3% of" or "229 times", to go before "its size"."""
    if share >= 10:
        return f"{share:.2g} times" if share >= 1e6 else f"{share:,.0f} times"
    digits = np.format_float_positional(100 * share, 2, False, False, trim="-")
    return f"{digits}% of"


def about_the_rate(
    training: Training,
    now: float = 0,
    suggested: float = 0,
    ended: bool = False,
) -> str:
    """Word all advice about the rate. It is empty where the user has none to change.

    Args:
        suggested: The rate to take in place of `now`.
        ended: Whether a schedule or a callback has brought the rate to nothing.
    """
    optimizer, setter = training.optimizer, training.setup.rate_setter
    if optimizer.is_auto:
        recover = "Give the monitor `recover=True`, which goes back and slows down."
        return recover if 0 < suggested < now else ""
    if ended and "LearningRateScheduler" in setter:
        return (
            "Print what its function gives for each epoch. It gets the current rate, "
            "so a factor on that compounds."
        )
    if ended and "ReduceLROnPlateau" in setter:
        return f"Give it `min_lr={now / 100:.1g}`, and more `patience`."
    if ended and not (now or setter):
        return "Give the optimizer a `learning_rate` above 0."
    if ended:
        last = training.last_update
        length = f"over all {last:,} updates" if last else "over the whole run"
        return f"Schedules count updates, not epochs: let this one decay {length}."
    todo = f"Start again with learning_rate={suggested:g} (now {now:.3g})"
    # "auto" was measured on adaptive rules, in Keras' own step.
    if optimizer.is_adaptive and not training.setup.has_own_step:
        return f'{todo}, or with `keras_adamtype.AMSGrad("auto")`.'
    return f"{todo}."


def guard(training: Training, otherwise: str) -> str:
    """Return how to switch the guard on, or `otherwise` where it cannot be."""
    if training.optimizer.is_ours:
        return "`guard=True`"
    is_convertible = training.optimizer.is_convertible
    return "`from_keras(optimizer, guard=True)`" if is_convertible else otherwise


def place_of(flaw: Flaw) -> str:
    value = "NaN" if math.isnan(flaw.value) else f"{flaw.value:g}"
    column = f", column {flaw.column}" if flaw.column else ""
    return f"{value}, first in `{flaw.name}`, row {flaw.row:,}{column}"
