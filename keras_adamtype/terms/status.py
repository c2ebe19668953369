"""`Status`: what the trend of a run's sums says about the convergence guarantee."""

from collections.abc import Iterable
from dataclasses import dataclass

from keras_adamtype.records.point import (
    KEYS,
    Point,
    Terms,
)
from keras_adamtype.terms.progress import Progress
from keras_adamtype.terms.trends import MIN_STEPS, judge

# Each piece of advice, with the remedy that makes it needless.
_ADVICE = {
    "diverged": {
        "Lower the learning rate.": "auto",
        "Check the data and the loss for NaN.": "",
        "`global_clipnorm` bounds the gradients.": "clipping",
    },
    "too_early": {"A lower `update_freq` logs more points.": "more_points"},
    "stalled": {
        "Decay the learning rate more slowly, unless the run is meant to end here.": (
            "auto"
        ),
        "`sqrt_decay=True` is slow enough.": "sqrt_decay",
        "If a gradient spike shrank the stepsize, set `global_clipnorm`.": "no_spike",
    },
    "oscillating": {
        "If the loss has stopped improving, use AMSGrad or a larger `beta_2`. In "
        "place of normalized or clipped SGD, use AdaGradNorm.": "long_memory",
        "The learning rate goes up and down, so end on a falling one.": "steady_rate",
    },
    "needs_decay": {
        "If the loss has stopped improving, lower the learning rate.": "auto",
        "`sqrt_decay=True` lowers it as the theorem asks.": "sqrt_decay",
    },
    "converging": {"Nothing needs to change.": ""},
    "not_applicable": {"Go by the findings.": ""},
}


# For logs that do not say. Their D never falls far.
_LONG_MEMORY = ("AMSGrad", "Padam", "AdaGrad", "AdaGradMomentum", "AdaGradNorm")


_NOTES = {
    "diverged": "none, as the gradients have grown manyfold.",
    "too_early": "too few points to say.",
    "stalled": "none, as the stepsize has died away. Fine, if the run ends here.",
    "oscillating": "none, as the stepsize goes up and down. Many good runs have none.",
    "needs_decay": "none at a constant rate. Many good runs have none.",
    "converging": "its conditions hold.",
    "failing": "none, as the run has a problem.",
    "not_applicable": "unknown, as no terms were summed.",
}


# The gravest first.
STATUSES = tuple(_NOTES)


@dataclass(frozen=True)
class Settings:
    """The settings of an optimizer that decide which advice applies to it."""

    is_ours: bool
    forgets: bool  # its stepsize grows again as the gradients shrink
    is_auto: bool
    is_clipped: bool
    has_sqrt_decay: bool


@dataclass(frozen=True)
class Status:
    """Which of Chen et al.'s conditions a run breaks, going by its sums.

    Attributes:
        status: One of `STATUSES`.
        message: The status, in plain words.
        advice: What would restore the guarantee.
        figures: The numbers behind it. Each `…_trend` is a factor per doubling of
            the run's length: 1 means that a term keeps pace with the stepsize.
    """

    status: str
    message: str
    advice: str
    figures: dict[str, float]

    @property
    def note(self) -> str:
        """The status in one line, as a remark on the guarantee."""
        return f"Convergence guarantee ({self.status}): {_NOTES[self.status]}"

    @property
    def layers_heading(self) -> str:
        """What the variables that are listed with this status are ranked by."""
        return "Most step energy" if self.status == "converging" else "Most responsible"


def status_at(point: Point, history: list[Terms]) -> Status:
    """Return the status alone, of a run whose sums up to `point` are `history`."""
    if point.terms is None:
        message = "There are no terms to judge: `terms=False`, or an unknown stepsize."
        return Status("not_applicable", message, _advice("not_applicable", []), {})
    # Gradients grow with the weights in a run that has far to go.
    is_gaining = not point.problems and point.loss < point.first_loss
    remedies = point.remedies
    if remedies is None:
        remedies = ["steady_rate", *["long_memory"] * (point.optimizer in _LONG_MEMORY)]
    return _status(_checked(history), not is_gaining, remedies)


def status_of(history: Iterable[Terms]) -> Status:
    """Return the status of a run at a steady rate, of which only the sums are known."""
    return _status(_checked(history), True, ["steady_rate"])


def advice_to_suppress(optimizer: Settings, progress: Progress, step: int) -> list[str]:
    """Return the remedies that the run already uses, or that could not help it."""
    is_auto, has_decayed = optimizer.is_auto, progress.last_rate < progress.peak_rate
    is_suppressed = {
        "long_memory": not optimizer.forgets,
        "auto": is_auto,
        "steady_rate": is_auto or not progress.rate_swings,
        "clipping": optimizer.is_clipped,
        "no_spike": optimizer.is_clipped or is_auto or has_decayed,
        # Keras' own optimizers have no such argument.
        "sqrt_decay": is_auto or optimizer.has_sqrt_decay or not optimizer.is_ours,
        "more_points": step < MIN_STEPS,
    }
    return [remedy for remedy, is_so in is_suppressed.items() if is_so]


def _advice(status: str, remedies: list[str]) -> str:
    return " ".join(
        x for x, unless in _ADVICE[status].items() if unless not in remedies
    )


def _status(points: list[Terms], may_explode: bool, remedies: list[str]) -> Status:
    figures: dict[str, float] = {"steps": points[-1]["steps"] if points else 0}
    # Chen et al. bound the oscillation of a stepsize that only falls.
    may_oscillate = not {"long_memory", "steady_rate"} <= set(remedies)
    status, message = judge(points, figures, may_explode, may_oscillate)
    return Status(status, message, _advice(status, remedies), figures)


def _checked(history: Iterable[Terms]) -> list[Terms]:
    points: list[Terms] = []
    for position, terms in enumerate(history):
        if not hasattr(terms, "keys") or not set(KEYS) <= terms.keys():
            raise ValueError(
                "`history` must be a list of the dicts that `optimizer.terms()` "
                f"returns, with the keys {KEYS}. Received at {position}: {terms!r}"
            )
        before = points[-1]["steps"] if points else 0
        if terms["steps"] < before:
            raise ValueError(
                "`history` must be of one run, in order. Received at "
                f"{position}: steps={terms['steps']} after steps={before}"
            )
        if terms["steps"] > before:
            sums = {key: float(terms[key]) for key in KEYS}
            points.append({**sums, "steps": int(terms["steps"])})
    return points
