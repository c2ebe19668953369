import math

import numpy as np

from keras_adamtype.diagnosis.checks import advice, blow_ups, probes
from keras_adamtype.diagnosis.checks.advice import part_of
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.training import Training

SMALL_STEP = 0.001  # of the kernels' size
_SUSPECT_RATE = 1e-4  # for SGD


@check("rate_too_high", "Learning rate too high", "optimizer", lasts=True)
def rate_too_high(training: Training) -> Evidence | None:
    """See: The loss jumps up and stays there, or climbs to NaN.
    Why: Each step overshoots, and ruins the weights or switches units off for good.
    Fix: optimizer = keras.optimizers.Adam(learning_rate=0.002)  # as suggested
    """
    certain = (x for x in blow_ups.find(training) if x.is_certain)
    if not (found := next((x for x in certain if x.kind == "rate_too_high"), None)):
        return None
    onset = training.position_after(found.step - 1)
    is_broken = training.broken_at is not None
    window = training.window_of(onset)
    median = np.where(window.step < np.inf, window.step, 0) * (not is_broken)
    steps = training.relative(np.fmax(window.first_step, median))
    if not (layers := training.ranked(steps)):
        return None
    share = float(steps[training.optimizer.names.index(layers[0])])
    message = f"One update changes {layers[0]} by {part_of(share)} its size, "
    if (ruined := probes.destroyed(training)) and ruined.first:
        scores = probes.in_words(ruined.first, ruined.score, "with today's")
        message = (
            "The steps have destroyed what the layers passed on. With the first "
            f"weights, a linear model on the output of {ruined.name} {scores}"
        )
    elif share > blow_ups.USUAL_STEP:
        message += "where 0.1–1% is usual"
    elif is_broken:
        message = "Each update overshoots by more than the last"
    elif share > SMALL_STEP:
        message += "which overshoots here"
    else:
        return None
    rate = advice.harmful_rate(training, found.step)
    todo, figures = _advice(training, rate)
    figures |= {"update_to_weight": share, "learning_rate": rate}
    message += "." if ruined else f"{_outcome(training)}."
    return Evidence(message, todo, found.step, layers, figures)


def _outcome(training: Training) -> str:
    peak = np.nanmax(training.loss[: training.broken_at], initial=-math.inf)
    if peak > blow_ups.CLIMBED * training.first_loss > 0:
        first, peak = training.as_logged(training.first_loss), training.as_logged(peak)
        return f", and the loss rose from {first:.3g} to {peak:.3g}"
    if training.broken_at is None and math.isfinite(training.late_loss):
        return f", and the loss stays up at {training.recent_loss:.3g}"
    return ""


def _advice(training: Training, rate: float) -> tuple[str, dict[str, float]]:
    if (suggested := advice.lower_rate(training, rate)) is None:
        first = training.as_logged(training.first_loss)
        return (
            f"The loss was {first:.3g} before any step, so the data is far too large: "
            "standardize the inputs, and any numeric targets."
        ), {}
    todo = advice.about_the_rate(training, rate, suggested)
    if not training.optimizer.is_adaptive and suggested < _SUSPECT_RATE:
        todo += (
            " It must be so low because inputs or targets are large: scale them to "
            "about 1 and a usual rate will do."
        )
    if training.optimizer.is_auto:
        return todo, {}
    return todo, {"suggested_learning_rate": suggested}
