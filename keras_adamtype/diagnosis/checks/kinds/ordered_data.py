from keras_adamtype.diagnosis.checks import probes, setup_faults
from keras_adamtype.diagnosis.checks.blow_ups import RISEN
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.checks.setup_faults import suspect
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.diagnosis.facts.training import Training

UNSEEN, UNLIKE, SORTED = 0.2, 0.3, 0.9
_FEWEST_PASSING = 1000
_SHUFFLE = "`rows = np.random.permutation(len(y)); x, y = x[rows], y[rows]`"
_SHUFFLE_BATCHES = (
    "Shuffle the rows before batching: `shuffle=True` for arrays and loaders, and for "
    "`tf.data`, `.shuffle(n)` with n as large as the data set."
)


@check("ordered_data", "Data in order", "pipeline")
def ordered_data(setup: Setup, training: Training | None = None) -> Evidence | None:
    """See: Training looks fine, and validation accuracy is near 0 or at chance.
    Why: `validation_split` takes the last rows before shuffling; or batches are sorted.
    Fix: rows = np.random.permutation(len(y)); x, y = x[rows], y[rows]
    """
    order, epochs = setup.order, training.validated if training else []
    is_worse = bool(epochs) and all(
        each["val_loss"] > RISEN * each["loss"] > 0 for each in epochs[-2:]
    )
    if order.unseen > UNSEEN or order.unlike > UNLIKE:
        how = f"{order.unlike:.0%} of them have targets unlike those of training"
        if order.unseen > UNSEEN:
            how = f"{order.unseen:.0%} of them are of classes that training never sees"
        is_series = bool(setup.outputs) and setup.outputs[0].task == "regression"
        return suspect(
            "`validation_split` cuts off the last rows, before any shuffling, "
            f"and {how}.",
            f"Shuffle before `fit`: {_SHUFFLE}."
            + " If the rows are a time series, predict its changes instead."
            * is_series,
            (),
            order.unseen > UNSEEN or is_worse,
        )
    message = None
    if order.sortedness > SORTED:
        message = "The batches come sorted by class, so the model learns the latest."
    for output in setup.outputs[:1]:
        targets = output.targets
        is_long = targets.rows >= _FEWEST_PASSING and not targets.is_complete
        if is_long and order.has_one_class:
            message = (
                f"The first {targets.rows:,} rows are all of one class: the data is "
                "sorted, or else the others are rare or missing."
            )
    if not message:
        return None
    if training and setup.modes:
        is_worse |= training.is_far_above(setup.modes.training, training.recent_loss)
    is_harmful = is_worse and training is not None and not training.validates_well
    if training and (found := probes.of(training)) and found.inputs:
        is_harmful |= training.is_over and found.model.skill < found.inputs.skill
    symptoms = [*setup_faults.symptoms(training), "gradient_spike"]
    return suspect(message, _SHUFFLE_BATCHES, symptoms, is_harmful)
