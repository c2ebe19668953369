"""TensorBoard's charts of the whole model: their tags, descriptions and values."""

import math
import re
from dataclasses import dataclass

from tabulate import tabulate
from tensorboard.plugins.custom_scalar import layout_pb2, metadata

from keras_adamtype.records.events import EPOCH_PREFIX, EventWriter
from keras_adamtype.records.markup import escape
from keras_adamtype.records.outlook import Outlook
from keras_adamtype.records.point import Point, Terms, mean_per_update
from keras_adamtype.terms import layer_charts
from keras_adamtype.terms.means import Means
from keras_adamtype.terms.status import Status
from keras_adamtype.terms.stepsizes import Spreads

_TERM_MEANINGS = {
    "step_energy": "‖e ⊙ g‖², the squared step without momentum (Theorem 3.1, C1)",
    "oscillation": "‖e − e_prev‖₁, the change in effective stepsize (Theorem 3.1, C2)",
    "oscillation_sq": "‖e − e_prev‖², the squared change (Theorem 3.1, C3)",
    "oscillation_l2": "‖e − e_prev‖₂, the change as Theorem 4.1 measures it",
    "oscillation_weighted": (
        "Σ |e − e_prev|·g², the change where gradients are: use it on real networks"
    ),
    "stepsize_min": "min e, the smallest effective stepsize (Corollary 3.1's γ)",
    "grad_norm_sq": "‖g‖², the squared norm of the gradient",
}
# The terms that the Custom Scalars tab draws beside the smallest stepsize.
_AGAINST_STEPSIZE = {
    "Weighted oscillation": "oscillation_weighted",
    "Oscillation": "oscillation",
    "Step energy": "step_energy",
}
# Numbered, so that TensorBoard lists it first.
_OVERVIEW = "0 Overview"
_OVERVIEW_MEANINGS = {
    "1 log10 loss": "The training loss should fall, and not jump back up.",
    "2 log10 effective stepsize": (
        "The median α/√v̂ should stay level or fall slowly, as a steady climb can end "
        "in a loss spike."
    ),
    "3 log10 oscillation": (
        "The change of the stepsize per update, where the gradients are. More of it "
        "weakens Chen et al.'s bound, but need not raise the loss."
    ),
    "4 log10 oscillation over stepsize": (
        "The oscillation over the smallest stepsize, since the previous point. Chen et "
        "al.'s bound needs it to keep falling."
    ),
    "5 log10 step energy over stepsize": (
        "The squared steps over the smallest stepsize, since the previous point. Chen "
        "et al.'s bound needs it to keep falling, as it seldom does at a steady rate."
    ),
    "6 log10 update over weights": (
        "An update should change the weights by 0.1% to 1%, which is −3 to −2 here."
    ),
}
_GUARD_MEANINGS = {
    "skipped": "that the guard skipped, as a gradient was NaN or infinite",
    "clipped": "in which the guard scaled down a gradient that dwarfed recent ones",
    "floored": "in which the guard held the stepsize down, as gradients died away",
}


@dataclass(frozen=True)
class Figures:
    """All that is charted of the whole model at one point.

    Attributes:
        terms: The sums now, even where the stepsize is unknown.
        earlier_terms: The sums at the previous point.
        means: Of the traced updates since the previous point.
        spreads: The current stepsizes, if they are known.
        loss_scale: The factor on the loss under mixed precision, if there is one.
    """

    point: Point
    terms: Terms
    earlier_terms: Terms
    means: Means | None = None
    spreads: Spreads | None = None
    loss_scale: float | None = None


def add_layout(writer: EventWriter) -> None:
    """Add the arrangement of TensorBoard's Custom Scalars tab."""

    def chart(title: str, patterns: list[str]) -> layout_pb2.Chart:
        lines = layout_pb2.MultilineChartContent(tag=patterns)
        return layout_pb2.Chart(title=title, multiline=lines)

    def exactly(*tags: str) -> list[str]:
        return [f"^{re.escape(tag)}$" for tag in tags]

    def against_stepsize(group: str) -> list[layout_pb2.Chart]:
        return [
            chart(
                f"{title} and stepsize",
                exactly(f"{group}/{key}", f"{group}/stepsize_min"),
            )
            for title, key in _AGAINST_STEPSIZE.items()
        ]

    numbered = [*layer_charts.BY_VARIABLE, layer_charts.DEAD_UNITS]
    spread = exactly(*(f"effective_stepsize/{key}" for key in ("min", "median", "max")))
    categories = {
        "Each variable": [
            chart("Noise", ["^layer_noise/"]),
            *(chart(title[2:], [f"^{title}/"]) for title in numbered),
        ],
        "Sums: each term should grow more slowly than the summed stepsize": (
            against_stepsize("sum")
        ),
        "Per update: each term should fall relative to the stepsize": (
            against_stepsize("per_step")
        ),
        "Effective stepsize": [chart("Min, median, max", spread)],
    }
    layout = layout_pb2.Layout(
        category=[layout_pb2.Category(title=k, chart=x) for k, x in categories.items()]
    )
    writer.blob(
        metadata.CONFIG_SUMMARY_TAG, metadata.PLUGIN_NAME, layout.SerializeToString()
    )


