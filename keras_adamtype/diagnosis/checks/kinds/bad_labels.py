import math

import numpy as np

from keras_adamtype.diagnosis.checks import setup_faults
from keras_adamtype.diagnosis.checks.advice import place_of
from keras_adamtype.diagnosis.checks.blow_ups import RISEN
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.checks.setup_faults import Fault, certain, suspect
from keras_adamtype.diagnosis.facts.setup import FEWEST_ROWS, Output, Setup
from keras_adamtype.diagnosis.facts.training import SOLVED, Training

_OVERSHOOT = 0.05  # as resizing an image gives
_STRAY = 50  # spreads


@check("bad_labels", "Bad targets", "data")
def bad_labels(setup: Setup, training: Training | None = None) -> Evidence | None:
    """See: Accuracy stays low, or the loss is negative, NaN, or 0 at once.
    Why: The targets are not what the loss takes them for.
    Fix: y = y - 1  # for classes that were counted from 1
    """
    faults = [
        fault for each in setup.outputs if (fault := _fault(each, setup, training))
    ]
    if not faults:
        return None
    message, todo, is_certain = max(faults, key=lambda fault: fault.is_certain)
    if is_certain:
        return certain(setup, message, todo)
    has_flaw = any(each.targets.flaw for each in setup.outputs)
    symptoms = setup_faults.symptoms(training) + ["gradient_spike"] * has_flaw
    return suspect(message, todo, symptoms)


def _fault(output: Output, setup: Setup, training: Training | None) -> Fault | None:
    targets, task = output.targets, output.task
    if (flaw := targets.flaw) and output.loss:
        is_nan = not math.isfinite(flaw.value)
        if is_nan or task == "regression":
            keep = (
                f"np.isfinite({flaw.name})"
                if is_nan
                else f"{flaw.name} != {flaw.value:g}"
            )
            return Fault(
                f"The targets hold {place_of(flaw)}.",
                f"Keep only the rows where `{keep}`.",
                is_certain=is_nan and not setup.survives_nan,
            )
    is_mask = bool(output.loss) and len(targets.shape) > 1
    seen = f"The targets{output.of} run from {targets.low:g} to {targets.high:g}"
    is_paired = task is None and output.is_probability and output.shape == targets.shape
    if is_paired and len(targets.shape) > 1 and (fault := _of_bits(output, seen)):
        return Fault(fault.message, fault.advice, is_certain=False)
    if task in (None, "regression") and not is_mask:
        return None
    by_task = {"sparse": _of_numbers, "one_hot": _of_rows, "binary": _of_bits}
    if task in by_task and (fault := by_task[task](output, seen)):
        return fault
    is_alike = targets.low == targets.high or (
        task == "one_hot" and output is setup.outputs[0] and setup.order.has_one_class
    )
    is_whole = targets.is_complete or (training and _has_met_no_others(training))
    if is_alike and is_whole and targets.rows >= FEWEST_ROWS and not setup.order.unseen:
        message = (
            f"All targets{output.of} are the same, so there is nothing to tell apart."
        )
        return Fault(message, "Print `np.unique(y)` after each step that makes them.")
    return None


def _has_met_no_others(training: Training) -> bool:
    """Only a stream's start is read. Any other target would have shown in the loss."""
    later = training.loss[len(training.loss) // 2 :]
    is_flat = np.ptp(later) < SOLVED * training.first_loss
    is_below = training.loss.max() < RISEN * training.first_loss
    return bool(training.epochs and is_flat and is_below)


def _of_numbers(output: Output, seen: str) -> Fault | None:
    targets, units = output.targets, output.units
    if not targets.is_whole:
        message = f"{seen} with fractions, but the loss takes class numbers."
        return Fault(
            message, 'To predict a number, end with `Dense(1)` under `loss="mse"`.'
        )
    if targets.low >= 0 and targets.high < units:
        return None
    todo = "Number them from 0: `y = np.unique(y, return_inverse=True)[1]`."
    if targets.high - targets.low < units:
        todo = f"Use `y = y {'-+'[targets.low < 0]} {abs(targets.low):g}`."
    elif targets.low < 0 and targets.high < units:
        todo = (
            f"If {targets.low:g} marks padding, give the loss "
            f"`ignore_class={targets.low:g}`."
        )
    elif targets.distinct > units:
        todo = f"Give the last layer {int(targets.high) + 1} units."
    return Fault(
        f"{seen}, but {units} units stand for the classes 0 to {units - 1}.", todo
    )


def _of_bits(output: Output, seen: str) -> Fault | None:
    targets = output.targets
    if targets.low == 0 and math.isclose(255 * targets.high, 1, rel_tol=0.01):
        return Fault(f"{seen}, where 1 marks a class.", "Drop one `/ 255` from them.")
    if targets.low >= -_OVERSHOOT and targets.high <= 1 + _OVERSHOOT:
        return None
    todo = 'To predict numbers, end with no activation, under `loss="mse"`.'
    if targets.distinct <= 2:
        todo = f'Use `y = (y == {targets.high:g}).astype("float32")`.'
    elif targets.low >= 0 and 255 / 2 * (not targets.is_whole) < targets.high <= 255:
        todo = "Use `y = y / 255`."
    elif (
        0 <= targets.centre <= 1
        and targets.high - targets.low > _STRAY * targets.spread
    ):
        todo = "Only a few are off. Drop those of `np.argwhere((y < 0) | (y > 1))`."
    return Fault(f"{seen}, but the loss takes them from 0 to 1.", todo)


def _of_rows(output: Output, seen: str) -> Fault | None:
    targets = output.targets
    todo = f"Make them with `keras.utils.to_categorical(labels, {output.units})`."
    # In a sequence or an image, an empty row is padding.
    empty = targets.empty * (len(targets.shape) == 1)
    if empty > setup_faults.MANY_ROWS:
        return Fault(
            f"{empty:.0%} of the one-hot targets{output.of} are all zero.", todo
        )
    if (share := targets.unnormalized - targets.empty) > setup_faults.MANY_ROWS:
        return Fault(
            f"{seen}, and {share:.0%} of their rows do not sum to 1.",
            todo,
            is_certain=False,
        )
    return None
