"""What is logged of a run: points, with their terms, findings and recoveries."""

import dataclasses
import math
import re
from dataclasses import dataclass, field
from typing import Any

from keras_adamtype.records.format_1 import TERM_COLUMNS
from keras_adamtype.records.outlook import Outlook

KEYS = TERM_COLUMNS
Terms = dict[str, float]
# The words of a metric's name that say whether more of it is better.
_DIRECTION_WORDS = re.compile(
    r"(?:(?P<score>acc|accuracy|auc|auroc|precision|recall|sensitivity|specificity"
    r"|iou|io_u|dice|f1|scores?|similarity|true_positives|true_negatives)"
    r"|loss|errors?|mae|mse|mape|msle|crossentropy|divergence|distance|hinge|logcosh"
    r"|poisson|perplexity|false_positives|false_negatives)(?![a-z])"
)
_RECORDED_LAYERS = 3
# The fields of a `Point` that only the monitor's checks fill in.
_OF_DIAGNOSIS = (
    "findings",
    "examined",
    "checked",
    "unchecked",
    "scores",
    "first_scores",
    "is_near_baseline",
    "baseline_loss",
)


def no_terms() -> Terms:
    """Return the sums of a run that has had no update."""
    return dict.fromkeys(KEYS, 0)


def mean_per_update(key: str, now: Terms, before: Terms | None) -> float:
    """Return a term's mean over the updates between two points, or NaN if none."""
    before = before or no_terms()
    steps = now["steps"] - before["steps"]
    return (now[key] - before[key]) / steps if steps else math.nan


def leads_up_to(earlier: Terms, later: Terms) -> bool:
    """Whether both can be points of one run, whose sums never fall."""
    return all(
        earlier[key] <= later[key] * (1 + 1e-9) or math.isnan(later[key])
        for key in KEYS
    )


def is_broken(terms: Terms) -> bool:
    """Whether the sums show that a gradient or a stepsize was NaN or infinite."""
    # With a tiny ε, (α/ε)² alone overflows in a healthy run.
    may_overflow = ("oscillation_sq", "oscillation_l2")
    return any(
        math.isnan(x) or (math.isinf(x) and key not in may_overflow)
        for key, x in terms.items()
    )


class TrainingWarning(RuntimeWarning):
    """A problem, as it first appears during training."""


@dataclass(frozen=True)
class Finding:
    """What happened to a run, when and where, and one thing to do.

    Attributes:
        kind: One of the names in `docs/findings.md`, or that of a check of your own.
        step: The update at which it began, counted from 1; or 0, before training.
        layers: The paths of the variables concerned, the most affected first.
        message: What happened, with the evidence.
        advice: What to do.
        figures: The numbers behind it, with `suggested_learning_rate` where the advice
            names one.
        title: The kind in words.
        severity: `"problem"`, or `"hint"` for what is suspect but has done no harm.
        place: `data`, `pipeline`, `layer`, `loss`, `optimizer` or `evaluation`;
            or empty, where it is not known.
    """

    kind: str
    step: int
    layers: list[str]
    message: str
    advice: str
    figures: dict[str, float] = field(default_factory=dict)
    title: str = ""
    severity: str = "problem"
    place: str = ""

    @property
    def is_hint(self) -> bool:
        return self.severity == "hint"

    @property
    def heading(self) -> str:
        """The title and the first update, as a sentence."""
        since = f", from update {self.step:,}" if self.step else ""
        return f"{'Hint: ' * self.is_hint}{self.title or self.kind}{since}."

    def __str__(self) -> str:
        return f"{self.heading} {self.message} {self.advice}".rstrip()


def not_checked(subjects: list[str]) -> str:
    """Return the sentence that lists what was not checked, or nothing."""
    return f" Not checked: {', '.join(subjects)}." if subjects else ""


