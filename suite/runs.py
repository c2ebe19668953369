"""A finished run, with all that the monitor saw. Replaying it needs no back end."""

from dataclasses import dataclass, field

import numpy as np

from keras_adamtype.diagnosis.evidence import Evidence
from keras_adamtype.diagnosis.findings import examine


@dataclass
class Run:
    family: str
    optimizer: str
    scenario: str
    seed: int
    rate: float
    loss: float  # at the end; the family's score, if it has one
    windows: list
    setup: object
    task: object
    stem: list[str]  # the variables that a fault in the middle cuts off
    bad_update: int
    # Filled in by the caller
    twin_loss: float = np.nan
    untrained_loss: float = np.nan
    cause: str | None = None
    followed: dict = field(default_factory=dict)  # the final loss, by suggestion

    def replay(self):
        """Return the final findings, and every kind that was ever warned of."""
        evidence = Evidence(self.setup, self.task, self.windows[0].start)
        findings, warned = [], set()
        for window in self.windows:
            evidence.add_window(window)
            findings = examine(evidence, findings)
            warned |= {finding.kind for finding in findings}
        return findings, warned
