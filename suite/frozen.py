"""Replay the recorded runs of `tests/data/frozen`, and write down their findings.

`git diff` then shows what a change to the checks has changed.
"""

from pathlib import Path

from suite import recording
from suite.labels import label
from suite.runs import Run

FOLDER = Path(__file__).parents[1] / "tests/data/frozen"
# Only these optimizers' runs of the seeded study are kept, but all of the reports'.
_OPTIMIZERS = "Adam", "keras.SGD"


def findings_in(path: Path) -> str:
    """Replay each recording in a file, and return the findings as text."""
    lines = []
    for name, recorded in recording.load(path).items():
        findings, warned = recorded.replay()
        withdrawn = [x for x in warned if x not in {f.kind for f in findings}]
        lines += [name, *(f"    {each.kind}: {each}" for each in findings)]
        lines += [f"    withdrawn: {kind}" for kind in withdrawn]
    return "\n".join(lines) + "\n"


def _record(cache: Path) -> None:
    """Copy the recordings that the studies have left in `cache` into `FOLDER`."""
    seeded = {
        f"{path.stem} {run.scenario} at {run.rate:.2g}: {label(run)}": run.recording
        for optimizer in _OPTIMIZERS
        for path in sorted(cache.glob(f"*-{optimizer}.npz"))
        for run in recording.load(path, Run)
    }
    reports = {x.stem: recording.load(x) for x in sorted(cache.glob("reports/*.npz"))}
    for name, runs in {"seeded": seeded, "reports": reports}.items():
        recording.save(runs, FOLDER / f"{name}.npz")


def main(args):
    if args.record:
        _record(Path(".suite"))
    for path in FOLDER.glob("*.npz"):
        path.with_suffix(".txt").write_text(findings_in(path), "utf-8")
