import math

from keras_adamtype.checks import advice, probes, stalls
from keras_adamtype.checks.engine import Evidence, check
from keras_adamtype.facts.setup import Output
from keras_adamtype.facts.training import Training


@check("underfit", "Behind a linear model", "loss")
def underfit(training: Training) -> Evidence | None:
    """See: The loss has settled, and the result is poor.
    Why: The loss asks for something else, a penalty holds it back, or the rate is off.
    Fix: loss = "sparse_categorical_crossentropy"  # to test a loss of your own
    """
    found, better = probes.of(training), probes.better_probe(training)
    if not (found and better) or stalls.is_over_regularized(training):
        return None
    if stalls.is_falling_steadily(training):
        return None
    last = probes.last_features(found)
    has_features = last is not None and found.is_behind(last.score)
    message = f"{probes.compared(training)} So the data is not at fault"
    message += ", nor the layers up to there." if has_features else "."
    figures = {"linear": better[1].skill, "model": found.model.skill}
    todo = _advice(training, found.output, has_features)
    return Evidence(message, todo, training.start + 1, figures=figures)


def _advice(training: Training, output: str, has_features: bool) -> str:
    setup = training.setup
    if probes.has_own_loss(training):
        if any(map(_may_lack_a_sigmoid, setup.outputs)):
            return 'If your loss takes probabilities, end with `activation="sigmoid"`.'
        return (
            "The loss does not ask for these targets. Check its sign, its axes and the "
            "order `(y_true, y_pred)`, or train once under a cross-entropy or `mse`."
        )
    if output:
        return f"Other losses may outweigh this one: raise {output}'s `loss_weights`."
    if setup.has_penalty or training.optimizer.weight_decay > stalls.STRONG_DECAY:
        return "The penalty holds it back: make it 100 times weaker."
    if not has_features and setup.is_partly_frozen:
        return "The frozen layers do not suit these inputs: let them train as well."
    rate = advice.about_the_rate(training)
    if not has_features:
        return (
            f"{rate} If that gains nothing, widen the narrowest layer."
            if rate
            else "Widen the narrowest layer."
        )
    longer = (
        "Give `EarlyStopping` more `patience`."
        if setup.is_stopped
        else "Train for longer."
    )
    return f"The last layer has not made use of its features. {rate or longer}"


def _may_lack_a_sigmoid(output: Output) -> bool:
    targets = output.targets
    are_bits = targets.is_whole and (targets.low, targets.high) == (0, 1)
    return are_bits and output.units == 1 and output.low == -math.inf
