"""`Point`: where one optimizer's run stood at one update, as it is logged."""

import dataclasses
import math
import re
from dataclasses import dataclass, field
from typing import Any

from keras_adamtype.records.finding import Finding
from keras_adamtype.records.recovery import Recovery
from keras_adamtype.records.terms import Terms

_SCORES = re.compile(
    r"acc|auc|precision|recall|sensitivity|specificity|iou|score|similarity|true_"
)


@dataclass(frozen=True)
class Point:
    """The names are stored. A log that lacks one gets its default."""

    step: int
    optimizer: str
    terms: Terms | None  # None for an optimizer without a known stepsize
    layers: dict[str, float] = field(default_factory=dict)  # behind the status
    findings: list[Finding] = field(default_factory=list)  # hints too
    examined: int = 0
    guard: dict[str, int] = field(default_factory=dict)
    rate: float = -1.0  # α·c of the last update
    mark: str | None = None  # a digest of the weights, by which a resumed run is known
    is_charted: bool = True  # only these count towards the status
    learning_rate: float = math.nan  # the highest so far
    first_loss: float = math.nan
    loss: float = math.nan  # of the latest updates
    baseline_loss: float | None = None
    logs: dict[str, float] = field(default_factory=dict)  # of the last epoch
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    is_keras: bool = False  # the optimizer is Keras' own
    lost: int = 0  # the updates that recovery has undone, which an event's step has
    # The latest, and each that lowered the rate.
    recoveries: list[Recovery] = field(default_factory=list)

    best_by: str = ""  # the metric by which a callback keeps the best epoch's weights
    # Those of `theory/diagnosis.py` that are in use or of no use. None in earlier logs.
    remedies: list[str] | None = None
    is_near_baseline: bool = False
    # The probes' scores by layer, with the latest weights and with the first.
    scores: dict[str, float] = field(default_factory=dict)
    first_scores: dict[str, float] = field(default_factory=dict)

    @property
    def problems(self) -> list[Finding]:
        return [each for each in self.findings if not each.is_hint]

    @classmethod
    def from_record(cls, step: int, record: dict[str, Any]) -> "Point":
        findings = [_known(Finding, each) for each in record.get("findings", [])]
        recoveries = [_known(Recovery, each) for each in record.get("recoveries", [])]
        parsed = {"step": step, "findings": findings, "recoveries": recoveries}
        point: Point = _known(cls, record | parsed)
        return point


def is_score(metric: str) -> bool:
    """Whether more of it is better."""
    return bool(_SCORES.search(metric.lower())) and not metric.endswith("loss")


def _known(cls: Any, values: dict[str, Any]) -> Any:
    """Later releases may add keys."""
    names = {each.name for each in dataclasses.fields(cls)}
    return cls(**{name: x for name, x in values.items() if name in names})
