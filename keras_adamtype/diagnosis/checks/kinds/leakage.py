from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.setup import NOISE, Setup
from keras_adamtype.diagnosis.facts.training import Training

SHARE = 0.2
_FEWEST = 5


@check("leakage", "Validation rows are trained on", "pipeline")
def leakage(setup: Setup, training: Training | None = None) -> Evidence | None:
    """See: Validation looks excellent, and new data does not.
    Why: The split came after a shuffle that is repeated, or after oversampling.
    Fix: rows = rows.shuffle(n, reshuffle_each_iteration=False)  # before `take`, `skip`
    """
    if not (seen := setup.overlap):
        return None
    expected = seen.chance * seen.rows
    excess = seen.found - expected
    if excess < max(_FEWEST, NOISE * expected**0.5):
        return None
    total = seen.total or seen.searched
    if not seen.total and training and training.epochs:
        total = int(training.epochs[0]["step"] - training.start) * seen.batch_size
    # Only the start of a long stream is searched.
    if excess / seen.rows * max(total / seen.searched, 1) < SHARE:
        return None
    todo = (
        "Split once, before any oversampling. In `tf.data`, a `shuffle` before `take` "
        "and `skip` needs `reshuffle_each_iteration=False`."
    )
    if seen.total:
        todo = "Split the rows first, and train on none of the validation rows."
    if seen.is_split:
        todo = "Split the rows first, and only then oversample or repeat them."
    return Evidence(
        f"{seen.found:,} of {seen.rows:,} validation rows are among the first "
        f"{seen.searched:,} training rows, so validation flatters the model.",
        todo,
        0,
        figures={"found": seen.found, "rows": seen.rows},
    )
