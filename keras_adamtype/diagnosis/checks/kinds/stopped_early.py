from keras_adamtype.diagnosis.checks import stalls
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.training import Training
from keras_adamtype.records.updates import level

# The suggested run has this many times the epochs.
_LONGER = 5


@check("stopped_early", "Stopped too early", "optimizer")
def stopped_early(training: Training) -> Evidence | None:
    """See: The result is poor, and the loss was still falling steadily at the end.
    Why: The run was too short for its learning rate.
    Fix: model.fit(x, y, epochs=50)  # as suggested
    """
    baseline = training.baseline
    if not (baseline and stalls.has_ended_early(training)) or stalls.suspects(training):
        return None
    final_loss = level(stalls.losses_by_quarter(training)[-1])
    epochs = _LONGER * max(len(training.epochs), 1)
    return Evidence(
        f"The run ended with the loss at {training.as_logged(final_loss):.3g} and "
        "still falling steadily, where a constant prediction gets "
        f"{training.as_logged(baseline):.3g}.",
        f"Train for longer: `epochs={epochs}`.",
        training.step,
        figures={"suggested_epochs": epochs},
    )
