import math

from keras_adamtype.diagnosis.checks import advice, probes
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.diagnosis.facts.training import Training

LEARNT = 0.7  # of the baseline, in the first epoch
_FORGOTTEN = 1e-4  # the weight left to the first statistics, half-way through the run


@check("evaluation_mismatch", "Evaluation differs from training", "evaluation")
def evaluation_mismatch(
    setup: Setup, training: Training | None = None
) -> Evidence | None:
    """See: Validation is far worse than training, from the first epoch.
    Why: Its data is prepared another way, or BatchNormalization's statistics lag.
    Fix: keras.layers.BatchNormalization(momentum=0.9)  # or prepare both sets alike
    """
    prepared = _prepared_differently(setup, training)
    if training and not (prepared and not prepared.is_hint):
        return _stale_statistics(training) or prepared or _unexplained(training)
    return prepared


def _prepared_differently(setup: Setup, training: Training | None) -> Evidence | None:
    if not (shift := setup.shift) or shift.excess < 1:
        return None
    (mean, their_mean), (spread, their_spread) = shift.means, shift.spreads
    todo = "Put the validation inputs through the same preparation."
    if math.isclose(their_spread, 255 * spread, rel_tol=0.3):
        todo = "Scale them alike: `x_val = x_val / 255`."
    elif math.isclose(255 * their_spread, spread, rel_tol=0.3):
        todo = "Scale them alike: drop one `/ 255` from the validation inputs."
    return Evidence(
        f"`{shift.name}` has a mean of {mean:.3g} and a spread of {spread:.3g} in "
        f"training, but {their_mean:.3g} and {their_spread:.3g} in validation.",
        todo,
        0,
        is_hint=not (training and training.validated and not training.validates_well),
    )


def _stale_statistics(training: Training) -> Evidence | None:
    modes = training.setup.modes
    if not (modes and modes.momentum is not None):
        return None
    if not training.is_far_above(modes.inference, modes.training):
        return None
    updates = (training.last_update or training.step) - training.start
    rest = advice.rounded(max(1 - _FORGOTTEN ** (2 / updates), 0.1))
    todo = (
        f"Use `BatchNormalization(momentum={1 - rest:.2g})` (now {modes.momentum:g})."
    )
    if modes.momentum <= 1 - rest + 1e-6:
        todo = (
            "Its batches may be too small or unlike: use `GroupNormalization()` "
            "instead."
        )
    return Evidence(
        f"On the same training rows, the loss is {modes.training:.3g} in training mode "
        f"and {modes.inference:.3g} in inference mode: BatchNormalization's running "
        "statistics do not match the batches'.",
        todo,
        training.start + 1,
        figures={"training_loss": modes.training, "inference_loss": modes.inference},
    )


def _unexplained(training: Training) -> Evidence | None:
    """The first epoch meets each row anew, so its loss cannot come from overfitting."""
    epochs, baseline, setup = training.validated, training.baseline, training.setup
    if not (epochs and baseline and epochs[0]["epoch"] == 1 and training.is_fresh):
        return None
    if setup.has_statistics and not setup.modes:
        return None
    best = min(each["val_loss"] for each in epochs)
    if best <= training.as_logged(baseline) or training.validates_well:
        return None
    linear = (found := probes.of(training)) and found.inputs
    if epochs[0]["loss"] < training.as_logged(LEARNT * baseline):
        proof = f"The first epoch's loss was {epochs[0]['loss']:.3g}"
    elif linear and linear.skill > 1 - LEARNT and training.has_not_generalized:
        proof = f"On training rows new to it, a linear model {probes.in_words(linear)}"
    else:
        return None
    return Evidence(
        f"{proof}, yet the validation loss has never been under {best:.3g}. Its inputs "
        "are prepared differently, or its targets are.",
        "To tell which, compare a row of each set: its values, and what its "
        "label means.",
        int(epochs[0]["step"]),
    )
