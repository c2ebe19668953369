"""`Recovery`: one time that a run went back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recovery:
    """The names are stored. Updates are numbered by the optimizer, which goes back too.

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
