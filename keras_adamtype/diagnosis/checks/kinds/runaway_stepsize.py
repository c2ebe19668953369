import math

import numpy as np

from keras_adamtype.diagnosis.checks import advice, blow_ups
from keras_adamtype.diagnosis.checks.blow_ups import BLOCK, EXPLOSION, KEPT_UP
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.training import Training

RUNAWAY = 1000.0
_VISIBLE = 0.01  # of the first loss: the least that a spike reaches
_EARLY_WINDOWS, _ONSET = 8, 10.0


@check("runaway_stepsize", "Runaway stepsize", "optimizer", lasts=True)
def runaway_stepsize(training: Training) -> Evidence | None:
    """See: The loss gets near zero, and then suddenly explodes.
    Why: As gradients die away, Adam and RMSProp raise their stepsize to make up for it.
    Fix: optimizer = keras_adamtype.from_keras(optimizer, guard=True)
    """
    optimizer, windows = training.optimizer, training.full
    is_exposed = optimizer.forgets and not optimizer.is_guarded
    # Gradients also die when the weights are ruined, but then the loss stays up.
    first, lowest = training.first_loss, min(map(training.loss_in, windows))
    is_exposed &= math.isnan(first) or 0 <= lowest < KEPT_UP * first
    if (
        not is_exposed
        or len(windows) < _EARLY_WINDOWS
        or training.broken_at is not None
    ):
        return None
    if not training.gradient.max() > RUNAWAY * training.gradient.min():
        return None
    gradient = np.array([np.median(w.gradient_norm) for w in windows])
    stepsize = np.array([np.median(w.step_norm / w.rate) for w in windows]) / gradient
    # Early on, since a later peak of the gradient holds the stepsize unusually low.
    calm = int(np.argmax(gradient[:_EARLY_WINDOWS]))
    growth, fall = stepsize[-1] / stepsize[calm], gradient[calm] / gradient[-1]
    figures, outcome = {}, "That is when a loss can suddenly explode."
    if (at := _spike(training)) is not None:
        growth = np.nanmax(stepsize[stepsize < math.inf], initial=0) / stepsize[calm]
        fall, step = gradient[calm] / gradient[gradient > 0].min(), training.updates[at]
        figures, outcome = {"spike": step}, f"The loss then spiked at update {step:,}."
    elif not RUNAWAY < growth < math.inf:
        return None
    floor = gradient[calm] / RUNAWAY / math.sqrt(optimizer.sizes.sum())
    epsilon = advice.rounded(floor**2 if optimizer.is_epsilon_squared else floor)
    cure = advice.guard(training, f"`epsilon={epsilon:g}`")
    return Evidence(
        f"The gradient shrank {fall:,.0f}-fold, and the optimizer raised its stepsize "
        f"{growth:,.0f}-fold to make up for it. {outcome}",
        f"Use {cure}, which holds the stepsize down.",
        windows[int(np.argmax(stepsize > _ONSET * stepsize[calm]))].start + 1,
        training.ranked(training.late.step / training.late.active_gradient),
        {"stepsize_growth": growth, "gradient_fall": fall, **figures},
        is_hint=at is None,
    )


def _spike(training: Training) -> int | None:
    loss = training.loss
    means = loss[: len(loss) // BLOCK * BLOCK].reshape(-1, BLOCK).mean(1)
    lowest = np.fmin.accumulate(means)
    is_high = (
        (lowest > 0) & (means > EXPLOSION * lowest) & (means > _VISIBLE * means[0])
    )
    for at in BLOCK * (np.flatnonzero(is_high[1:] & ~is_high[:-1]) + 1):
        peak = training.gradient[at:][:BLOCK].max()
        largest = training.gradient[:at].max()
        if blow_ups.is_rebound(training, int(at)) and peak < blow_ups.SPIKE * largest:
            return int(at)
    rebounds = (
        at for at, _ in blow_ups.spikes(training) if blow_ups.is_rebound(training, at)
    )
    return next((at for at in rebounds if blow_ups.spike_harm(training, at)), None)
