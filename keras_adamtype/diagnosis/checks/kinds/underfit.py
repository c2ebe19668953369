from keras_adamtype.diagnosis.checks import probes, stalls
from keras_adamtype.diagnosis.checks.advice import INVESTIGATE, part_of
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.training import Training


@check("underfit", "Learning too little")
def underfit(training: Training) -> Evidence | None:
    """See: The result is far behind a linear model's, or the weights hardly move.
    Why: Only a trial can tell: the loss, a penalty, frozen layers, or the rate.
    Fix: print(investigate(build_model(), x, y, epochs=10))
    """
    found, better = probes.of(training), probes.better_probe(training)
    has_no_signal = probes.finds_nothing(training) and not better
    is_by_the_data = has_no_signal and (
        training.has_not_generalized
        or (stalls.distance(training) > stalls.STILL and stalls.is_level(training))
    )
    if is_by_the_data or stalls.is_over_regularized(training):
        return None
    suspects, figures = stalls.suspects(training) + ["the data"] * has_no_signal, {}
    # A loop of `fit`s has not ended, so it is judged only once its loss is level.
    is_due = not training.is_continued or stalls.is_level(training)
    if found and better and is_due and not stalls.is_falling_steadily(training):
        message = f"{probes.compared(training)} So the signal is there."
        figures = {"linear": better[1].skill, "model": found.model.skill}
    elif stalls.is_too_slow(training) or (
        suspects and stalls.has_ended_early(training)
    ):
        message = (
            f"The loss is still {training.recent_loss:.3g}, and the kernels have moved "
            f"by {part_of(stalls.distance(training))} their size."
        )
    else:
        return None
    suspects += ["the layers"] + ["the rate"] * (not training.optimizer.is_auto)
    message += f" The suspects: {', '.join(suspects)}."
    return Evidence(message, INVESTIGATE, training.start + 1, figures=figures)
