"""The figure of `keras-adamtype report --plot`."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from keras_adamtype.report.runs import LoggedRun

_TERMS = {
    "oscillation_weighted": "weighted oscillation / stepsize",
    "step_energy": "step energy / stepsize",
}


# A run that has stalled or diverged has ratios of 0/0.
@np.errstate(all="ignore")
def plot(runs: list[LoggedRun], path: Path) -> None:
    has_terms = any(run.history for run in runs)
    has_probe = any(run.measurements for run in runs)
    rows = has_terms + has_probe
    figure = Figure((12, 3.4 * rows + 0.25 * len(runs)), layout="constrained")
    panels = figure.subfigures(rows, squeeze=False)[:, 0]
    term_axes = panels[0].subplots(1, 3) if has_terms else []
    probe_axes = panels[-1].subplots(1, 2) if has_probe else []
    colours = [f"C{k}" for k in range(len(runs))]
    for run, colour in zip(runs, colours, strict=True):
        if run.history:
            _draw_terms(term_axes, run, colour)
        _draw_probe(probe_axes, run, colour)
    handles = [matplotlib.lines.Line2D([], [], color=colour) for colour in colours]
    legend = figure.legend(handles, ["run"] * len(runs), loc="outside lower center")
    for text, run in zip(legend.get_texts(), runs, strict=True):
        text.set(text=run.label, parse_math=False)
    figure.savefig(path)


def _draw_terms(axes: Any, run: LoggedRun, colour: str) -> None:
    def column(key: str) -> np.ndarray:
        return np.array([terms[key] for terms in run.history])

    stepsize = column("stepsize_min")
    curves = {"summed stepsize": stepsize}
    for key, title in _TERMS.items():
        curves[title] = np.diff(column(key), prepend=0) / np.diff(stepsize, prepend=0)
    for ax, (title, values) in zip(axes, curves.items(), strict=True):
        positive = np.where(values > 0, values, np.nan)
        ax.loglog(column("steps"), positive, ".-", color=colour, markersize=3)
        ax.set(title=title, xlabel="tracked updates")


def _draw_probe(axes: Any, run: LoggedRun, colour: str) -> None:
    if not (fit := run.estimate):
        return
    norm, smoothness, signal, variance = np.array(
        [(m.grad_norm, m.smoothness, m.signal, m.variance) for m in run.measurements]
    ).T
    for ax, title, x, y, line in [
        (axes[0], "smoothness", norm, smoothness, lambda g: fit.L0 + fit.L1 * g),
        (
            axes[1],
            "variance of a batch's gradient",
            np.sqrt(signal),
            variance,
            lambda g: fit.sigma0**2 + (fit.sigma1 * g) ** 2,
        ),
    ]:
        ax.loglog(x[x > 0], y[x > 0], "o", color=colour, markersize=4)
        ax.loglog(np.sort(x[x > 0]), line(np.sort(x[x > 0])), color=colour)
        ax.set(title=title, xlabel="gradient norm")
        ax.tick_params(which="minor", labelsize="x-small")
