import math

import numpy as np

from keras_adamtype.diagnosis.checks.advice import listed
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.training import Skips, Training

# Skipped updates are a problem from this many,
_FEWEST_SKIPS = 20
# if they also make up this share of all updates.
_SKIPPED_SHARE = 0.2
_CHECK_THE_DATA = "Check the inputs and targets with `np.isfinite`."
_SINGULARITY = (
    "a square root, a norm or a logarithm taken at 0, in the loss or a layer, and add "
    "a small constant such as 1e-7 inside it."
)


@check(
    "non_finite",
    "NaN or infinity",
    "data",
    # A NaN in the weights stays. Skipping may end, and is then withdrawn.
    lasts=lambda finding: "skipped" not in finding.figures,
)
def non_finite(
    training: Training | None = None, skips: Skips | None = None
) -> Evidence | None:
    """See: The loss or the weights are NaN, or many updates are skipped.
    Why: An earlier finding, NaN in the data, or a square root or logarithm of 0.
    Fix: x = x[np.isfinite(x).all(axis=1)]  # and the same rows of y
    """
    if training and training.broken_at is not None:
        return _in_an_update(training, training.broken_at)
    return _in_skipped_batches(skips) if skips else None


def _in_an_update(training: Training, at: int) -> Evidence:
    """Report the NaN or infinity at position `at`, and where to look for its source."""
    step = int(training.updates[at])
    gradients = training.window_of(at).peak_gradient
    layers = []
    message = f"The loss was first NaN or infinite at step {step}."
    if not math.isfinite(training.gradient[at]):
        layers = training.ranked_names(
            np.zeros(len(gradients)), ~np.isfinite(gradients)
        )
        where = listed(layers)
        message = f"The gradient was first NaN or infinite at step {step}, in {where}."
    was_finite = math.isfinite(training.loss[at])
    if was_finite:
        message += " The loss itself was finite."
        fix = f"Look for {_SINGULARITY}"
        # On some devices ReLU turns a NaN into 0, which spares all the layers after it.
        if np.isfinite(gradients[training.optimizer.is_kernel][-1:]).any():
            fix = (
                f"Check the inputs of update {step:,} with `np.isfinite`: a ReLU can "
                f"hide a NaN from the loss. If they are clean, look for "
                f"{_SINGULARITY}"
            )
    elif step == 1:
        message += " No step had been taken, so the learning rate is not the cause."
        fix = f"{_CHECK_THE_DATA} A standardized constant column is a common source."
    else:
        fix = (
            "Nothing was growing before, so the learning rate is not the cause. Check "
            f"the inputs and targets of update {step:,} with `np.isfinite`."
        )
    return Evidence(message, fix, step, layers, {"loss_was_finite": was_finite})


def _in_skipped_batches(skips: Skips) -> Evidence | None:
    """Report non-finite gradients that the guard or a loss scale has skipped."""
    figures = {"skipped": max(skips.skipped, 1)}
    total = skips.made + skips.skipped
    fix = (
        f"{_CHECK_THE_DATA} If they are clean, look for a root or a logarithm taken at "
        "0, or an output that overflows."
    )
    if skips.is_stuck:
        message = (
            f"The gradients are NaN or infinite, so {skips.by} is skipping every "
            "update, and nothing is being learnt."
        )
        return Evidence(message, fix, skips.step + 1, [], figures)
    if skips.spoilt:
        message = (
            f"A bad batch was skipped, but it has left {skips.spoilt[0]} NaN or "
            "infinite. Training goes on, while validation and predictions are wrong."
        )
        fix = (
            "Remove NaN and huge values from the inputs, then go back to a checkpoint "
            "from before that update."
        )
        return Evidence(message, fix, None, skips.spoilt, figures)
    if skips.skipped >= max(_FEWEST_SKIPS, _SKIPPED_SHARE * total):
        message = (
            f"The gradients of {skips.skipped:,} of {total:,} updates were NaN or "
            f"infinite, so {skips.by} has left {skips.skipped / total:.0%} of the "
            "data unused: one bad sample costs its whole batch."
        )
        return Evidence(message, fix, None, [], figures)
    return None
