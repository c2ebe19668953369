"""A run's points in bounded memory, and their diagnosis with the layers behind it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from keras_adamtype.diagnosis.status import Diagnosis, diagnose
from keras_adamtype.records.terms import Terms, leads_up_to, no_terms

# The term by which layers are ranked. Other statuses use the step energy.
_CAUSES = {"oscillating": "oscillation_weighted", "diverged": "grad_norm_sq"}
_NAMED_LAYERS = 3


class Thinned:
    """Items by step: the latest, and older ones at least a factor `spacing` apart.

    A diagnosis looks at fractions of the run, so its past need be no denser.
    """

    def __init__(self, spacing: float) -> None:
        self._spacing = spacing
        self.items: dict[float, Any] = {}

    def add(self, step: float, item: Any) -> None:
        # Steps go back when a checkpoint is loaded.
        steps = [s for s in self.items if s < step]
        if len(steps) > 1 and steps[-1] < steps[-2] * self._spacing:
            steps.pop()
        self.items = {**{s: self.items[s] for s in steps}, step: item}


class History:
    def __init__(self) -> None:
        self._totals = Thinned(1.02)
        self._layers = Thinned(1.3)

    @property
    def points(self) -> list[Terms]:
        return list(self._totals.items.values())

    def add(self, terms: Terms, layers: dict[str, Terms] | None = None) -> None:
        self._totals.add(terms["steps"], terms)
        if layers is not None:
            self._layers.add(terms["steps"], layers)

    def rewind(self, terms: Terms) -> tuple[Terms, dict[str, Terms]]:
        """Drop the points that do not precede `terms`, and return the latest left."""
        kept = {
            steps: point
            for steps, point in self._totals.items.items()
            if steps < terms["steps"] and leads_up_to(point, terms)
        }
        last = max(kept, default=0)
        self._totals.items = kept
        self._layers.items = {s: x for s, x in self._layers.items.items() if s <= last}
        layers = self._layers.items.get(max(self._layers.items, default=0), {})
        return kept.get(last, no_terms()), layers

    def diagnose(self, faulty_layers: Sequence[str] = ()) -> Diagnosis:
        diagnosis = diagnose(self.points)
        if diagnosis.status == "too_early" or not self._layers.items:
            return diagnosis
        if diagnosis.status == "diverged" and faulty_layers:
            weights = dict.fromkeys(faulty_layers, 1.0)
        elif diagnosis.status == "stalled":
            # The smallest stepsize is the one that is summed.
            late = self._late("stepsize_min")
            weights = {name: 1.0 for name in late if late[name] == min(late.values())}
        else:
            weights = self._late(_CAUSES.get(diagnosis.status, "step_energy"))
        if broken := [name for name, x in weights.items() if not math.isfinite(x)]:
            weights = dict.fromkeys(broken, 1.0)
        total = sum(weights.values())
        ranked = sorted(weights, key=lambda name: -weights[name])[:_NAMED_LAYERS]
        shares = {name: weights[name] / total for name in ranked if weights[name] > 0}
        return dataclasses.replace(diagnosis, layers=shares)

    def _late(self, key: str) -> dict[str, float]:
        """Return what each layer added to a sum in about the second half."""
        *earlier, last = self._layers.items
        middle = min([0, *earlier], key=lambda step: abs(step - last / 2))
        before = self._layers.items.get(middle, {})
        return {
            name: terms[key] - before.get(name, {key: 0})[key]
            for name, terms in self._layers.items[last].items()
        }
