"""`BlowUp`: what the detector has seen, for a finding or for recovery."""

import enum
from dataclasses import dataclass


class Blame(enum.IntEnum):
    """How many times it must happen before the rate is the cause."""

    DATA = 0
    RATE = 1
    RATE_IF_AGAIN = 2
    RATE_IF_REPEATED = 3  # a bad batch would look the same, but not time after time


@dataclass(frozen=True)
class BlowUp:
    """A sign of one.

    Attributes:
        step: The first update that may have done harm.
        sign: What was seen, as a clause.
        is_certain: Whether the checks may report it, and no run gets over it.
        rise: That of the loss, if harder data or another loss could explain it.
        level: The loss after that rise.
    """

    kind: str
    step: int
    blame: Blame
    sign: str
    is_certain: bool = False
    rise: float = 0.0
    level: float = 0.0
