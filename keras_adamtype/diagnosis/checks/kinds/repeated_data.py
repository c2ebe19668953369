from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.diagnosis.facts.training import Training

ECHO, FEW = 0.5, 0.2
_FEWEST_DISTINCT, _FEWEST_TURNS = 8, 3


@check("repeated_data", "The same rows, over and over", "pipeline")
def repeated_data(setup: Setup, training: Training | None = None) -> Evidence | None:
    """See: The training loss falls to 0 at once, and validation is poor.
    Why: A generator does not move on, or starts again too soon.
    Fix: rows = slice(index * size, (index + 1) * size)  # in __getitem__
    """
    seen = setup.repeats
    if not seen or seen.rows < _FEWEST_TURNS * seen.distinct:
        return None
    message = (
        f"Only {seen.distinct:,} of an epoch's first {seen.rows:,} rows differ from "
        "each other"
    )
    figures = {"distinct": seen.distinct, "rows": seen.rows}
    if seen.echo > ECHO and seen.distinct >= _FEWEST_DISTINCT:
        return Evidence(
            f"{message}: each batch repeats the one before.",
            "Make the pipeline move on by a whole batch each time: "
            "`x[i * size : (i + 1) * size]`, with `i` counted up inside the loop.",
            0,
            figures=figures,
        )
    has_suffered = training and training.validated and not training.validates_well
    if not (seen.is_rich and seen.distinct < FEW * seen.rows and has_suffered):
        return None
    return Evidence(
        f"{message}, and the model has learnt them by heart.",
        "If you have more rows than that, look for a `take` or a counter that starts "
        "again. If not, train for fewer steps.",
        0,
        figures=figures,
    )
