"""`Finding`: one thing that is wrong with a run, or suspect."""

from dataclasses import dataclass, field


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
    """

    kind: str
    step: int
    layers: list[str]
    message: str
    advice: str
    figures: dict[str, float] = field(default_factory=dict)
    title: str = ""
    severity: str = "problem"

    @property
    def is_hint(self) -> bool:
        return self.severity == "hint"

    @property
    def heading(self) -> str:
        since = f", from update {self.step:,}" if self.step else ""
        return f"{'Hint: ' * self.is_hint}{self.title or self.kind}{since}."

    def __str__(self) -> str:
        return f"{self.heading} {self.message} {self.advice}".rstrip()


def not_checked(subjects: list[str]) -> str:
    """Return a sentence to add to a summary, or nothing."""
    return f" Not checked: {', '.join(subjects)}." if subjects else ""
