"""Numbers that leave their range: a NaN, or a loss with no bottom."""

import math

import numpy as np

from keras_adamtype.diagnosis.checks.spikes import NEIGHBOURS
from keras_adamtype.diagnosis.finding import CAUSES, KINDS, Finding
from keras_adamtype.diagnosis.past import Past

_FAR_BELOW = 30.0  # times the size and the noise of the first losses


def non_finite(past: Past, earlier: list[Finding]) -> Finding | None:
    if (at := past.broken_at) is None:
        return None
    step, window = int(past.updates[at]), past.window_of(at)
    layers = past.ranked(np.zeros(len(window.step)), ~np.isfinite(window.peak_gradient))
    if math.isfinite(past.gradient[at]):
        layers, message = [], f"The loss was first NaN or infinite at step {step}."
    else:
        where = ", ".join(layers[:3]) + " and more" * (len(layers) > 3)
        message = f"The gradient was first NaN or infinite at step {step}, in {where}."
    causes = [f for f in earlier if f.kind in CAUSES]
    if causes:
        message += (
            f" This follows from the finding before: {KINDS[causes[0].kind].lower()}."
        )
        todo = "Cure that first."
    elif math.isfinite(past.loss[at]):
        message += " The loss itself was finite."
        root = (
            "for a square root, a norm or a logarithm taken at 0, in the loss or a "
            "layer, and add a small constant such as 1e-7 inside it."
        )
        todo = f"Look {root}"
        # On some devices ReLU turns a NaN into 0, which spares all the layers after it.
        are_spared = np.isfinite(window.peak_gradient[past.setup.is_kernel])
        if are_spared.size and are_spared[-1]:
            todo = (
                f"Check the inputs of update {step:,} with `np.isfinite`: a ReLU can "
                f"hide a NaN from the loss. If they are clean, look {root}"
            )
    elif step == 1:
        message += " No step had been taken, so the learning rate is not the cause."
        todo = (
            "Check the inputs and targets with `np.isfinite`. A constant column that "
            "was standardized is a common source."
        )
    else:
        message += (
            " Nothing was growing before it, so the learning rate is not the cause."
        )
        todo = f"Check the batch of update {step:,} with `np.isfinite`, targets too."
    return Finding(
        "non_finite",
        step,
        layers,
        message,
        todo,
        {"loss_was_finite": float(math.isfinite(past.loss[at]))},
    )


def unbounded_loss(past: Past, earlier: list[Finding]) -> Finding | None:
    # Weights that a dataset hides can take a sound loss under its lowest, but not 0.
    loss = past.loss[: past.broken_at] + past.task.lowest_loss
    known = loss[np.isfinite(loss)]
    if not known.size:
        return None
    recent = float(np.median(known[-min(NEIGHBOURS, len(known) // 3 + 1) :]))
    if past.task.is_cross_entropy and recent < -1e-3 and len(known) >= 10:
        message = f"A cross-entropy cannot be negative, but this one is {recent:.3g}."
        todo = (
            "Check the labels' range: they must lie between 0 and 1, so two classes "
            "are written 0 and 1."
        )
        at = int(np.argmax(loss < 0))
    else:
        opening = known[: min(10, len(known) // 4 + 1)]
        scale = abs(opening[0]) + np.median(
            np.abs(np.diff(opening, append=opening[-1]))
        )
        thirds = (
            [np.median(part) for part in np.array_split(known, 3)]
            if len(known) >= 3
            else [0, 0, 0]
        )
        is_speeding = thirds[1] - thirds[2] > 0.8 * (thirds[0] - thirds[1]) > 0
        growth = past.relative(past.late.weight)[past.kernels]
        has_grown = not growth.max(initial=1) < 1.5
        if not (recent < -_FAR_BELOW * scale and is_speeding and has_grown):
            return None
        message = (
            f"The loss has gone from {known[0]:.3g} to {recent:.3g}, and keeps falling "
            "as the weights grow."
        )
        todo = "Check the sign of the loss, and that the output's activation bounds it."
        at = int(np.argmax(loss < -scale))
    layers = past.ranked(past.relative(past.late.weight))
    return Finding(
        "unbounded_loss", int(past.updates[at]), layers, message, todo, {"loss": recent}
    )
