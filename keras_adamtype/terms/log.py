"""What a run writes, and when: records for `report`, and charts for TensorBoard."""

import functools
from typing import Any

from keras_adamtype.backend import keras_private
from keras_adamtype.records.event_log import EventLog, Fill
from keras_adamtype.records.events import TERMS_RECORD, VARIABLES_RECORD, EventWriter
from keras_adamtype.records.outlook import Outlook
from keras_adamtype.records.point import Point, Terms, no_terms
from keras_adamtype.terms import charts, layer_charts
from keras_adamtype.terms.means import RunningMeans
from keras_adamtype.terms.reader import MonitoredOptimizer
from keras_adamtype.terms.shares import LayerShares
from keras_adamtype.terms.status import Status
from keras_adamtype.terms.stepsizes import Spreads
from keras_adamtype.terms.tags import tag_names

# A larger model has its variables charted less often, so that a point stays cheap.
_ALWAYS_CHARTED, _CHARTED_PER_POINT = 50, 8


def layer_chart_interval(variable_count: int) -> int:
    """Return how many points pass between two that chart each variable."""
    is_small = variable_count <= _ALWAYS_CHARTED
    return 1 if is_small else variable_count // _CHARTED_PER_POINT


class RunLog:
    """Writes one run's points to its event file.

    Args:
        monitored: Its stepsizes are read in every process, as sharded state needs.
        model: Names the layers. A custom loop has none.
        events: Where to write. Only the chief process has one.
        inherited: The points of the run from which this one branches.
        charts_stepsizes: False leaves the stepsizes unread.
    """

    def __init__(
        self,
        monitored: MonitoredOptimizer,
        model: Any,
        events: EventLog | None,
        inherited: list[Point],
        charts_stepsizes: bool,
    ) -> None:
        self._monitored, self._reader = monitored, monitored.reader
        self._model, self._events = model, events
        self._inherited, self._charts_stepsizes = inherited, charts_stepsizes
        self._step_offset = 0
        self._point_count = 0
        self._point_count_at_layers = 0
        # What the last record and the last texts said, to tell news from repetition.
        self._recorded_findings: list[tuple[str, str]] = []
        self._recorded_state: tuple[Any, ...] | None = None
        self._texts_about: tuple[Any, ...] | None = None
        self._texts_step = -1
        self._told_outlook: Outlook | None = None
        self.start_from(no_terms(), {})

    @functools.cached_property
    def tags(self) -> dict[str, str]:
        """Each variable's name in the tags, by its path, once it has one."""
        layers = keras_private.all_layers(self._model) if self._model else []
        return tag_names(self._reader.names(), [layer.name for layer in layers])

    def start_from(self, terms: Terms, layer_terms: dict[str, Terms]) -> None:
        """Set the sums from which the next point's means per update are taken."""
        self._terms, self._layer_terms = terms, layer_terms

    def add_point(
        self,
        point: Point,
        terms: Terms,
        layer_terms: dict[str, Terms],
        shares: LayerShares,
        means: RunningMeans,
        is_kept: bool,
        is_last: bool,
    ) -> None:
        """Record the point if it has news, and chart it if it `is_charted`.

        Args:
            point: The run as it is now.
            terms: The sums over all variables, even where the stepsize is unknown.
            layer_terms: The sums over each variable, by its name.
            shares: Each variable's share of the noise and the oscillation.
            means: The traced updates since the last chart.
            is_kept: Whether to record any change, as at the end of an epoch.
            is_last: Whether the `fit` is ending, so that each variable is charted.
        """
        self._step_offset = point.step_offset
        has_changed = _state_of(point) != self._recorded_state
        has_new_findings = _findings_of(point) != self._recorded_findings
        if point.is_charted or has_new_findings or (is_kept and has_changed):
            self._record(point)
        if point.outlook and self._is_news(point.outlook, is_last):
            outlook = self._told_outlook = point.outlook
            self.write(point.step, lambda writer: charts.add_outlook(writer, outlook))
        charts_layers = point.is_charted and self._is_the_layers_turn()
        self._point_count += point.is_charted
        charts_layers |= is_last and self._point_count_at_layers != self._point_count
        if not (point.is_charted or charts_layers):
            return
        spreads = self._reader.stepsizes() if self._charts_stepsizes else None
        if point.is_charted:
            self._chart_totals(point, terms, means, spreads)
        if charts_layers:
            self._chart_layers(point, layer_terms, shares, means, spreads)

    def _is_news(self, outlook: Outlook, is_last: bool) -> bool:
        """Whether an outlook is worth a text: it is the last, or has new advice."""
        if not (told := self._told_outlook):
            return True
        has_new_advice = outlook.is_at_noise_floor != told.is_at_noise_floor
        return has_new_advice or (is_last and outlook is not told)

    def _is_the_layers_turn(self) -> bool:
        period = layer_chart_interval(len(self._reader.variables))
        return self._point_count % period == 0

    def _chart_totals(
        self, point: Point, terms: Terms, means: RunningMeans, spreads: Spreads | None
    ) -> None:
        figures = charts.Figures(
            point,
            terms,
            self._terms,
            means.take("point"),
            spreads,
            self._monitored.loss_scale(),
        )
        self.write(point.step, lambda writer: charts.add_point(writer, figures))
        self._terms = terms

    def _chart_layers(
        self,
        point: Point,
        layer_terms: dict[str, Terms],
        shares: LayerShares,
        means: RunningMeans,
        spreads: Spreads | None,
    ) -> None:
        figures = layer_charts.LayerFigures(
            tags=self.tags,
            means=means.take("layers"),
            spreads=spreads,
            terms=layer_terms,
            earlier_terms=self._layer_terms,
            shares=shares,
            noise=point.outlook.noise if point.outlook else 0.0,
        )
        if not self._point_count_at_layers:
            self._record_variables(point.step)
        self.write(point.step, lambda writer: layer_charts.add_layers(writer, figures))
        self._layer_terms, self._point_count_at_layers = layer_terms, self._point_count

    def _record_variables(self, step: int) -> None:
        sizes = map(int, self._reader.variable_sizes())
        record = {"sizes": dict(zip(self.tags.values(), sizes, strict=True))}
        self.write(step, lambda writer: writer.record(VARIABLES_RECORD, record))

    def add_epoch(self, point: Point) -> None:
        """Chart Keras' logs of the epoch that ends at this point."""
        self.write(point.step, lambda writer: charts.add_epoch(writer, point.logs))

    def add_restored(self, point: Point) -> None:
        """Record the point that a run has gone back to."""
        self._step_offset = point.step_offset
        self._record(point)
        # The next point is recorded too, even if it says the same.
        self._recorded_findings, self._recorded_state = [], None

    def needs_texts(self, point: Point, status: Status) -> bool:
        """Whether the last texts are out of date. TensorBoard keeps only a few."""
        has_begun = bool(self._point_count or point.findings)
        return has_begun and _subject_of_texts(point, status) != self._texts_about

    def has_texts_before(self, step: int) -> bool:
        """Whether there are texts, and the last of them are from an earlier step."""
        return self._texts_about is not None and self._texts_step != step

    def add_texts(self, point: Point, status: Status, texts: Fill) -> None:
        self._texts_about = _subject_of_texts(point, status)
        self._texts_step = point.step
        self.write(point.step, texts)

    def write(self, step: int, fill: Fill) -> None:
        """Write an event for the optimizer's count `step`, if this process writes."""
        if self._events:
            self._events.write(step + self._step_offset, fill)

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _record(self, point: Point) -> None:
        inherited, self._inherited = self._inherited, []
        self._recorded_findings = _findings_of(point)
        self._recorded_state = _state_of(point)

        def fill(writer: EventWriter) -> None:
            for earlier in inherited:
                writer.record(TERMS_RECORD, earlier.as_record())
                writer.commit(earlier.step + earlier.step_offset)
            writer.record(TERMS_RECORD, point.as_record())

        self.write(point.step, fill)


def _findings_of(point: Point) -> list[tuple[str, str]]:
    return [(finding.kind, finding.severity) for finding in point.findings]


def _state_of(point: Point) -> tuple[Any, ...]:
    # The logs as text, so that NaN equals NaN.
    return point.step, point.mark, point.guard, point.epochs, str(point.kept_logs)


def _subject_of_texts(point: Point, status: Status) -> tuple[Any, ...]:
    return status.status, _findings_of(point)
