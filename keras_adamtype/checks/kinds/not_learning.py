import math

from keras_adamtype.checks import stalls
from keras_adamtype.checks.advice import part_of
from keras_adamtype.checks.declaration import Evidence, check
from keras_adamtype.facts.training import Training

_LEVEL = 0.1  # of the loss, over the last third
_NAMED = 3
_WEAKER_DECAY = 100


@check("not_learning", "Not learning", rank=250, **stalls.STALL)
def not_learning(training: Training) -> Evidence | None:
    """See: The loss is level at the baseline, and accuracy is at chance.
    Why: The targets do not belong to their inputs, or a penalty outweighs the data.
    Fix: rows = rng.permutation(len(x)); x, y = x[rows], y[rows]  # one order for both
    Rule: No other reason applies, and the loss is level between {stalls.NO_BETTER:g}
    and {stalls.FAR_ABOVE:g} times the baseline. Or a penalty has shrunk half the
    kernels to {stalls.SHRUNK:.0%} of their size, and the loss is above
    {stalls.HARDLY_BETTER:g} times it.
    """
    loss, left = training.late_loss, training.loss_left
    if not training.has_had_time or training.is_warming_up or math.isnan(loss):
        return None
    size, is_crushed = (
        training.relative(training.late.weight),
        stalls.is_crushed(training),
    )
    third = training.late.end - (training.step - training.start) / 3
    recent = training.loss_in(next(w for w in training.full if w.end >= third))
    figures = {"loss": training.recent_loss}
    if training.baseline:
        is_level = abs(recent - loss) < _LEVEL * abs(loss) and left < stalls.FAR_ABOVE
        is_bad = left > stalls.NO_BETTER and (is_crushed or is_level)
        is_bad |= left > stalls.HARDLY_BETTER and is_crushed and is_level
        baseline = figures["constant_loss"] = training.as_logged(training.baseline)
        how = "no" if left > stalls.NO_BETTER else "hardly"
        verdict = f"{how} better than the {baseline:.3g} of a constant prediction"
    else:
        is_bad = is_crushed and training.typical(size) < stalls.SHRUNK / 4
        verdict = "and has stopped falling"
    if not is_bad:
        return None
    layers, message = [], f"The loss is {training.recent_loss:.3g}, {verdict}, "
    if is_crushed:
        shrunk, decay = stalls.shrunk(training), training.optimizer.weight_decay
        layers = training.ranked(-size, shrunk)
        message += (
            f"and {', '.join(layers[:_NAMED])} shrank to "
            f"{part_of(float(size[shrunk].max()))} the first size or less."
        )
        todo = f"Lower `weight_decay` to {decay / _WEAKER_DECAY:.1g} (now {decay:g})."
        if training.setup.has_penalty:
            todo = "The penalty outweighs the data: make it 1,000 times weaker."
    else:
        message += "although the weights move freely."
        todo = (
            "Check that each target still belongs to its input, as after shuffling one "
            "and not the other, and that the loss fits the output's activation. If "
            "both hold, `find_learning_rate` shows whether another rate learns."
        )
    return Evidence(message, todo, training.start + 1, layers, figures)
