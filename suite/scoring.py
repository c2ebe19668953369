"""Compares each run's findings with its label, and prints the scores."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from tabulate import tabulate

from keras_adamtype.diagnosis.checks.engine import built_in
from suite.labels import HEALTHY, MILD, gap, label
from suite.runs import Run

# A suggestion works if it closes this share of the gap to the healthy twin.
_CLOSED = 0.8


@dataclass
class Verdict:
    """A run's label, beside its problems at the end and the kinds ever warned of."""

    run: Run
    label: str
    findings: list
    warned: set

    @property
    def is_broken(self) -> bool:
        return self.label not in (HEALTHY, MILD)

    @property
    def answer(self) -> str:
        """The first problem's kind. On a healthy run, a withdrawn one counts too."""
        passed = sorted(self.warned) if self.label == HEALTHY else []
        return [*(f.kind for f in self.findings), *passed, "none"][0]

    @property
    def is_right(self) -> bool:
        if not self.is_broken:
            return self.answer == "none"
        return self.answer == self.label and self._is_in_place()

    @property
    def is_right_with_trials(self) -> bool:
        """Whether the monitor or `investigate` named the cause."""
        is_penalized = self.run.scenario == "heavy_penalty"
        kind = "penalty_too_strong" if is_penalized else self.label
        return self.is_right or self.run.by_trial in (kind, self.label)

    @property
    def suggestion(self) -> dict:
        """The `suggested_` figures of a broken run's first problem."""
        figures = self.findings[0].figures if self.findings and self.is_broken else {}
        return {k: x for k, x in figures.items() if k.startswith("suggested_")}

    @property
    def closed_share(self) -> float:
        """How much of the gap a rerun with the suggestion closed. NaN if none ran."""
        if not self.suggestion:
            return np.nan
        run = self.run
        loss = run.followed.get(str(self.suggestion), np.nan)
        # A run that exploded counts as untrained, or any finite loss would do.
        return 1 - gap(run, loss) / min(gap(run), 1)

    def _is_in_place(self) -> bool:
        """Whether the finding names the right update and layer, where they apply."""
        finding, run = self.findings[0], self.run
        names = run.recording.optimizer.names if run.recording.optimizer else []
        later = [name for name in names if name not in run.stem]
        match run.scenario:
            case "nan_batch" | "outlier":
                return finding.step == run.bad_update
            case "dead_layer" | "rounding":
                return finding.step == 1 and finding.layers[0] in run.stem + later[:2]
            case "sigmoid_stack":
                return finding.layers[0] in run.stem + later[:8]
        return True


def judge(run: Run) -> Verdict:
    """Replay the checks on a run, and return their problems beside its label."""
    findings, warned = run.recording.replay()
    findings = [each for each in findings if not each.is_hint]
    kinds = [each.kind for each in findings]
    if (
        run.scenario in ("nan_batch", "outlier")
        and kinds[1:]
        and kinds[:1] in (["bad_inputs"], ["bad_labels"])
    ):
        # The bad value was seen before training. Its update must still be named.
        findings = findings[1:]
    return Verdict(run, label(run), findings, warned)


def print_scores(verdicts: list[Verdict], with_errors: bool) -> None:
    """Print the totals, the answers by label and, if asked, each wrong answer."""
    ours = [v for v in verdicts if not v.run.optimizer.startswith("keras")]
    theirs = [v for v in verdicts if v.run.optimizer.startswith("keras")]
    columns = [figures(each) for each in (verdicts, ours, theirs)]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table(["", "All", "Our optimizers", "Keras' own"], rows)

    rows = []
    for truth in [*built_in(), HEALTHY, MILD]:
        answers = Counter(v.answer for v in verdicts if v.label == truth)
        total, same = answers.total(), answers.pop(truth, 0)
        none, others = answers.pop("none", 0), answers.most_common()
        rows.append(
            [truth, total, same, none, ", ".join(f"{n} {k}" for k, n in others)]
        )
    print_table(["Label", "Runs", "Named first", "No finding", "Other"], rows)

    for v in verdicts if with_errors else ():
        run = v.run
        is_off = not v.is_right or run.by_trial or v.closed_share < _CLOSED
        if v.label != MILD and is_off:
            suggestion = [*v.suggestion.values(), f"closes {v.closed_share:.2f}"]
            print(
                f"{run.family} {run.optimizer} {run.scenario} rate {run.rate:.2g}, gap "
                f"{gap(run):.2g}: {v.label} -> {v.answer}, {run.by_trial}",
                *(suggestion if v.is_right else []),
            )


def figures(verdicts: list[Verdict]) -> dict[str, str]:
    """Return the formatted share of each outcome among the verdicts, by title."""
    broken = [v for v in verdicts if v.is_broken]

    def followed(name: str) -> list[bool]:
        shares = [v.closed_share for v in broken if name in v.suggestion]
        return [x >= _CLOSED for x in shares if not np.isnan(x)]

    outcomes = {
        "Broken runs whose first finding is right": [v.is_right for v in broken],
        "… or that of `investigate`": [v.is_right_with_trials for v in broken],
        "Broken runs with no finding": [not v.findings for v in broken],
        "Healthy runs with any warning": [
            not v.is_right for v in verdicts if v.label == HEALTHY
        ],
        "… or a problem from `investigate`": [
            not v.is_right or bool(v.run.by_trial)
            for v in verdicts
            if v.label == HEALTHY
        ],
        "Suggested rates that close 80% of the gap": followed(
            "suggested_learning_rate"
        ),
        "Suggested ε that do": followed("suggested_epsilon"),
    }
    return {
        name: f"{np.mean(x):.1%} ({sum(x)} of {len(x)})" if x else "-"
        for name, x in outcomes.items()
    }


def print_table(header: list[str], rows: list[list]) -> None:
    print(tabulate(rows, header, "github", disable_numparse=True), end="\n\n")
