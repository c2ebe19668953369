"""Whether a report's first problem names its place, and its cause."""

from suite.reports.running import has_helped, train_and_keep

_KINDS = {
    "data": "not_learning bad_labels bad_inputs unscaled_inputs unscaled_targets",
    "layer": "signal_lost no_gradient vanishing_gradient",
    "loss": "output_mismatch unbounded_loss underfit",
    "optimizer": "rate_too_high rate_too_low stopped_early epsilon_too_large "
    "lost_in_rounding runaway_stepsize gradient_spike underfit",
    "pipeline": "repeated_data leakage ordered_data",
    "evaluation": "metric_mismatch classes_ignored evaluation_mismatch overfitting",
}


def names_the_cause(report, finding):
    return finding.kind in report.causes and report.says in str(finding)


def names_the_place(report, finding):
    is_there = any(finding.kind in _KINDS[x].split() for x in report.place.split())
    return is_there or names_the_cause(report, finding)


def judge(report):
    broken, fixed = (train_and_keep(report.build, x) for x in (False, True))
    first = broken.findings[:1]
    return {
        "said": f"{broken.error:.3g} → {fixed.error:.3g}\n{broken.text}"
        + f"\nFixed: {fixed.warned} {fixed.text}" * bool(fixed.warned),
        "is_confirmed": has_helped(broken.error, fixed.error),
        "the place": any(names_the_place(report, each) for each in first),
        "the cause": any(names_the_cause(report, each) for each in first),
        "no problem": not first,
        "fixed, with a problem": bool(fixed.warned),
    }
