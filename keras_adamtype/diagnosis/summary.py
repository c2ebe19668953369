"""`Diagnosis`: a run's findings and its status, worded so that the two agree."""

import base64
import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from keras_adamtype.diagnosis.facts.training import (
    FEWEST_UPDATES,
    LEAST_PATIENCE,
)
from keras_adamtype.records import markup
from keras_adamtype.records.markup import as_html, findings_as_html
from keras_adamtype.records.point import (
    Finding,
    Point,
    Summary,
    Terms,
    not_checked,
)
from keras_adamtype.terms.status import Status, status_of

_TOLD_RECOVERIES = 10


@dataclass(frozen=True)
class Diagnosis(Status, Summary):
    """What is wrong with a run, and whether its convergence is guaranteed.

    Attributes, beside those of `Summary`:
        findings: The problems, a cause before its effects. Empty if there are none.
        hints: What is suspect, but has done no harm.
        status: Which of Chen et al.'s conditions the run breaks: `diverged`,
            `too_early`, `stalled`, `oscillating`, `needs_decay` or `converging`. With a
            problem, `failing` takes the place of the last. It is `not_applicable` for
            an optimizer without a known effective stepsize, and with `terms=False`.
        message: The status, in plain words.
        advice: That of the first problem, or else what would restore the guarantee.
        figures: The numbers behind it. Each `…_trend` is a factor per doubling of
            the run's length: 1 means that a term keeps pace with the stepsize.
        progress: What was checked, and how far the loss has come.
    """

    findings: list[Finding] = field(default_factory=list)
    hints: list[Finding] = field(default_factory=list)
    progress: str = ""

    @property
    def picture(self) -> bytes | None:
        """The `scores` as a PNG file, if there are any."""
        at_fault = [name for each in self.findings[:1] for name in each.layers]
        given = self.scores, self.first_scores, at_fault
        return markup.scores_as_png(*given) if self.scores else None

    def _repr_html_(self) -> str:
        if not (self.findings or self.examined):
            return f"<p>{as_html(str(self))}</p>"
        lines = [] if self.findings else [self.progress]
        lines += map(str, self.recoveries[-_TOLD_RECOVERIES:])
        lines += self._outlook_lines
        parts = [f"<p><b>{as_html(self.summary)}</b></p>"]
        parts += [findings_as_html(self.findings + self.hints)]
        parts += [f"<p>{as_html(line)}</p>" for line in lines]
        if png := self.picture:
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            parts += [f'<img alt="{markup.TITLE}" src="{source}">']
        return "".join(parts)

    @property
    def summary(self) -> str:
        """The first line: how many problems there are, in how many updates."""
        count = len(self.findings)
        updates = f"in {self.examined:,} update{'s' * (self.examined != 1)}"
        if count:
            text = f"{count} problem{'s' * (count > 1)} {updates}."
        elif self.status == "diverged":
            text = f"The run has diverged {updates}, for no cause that shows."
        elif self.recoveries:
            text = f"The run blew up and was recovered. No problem is left {updates}."
        else:
            text = f"No problem found {updates}."
            if self.is_near_baseline and self.examined >= FEWEST_UPDATES:
                text = f"The loss has hardly beaten a constant prediction {updates}."
            if self.examined < LEAST_PATIENCE:
                text += " That is too few to judge progress."
        if self.recoveries:
            text += f" Recovery undid {self.lost:,} more."
        text += not_checked(self.unchecked)
        done = ", ".join(f"{what} {n:,}" for what, n in self.guard.items() if n)
        return f"{text} The guard {done}." if done else text

    @property
    def _verdict(self) -> tuple[bool, ...]:
        """The facts that the summary of a run without a problem rests on."""
        is_judged = self.examined >= LEAST_PATIENCE
        has_diverged = self.status == "diverged"
        return is_judged, is_judged and self.is_near_baseline, has_diverged

    @property
    def _outlook_lines(self) -> list[str]:
        return [str(self.outlook)] if self.outlook else []

    def _outlook_has_changed(self, earlier: "Diagnosis") -> bool:
        """Whether there is an outlook, and its advice is not the earlier one's."""
        if not self.outlook:
            return False
        was_at_floor = earlier.outlook and earlier.outlook.is_at_noise_floor
        return self.outlook.is_at_noise_floor != was_at_floor

    def news_since(self, earlier: "Diagnosis") -> str:
        """Return the lines that are new since an `earlier` one."""
        told, now = (
            [(x.kind, x.severity) for x in each.findings + each.hints]
            for each in (earlier, self)
        )
        new = [
            x for x in self.findings + self.hints if (x.kind, x.severity) not in told
        ]
        lines: list[object] = [
            *new,
            *(x for x in self.recoveries if x not in earlier.recoveries),
        ]
        if self._outlook_has_changed(earlier):
            lines.append(self.outlook)
        if not self.findings and self._verdict != earlier._verdict:
            return str(self)
        is_same = not lines and told == now
        return "" if is_same else "\n".join([self.summary, *map(str, lines)])

    def __str__(self) -> str:
        if self.findings or self.examined or self.recoveries:
            body = [*map(str, self.findings)] or [self.progress]
            body += map(str, self.recoveries[-_TOLD_RECOVERIES:])
            body += map(str, self.hints)
            return "\n".join(filter(None, [self.summary, *body, *self._outlook_lines]))
        lines = [*self._outlook_lines, f"{self.status}: {self.message}", self.advice]
        if self.layers:
            shares = (f"{name} ({share:.0%})" for name, share in self.layers.items())
            lines.append(f"{self.layers_heading}: {', '.join(shares)}.")
        return "\n".join(lines)


def diagnose(history: Iterable[Terms]) -> Diagnosis:
    """Say what the growth of the sums means.

    Args:
        history: The results of `optimizer.terms()`, in order. Twenty or more, spread
            over the run, let noise be told from a trend.
    """
    return Diagnosis(**vars(status_of(history)))


def with_findings(status: Status, point: Point) -> Diagnosis:
    """Return the diagnosis of a run that has this status at this point."""
    problems = point.problems
    if problems and status.status == "converging":
        message = "The sums look sound, but they mean nothing while a problem stands."
        status = dataclasses.replace(status, status="failing", message=message)
    if problems:
        status = dataclasses.replace(status, advice=problems[0].advice)
    return Diagnosis(
        **vars(status),
        findings=problems,
        hints=[each for each in point.findings if each.is_hint],
        progress=_progress(point),
        **{x.name: getattr(point, x.name) for x in dataclasses.fields(Summary)},
    )


def _progress(point: Point) -> str:
    """Return the sentences on what was checked, and how far the loss has come."""
    text = f"Checked: {', '.join(point.checked)}." if point.checked else ""
    if math.isfinite(point.loss):
        text += f" The loss went from {point.first_loss:.3g} to {point.loss:.3g}"
        if point.baseline_loss is not None:
            text += f", where a constant prediction gets {point.baseline_loss:.3g}"
        text += "."
    if "val_loss" in point.logs:
        text += f" The validation loss is {point.logs['val_loss']:.3g}."
    return text.strip()
