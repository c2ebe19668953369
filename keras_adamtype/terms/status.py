"""`Status`: what the trend of a run's sums says about the convergence guarantee."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field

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
    "converging": {"The trend calls for no change.": ""},
    "not_applicable": {"Go by the findings.": ""},
}


# For logs that do not say. Their D never falls far.
_LONG_MEMORY = ("AMSGrad", "Padam", "AdaGrad", "AdaGradMomentum", "AdaGradNorm")


_NOTES = {
    "diverged": "the gradients have grown manyfold.",
    "too_early": "there are too few points to tell a trend.",
    "stalled": "the stepsize has died away. That is fine if the run ends here.",
    "oscillating": "so far the stepsize goes up and down, as in many good runs.",
    "needs_decay": "so far the step energy keeps pace with the stepsize, as is usual.",
    "converging": "so far the terms are falling behind the summed stepsize.",
    "failing": "the run has a problem.",
    "not_applicable": "no terms were summed.",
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
    is_guaranteed: bool = False  # Corollary 3.2 or 3.3 covers its rule and its rate


@dataclass(frozen=True)
class Status:
    """The trend of a run's sums so far, held against Chen et al.'s conditions.

    Attributes:
        status: One of `STATUSES`.
        message: The status, in plain words.
        advice: What would bring the terms in line with those conditions.
        figures: The numbers behind it. Each `…_trend` is a factor per doubling of
            the run's length: 1 means that a term keeps pace with the stepsize.
        is_guaranteed: Whether Corollary 3.2 or 3.3 covers the rule and its rate.
    """

    status: str
    message: str
    advice: str
    figures: dict[str, float]
    is_guaranteed: bool = field(default=False, kw_only=True)

    @property
    def note(self) -> str:
        """The status in one line, and whether the papers prove convergence."""
        proof = "No theorem of Chen et al. covers this rule at this rate."
        if self.is_guaranteed:
            proof = "Chen et al. prove convergence for this rule at this rate."
        return f"Convergence ({self.status}): {_NOTES[self.status]} {proof}"

    @property
    def layers_heading(self) -> str:
        """What the variables that are listed with this status are ranked by."""
        if self.status in ("diverged", "stalled"):
            return "Most responsible"
        return "Most oscillation" if self.status == "oscillating" else "Most noise"


def status_at(point: Point, history: list[Terms]) -> Status:
    """Return the status of a run whose sums up to `point` are `history`."""
    if point.terms is None:
        message = "There are no terms to judge: `terms=False`, or an unknown stepsize."
        return Status("not_applicable", message, _advice("not_applicable", []), {})
    # Gradients grow with the weights in a run that has far to go.
    is_gaining = not point.problems and point.loss < point.first_loss
    remedies = point.remedies
    if remedies is None:
        remedies = ["steady_rate", *["long_memory"] * (point.optimizer in _LONG_MEMORY)]
    status = _status(_checked(history), not is_gaining, remedies)
    message = status.message
    if (
        status.status == "needs_decay"
        and point.outlook
        and point.outlook.is_at_noise_floor
    ):
        message += " The outlook has measured a noise floor."
    return dataclasses.replace(
        status, message=message, is_guaranteed=point.is_guaranteed
    )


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
    """Return the advice for a status, without that for the suppressed `remedies`."""
    return " ".join(
        x for x, unless in _ADVICE[status].items() if unless not in remedies
    )


def _status(points: list[Terms], may_explode: bool, remedies: list[str]) -> Status:
    """Judge the sums, and word the result."""
    figures: dict[str, float] = {"steps": points[-1]["steps"] if points else 0}
    # Chen et al. bound the oscillation of a stepsize that only falls.
    may_oscillate = not {"long_memory", "steady_rate"} <= set(remedies)
    status, message = judge(points, figures, may_explode, may_oscillate)
    return Status(status, message, _advice(status, remedies), figures)


def _checked(history: Iterable[Terms]) -> list[Terms]:
    """Return the history without repeated points, or raise if it is not of one run."""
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