def add_point(writer: EventWriter, figures: Figures) -> None:
    """Add a point to each chart of the whole model."""
    point, spreads = figures.point, figures.spreads
    median = spreads.median() if spreads else math.nan
    _add_overview(writer, figures, median)
    if figures.terms["steps"]:
        _add_terms(writer, figures)
    if point.outlook:
        _add_noise(writer, point.outlook)
    if figures.means:
        _add_rate_and_clipping(writer, figures.means)
    if figures.loss_scale is not None:
        meaning = "The factor on the loss. It halves at each overflow of a gradient."
        writer.scalar("loss_scale", figures.loss_scale, meaning)
    if point.weight_decay is not None:
        meaning = 'That of the last update, as "auto" has set it.'
        writer.scalar("weight_decay", point.weight_decay, meaning)
    for key, count in point.guard.items():
        writer.scalar(f"guard/{key}", count, f"Updates so far {_GUARD_MEANINGS[key]}.")
    if spreads:
        charted = layer_charts.summarize([*spreads.values()], median, "all coordinates")
        for key, (value, meaning) in charted.items():
            writer.scalar(f"effective_stepsize/{key}", value, meaning)


def _add_overview(writer: EventWriter, figures: Figures, median: float) -> None:
    means, now, before = figures.means, figures.point.terms, figures.earlier_terms
    loss = means.loss if means else math.nan
    update_to_weight = means.total_update_to_weight if means else math.nan
    terms = [math.nan] * 3
    # Since the previous point, or the first updates would decide the whole chart.
    if now and (stepsize := mean_per_update("stepsize_min", now, before)) > 0:
        oscillation = mean_per_update("oscillation_weighted", now, before)
        energy = mean_per_update("step_energy", now, before)
        terms = [oscillation, oscillation / stepsize, energy / stepsize]
    values = loss, median, *terms, update_to_weight
    for (title, meaning), value in zip(_OVERVIEW_MEANINGS.items(), values, strict=True):
        if 0 < value < math.inf:
            writer.scalar(f"{_OVERVIEW}/{title}", math.log10(value), meaning)
    if loss < 0:
        meaning = "A loss below zero has no logarithm. It should fall and level off."
        writer.scalar(f"{_OVERVIEW}/1 loss", loss, meaning)


def _add_terms(writer: EventWriter, figures: Figures) -> None:
    now, before = figures.terms, figures.earlier_terms
    has_stepsize = figures.point.terms is not None
    for key in _TERM_MEANINGS if has_stepsize else ["grad_norm_sq"]:
        meaning = _TERM_MEANINGS[key]
        writer.scalar(
            f"sum/{key}", now[key], f"Sum over all tracked updates of {meaning}."
        )
        writer.scalar(
            f"per_step/{key}",
            mean_per_update(key, now, before),
            f"Mean per update, since the previous point, of {meaning}.",
        )


def _add_noise(writer: EventWriter, outlook: Outlook) -> None:
    meaning = "What a decay of the learning rate would take off the training loss."
    writer.scalar("noise/total", outlook.noise, meaning)
    if outlook.loss > 0:
        writer.scalar(
            f"{_OVERVIEW}/1 noise share of loss",
            outlook.noise / outlook.loss,
            "The share of the training loss that a decay of the learning rate would "
            "remove. Once the loss falls by less than that, decay the rate.",
        )


def _add_rate_and_clipping(writer: EventWriter, means: Means) -> None:
    writer.scalar("learning_rate", means.last_rate, "The rate of the last update.")
    if math.isnan(means.clipped_share):
        return
    writer.scalar(
        "clipping/grad_norm",
        means.raw_gradient_norm,
        "The gradient's mean norm before clipping, since the previous point.",
    )
    writer.scalar(
        "clipping/share",
        means.clipped_share,
        "The share of the updates since the previous point that were clipped.",
    )


def add_epoch(writer: EventWriter, logs: dict[str, float]) -> None:
    """Add Keras' logs of an epoch that has just ended."""
    for name, value in logs.items():
        writer.scalar(
            f"{EPOCH_PREFIX}{name}", value, "As Keras logged it for the epoch."
        )


def add_status(writer: EventWriter, status: Status, point: Point) -> None:
    """Write the status as text, with its figures and the variables behind it."""
    parts = [f"**{status.status}**. {status.message}", escape(status.advice)]
    shares = [(escape(name), f"{share:.0%}") for name, share in point.layers.items()]
    figures = [(name, f"{value:.6g}") for name, value in status.figures.items()]
    tables = {(status.layers_heading, "Share"): shares, ("Figure", "Value"): figures}
    for header, rows in tables.items():
        if rows:
            parts.append(tabulate(rows, header, "github", disable_numparse=True))
    meaning = "The trend of Chen et al.'s terms. A run may train well whatever it is."
    writer.text("diagnosis", "\n\n".join(parts), meaning)


def add_outlook(writer: EventWriter, outlook: Outlook) -> None:
    """Write the outlook as text."""
    text = escape(str(outlook).replace("`", ""))
    writer.text("Outlook", text, "Whether to decay the learning rate, or train on.")
