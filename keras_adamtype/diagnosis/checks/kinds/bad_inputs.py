import math

from keras_adamtype.diagnosis.checks import order, setup_faults
from keras_adamtype.diagnosis.checks.advice import describe_flaw
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.checks.setup_faults import certain, suspect
from keras_adamtype.diagnosis.facts.setup import Flaw, Setup
from keras_adamtype.diagnosis.facts.training import MUCH_LEFT, Training


@check("bad_inputs", "Bad inputs", "data")
def bad_inputs(setup: Setup, training: Training | None = None) -> Evidence | None:
    """See: The loss is NaN, or every prediction is the same.
    Why: The inputs hold NaN or a marker for missing values, or they are all alike.
    Fix: x = np.nan_to_num(x, posinf=0, neginf=0)  # or drop those samples
    """
    if not (inputs := setup.inputs):
        return None
    if inputs.flaw:
        return _bad_value(inputs.flaw, setup, training)
    targets_vary = any(output.targets.distinct > 1 for output in setup.outputs)
    if not (inputs.is_constant and targets_vary):
        return None
    if inputs.low == inputs.high == 0:
        return certain(
            setup,
            "The inputs are constant: every value is 0.",
            "Scaling inside an integer array does that: use "
            '`x.astype("float32") / 255`.',
        )
    return certain(
        setup,
        "The inputs are constant: every sample is the same, whatever its target.",
        "Print two samples of `x` after each preprocessing step.",
    )


def _bad_value(flaw: Flaw, setup: Setup, training: Training | None) -> Evidence:
    """Report a NaN, an infinity or a marker such as −9999 in the inputs."""
    name = flaw.name
    message = f"The inputs hold {describe_flaw(flaw)}."
    figures = {"row": flaw.row}
    if math.isfinite(flaw.value):
        fix = (
            f"That value marks missing data: use `{name} = np.where({name} == "
            f"{flaw.value:g}, 0, {name})`, or the column's median in place of the 0."
        )
        failures = [*setup_faults.unexplained_failures(training), "gradient_spike"]
        is_harmful = setup_faults.loss_stays_above(training, MUCH_LEFT)
        return suspect(message, fix, failures, is_harmful, figures=figures)
    fix = (
        f"Use `{name} = np.nan_to_num({name}, posinf=0, neginf=0)`, or drop those "
        "samples."
    )
    if setup.survives_nan:
        return suspect(message, fix, order.FAILURES, figures=figures)
    return certain(setup, message, fix, figures=figures)
