import math

from keras_adamtype.diagnosis.checks import advice, probes, stalls
from keras_adamtype.diagnosis.checks.advice import listed, part_of
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.probes import ProbeScores
from keras_adamtype.diagnosis.facts.training import (
    FAR_ABOVE,
    HARDLY_BETTER,
    NO_BETTER,
    Training,
)

_WEAKER_DECAY = 100
_PAIRING = (
    "Look at a few rows beside their targets, as `fit` gets them: shuffling, sorting "
    "or augmenting one and not the other parts them."
)


@check("not_learning", "Not learning", "data")
def not_learning(training: Training) -> Evidence | None:
    """See: The loss is level at the baseline, or validation never leaves it.
    Why: The targets do not belong to their inputs, or a penalty outweighs the data.
    Fix: rows = rng.permutation(len(x)); x, y = x[rows], y[rows]  # one order for both
    """
    found = probes.of(training)
    is_due = training.has_had_time or (training.is_over and found is not None)
    if not is_due or training.is_warming_up or math.isnan(training.late_loss):
        return None
    figures = {"loss": training.recent_loss}
    message = f"The loss is {training.recent_loss:.3g}"
    if training.baseline:
        baseline = figures["constant_loss"] = training.as_logged(training.baseline)
        message += f", where a constant prediction gets {baseline:.3g}"
    if stalls.is_over_regularized(training):
        return _crushed(training, message, figures)
    if found and not probes.finds_nothing(training):
        return None
    if found and training.has_not_generalized:
        message += ", but on the validation rows it has never done better than that"
    elif not (training.is_near_baseline and _has_settled(training, found)):
        return None
    if found and found.inputs:
        message += ". A simple learner found no signal in these rows either"
    todo = f"{_PAIRING} If they match: {advice.INVESTIGATE}"
    return Evidence(f"{message}.", todo, training.start + 1, figures=figures)


def _is_level(training: Training) -> bool:
    return stalls.is_level(training) and training.loss_left < FAR_ABOVE


def _has_settled(training: Training, found: ProbeScores | None) -> bool:
    has_ended = training.is_over and found is not None
    return _is_level(training) or (
        has_ended and not stalls.is_falling_steadily(training)
    )


def _crushed(
    training: Training, message: str, figures: dict[str, float]
) -> Evidence | None:
    size, left = training.relative(training.late.weight), training.loss_left
    if training.baseline:
        is_bad = left > NO_BETTER or probes.better_probe(training) is not None
        is_bad |= left > HARDLY_BETTER and _is_level(training)
    else:
        is_bad = training.typical(size) < stalls.SHRUNK / 4
    if not is_bad:
        return None
    shrunk, decay = stalls.shrunk(training), training.optimizer.weight_decay
    layers = training.ranked(-size, shrunk)
    message += (
        f", and {listed(layers)} shrank to "
        f"{part_of(float(size[shrunk].max()))} the first size or less."
    )
    todo = f"Lower `weight_decay` to {decay / _WEAKER_DECAY:.1g} (now {decay:g})."
    if training.setup.has_penalty:
        todo = "The penalty outweighs the data: make it 1,000 times weaker."
    return Evidence(message, todo, training.start + 1, layers, figures)
