"""TensorBoard's charts: their tags, descriptions and values."""

import math
import re
from collections import Counter
from typing import NamedTuple

import keras
import numpy as np
from tabulate import tabulate
from tensorboard.plugins.custom_scalar import layout_pb2, metadata

from keras_adamtype.facts.training import is_a_bias
from keras_adamtype.facts.updates import Updates
from keras_adamtype.monitor.stepsizes import Spread, Spreads
from keras_adamtype.records import markup
from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.markup import escape
from keras_adamtype.records.point import Point, Terms, bound
from keras_adamtype.theory.diagnosis import Diagnosis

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
_AUTOMATIC_NAME = re.compile(
    r"(?P<direction>forward_|backward_|)(?P<kind>.+?)(?:_(?P<number>[0-9]+))?"
)
_SAMPLED = "Large variables are sampled."


class Means(NamedTuple):
    has_gradient: np.ndarray
    gradient_norm: np.ndarray
    update_to_weight: np.ndarray
    zero_share: np.ndarray
    dead_share: np.ndarray
    total_gradient_norm: float
    total_update_to_weight: float
    loss: float
    last_rate: float


class RunningMeans:
    """Serves several readers, each of which gets the means since its own last call."""

    def __init__(self) -> None:
        self._sums: dict[str, list[np.ndarray]] = {}

    @np.errstate(all="ignore")
    def add(self, updates: Updates, sizes: np.ndarray) -> None:
        is_present, has_step = updates.gradient != -1, ~np.isnan(updates.step)
        by_variable = [
            is_present.sum(0),
            np.square(updates.gradient, dtype="float64").sum(0, where=is_present),
            has_step.sum(0),
            np.square(updates.step, dtype="float64").sum(0, where=has_step),
        ]
        losses = updates.loss[np.isfinite(updates.loss)]
        of_losses = np.array([losses.sum(dtype=float), losses.size])
        new = [np.array(by_variable), updates.nonzero, of_losses]
        for reader in "point", "layers", "epoch":
            self._sums[reader] = [*map(np.add, self._sums.get(reader, (0, 0, 0)), new)]
        self._weight_sq = np.mean(np.square(updates.weight, dtype="float64"), 1)
        self._sizes, self._rate = sizes, float(updates.rate[-1])

    @np.errstate(all="ignore")
    def take(self, reader: str) -> Means | None:
        if reader not in self._sums:
            return None
        by_variable, nonzero, (loss, losses) = self._sums.pop(reader)
        count, gradient_sq, step_count, step_sq = by_variable
        step_sq, used = step_sq / step_count, count > 0
        total, whole = (x[used] @ self._sizes[used] for x in (step_sq, self._weight_sq))
        return Means(
            used,
            np.sqrt(gradient_sq / count),
            np.sqrt(step_sq / self._weight_sq),
            1 - nonzero.mean(1) / count,
            np.mean(nonzero == 0, 1),
            float(np.sqrt(gradient_sq.sum() / count.max())),
            float(np.sqrt(total / whole)),
            float(loss / losses),
            self._rate,
        )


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


def tag_names(paths: list[str], layer_names: list[str]) -> dict[str, str]:
    """Return the paths with Keras' automatic suffixes counted from 0 in this model.

    The layers of a class keep their own names if one would otherwise take another's,
    or if the user has evidently numbered them. So no two paths get the same tag.
    """
    kinds, classes = set(), [keras.Layer]
    while classes:
        kinds.add(classes[-1].__name__.replace("_", "").lower())
        classes += classes.pop().__subclasses__()
    names = {*layer_names, *(name for path in paths for name in path.split("/"))}
    by_kind: dict[str, list[re.Match[str]]] = {}
    for match in map(_AUTOMATIC_NAME.fullmatch, names):
        if match and match["kind"].replace("_", "") in kinds:
            by_kind.setdefault(match["kind"], []).append(match)
    new: dict[str, str] = {}
    for matches in by_kind.values():
        renamed = _renumbered(matches)
        if names.isdisjoint(renamed.values()):
            new |= renamed
    return {path: "/".join(new.get(x, x) for x in path.split("/")) for path in paths}


def _renumbered(matches: list[re.Match[str]]) -> dict[str, str]:
    """Return the names of one class of layers that change when counted from 0."""
    # Keras never writes `dense_0` or `dense_01`.
    if any(x["number"] and x["number"].startswith("0") for x in matches):
        return {}
    numbers = sorted({int(x["number"] or 0) for x in matches})
    suffixes = {n: f"_{rank}" if rank else "" for rank, n in enumerate(numbers)}
    new = {
        x[0]: x["direction"] + x["kind"] + suffixes[int(x["number"] or 0)]
        for x in matches
    }
    return {name: tag for name, tag in new.items() if tag != name}


def _dead_unit_names(variable_names: list[str]) -> dict[str, str]:
    """Name each bias after its layer, or after itself where the layer has several."""
    layers = {x: x.rpartition("/")[0] or x for x in variable_names if is_a_bias(x)}
    counts = Counter(layers.values())
    return {x: layer if counts[layer] == 1 else x for x, layer in layers.items()}


def add_layers(
    writer: EventWriter,
    tags: dict[str, str],
    means: Means | None,
    spreads: Spreads | None,
    now: dict[str, Terms],
    before: dict[str, Terms],
) -> None:
    names = [*tags.values()]
    owners = _dead_unit_names(names)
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


def add_recovery(writer: EventWriter, point: Point) -> None:
    recovery, lost = point.recoveries[-1], point.lost
    meaning = "The updates that recovery has undone so far. Each chart counts them too."
    writer.scalar("recovery/lost_updates", lost, meaning)
    if recovery.learning_rate:
        meaning = (
            "The rate, or a schedule's peak, that recovery has lowered the run to."
        )
        writer.scalar("recovery/learning_rate", recovery.learning_rate, meaning)
    # TensorBoard may keep only ten texts of a tag, but always the last.
    text = "\n\n".join(escape(str(each)) for each in reversed(point.recoveries))
    writer.text("Recoveries", text, "The times that the run went back, latest first.")


def add_signal(writer: EventWriter, diagnosis: Diagnosis) -> None:
    if png := diagnosis.picture:
        writer.image("signal_by_layer", png, f"{markup.TITLE}, from 0 to 1.")


def add_diagnosis(writer: EventWriter, diagnosis: Diagnosis) -> None:
    if diagnosis.examined or diagnosis.findings or diagnosis.hints:
        parts = [f"**{escape(diagnosis.summary)}**"]
        parts += [] if diagnosis.findings else [diagnosis.progress]
        for each in diagnosis.findings + diagnosis.hints:
            heading, message = escape(each.heading), escape(each.message)
            parts += [f"**{heading}** {message}", escape(each.advice)]
            if each.kind == "non_finite" and each.layers:
                writer.text("non_finite_gradient", message, "Where it first broke.")
        writer.text("Findings", "\n\n".join(parts), "What is wrong, and what to do.")
    parts = [f"**{diagnosis.status}**. {diagnosis.message}", escape(diagnosis.advice)]
    for header, rows in {
        (diagnosis.layers_heading, "Share"): [
            (escape(name), f"{share:.0%}") for name, share in diagnosis.layers.items()
        ],
        ("Figure", "Value"): [(k, f"{x:.6g}") for k, x in diagnosis.figures.items()],
    }.items():
        parts += (
            [tabulate(rows, header, "github", disable_numparse=True)] if rows else []
        )
    meaning = "Whether convergence is guaranteed. A run may train well without that."
    writer.text("diagnosis", "\n\n".join(parts), meaning)
