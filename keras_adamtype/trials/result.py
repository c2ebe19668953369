"""What `find_learning_rate` returns."""

import math
from dataclasses import dataclass
from typing import Any

from keras_adamtype.inspection.preflight import Preflight, as_html
from keras_adamtype.trials.search import Trial


@dataclass(frozen=True, repr=False)
class RateSearch:
    """The rate to train at, and the trials behind it.

    Attributes:
        learning_rate: For a schedule, its peak. None if no rate learns.
        scale: That rate over the present one: the factor for a whole schedule.
        trials: Each with its `learning_rate`, `loss` and `updates`, in the order run.
        updates: Those that the search took.
        run_length: The updates of the real run, for which the rate is meant.
        preflight: What the checks of the set-up found, if they were called for.
    """

    learning_rate: float | None
    scale: float | None
    trials: list[Trial]
    updates: int
    run_length: int
    is_scheduled: bool
    preflight: Preflight | None

    def __repr__(self) -> str:
        return "\n".join([self._summary(), *map(str, self.preflight or ())])

    def _repr_html_(self) -> str:
        found = self.preflight._repr_html_() if self.preflight else ""
        return f"<p>{as_html(self._summary())}</p>{found}"

    def _summary(self) -> str:
        rates = [each.learning_rate for each in self.trials]
        tried = f"from {min(rates):.0e} to {max(rates):.0e}"
        if self.learning_rate is None:
            text = f"No learning rate {tried} learns in {self.updates:,} updates."
            return text + (not self.preflight) * (
                " `preflight` finds no cause. Check that each target belongs to its "
                "input. If the model is slow to start, raise `budget`."
            )
        choice = f"learning_rate={self.learning_rate:g}"
        if self.is_scheduled and self.scale:
            times = f"{self.scale:.2g} times the schedule's"
            choice = f"a peak rate of {self.learning_rate:g}, {times},"
        run = f"a run of {self.run_length:,} updates"
        return f"Use {choice} for {run}. Rates {tried} were tried."

    def plot(self, ax: Any = None) -> Any:
        """Draw loss against rate, a line for each length of trial. Return the axes."""
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        for updates in sorted({each.updates for each in self.trials}):
            points = sorted(
                (t.learning_rate, t.loss) for t in self.trials if t.updates == updates
            )
            ax.plot(
                *zip(*points, strict=True), "o-", label=f"after {updates:,} updates"
            )
        if lost := [t.learning_rate for t in self.trials if math.isinf(t.loss)]:
            top = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(lost, [1] * len(lost), "kx", label="blew up", **top)
        if self.learning_rate:
            label = f"{self.learning_rate:g}, for {self.run_length:,} updates"
            ax.axvline(self.learning_rate, color="k", linestyle="--", label=label)
        finite = [t.loss for t in self.trials if math.isfinite(t.loss)]
        scale = "log" if min(finite, default=0) > 0 else "linear"
        ax.set(
            xscale="log",
            yscale=scale,
            xlabel="learning rate",
            ylabel="loss on unseen batches",
        )
        ax.legend()
        return ax
