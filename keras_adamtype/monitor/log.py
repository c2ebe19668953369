"""What a run writes, and when: records for `report`, and charts for TensorBoard."""

import dataclasses
import functools
from typing import Any

from keras_adamtype.backend import keras_private
from keras_adamtype.monitor import charts
from keras_adamtype.monitor.charts import RunningMeans
from keras_adamtype.monitor.watch import Watch
from keras_adamtype.records.event_log import EventLog
from keras_adamtype.records.events import TERMS_RECORD, EventWriter
from keras_adamtype.records.point import Point, Terms, no_terms
from keras_adamtype.theory.diagnosis import Diagnosis

# A larger model has its variables charted less often, so that a point stays cheap.
_ALWAYS_CHARTED, _CHARTED_PER_POINT = 50, 8


def points_per_layer_chart(variable_count: int) -> int:
    is_small = variable_count <= _ALWAYS_CHARTED
    return 1 if is_small else variable_count // _CHARTED_PER_POINT


class RunLog:
    """Every process measures, as sharded state needs. Only the chief has `events`.

    Args:
        inherited: The points of the run from which this one branches.
    """

    def __init__(
        self,
        watch: Watch,
        model: Any,
        events: EventLog | None,
        inherited: list[Point],
        has_terms: bool,
    ) -> None:
        self._watch, self._events, self._inherited = watch, events, inherited
        self._model, self._has_terms = model, has_terms
        self._points = self._layers_point = self._step_offset = 0
        self._state: Any = None
        self._scores: dict[str, float] = {}
        self._told: tuple[Any, int] = None, -1
        self.start_from(no_terms(), {})

    @functools.cached_property
    def _tags(self) -> dict[str, str]:
        layers = keras_private.all_layers(self._model) if self._model else []
        return charts.tag_names(self._watch.names(), [each.name for each in layers])

    def start_from(self, terms: Terms, layers: dict[str, Terms]) -> None:
        self._terms, self._layers = terms, layers

    def add(
        self,
        point: Point,
        diagnosis: Diagnosis,
        terms: Terms,
        layers: dict[str, Terms],
        means: RunningMeans,
        is_kept: bool,
        is_last: bool,
    ) -> None:
        """Chart the point if it asks. Record it if so, if it `is_kept`, or is news."""
        self._step_offset = point.step_offset
        verdict = [(each.kind, each.severity) for each in point.findings]
        is_news = verdict != (self._state[0] if self._state else [])
        epochs = point.epochs, str(point.kept_logs)
        state = verdict, point.step, point.mark, point.guard, epochs
        if point.is_charted or is_news or (is_kept and state != self._state):
            self._state = state
            self._record(point)
        every = points_per_layer_chart(
            len(self._watch.variables) if point.examined else 0
        )
        has_layers = point.is_charted and self._points % every == 0
        self._points += point.is_charted
        has_layers |= is_last and self._layers_point != self._points
        is_drawn = self._has_terms and (point.is_charted or has_layers)
        spreads = self._watch.stepsizes() if is_drawn else None
        if point.is_charted:
            drawn = point, terms, self._terms, means.take("point"), spreads
            self._write(point.step, lambda writer: charts.add_point(writer, *drawn))
            self._terms = terms
        if has_layers:
            each = (self._tags, means.take("layers"), spreads, layers, self._layers)
            self._write(point.step, lambda writer: charts.add_layers(writer, *each))
            self._layers, self._layers_point = layers, self._points
        if (self._points or verdict) and (diagnosis.status, verdict) != self._told[0]:
            self._tell(point.step, diagnosis, (diagnosis.status, verdict))
        if diagnosis.scores != self._scores:
            self._scores = diagnosis.scores
            self._write(point.step, lambda writer: charts.add_signal(writer, diagnosis))

    def add_recovery(self, point: Point) -> None:
        """Record the point that a run has gone back to."""
        self._step_offset, self._state = point.step_offset, None
        self._record(point)
        self._write(point.step, lambda writer: charts.add_recovery(writer, point))

    def close(self, step: int, diagnosis: Diagnosis) -> None:
        if self._told[0] and self._told[1] != step:
            self._tell(step, diagnosis, None)
        if self._events:
            self._events.close()

    def _record(self, point: Point) -> None:
        inherited, self._inherited = self._inherited, []

        def fill(writer: EventWriter) -> None:
            for each in inherited:
                writer.record(TERMS_RECORD, dataclasses.asdict(each))
                writer.commit(each.step + each.step_offset)
            writer.record(TERMS_RECORD, dataclasses.asdict(point))

        self._write(point.step, fill)

    def _tell(self, step: int, diagnosis: Diagnosis, verdict: Any) -> None:
        self._told = verdict, step
        self._write(step, lambda writer: charts.add_diagnosis(writer, diagnosis))

    def _write(self, step: int, fill: Any) -> None:
        if self._events:
            self._events.write(step + self._step_offset, fill)
