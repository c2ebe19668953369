"""TensorBoard's charts: their tags, descriptions and values."""

import math
import re

import numpy as np
from tabulate import tabulate
from tensorboard.plugins.custom_scalar import layout_pb2, metadata

from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.markup import escape
from keras_adamtype.records.point import Point, Terms, bound
from keras_adamtype.terms.means import Means
from keras_adamtype.terms.status import Status
from keras_adamtype.terms.stepsizes import Spread, Spreads
from keras_adamtype.terms.tags import dead_unit_names

_MEANINGS = {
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
_AGAINST_STEPSIZE = {
    "Weighted oscillation": "oscillation_weighted",
    "Oscillation": "oscillation",
    "Step energy": "step_energy",
}
# Numbered, so that TensorBoard lists them first.
_FIRST_SCREEN = "0 Overview"
_OVERVIEW = {
    "1 log10 loss": "The training loss should fall, and not jump back up.",
    "2 log10 effective stepsize": (
        "The median α/√v̂ should stay level or fall slowly, as a steady climb can end "
        "in a loss spike."
    ),
    "3 log10 oscillation": (
        "The change of the stepsize per update, where the gradients are, should fall."
    ),
    "4 log10 oscillation over stepsize": (
        "The oscillation over the smallest stepsize, since the previous point, should "
        "keep falling, as Chen et al.'s guarantee needs."
    ),
    "5 log10 step energy over stepsize": (
        "The squared steps over the smallest stepsize, since the previous point, "
        "should keep falling, or else the run is at a noise floor."
    ),
    "6 log10 update over weights": (
        "An update should change the weights by 0.1% to 1%, which is −3 to −2 here."
    ),
}
_BY_VARIABLE = {
    "1 Gradient norm": (
        "gradient_norm",
        "How hard the loss pulls on this variable. Layers should be within a few "
        "orders of magnitude of each other, with no sudden peak.",
    ),
    "2 Update over weight": (
        "update_to_weight",
        "The share by which one update changes this variable. For kernels, 0.001 to "
        "0.01 is usual: far less is standing still, and far more wrecks them.",
    ),
    "3 Share of zero gradients": (
        "zero_share",
        "The share of this variable that gets no gradient. Near 1 it has stopped "
        "learning, unless it is an embedding, whose rows take turns.",
    ),
}
_DEAD_UNITS = "4 Share of dead units"
_DEAD_MEANING = (
    "The share of this layer's units that no row has given a gradient of late."
)
_GUARD = {
    "skipped": "that the guard skipped, as a gradient was NaN or infinite",
    "clipped": "in which the guard scaled down a gradient that dwarfed recent ones",
    "floored": "in which the guard held the stepsize down, as gradients died away",
}
_SAMPLED = "Large variables are sampled."


def add_layout(writer: EventWriter) -> None:
    def chart(title: str, tags: list[str]) -> layout_pb2.Chart:
        lines = layout_pb2.MultilineChartContent(
            tag=[f"^{re.escape(t)}$" for t in tags]
        )
        return layout_pb2.Chart(title=title, multiline=lines)

    overview = [
        layout_pb2.Chart(
            title=title[2:],
            multiline=layout_pb2.MultilineChartContent(tag=[f"^{title}/"]),
        )
        for title in (*_BY_VARIABLE, _DEAD_UNITS)
    ]
    categories = [layout_pb2.Category(title="Each variable", chart=overview)]
    categories += [
        layout_pb2.Category(
            title=heading,
            chart=[
                chart(
                    f"{title} and stepsize", [f"{group}/{key}", f"{group}/stepsize_min"]
                )
                for title, key in _AGAINST_STEPSIZE.items()
            ],
        )
        for group, heading in [
            ("sum", "Sums: each term should grow more slowly than the summed stepsize"),
            ("per_step", "Per update: each term should fall relative to the stepsize"),
        ]
    ]
    spread = chart(
        "Min, median, max",
        [f"effective_stepsize/{k}" for k in ("min", "median", "max")],
    )
    categories.append(layout_pb2.Category(title="Effective stepsize", chart=[spread]))
    layout = layout_pb2.Layout(category=categories).SerializeToString()
    writer.blob(metadata.CONFIG_SUMMARY_TAG, metadata.PLUGIN_NAME, layout)


def _per_step(key: str, now: Terms, before: Terms | None) -> float:
    before = before or {key: 0, "steps": 0}
    steps = now["steps"] - before["steps"]
    return (now[key] - before[key]) / steps if steps else math.nan


def add_point(
    writer: EventWriter,
    point: Point,
    now: Terms,
    before: Terms,
    means: Means | None,
    spreads: Spreads | None,
) -> None:
    median = spreads.median() if spreads else math.nan
    _add_overview(writer, point.terms, before, means, median)
    if now["steps"]:
        _add_terms(writer, now, before, point.terms is not None)
    if means:
        writer.scalar("learning_rate", means.last_rate, "The rate of the last update.")
    if point.weight_decay is not None:
        meaning = (
            'That of the last update, as "auto" has set it from the validation gap.'
        )
        writer.scalar("weight_decay", point.weight_decay, meaning)
    for key, count in point.guard.items():
        writer.scalar(f"guard/{key}", count, f"Updates so far {_GUARD[key]}.")
    if spreads:
        each = [*spreads.values()]
        _add_spread(writer, "effective_stepsize/{}", each, median, "all coordinates")


def _add_overview(
    writer: EventWriter,
    now: Terms | None,
    before: Terms,
    means: Means | None,
    median: float,
) -> None:
    loss = means.loss if means else math.nan
    terms = [math.nan] * 3
    # Since the previous point, or the first updates would decide the whole chart.
    if now and (stepsize := _per_step("stepsize_min", now, before)) > 0:
        oscillation = _per_step("oscillation_weighted", now, before)
        energy = _per_step("step_energy", now, before)
        terms = [oscillation, oscillation / stepsize, energy / stepsize]
    values = loss, median, *terms, means.total_update_to_weight if means else math.nan
    for (title, meaning), value in zip(_OVERVIEW.items(), values, strict=True):
        if 0 < value < math.inf:
            writer.scalar(f"{_FIRST_SCREEN}/{title}", math.log10(value), meaning)
    if loss < 0:
        meaning = (
            "A loss below zero, which has no logarithm, should fall and level off."
        )
        writer.scalar(f"{_FIRST_SCREEN}/1 loss", loss, meaning)


def _add_terms(
    writer: EventWriter, now: Terms, before: Terms, has_stepsize: bool
) -> None:
    for key in _MEANINGS if has_stepsize else ["grad_norm_sq"]:
        meaning = _MEANINGS[key]
        writer.scalar(
            f"sum/{key}", now[key], f"Sum over all tracked updates of {meaning}."
        )
        writer.scalar(
            f"per_step/{key}",
            _per_step(key, now, before),
            f"Mean per update, since the previous point, of {meaning}.",
        )
    if not has_stepsize:
        return
    writer.scalar(
        "bound/total",
        bound(now),
        "(step_energy + oscillation + oscillation_sq) / stepsize_min. Up to constants, "
        "it bounds the smallest squared gradient so far (Corollary 3.1).",
    )


def _add_spread(
    writer: EventWriter,
    tag: str,
    layers: list[Spread],
    median: float,
    scope: str,
    suffix: str = "",
) -> None:
    share = sum(x.epsilon_count for x in layers) / sum(x.size for x in layers)
    smallest, largest = np.array([(x.smallest, x.largest) for x in layers]).T
    for key, value, meaning in [
        ("min", smallest.min(), f"The smallest e = α/D of {scope}."),
        ("median", median, f"The median e = α/D of {scope}. {_SAMPLED}"),
        ("max", largest.max(), f"The largest e = α/D of {scope}."),
        ("epsilon_share", share, f"The share of {scope} where ε is most of D."),
    ]:
        writer.scalar(tag.format(key) + suffix, value, meaning)


def add_layers(
    writer: EventWriter,
    tags: dict[str, str],
    means: Means | None,
    spreads: Spreads | None,
    now: dict[str, Terms],
    before: dict[str, Terms],
) -> None:
    names = [*tags.values()]
    owners = dead_unit_names(names)
    for i in np.flatnonzero(means.has_gradient) if means else ():
        for title, (field, meaning) in _BY_VARIABLE.items():
            writer.scalar(f"{title}/{names[i]}", getattr(means, field)[i], meaning)
        if means and (owner := owners.get(names[i])):
            writer.scalar(f"{_DEAD_UNITS}/{owner}", means.dead_share[i], _DEAD_MEANING)
        if means and not spreads:
            writer.scalar(
                f"layer_update_to_weight/{names[i]}",
                means.update_to_weight[i],
                f"‖update‖/‖weights‖, since the previous point. {_SAMPLED}",
            )
    for name, layer in (spreads or {}).items():
        sample = np.sort(layer.sample).astype("float64")
        median = (sample[sample.size // 2] + sample[(sample.size - 1) // 2]) / 2
        # The name goes in last, as it may hold braces.
        _add_spread(
            writer, "layer_stepsize_{}/", [layer], median, "this variable", tags[name]
        )
        if (usable := sample[np.isfinite(sample) & (sample > 0)]).size:
            writer.histogram(
                f"layer_log10_stepsize/{tags[name]}",
                np.log10(usable),
                round(layer.size * usable.size / sample.size),
                f"log10 of the effective stepsize e in this variable. {_SAMPLED}",
            )
        writer.scalar(
            f"layer_oscillation_weighted/{tags[name]}",
            _per_step("oscillation_weighted", now[name], before.get(name)),
            "This variable's part of per_step/oscillation_weighted.",
        )
        update = layer.update_norm
        if update is None:
            energy = _per_step("step_energy", now[name], before.get(name))
            update = math.sqrt(max(energy, 0))
        writer.scalar(
            f"layer_update_to_weight/{tags[name]}",
            update / layer.weight_norm if layer.weight_norm else math.nan,
            "‖update‖/‖weights‖, without weight decay: of the last update with "
            "momentum, else the root mean square since the previous point.",
        )


def add_status(writer: EventWriter, status: Status, layers: dict[str, float]) -> None:
    """Write the status as text, with its figures and the `layers` behind it."""
    parts = [f"**{status.status}**. {status.message}", escape(status.advice)]
    shares = [(escape(name), f"{share:.0%}") for name, share in layers.items()]
    figures = [(name, f"{value:.6g}") for name, value in status.figures.items()]
    tables = {(status.layers_heading, "Share"): shares, ("Figure", "Value"): figures}
    for header, rows in tables.items():
        if rows:
            parts.append(tabulate(rows, header, "github", disable_numparse=True))
    meaning = "Whether convergence is guaranteed. A run may train well without that."
    writer.text("diagnosis", "\n\n".join(parts), meaning)