@dataclass(frozen=True)
class Recovery:
    """One time that `recover=True` took a run back to a sound state.

    Updates are numbered by the optimizer's count, which goes back too. Logs store the
    names of these attributes.

    Attributes:
        step: The update at which the trouble began.
        back_to: The count of updates that the run went back to.
        kind: `non_finite`, `gradient_spike`, `spoilt_statistics`, `loss_spike` or
            `rate_too_high`. Logs of release 0.2 may also hold `runaway_stepsize`.
        action: `skipped` the lost batches and no more, `lowered_rate`, or `stopped`.
        lost: The updates that were undone.
        message: What happened, and what was changed.
        advice: What to change so that it does not happen again.
        epoch: That of the batch to blame, if there is one, counted from 1.
        batch: Its place in the epoch, counted from 1.
        learning_rate: The lowered rate, or a schedule's lowered peak.
        rate_factor: The new rate over the old.
    """

    step: int
    back_to: int
    kind: str
    action: str
    lost: int
    message: str
    advice: str
    epoch: int | None = None
    batch: int | None = None
    learning_rate: float | None = None
    rate_factor: float = 1.0

    def __str__(self) -> str:
        return f"{self.message} {self.advice}"


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What a logged point and a `Diagnosis` both say of a run.

    Attributes:
        outlook: Whether to decay the learning rate or train on, if that is known.
        layers: The variables most responsible for the status, by their names in the
            tags: with their shares of the late oscillation if it is `oscillating`, and
            otherwise usually of the outlook's noise.
        examined: The number of updates searched for findings.
        guard: The updates that the guard has `skipped`, `clipped` and `floored`.
        recoveries: The latest rollbacks, and each that lowered a rate.
        lost: The updates that all of them have undone. An event's step includes them.
        is_near_baseline: Whether the loss is hardly below a constant prediction's.
        scores: For the inputs, each layer and the model, how much of the targets a
            linear probe can read, from 0 to 1. Only for a run that does poorly.
        first_scores: The same, with the weights that the `fit` began with.
        unchecked: What the checks could not look at.
    """

    outlook: Outlook | None = None
    layers: dict[str, float] = field(default_factory=dict)
    examined: int = 0
    guard: dict[str, int] = field(default_factory=dict)
    recoveries: list[Recovery] = field(default_factory=list)
    lost: int = 0
    is_near_baseline: bool = False
    scores: dict[str, float] = field(default_factory=dict)
    first_scores: dict[str, float] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Point(Summary):
    """What a run records at one step.

    Logs store the names of the fields. A log that lacks one gets its default.
    """

    step: int
    optimizer: str
    terms: Terms | None  # None for an optimizer without a known stepsize
    findings: list[Finding] = field(default_factory=list)  # hints too
    rate: float = -1.0  # α·c of the last update
    mark: str | None = None  # a digest of the weights, by which a resumed run is known
    is_charted: bool = True  # only these count towards the status
    learning_rate: float = math.nan  # the highest so far
    last_learning_rate: float = math.nan
    weight_decay: float | None = None  # of the last update, where "auto" sets it
    first_loss: float = math.nan
    loss: float = math.nan  # of the latest updates
    baseline_loss: float | None = None
    logs: dict[str, float] = field(default_factory=dict)  # of the last epoch
    checked: list[str] = field(default_factory=list)
    is_keras: bool = False  # the optimizer is Keras' own
    is_guaranteed: bool = False  # Corollary 3.2 or 3.3 covers its rule and its rate

    best_by: str = ""  # the metric by which a callback keeps the best epoch's weights
    # Those of `terms/status.py` that are in use or of no use. None in earlier logs.
    remedies: list[str] | None = None

    epochs: int = 0  # the number that have ended, which tells equal `logs` apart
    # Of the epoch whose weights a callback keeps, if any. None in logs before 0.5.
    kept_logs: dict[str, float] | None = None
    # The positions in `model.weights` of the variables that `mark` is a digest of.
    marked: list[int] = field(default_factory=list)
    # A run enters its next stage when a new optimizer takes over, and counts from 0.
    stage: int = 0
    stage_start: int = 0  # the event step at which the stage before ended

    @property
    def step_offset(self) -> int:
        """What an event's step has beyond the optimizer's count."""
        return self.stage_start + self.lost

    @property
    def problems(self) -> list[Finding]:
        return [each for each in self.findings if not each.is_hint]

    @property
    def problem_kinds(self) -> list[str]:
        return [each.kind for each in self.problems]

    @property
    def broken_layers(self) -> list[str]:
        """The variables in which a NaN or an infinity was first seen."""
        return [x for f in self.findings if f.kind == "non_finite" for x in f.layers]

    def without_diagnosis(self) -> "Point":
        """Return the point as a `TermsLogger` would have made it."""
        blank = Point(self.step, self.optimizer, self.terms)
        return dataclasses.replace(
            self, **{k: getattr(blank, k) for k in _OF_DIAGNOSIS}
        )

    def as_record(self) -> dict[str, Any]:
        """Return the point as a log stores it. Only charts have all the noise."""
        point = self
        if self.outlook:
            largest = dict(list(self.outlook.layers.items())[:_RECORDED_LAYERS])
            outlook = dataclasses.replace(self.outlook, layers=largest)
            point = dataclasses.replace(self, outlook=outlook)
        return dataclasses.asdict(point)

    @classmethod
    def from_record(cls, step: int, record: dict[str, Any]) -> "Point":
        """Return the point that a logged record holds, whichever release wrote it."""
        findings = [
            _from_known_keys(Finding, each) for each in record.get("findings", [])
        ]
        recoveries = [
            _from_known_keys(Recovery, each) for each in record.get("recoveries", [])
        ]
        parsed: dict[str, Any] = {
            "step": step,
            "findings": findings,
            "recoveries": recoveries,
        }
        if record.get("outlook"):
            parsed["outlook"] = _from_known_keys(Outlook, record["outlook"])
        point: Point = _from_known_keys(cls, record | parsed)
        return point


def is_score(metric: str) -> bool:
    """Whether more of a metric is better, going by the last telling word of its name.

    The last, because an output's name comes first, as in `score_mae`.
    """
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", metric).lower()
    matches = [*_DIRECTION_WORDS.finditer(words)]
    return bool(matches and matches[-1]["score"])


def _from_known_keys(cls: Any, values: dict[str, Any]) -> Any:
    """Return the dataclass, from those of the values that it has a field for."""
    names = {each.name for each in dataclasses.fields(cls)}
    return cls(**{name: x for name, x in values.items() if name in names})
