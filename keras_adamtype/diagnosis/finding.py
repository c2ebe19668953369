"""`Finding`: one thing that is wrong with a run."""

from dataclasses import dataclass, field

# With the title of each, the gravest first.
KINDS = {
    "non_finite": "NaN or infinity",
    "unbounded_loss": "The loss has no lower limit",
    "rate_too_high": "Learning rate too high",
    "gradient_spike": "Gradient spike",
    "lost_in_rounding": "Steps lost in rounding",
    "no_gradient": "No gradient",
    "vanishing_gradient": "Vanishing gradient",
    "epsilon_too_large": "Epsilon too large",
    "rate_too_low": "Learning rate too low",
    "not_learning": "Not learning",
    "runaway_stepsize": "At risk of a loss spike",
}
# These can lead to other findings.
CAUSES = ("unbounded_loss", "rate_too_high", "gradient_spike", "runaway_stepsize")


class TrainingWarning(RuntimeWarning):
    """A `Finding`, as it first appears during training."""


@dataclass(frozen=True)
class Finding:
    """What happened to a run, when and where, and one thing to do.

    Attributes:
        kind: One of the names in `docs/findings.md`.
        step: The update at which it began, counted from 1.
        layers: The paths of the variables concerned, the most affected first.
        message: What happened, with the evidence.
        advice: What to do.
        figures: The numbers behind it, with `suggested_learning_rate` where the advice
            names one.
    """

    kind: str
    step: int
    layers: list[str]
    message: str
    advice: str
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def heading(self) -> str:
        return f"{KINDS[self.kind]}, from update {self.step:,}."

    def __str__(self) -> str:
        return f"{self.heading} {self.message} {self.advice}"
