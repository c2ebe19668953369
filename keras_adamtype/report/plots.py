"""The figure of `keras-adamtype report --plot`."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from keras_adamtype.report.runs import LoggedRun

_LOG_LOSS = "0 Overview/1 log10 loss"
_NEGATIVE_LOSS = "0 Overview/1 loss"
_NOISE = "noise/total"
# The tag that each further panel draws.
_PANELS = {
    "median effective stepsize": "effective_stepsize/median",
    "weighted oscillation per update": "per_step/oscillation_weighted",
}


def plot(runs: list[LoggedRun], path: Path) -> None:
    """Save a figure of the runs: a row for their terms, and one for any probes."""
    has_terms = any(run.diagnosis for run in runs)
    has_probe = any(run.measurements for run in runs)
    rows = has_terms + has_probe
    figure = Figure((12, 3.4 * rows + 0.25 * len(runs)), layout="constrained")
    panels = figure.subfigures(rows, squeeze=False)[:, 0]
    term_axes = panels[0].subplots(1, 3) if has_terms else []
    probe_axes = panels[-1].subplots(1, 2) if has_probe else []
    colours = [f"C{k}" for k in range(len(runs))]
    for run, colour in zip(runs, colours, strict=True):
        if run.diagnosis:
            _draw_terms(term_axes, run, colour)
        _draw_probe(probe_axes, run, colour)
    for ax in term_axes:
        _use_log_scale_if_positive(ax)
    handles = [matplotlib.lines.Line2D([], [], color=colour) for colour in colours]
    legend = figure.legend(handles, ["run"] * len(runs), loc="outside lower center")
    for text, run in zip(legend.get_texts(), runs, strict=True):
        text.set(text=run.label, parse_math=False)
    figure.savefig(path)


def _draw_terms(axes: Any, run: LoggedRun, colour: str) -> None:
    """Draw the loss with its noise, the stepsize and the oscillation."""
    charted = run.scalars((_LOG_LOSS, _NEGATIVE_LOSS, _NOISE, *_PANELS.values()))

    def series(tag: str) -> dict[int, float]:
        return {step: value for (step, name), value in charted.items() if name == tag}

    losses = {step: 10**value for step, value in series(_LOG_LOSS).items()}
    losses = dict(sorted((losses | series(_NEGATIVE_LOSS)).items()))
    noise = {step: x for step, x in series(_NOISE).items() if step in losses}
    axes[0].plot([*losses], [*losses.values()], color=colour)
    noisy = np.array([losses[step] for step in noise])
    # One point's loss may be far below the recent mean, of which the noise is a part.
    decayed = np.maximum(noisy - [*noise.values()], np.minimum(noisy, noisy / 10))
    axes[0].fill_between(
        [*noise], decayed, noisy, color=colour, alpha=0.25, linewidth=0
    )
    axes[0].set(title="loss; shaded: what a decay would remove", xlabel="updates")
    for ax, (title, tag) in zip(axes[1:], _PANELS.items(), strict=True):
        positive = {step: value for step, value in series(tag).items() if value > 0}
        ax.plot([*positive], [*positive.values()], color=colour)
        ax.set(title=title, xlabel="updates")


def _use_log_scale_if_positive(ax: Any) -> None:
    values = np.concatenate([line.get_ydata() for line in ax.lines])
    if values.size and values.min() > 0:
        ax.set_yscale("log")


def _draw_probe(axes: Any, run: LoggedRun, colour: str) -> None:
    """Draw an `AssumptionProbe`'s measurements, with the lines fitted to them."""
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
