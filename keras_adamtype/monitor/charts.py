"""The TensorBoard tags, their descriptions, and the Custom Scalars layout."""

import math
import re

import numpy as np
from tensorboard.plugins.custom_scalar import layout_pb2, metadata

from keras_adamtype.diagnosis.status import Diagnosis
from keras_adamtype.monitor.stepsizes import Spread, Spreads
from keras_adamtype.monitor.tally import Means
from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.markdown import escape
from keras_adamtype.records.terms import Terms, bound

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
_OVERVIEW = {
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
        for title in _OVERVIEW
    ]
    categories = [
        layout_pb2.Category(title="Start here: each variable", chart=overview)
    ]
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


def add_terms(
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


def add_guard(writer: EventWriter, counts: dict[str, int]) -> None:
    for key, count in counts.items():
        writer.scalar(f"guard/{key}", count, f"Updates so far {_GUARD[key]}.")


def add_overview(writer: EventWriter, names: list[str], means: Means) -> None:
    for title, (field, meaning) in _OVERVIEW.items():
        for i in np.flatnonzero(means.has_gradient):
            writer.scalar(f"{title}/{names[i]}", getattr(means, field)[i], meaning)


def add_measured_updates(writer: EventWriter, names: list[str], means: Means) -> None:
    for i in np.flatnonzero(means.has_gradient):
        writer.scalar(
            f"layer_update_to_weight/{names[i]}",
            means.update_to_weight[i],
            f"‖update‖/‖weights‖, since the previous point. {_SAMPLED}",
        )


def add_stepsizes(writer: EventWriter, layers: Spreads) -> None:
    tag, spreads = "effective_stepsize/{}", [*layers.values()]
    _add_spread(writer, tag, spreads, layers.median(), "all coordinates")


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
    layers: Spreads,
    now: dict[str, Terms],
    before: dict[str, Terms],
) -> None:
    for name, layer in layers.items():
        sample = np.sort(layer.sample).astype("float64")
        median = (sample[sample.size // 2] + sample[(sample.size - 1) // 2]) / 2
        # The name goes in last, as it may hold braces.
        _add_spread(
            writer, "layer_stepsize_{}/", [layer], median, "this variable", name
        )
        if (usable := sample[np.isfinite(sample) & (sample > 0)]).size:
            writer.histogram(
                f"layer_log10_stepsize/{name}",
                np.log10(usable),
                round(layer.size * usable.size / sample.size),
                f"log10 of the effective stepsize e in this variable. {_SAMPLED}",
            )
        writer.scalar(
            f"layer_oscillation_weighted/{name}",
            _per_step("oscillation_weighted", now[name], before.get(name)),
            "This variable's part of per_step/oscillation_weighted.",
        )
        update = layer.update_norm
        if update is None:
            energy = _per_step("step_energy", now[name], before.get(name))
            update = math.sqrt(max(energy, 0))
        writer.scalar(
            f"layer_update_to_weight/{name}",
            update / layer.weight_norm if layer.weight_norm else math.nan,
            "‖update‖/‖weights‖, without weight decay: of the last update with "
            "momentum, else the root mean square since the previous point.",
        )


def describe_fault(step: int, names: list[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    where = f"{', '.join(names[:10])}{more}"
    return f"The gradient was first NaN or infinite at step {step}, in {where}."


def add_fault(writer: EventWriter, step: int, names: list[str]) -> None:
    text = escape(describe_fault(step, names))
    writer.text("non_finite_gradient", text, "Where a gradient first broke.")


def add_diagnosis(writer: EventWriter, diagnosis: Diagnosis) -> None:
    if diagnosis.examined or diagnosis.findings:
        parts = [f"**{diagnosis.summary}**"]
        for each in diagnosis.findings:
            parts += [f"**{each.heading}** {escape(each.message)}", escape(each.advice)]
        if not diagnosis.findings:
            parts.append(diagnosis.note)
        writer.text("Findings", "\n\n".join(parts), "What is wrong, and what to do.")
    parts = [f"**{diagnosis.status}**. {diagnosis.message}", diagnosis.advice]
    if diagnosis.layers:
        shares = {escape(k): f"{share:.0%}" for k, share in diagnosis.layers.items()}
        parts.append(_table(diagnosis.layers_heading, "Share", shares))
    figures = {name: f"{value:.6g}" for name, value in diagnosis.figures.items()}
    if figures:
        parts.append(_table("Figure", "Value", figures))
    meaning = "Whether convergence is guaranteed. A run may train well without that."
    writer.text("diagnosis", "\n\n".join(parts), meaning)


def _table(left: str, right: str, cells: dict[str, str]) -> str:
    rows = [(left, right), ("---", "---"), *cells.items()]
    return "\n".join(f"| {a} | {b} |" for a, b in rows)
