"""Compares a program that uses a tool with the same program without it."""

import contextlib
import dataclasses
import logging
import traceback
import warnings

import numpy as np

from keras_adamtype.failsafe import FAULT_LOG
from suite.generated import choices
from suite.generated.running import RolledBack, Run

# XLA may round a watched step differently. One update moves a weight by about 1e-2.
_TOLERANCES = {"float32": 2e-5, "mixed_float16": 1e-3, "mixed_bfloat16": 1e-3}
_KERAS_OPTIMIZERS = "adam", "sgd"


@dataclasses.dataclass
class Verdict:
    """The result of one program.

    Attributes:
        outcome: "passed", "failed", or "not counted" where Keras alone falls short.
        reasons: A line for each difference or exception.
        tracebacks: Those of the exceptions.
    """

    outcome: str
    reasons: list[str] = dataclasses.field(default_factory=list)
    tracebacks: list[str] = dataclasses.field(default_factory=list)


def judge(chosen):
    """Run a program with and without its tool, and return the `Verdict`."""
    with warnings.catch_warnings(action="ignore"), _caught_faults() as faults:
        verdict = _compare(chosen)
    if faults and verdict.outcome != "not counted":
        caught = _of_errors("failed", faults)
        verdict.outcome = "failed"
        verdict.reasons += caught.reasons
        verdict.tracebacks += caught.tracebacks
    return verdict


def _compare(chosen):
    try:
        baseline = Run(chosen, uses_tool=False).execute()
    except Exception as error:
        if chosen["optimizer"] in _KERAS_OPTIMIZERS or _keras_shortfall(chosen):
            return _of_errors("not counted", {"Keras cannot train it": error})
        return _of_errors("failed", {"Our optimizer cannot train it": error})
    try:
        seen = Run(chosen, uses_tool=True).execute()
        verdict = Verdict("failed", differences(baseline, seen, chosen["precision"]))
    except RolledBack:
        return Verdict("not counted", ["Recovery rolled back after the resets."])
    except Exception as error:
        verdict = _of_errors("failed", {"It raises with the tool": error})
    if not verdict.reasons:
        return Verdict("passed")
    # This costs more runs, so it is asked only after a difference.
    if shortfall := _keras_shortfall(chosen):
        return Verdict("not counted", [shortfall])
    return verdict


def _keras_shortfall(chosen):
    """Say what Keras cannot do with this program, with nothing of ours in it."""
    if chosen["optimizer"] not in _KERAS_OPTIMIZERS:
        chosen = chosen | {"optimizer": "adam"}
    resumes = chosen["tool"] in choices.RESUMING_TOOLS
    verb = "train"
    try:
        first = Run(chosen, uses_tool=False).execute()
        verb = "resume" if resumes else "repeat"
        second = Run(chosen, uses_tool=resumes, is_monitored=False).execute()
    except Exception as error:
        return f"Keras cannot {verb} it: {_summary(error)}"
    found = differences(first, second, chosen["precision"])
    return f"Keras cannot {verb} it: {found[0]}" if found else None


def differences(expected, actual, precision):
    """Return a line for each moment at which the user saw something else."""
    tolerance, by_moment = _TOLERANCES[precision], {}
    for key in expected | actual:
        if difference := _difference(expected.get(key), actual.get(key), tolerance):
            moment, name = key
            by_moment.setdefault(moment, []).append(f"{name} ({difference})")
    return [
        f"Differs {moment}: {'; '.join(names[:3])}"
        + (f"; and {len(names) - 3} more" if len(names) > 3 else "")
        for moment, names in by_moment.items()
    ]


def _difference(expected, actual, tolerance):
    if expected is None or actual is None:
        return "new" if expected is None else "missing"
    if expected.shape != actual.shape:
        return f"shape {actual.shape}, not {expected.shape}"
    is_close = np.isclose(actual, expected, tolerance, tolerance, equal_nan=True)
    if is_close.all():
        return None
    return f"{actual[~is_close][0]:.6g}, not {expected[~is_close][0]:.6g}"


def _of_errors(outcome, errors):
    return Verdict(
        outcome,
        [f"{subject}: {_summary(error)}" for subject, error in errors.items()],
        ["".join(traceback.format_exception(error)) for error in errors.values()],
    )


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@contextlib.contextmanager
def _caught_faults():
    """Yield a dict that collects the exceptions which the package catches."""
    faults, handler, level = {}, logging.Handler(), FAULT_LOG.level
    handler.emit = lambda record: faults.setdefault(
        f"Caught ({record.getMessage()})", record.exc_info[1]
    )
    FAULT_LOG.setLevel(logging.DEBUG)
    FAULT_LOG.addHandler(handler)
    propagates, FAULT_LOG.propagate = FAULT_LOG.propagate, False
    try:
        yield faults
    finally:
        FAULT_LOG.propagate = propagates
        FAULT_LOG.removeHandler(handler)
        FAULT_LOG.setLevel(level)
