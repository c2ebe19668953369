"""Turns the measured noise and the course of the loss into an `Outlook`."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from keras_adamtype.records.outlook import Outlook
from keras_adamtype.terms.progress import Progress

# What a decay over a further fifth of the run gains, over the noise. It is below 1
# because jitter along flat directions has not settled, and does not die down so soon.
# `make outlook-study ARGS=--tuning` gives this mean.
GAIN_PER_NOISE = 0.55
# The validation loss has turned if its last two values are this far above its lowest.
_VALIDATION_RISE = 0.05


def outlook_of(noise: dict[str, float], progress: Progress) -> Outlook | None:
    """Return a run's outlook, or None if its loss is not known well enough.

    Args:
        noise: Each variable's N, by its name in the tags.
        progress: The run's losses and learning rates.
    """
    loss, gain = progress.recent_loss, progress.gain_in_second_half()
    if not math.isfinite(loss + gain):
        return None
    total = sum(noise.values())
    # The formula overshoots in a run that has memorized its samples.
    capped = total if progress.has_negative_loss else min(total, loss)
    return Outlook(
        loss=loss,
        noise=GAIN_PER_NOISE * capped,
        recent_gain=gain,
        layers=shares_of(noise),
        rate_has_fallen=progress.rate_fell_in_second_half(),
        best_epoch=_epoch_before_validation_rose(progress.epochs),
    )


def combined(outlooks: list[Outlook | None]) -> Outlook | None:
    """Return the outlook of several optimizers that share one loss, if each has one."""
    known = [outlook for outlook in outlooks if outlook]
    if not known or len(known) < len(outlooks):
        return None
    if len(known) == 1:
        return known[0]
    noise = {
        name: share * outlook.noise
        for outlook in known
        for name, share in outlook.layers.items()
    }
    total, loss = sum(outlook.noise for outlook in known), known[0].loss
    return dataclasses.replace(
        known[0],
        noise=min(total, GAIN_PER_NOISE * loss) if loss > 0 else total,
        layers=shares_of(noise),
        rate_has_fallen=any(outlook.rate_has_fallen for outlook in known),
    )


def shares_of(amounts: dict[str, float]) -> dict[str, float]:
    """Return each amount over their sum, the largest first; or {} without a sum."""
    total = sum(amounts.values())
    if not 0 < total < math.inf:
        return {}
    ranked = sorted(amounts, key=amounts.__getitem__, reverse=True)
    return {name: amounts[name] / total for name in ranked}


def _epoch_before_validation_rose(epochs: Iterable[dict[str, float]]) -> int | None:
    validated = [x for x in epochs if math.isfinite(x.get("val_loss", math.nan))]
    losses = np.array([logs["val_loss"] for logs in validated])
    if len(losses) < 3:
        return None
    best = int(losses.argmin())
    has_risen = losses[-2:].min() > losses[best] + _VALIDATION_RISE * abs(losses[best])
    return int(validated[best]["epoch"]) if has_risen else None
