from keras_adamtype.checks import stalls
from keras_adamtype.checks.engine import Evidence, check
from keras_adamtype.facts.training import SHORTEST_RUN, Training, level

_LONGER = 5


@check("stopped_early", "Stopped too early", "optimizer")
def stopped_early(training: Training) -> Evidence | None:
    """See: The result is poor, and the loss was still falling steadily at the end.
    Why: The run was too short for its rate.
    Fix: model.fit(x, y, epochs=50)  # as suggested
    """
    done, baseline = training.count, training.baseline
    is_at_the_end = training.is_over and training.step >= (training.last_update or 0)
    # One `fit` after another is a loop, which has not stopped.
    is_at_the_end &= not training.is_continued
    # More epochs would not help where a callback has ended the run.
    is_at_the_end &= not training.setup.is_stopped
    if not (is_at_the_end and baseline and done >= SHORTEST_RUN):
        return None
    # An automatic decay lowers the loss to the very end, however long the run is.
    if training.optimizer.is_auto or not stalls.is_falling_steadily(training):
        return None
    last = level(stalls.quarters(training)[-1])
    epochs = _LONGER * max(len(training.epochs), 1)
    return Evidence(
        f"The run ended with the loss at {training.as_logged(last):.3g} and "
        "still falling steadily, where a constant prediction gets "
        f"{training.as_logged(baseline):.3g}.",
        f"Train for longer: `epochs={epochs}`. `find_learning_rate` shows whether a "
        "higher rate would get there sooner.",
        training.step,
        figures={"suggested_epochs": epochs},
    )
