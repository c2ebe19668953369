"""Asks the callbacks of a `fit` which epoch's weights they have kept.

Their choice depends on `mode`, `min_delta`, `start_from_epoch` and earlier fits, so it
cannot be worked out from the logged metrics.
"""

from collections.abc import Iterable
from typing import Any

from keras_adamtype.records.point import Point

Logs = dict[str, float]


def kept_epoch_logs(
    callbacks: list[Any], epochs: Iterable[Logs], first_step: int, previous: Point
) -> Logs:
    """Return the logs of the epoch whose weights are kept, or {} if there is none.

    Args:
        callbacks: Those that the `fit` was given.
        epochs: The logs of the run's epochs, each with its `epoch` and `step`.
        first_step: The optimizer's count of updates when this `fit` began.
        previous: The run's last point, which may know of a checkpoint of another `fit`.
    """
    restoring = [x for x in callbacks if getattr(x, "best_weights", None) is not None]
    saving = [x for x in callbacks if getattr(x, "save_best_only", False)]
    # Restored weights end up in the model, and the last callback's prevail.
    if not (keepers := restoring[::-1] + saving):
        return {}
    keeper = keepers[0]
    if restoring and isinstance(getattr(keeper, "best_epoch", None), int):
        found = [x for x in epochs if x["epoch"] == keeper.best_epoch + 1][::-1]
    elif (best := getattr(keeper, "best", None)) is not None:
        # An earlier `fit` may have reached the same value, so this one's come first.
        candidates = sorted(epochs, key=lambda logs: logs["step"] <= first_step)
        candidates.append(previous.kept_logs or {})
        name = getattr(keeper, "monitor", "")
        # As text, so that NaN equals NaN.
        found = [x for x in candidates if str(x.get(name)) == str(float(best))]
    else:
        found = []
    logs = found[0] if found else {}
    return {name: x for name, x in logs.items() if name not in ("epoch", "step")}
