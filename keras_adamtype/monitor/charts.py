"""The TensorBoard tags, their descriptions, and the Custom Scalars layout."""

import math
import re

import numpy as np
from tensorboard.plugins.custom_scalar import layout_pb2, metadata

from keras_adamtype.diagnosis.status import Diagnosis
from keras_adamtype.monitor.inspection import Stepsizes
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
_SAMPLED = "Large variables are sampled."


def add_layout(writer: EventWriter) -> None:
    def chart(title: str, tags: list[str]) -> layout_pb2.Chart:
        lines = layout_pb2.MultilineChartContent(
            tag=[f"^{re.escape(t)}$" for t in tags]
        )
        return layout_pb2.Chart(title=title, multiline=lines)

    categories = [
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


def add_terms(writer: EventWriter, now: Terms, before: Terms) -> None:
    for key, meaning in _MEANINGS.items():
        writer.scalar(
            f"sum/{key}", now[key], f"Sum over all tracked updates of {meaning}."
        )
        writer.scalar(
            f"per_step/{key}",
            _per_step(key, now, before),
            f"Mean per update, since the previous point, of {meaning}.",
        )
    writer.scalar(
        "bound/total",
        bound(now),
        "(step_energy + oscillation + oscillation_sq) / stepsize_min. Up to constants, "
        "it bounds the smallest squared gradient so far (Corollary 3.1).",
    )


def add_stepsizes(writer: EventWriter, layers: dict[str, Stepsizes]) -> None:
    _add_spread(
        writer, "effective_stepsize/{}", list(layers.values()), "all coordinates"
    )
    for name, layer in layers.items():
        # The name goes in last, as it may hold braces.
        _add_spread(writer, "layer_stepsize_{}/", [layer], "this variable", name)
        usable = layer.sample[np.isfinite(layer.sample) & (layer.sample > 0)]
        if usable.size:
            writer.histogram(
                f"layer_log10_stepsize/{name}",
                np.log10(usable),
                round(layer.size * usable.size / layer.sample.size),
                f"log10 of the effective stepsize e in this variable. {_SAMPLED}",
            )


def _add_spread(
    writer: EventWriter,
    tag: str,
    layers: list[Stepsizes],
    scope: str,
    suffix: str = "",
) -> None:
    share = sum(x.epsilon_count for x in layers) / sum(x.size for x in layers)
    for key, value, meaning in [
        (
            "min",
            np.min([x.smallest for x in layers]),
            f"The smallest e = α/D of {scope}.",
        ),
        ("median", _median(layers), f"The median e = α/D of {scope}. {_SAMPLED}"),
        (
            "max",
            np.max([x.largest for x in layers]),
            f"The largest e = α/D of {scope}.",
        ),
        ("epsilon_share", share, f"The share of {scope} where ε is most of D."),
    ]:
        writer.scalar(tag.format(key) + suffix, value, meaning)


def _median(layers: list[Stepsizes]) -> float:
    values = np.concatenate([x.sample for x in layers])
    weights = np.concatenate(
        [np.full(x.sample.size, x.size / x.sample.size) for x in layers]
    )
    order = np.argsort(values)
    centres = np.cumsum(weights[order]) - weights[order] / 2
    return float(np.interp(weights.sum() / 2, centres, values[order]))


def add_layer_terms(
    writer: EventWriter,
    layers: dict[str, Stepsizes],
    now: dict[str, Terms],
    before: dict[str, Terms],
) -> None:
    for name, layer in layers.items():
        writer.scalar(
            f"layer_oscillation_weighted/{name}",
            _per_step("oscillation_weighted", now[name], before.get(name)),
            "This variable's part of per_step/oscillation_weighted.",
        )
        update = layer.update_norm
        if update is None:
            update = math.sqrt(
                max(_per_step("step_energy", now[name], before.get(name)), 0)
            )
        writer.scalar(
            f"layer_update_to_weight/{name}",
            update / layer.weight_norm if layer.weight_norm else math.nan,
            "‖update‖/‖weights‖, without weight decay: of the last update with "
            "momentum, else the root mean square since the previous point.",
        )


def add_diagnosis(writer: EventWriter, diagnosis: Diagnosis) -> None:
    parts = [f"**{diagnosis.status}**. {diagnosis.message}", diagnosis.advice]
    if diagnosis.layers:
        shares = {escape(k): f"{share:.0%}" for k, share in diagnosis.layers.items()}
        parts.append(_table(diagnosis.layers_heading, "Share", shares))
    figures = {name: f"{value:.6g}" for name, value in diagnosis.figures.items()}
    parts.append(_table("Figure", "Value", figures))
    writer.text("diagnosis", "\n\n".join(parts), "What the terms mean for this run.")


def _table(left: str, right: str, cells: dict[str, str]) -> str:
    rows = [(left, right), ("---", "---"), *cells.items()]
    return "\n".join(f"| {a} | {b} |" for a, b in rows)
