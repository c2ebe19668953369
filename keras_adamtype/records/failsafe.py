"""Keeps a fault in monitoring from reaching the training run."""

import contextlib
import sys
import warnings
from collections.abc import Iterator


def warn(message: str, category: type[RuntimeWarning] = RuntimeWarning) -> None:
    try:
        # No line of the user's is to blame, and one of ours would only distract.
        warnings.warn_explicit(message, category, "keras_adamtype", 0)
    except RuntimeWarning:
        # Under `-W error` the warning itself would end the run.
        print(message, file=sys.stderr)


class Failsafe:
    """Turns exceptions into warnings, one for each kind."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._seen: set[tuple[str, type]] = set()

    @property
    def has_warned(self) -> bool:
        return bool(self._seen)

    @contextlib.contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            kinds = {(activity, type(error)), (str(error), type(error))}
            is_new = self._seen.isdisjoint(kinds)
            self._seen |= kinds
            if is_new:
                warn(
                    f"{self._owner} could not {activity}; training goes on. "
                    f"{type(error).__name__}: {error}"
                )
