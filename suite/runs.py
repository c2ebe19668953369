"""A finished run of the seeded suite."""

from dataclasses import dataclass, field

import numpy as np

from suite.recording import Recording


@dataclass
class Run:
    """How one scenario ended for one family and optimizer.

    Attributes:
        loss: The loss at the end, or the family's score if it has one.
        stem: The variables before the model's middle, which a fault there cuts off.
        bad_update: The update whose batch the scenario may have spoilt.
        twin_loss: The `loss` of the same run without the fault.
        untrained_loss: The loss of a model that has learnt nothing.
        cause: The right kind of finding, if the run is broken.
        followed: The `loss` of a rerun with each suggestion, by the suggestion's text.
        by_trial: The kind that `investigate` found, or None if it was not run.
    """

    family: str
    optimizer: str
    scenario: str
    seed: int
    rate: float
    loss: float
    recording: Recording
    stem: list[str]
    bad_update: int
    twin_loss: float = np.nan
    untrained_loss: float = np.nan
    cause: str | None = None
    followed: dict = field(default_factory=dict)
    by_trial: str | None = None
