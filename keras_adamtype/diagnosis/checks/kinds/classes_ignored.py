import math
import re

from keras_adamtype.diagnosis.checks import probes
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.probes import REAL
from keras_adamtype.diagnosis.facts.training import Training

SHARE, MOST_CLASSES = 0.1, 16
_OF_DECISIONS = re.compile(r"recall|precision|f1|iou|dice", re.IGNORECASE)


@check("classes_ignored", "Some classes are never predicted", "evaluation")
def classes_ignored(training: Training) -> Evidence | None:
    """See: Accuracy equals the share of the common classes, and recall is 0.
    Why: A rare class is never the likeliest, although the model can tell it apart.
    Fix: n = np.bincount(y); model.fit(x, y, class_weight=dict(enumerate(n.mean() / n)))
    """
    found = probes.of(training)
    if not (found and training.is_over and (ignored := found.ignored)):
        return None
    is_mask = any(len(each.shape) > 2 for each in training.setup.outputs)
    is_wanted = is_mask or any(map(_OF_DECISIONS.search, [{}, *training.epochs][-1]))
    has_signal = found.model.certainty > REAL and not probes.finds_nothing(training)
    if ignored.of > MOST_CLASSES or not has_signal:
        return None
    if ignored.share < SHARE and not (is_wanted and ignored.certainty > REAL):
        return None
    todo = f"Weigh the classes: `class_weight={_weights(training)}`."
    if any(len(each.shape) > 1 for each in training.setup.outputs):
        todo = (
            "Give the rare targets more weight, with a `sample_weight` for each place."
        )
    several = len(ignored.classes) > 1
    return Evidence(
        f"On {found.rows:,} training rows the model never predicts the "
        f"class{'es' * several} {', '.join(map(str, ignored.classes))}, which "
        f"{'make' if several else 'makes'} up {ignored.share:.0%} of the targets.",
        todo,
        training.step,
        figures={"share": ignored.share},
    )


def _weights(training: Training) -> str:
    """They average 1 over the rows, and so leave the size of SGD's steps alone."""
    targets = [each.targets for each in training.setup.outputs]
    if targets and math.prod(targets[0].shape) > 1:
        return "dict(enumerate(y.mean() / y.mean(0)))"
    return "{k: len(y) / len(np.unique(y)) / np.sum(y == k) for k in np.unique(y)}"
