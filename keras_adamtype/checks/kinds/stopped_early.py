import math

import numpy as np

from keras_adamtype.checks import stalls
from keras_adamtype.checks.declaration import Evidence, check
from keras_adamtype.facts.training import Training, level

FEWEST_UPDATES = 40
PACE = 0.7  # of that in the quarters before, in the last
GAIN = 0.1  # of the baseline, from as many updates again
_NOISE, _LONGER = 5.0, 5


@check(
    "stopped_early",
    "Stopped too early",
    rank=380,
    unless=("setup", "cause", "end", "stall", "overfitting"),
)
def stopped_early(training: Training) -> Evidence | None:
    """See: The result is poor, and the loss was still falling steadily at the end.
    Why: The run was too short for its rate.
    Fix: model.fit(x, y, epochs=50)  # as suggested
    Rule: A run of {FEWEST_UPDATES} updates or more ends with {stalls.MUCH_LEFT:.0%} of
    the baseline loss left. The loss falls, beyond its noise, at {PACE:.0%} of its
    earlier pace or more, and as many updates again would gain {GAIN:.0%} of the
    baseline.
    """
    done, baseline = training.step - training.start, training.baseline
    is_at_the_end = training.is_over and training.step >= (training.last_update or 0)
    # One `fit` after another is a loop, which has not stopped.
    is_at_the_end &= not training.is_continued
    if not (is_at_the_end and baseline and done >= FEWEST_UPDATES):
        return None
    quarter = np.ceil(4 * (training.updates - training.start) / done)
    parts = [training.loss[quarter == i] for i in (1, 2, 3, 4)]
    first, second, third, last = map(level, parts)
    error = math.sqrt(sum(np.nanvar(each) / max(len(each), 1) for each in parts[2:]))
    fall = third - last
    # A hard task, such as text, keeps much of its loss, but slows down from the start.
    earlier = max(second - third, (first - third) / 2)
    is_steady = fall + error > PACE * earlier and first > second > third > last
    is_clear = first - last > _NOISE * error and 4 * fall > GAIN * baseline
    if not (is_steady and is_clear and last > stalls.MUCH_LEFT * baseline):
        return None
    epochs = _LONGER * max(len(training.epochs), 1)
    return Evidence(
        f"The run ended with the loss at {training.as_logged(last):.3g} and "
        "still falling "
        "steadily, where a constant prediction gets "
        f"{training.as_logged(baseline):.3g}.",
        f"Train for longer: `epochs={epochs}`. `find_learning_rate` shows whether a "
        "higher rate would get there sooner.",
        training.step,
        figures={"suggested_epochs": epochs},
    )
