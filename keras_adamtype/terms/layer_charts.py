"""TensorBoard's charts of each variable: their tags, descriptions and values."""

import math
from dataclasses import dataclass

import numpy as np

from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.point import Terms, mean_per_update
from keras_adamtype.terms.means import Means
from keras_adamtype.terms.shares import LayerShares
from keras_adamtype.terms.stepsizes import Spread, Spreads
from keras_adamtype.terms.tags import dead_unit_names

# The field of `Means` and the description of each. The numbers order them on the page.
BY_VARIABLE = {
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
DEAD_UNITS = "4 Share of dead units"
_DEAD_MEANING = (
    "The share of this layer's units that no sample has given a gradient of late."
)
_SAMPLED = "Large variables are sampled."


@dataclass(frozen=True)
class LayerFigures:
    """All that is charted of the variables at one point.

    Attributes:
        tags: Each variable's name in the tags, by its path.
        means: Of the traced updates since the variables were last charted.
        spreads: The current stepsizes, if they are known.
        terms: Each variable's sums now.
        earlier_terms: Its sums when the variables were last charted.
        shares: Its shares of the noise and the oscillation.
        noise: The outlook's, of all variables together.
    """

    tags: dict[str, str]
    means: Means | None
    spreads: Spreads | None
    terms: dict[str, Terms]
    earlier_terms: dict[str, Terms]
    shares: LayerShares
    noise: float


def add_layers(writer: EventWriter, figures: LayerFigures) -> None:
    """Add a point to each chart of each variable."""
    if figures.means:
        _add_means(
            writer, [*figures.tags.values()], figures.means, bool(figures.spreads)
        )
    for path, spread in (figures.spreads or {}).items():
        _add_stepsizes(writer, figures.tags[path], spread)
        sums = figures.terms[path], figures.earlier_terms.get(path)
        _add_terms(writer, figures.tags[path], spread, *sums)
    for name, share in figures.shares.oscillation.items():
        meaning = "Its share of the weighted oscillation, in the run's second half."
        writer.scalar(f"layer_share_of_oscillation/{name}", share, meaning)
    for name, share in figures.shares.noise.items():
        meaning = "This variable's part of noise/total."
        writer.scalar(f"layer_noise/{name}", share * figures.noise, meaning)
        writer.scalar(
            f"layer_share_of_noise/{name}", share, "Its share of noise/total."
        )


def _add_means(
    writer: EventWriter, names: list[str], means: Means, has_stepsizes: bool
) -> None:
    layer_of_bias = dead_unit_names(names)
    for i in np.flatnonzero(means.has_gradient):
        for title, (field, meaning) in BY_VARIABLE.items():
            writer.scalar(f"{title}/{names[i]}", getattr(means, field)[i], meaning)
        if layer := layer_of_bias.get(names[i]):
            writer.scalar(f"{DEAD_UNITS}/{layer}", means.dead_share[i], _DEAD_MEANING)
        if not has_stepsizes:
            writer.scalar(
                f"layer_update_to_weight/{names[i]}",
                means.update_to_weight[i],
                f"‖update‖/‖weights‖, since the previous point. {_SAMPLED}",
            )


def _add_stepsizes(writer: EventWriter, name: str, spread: Spread) -> None:
    sample = np.sort(spread.sample).astype("float64")
    median = (sample[sample.size // 2] + sample[(sample.size - 1) // 2]) / 2
    for key, (value, meaning) in summarize([spread], median, "this variable").items():
        writer.scalar(f"layer_stepsize_{key}/{name}", value, meaning)
    if (usable := sample[np.isfinite(sample) & (sample > 0)]).size:
        writer.histogram(
            f"layer_log10_stepsize/{name}",
            np.log10(usable),
            round(spread.size * usable.size / sample.size),
            f"log10 of the effective stepsize e in this variable. {_SAMPLED}",
        )


def summarize(
    spreads: list[Spread], median: float, scope: str
) -> dict[str, tuple[float, str]]:
    """Return the value and the description of each chart of some stepsizes.

    Args:
        spreads: Those of one variable, or of all.
        median: Their median.
        scope: What they are of, in words.
    """
    share = sum(x.epsilon_count for x in spreads) / sum(x.size for x in spreads)
    # NumPy's, since Python's would lose a NaN.
    smallest, largest = np.array([(x.smallest, x.largest) for x in spreads]).T
    return {
        "min": (smallest.min(), f"The smallest e = α/D of {scope}."),
        "median": (median, f"The median e = α/D of {scope}. {_SAMPLED}"),
        "max": (
            largest.max(),
            f"The largest e = α/D of {scope}. It is α/ε, which means nothing, wherever "
            "a coordinate has had no gradient.",
        ),
        "epsilon_share": (share, f"The share of {scope} where ε is most of D."),
    }


def _add_terms(
    writer: EventWriter, name: str, spread: Spread, now: Terms, before: Terms | None
) -> None:
    writer.scalar(
        f"layer_oscillation_weighted/{name}",
        mean_per_update("oscillation_weighted", now, before),
        "This variable's part of per_step/oscillation_weighted.",
    )
    update_norm = spread.update_norm
    if update_norm is None:
        update_norm = math.sqrt(max(mean_per_update("step_energy", now, before), 0))
    writer.scalar(
        f"layer_update_to_weight/{name}",
        update_norm / spread.weight_norm if spread.weight_norm else math.nan,
        "‖update‖/‖weights‖, without weight decay: of the last update with "
        "momentum, else the root mean square since the previous point.",
    )
