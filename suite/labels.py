"""What each run really was, judged by how it ended beside its healthy twin."""

import numpy as np

from suite.runs import Run

HEALTHY, MILD = "healthy", "mild"


def gap(run: Run, loss: float | None = None) -> float:
    """Return the share of the twin's progress that the run lacks."""
    loss = run.loss if loss is None else loss
    return (loss - run.twin_loss) / abs(run.untrained_loss - run.twin_loss)


def label(run: Run) -> str:
    """Return the right first finding, `HEALTHY`, or `MILD` for what lies between."""
    if run.scenario == "memorizing":
        lost = setback(run.recording.losses)
        return "runaway_stepsize" if lost >= 0.1 else HEALTHY if lost <= 0.02 else MILD
    if run.cause == "bad_labels":
        return run.cause
    if run.cause == "unbounded_loss":
        # A loss that is bounded, such as a cosine, stays so with the wrong sign.
        return run.cause if run.loss > 10 * abs(run.untrained_loss) + 10 else MILD
    if run.cause is None:
        # With no fault put in, a run may still end far behind its twin.
        return MILD if gap(run) > 0.25 else HEALTHY
    times = run.loss / run.twin_loss if run.twin_loss > 0 else np.nan
    if gap(run) >= 0.25 or (times >= 2 and gap(run) >= 0.1):
        return run.cause
    # The twin of a run in 16 bits has its low rate, and so need not be healthy.
    return HEALTHY if gap(run) <= 0.02 and run.scenario != "bfloat16" else MILD


def setback(loss: np.ndarray) -> float:
    """Return the most of its progress that a run gave up once it was trained."""
    means = loss[: len(loss) // 25 * 25].reshape(-1, 25).mean(1)
    left = (means - means.min()) / (means[0] - means.min())
    return float(left[np.argmax(left < 0.01) :].max())
