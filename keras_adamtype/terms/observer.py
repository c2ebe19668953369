"""`RunObserver`: how a subclass of `TermsLogger` takes part in a run."""

from typing import Protocol, Self

from keras_adamtype.records.event_log import Fill
from keras_adamtype.records.point import Point
from keras_adamtype.records.updates import LONG_WINDOW, Updates
from keras_adamtype.terms import charts
from keras_adamtype.terms.status import Status


class ObserverState(Protocol):
    """What an observer keeps in `RunState.observed`.

    A run hands it on to the next `fit`, and saves and restores it with its own state.
    """

    def copy(self) -> Self: ...


class RunObserver:
    """Follows one `Run`, and may add to what it logs. This base class adds nothing.

    At each reading of the device, a run calls these methods in the order given here.
    """

    @property
    def reading_interval(self) -> int:
        """The most updates between two readings. It may not exceed `LONG_WINDOW`."""
        return LONG_WINDOW

    def wants_a_reading(self, step: int) -> bool:
        """Whether to read the device now, though the count has reached no interval."""
        return False

    def on_updates(self, updates: Updates, missed: int) -> None:
        """Take in new updates. `missed` more were overwritten before the reading."""

    def on_epoch_end(self, logs: dict[str, float]) -> None:
        """Take in an epoch's logs, with its `epoch` (from 1) and its last `step`."""

    def examine(self, is_last: bool) -> None:
        """Work on all that has come in. `is_last` is true as the `fit` ends."""

    def annotate(self, point: Point) -> Point:
        """Return the point as it is to be recorded."""
        # The point before may be from a monitor's log, and its findings out of date.
        return point.without_diagnosis()

    def on_logged(self, point: Point) -> None:
        """Write anything more about a point, which the run has now logged."""

    def texts(self, point: Point, status: Status) -> Fill:
        """Return what writes the run's texts. It is called in the log's thread."""
        return lambda writer: charts.add_status(writer, status, point)
