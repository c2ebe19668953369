import numpy as np

from keras_adamtype.diagnosis.checks import blow_ups
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.training import Training
from keras_adamtype.records.updates import SHORT_WINDOW

FAR_BELOW = 30.0  # times the size and the noise of the first losses
_NEGATIVE = -1e-3
_UNSLOWED = 0.8  # of the fall in the third before


@check("unbounded_loss", "The loss has no lower limit", "loss", lasts=True)
def unbounded_loss(training: Training) -> Evidence | None:
    """See: The loss goes below zero, and keeps falling.
    Why: Labels lie outside 0 to 1, or the loss has the wrong sign.
    Fix: y = y - 1  # for classes that were written 1 and 2
    """
    # A dataset's sample weights can take a loss under its lowest, but not under 0.
    loss = training.loss[: training.broken_at] + training.setup.lowest_loss
    known = loss[np.isfinite(loss)]
    if len(known) < 3:
        return None
    recent = float(np.median(known[-min(SHORT_WINDOW, len(known) // 3 + 1) :]))
    growth = training.relative(training.late.weight)
    if (
        training.setup.is_cross_entropy
        and recent < _NEGATIVE
        and len(known) >= blow_ups.BLOCK
    ):
        message = f"A cross-entropy cannot be negative, but this one is {recent:.3g}."
        todo = (
            "Check the labels' range: they must lie between 0 and 1, so two classes "
            "are written 0 and 1."
        )
        scale = 0.0
    else:
        opening = known[: min(blow_ups.BLOCK, len(known) // 4 + 1)]
        noise = np.median(np.abs(np.diff(opening, append=opening[-1])))
        scale = abs(opening[0]) + noise
        first, second, third = map(np.median, np.array_split(known, 3))
        is_speeding = second - third > _UNSLOWED * (first - second) > 0
        has_grown = not growth[training.kernels].max(initial=1) < blow_ups.RISEN
        if not (recent < -FAR_BELOW * scale and is_speeding and has_grown):
            return None
        message = (
            f"The loss has gone from {known[0]:.3g} to {recent:.3g}, and keeps falling "
            "as the weights grow."
        )
        todo = "Check the sign of the loss, and that the output's activation bounds it."
    step = int(training.updates[np.argmax(loss < -scale)])
    return Evidence(message, todo, step, training.ranked(growth), {"loss": recent})
