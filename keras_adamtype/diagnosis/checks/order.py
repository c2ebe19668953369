"""Which problem comes first, and which other findings it explains."""

import dataclasses
from collections.abc import Collection, Iterable

from keras_adamtype.records.point import Finding

SETUP = (
    "output_mismatch",
    "bad_labels",
    "bad_inputs",
    "unscaled_inputs",
    "unscaled_targets",
    "repeated_data",
    "ordered_data",
)
BLOW_UPS = (
    "unbounded_loss",
    "runaway_stepsize",
    "rate_too_high",
    "gradient_spike",
    "non_finite",
)
STALLS = (
    "lost_in_rounding",
    "no_gradient",
    "vanishing_gradient",
    "epsilon_too_large",
    "rate_too_low",
    "signal_lost",
    "underfit",
    "not_learning",
)
GENERALIZATION = "leakage", "evaluation_mismatch", "overfitting", "stopped_early"
EVALUATION = "classes_ignored", "metric_mismatch"
# Users' own kinds come last.
TIERS = SETUP, BLOW_UPS, STALLS, GENERALIZATION, EVALUATION
KINDS = [kind for tier in TIERS for kind in tier]

# The kinds that show a run going wrong, rather than a cause in its set-up.
FAILURES = *BLOW_UPS, *STALLS
_POOR_RESULTS = "evaluation_mismatch", "overfitting", "stopped_early", "classes_ignored"
_ALL = *FAILURES, *_POOR_RESULTS
_SCALES = "unscaled_inputs", "unscaled_targets"

# The kinds that each cause explains, as far as they come after it in `KINDS`.
EFFECTS: dict[str, tuple[str, ...]] = {
    "output_mismatch": ("bad_labels", *_SCALES, *_ALL, "metric_mismatch"),
    "bad_labels": (*_SCALES, *_ALL, "metric_mismatch"),
    "bad_inputs": (*_SCALES, *_ALL),
    **dict.fromkeys((*_SCALES, *BLOW_UPS), _ALL),
    "repeated_data": ("runaway_stepsize", "gradient_spike", *_POOR_RESULTS),
    "ordered_data": ("gradient_spike", *STALLS, *_POOR_RESULTS),
    **dict.fromkeys(STALLS, (*STALLS, "stopped_early", "classes_ignored")),
    "not_learning": ("overfitting", "stopped_early", "classes_ignored"),
    **dict.fromkeys(GENERALIZATION[1:], _POOR_RESULTS),
}
# These happen at an update, so only an earlier cause explains them. They stay listed
# after it. Any other effect is another reading of the same symptom, and is dropped.
_EVENTS = *BLOW_UPS, "no_gradient"


def resolve(
    findings: list[Finding],
    confirmed_by: dict[str, Collection[str]],
    ignored: Collection[str],
) -> list[Finding]:
    """Return the findings to report, in order.

    Args:
        findings: What the checks found.
        confirmed_by: For a hint's kind, the failures that make it a problem.
        ignored: The kinds that the user ignores. An ignored fault of the set-up
            explains no other finding.
    """
    failures = _apply_causes(
        [finding for finding in findings if finding.kind in FAILURES], ()
    )
    first_failure = next(
        (finding.kind for finding in failures if not finding.is_hint), None
    )
    findings = [
        dataclasses.replace(finding, severity="problem")
        if first_failure in confirmed_by.get(finding.kind, ())
        else finding
        for finding in findings
    ]
    return in_order(_apply_causes(findings, {*ignored} & {*SETUP}))


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Return problems before hints, then by tier, then by step."""
    return sorted(findings, key=lambda f: (f.is_hint, _tier(f), f.step, _position(f)))


def _apply_causes(findings: list[Finding], ignored: Collection[str]) -> list[Finding]:
    """Drop each finding that another explains, or point its advice to that cause."""
    kept: list[Finding] = []
    for finding in sorted(findings, key=_position):
        causes = (x for x in kept if x.kind not in ignored and _explains(x, finding))
        if not (cause := next(causes, None)):
            kept.append(finding)
        elif finding.kind in _EVENTS and not finding.is_hint:
            kept.append(_as_effect(finding, cause))
    return kept


def _explains(cause: Finding, effect: Finding) -> bool:
    """Whether `cause` is a problem that accounts for `effect`."""
    is_in_time = effect.kind not in _EVENTS or cause.step <= effect.step
    return (
        effect.kind in EFFECTS.get(cause.kind, ()) and is_in_time and not cause.is_hint
    )


def _as_effect(effect: Finding, cause: Finding) -> Finding:
    """Return `effect` with its advice and suggestions replaced by the cause's name."""
    return dataclasses.replace(
        effect,
        advice=f"This is an effect of `{cause.kind}`: fix that first.",
        figures={k: x for k, x in effect.figures.items() if "suggested" not in k},
    )


def _tier(finding: Finding) -> int:
    """Return the index of a finding's tier in `TIERS`. A user's kind comes last."""
    return next((i for i, x in enumerate(TIERS) if finding.kind in x), len(TIERS))


def _position(finding: Finding) -> int:
    """Return the index of a finding's kind in `KINDS`. A user's kind comes last."""
    return KINDS.index(finding.kind) if finding.kind in KINDS else len(KINDS)
