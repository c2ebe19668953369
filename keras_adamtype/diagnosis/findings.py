"""`examine`: runs the checks, and puts what they find in order."""

from collections.abc import Callable

import numpy as np

from keras_adamtype.diagnosis.checks import blow_ups, high_rate, spikes, stalls
from keras_adamtype.diagnosis.evidence import Evidence
from keras_adamtype.diagnosis.finding import CAUSES, KINDS, Finding
from keras_adamtype.diagnosis.past import Past

Check = Callable[[Past, list[Finding]], Finding | None]

# Events, which stay true once found. Each check sees what those before it found.
_EVENTS: list[Check] = [
    blow_ups.unbounded_loss,
    spikes.gradient_spike,
    high_rate.rate_too_high,
    blow_ups.non_finite,
]
# Reasons for slow progress, which may pass. The first that applies explains the rest.
_STALLS: list[Check] = [
    stalls.lost_in_rounding,
    stalls.no_gradient,
    stalls.vanishing_gradient,
    stalls.epsilon_too_large,
    stalls.rate_too_low,
    stalls.not_learning,
]
_LASTING = (*CAUSES, "non_finite")


@np.errstate(all="ignore")
def examine(evidence: Evidence, earlier: list[Finding]) -> list[Finding]:
    """Return the findings now, given those of the last call."""
    if any(finding.kind == "non_finite" for finding in earlier):
        return earlier
    past = Past(evidence)
    found = [finding for finding in earlier if finding.kind in _LASTING]

    def run(checks: list[Check], first_only: bool = False) -> None:
        for check in checks:
            is_known = any(finding.kind == check.__name__ for finding in found)
            if not is_known and (finding := check(past, found)):
                found.append(finding)
                if first_only:
                    return

    run(_EVENTS)
    if past.broken_at is not None:
        return in_order(found)
    if any(finding.kind in CAUSES for finding in found):
        run([stalls.no_gradient])
    else:
        run(_STALLS, first_only=True)
    if not found:
        run([spikes.runaway_stepsize])
    return in_order(found)


def in_order(findings: list[Finding]) -> list[Finding]:
    """Put a cause before its effects, and otherwise the gravest first."""

    def key(finding: Finding) -> tuple[float, int]:
        is_cut_from_birth = (finding.kind, finding.step) == ("no_gradient", 1)
        is_cause = finding.kind in CAUSES or is_cut_from_birth
        return finding.step if is_cause else np.inf, [*KINDS].index(finding.kind)

    return sorted(findings, key=key)
