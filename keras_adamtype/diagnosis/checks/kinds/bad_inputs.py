import math

from keras_adamtype.diagnosis.checks import order, setup_faults
from keras_adamtype.diagnosis.checks.advice import place_of
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.checks.setup_faults import certain, suspect
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.diagnosis.facts.training import MUCH_LEFT, Training


@check("bad_inputs", "Bad inputs", "data")
def bad_inputs(setup: Setup, training: Training | None = None) -> Evidence | None:
    """See: The loss is NaN, or every prediction is the same.
    Why: The inputs hold NaN or a marker for missing values, or they are all alike.
    Fix: x = np.nan_to_num(x, posinf=0, neginf=0)  # or drop those rows
    """
    if not (inputs := setup.inputs):
        return None
    if flaw := inputs.flaw:
        name, message = flaw.name, f"The inputs hold {place_of(flaw)}."
        figures = {"row": flaw.row}
        if math.isfinite(flaw.value):
            todo = (
                f"It marks a missing value: use `{name} = np.where({name} == "
                f"{flaw.value:g}, 0, {name})`, or the column's median for the 0."
            )
            symptoms = [*setup_faults.symptoms(training), "gradient_spike"]
            is_harmful = setup_faults.stays_above(training, MUCH_LEFT)
            return suspect(message, todo, symptoms, is_harmful, figures=figures)
        todo = (
            f"Use `{name} = np.nan_to_num({name}, posinf=0, neginf=0)`, or drop such "
            "rows."
        )
        if setup.survives_nan:
            return suspect(message, todo, order.FAILURES, figures=figures)
        return certain(setup, message, todo, figures=figures)
    if inputs.is_constant and any(each.targets.distinct > 1 for each in setup.outputs):
        message = "The inputs are constant: every row is the same, whatever its target."
        todo = "Print two rows of `x` after each step that makes it."
        if inputs.low == inputs.high == 0:
            message = "The inputs are constant: every value is 0."
            todo = (
                "Scaling inside an integer array does that: use "
                '`x.astype("float32") / 255`.'
            )
        return certain(setup, message, todo)
    return None
