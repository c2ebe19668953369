"""Findings about updates that a guard or a loss scale skipped, which no trace sees."""

from typing import Any

import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.diagnosis.finding import Finding
from keras_adamtype.monitor.watches import Watch
from keras_adamtype.optimizers.alarm import FROZEN_AFTER

# Each skip halves the scale, and no finite gradient overflows at this one.
_HOPELESS_SCALE = 1e-3


class Skips:
    def __init__(self, watch: Watch, outer: Any, model: Any) -> None:
        self._watch, self._outer, self._model = watch, outer, model
        self.is_loss_scaled = hasattr(outer, "inner_optimizer")
        self._stuck: list[Finding] = []
        self._spoilt: list[Finding] = []
        self._known_skips = 0

    @property
    def findings(self) -> list[Finding]:
        return self._stuck or self._spoilt

    def look(self, step: int, is_final: bool = False) -> bool:
        """Return whether all updates since `step` have been skipped, and are many."""
        if not self._outer.built:
            return False
        counts = self._watch.guard_counts()
        enough = 1 if is_final and not step else FROZEN_AFTER
        is_stuck = counts.get("skipped_in_a_row", 0) >= enough
        if self.is_loss_scaled:
            is_stuck |= bool(self._outer.dynamic_scale.numpy() < _HOPELESS_SCALE)
        self._stuck = [self._all_skipped(step)] if is_stuck else []
        has_skipped = counts.get("skipped", 0) != self._known_skips
        self._known_skips = counts.get("skipped", 0)
        if (has_skipped or self.is_loss_scaled) and not self._spoilt:
            self._spoilt = self._spoilt_statistics(counts.get("last_skipped") or step)
        return is_stuck

    def _all_skipped(self, step: int) -> Finding:
        who = "loss scaling" if self.is_loss_scaled else "the guard"
        message = (
            f"The gradients are NaN or infinite, so {who} is skipping every update, "
            "and nothing is being learnt."
        )
        advice = (
            "Check the inputs and targets with `np.isfinite`. If they are clean, look "
            "for a root or a logarithm taken at 0, or an output that overflows."
        )
        return Finding("non_finite", step + 1, [], message, advice, {"skipped": 1.0})

    def _spoilt_statistics(self, step: int) -> list[Finding]:
        layers = keras_private.all_layers(self._model) if self._model else []
        found = [getattr(layer, "moving_variance", None) for layer in layers]
        names = [
            v.path for v in found if v is not None and not np.isfinite(v.numpy()).all()
        ]
        if not names:
            return []
        message = (
            f"A bad batch was skipped, but it has left {names[0]} NaN or infinite. "
            "Training goes on, while validation and predictions are wrong."
        )
        advice = (
            "Take NaN and huge values out of the inputs, then go back to a checkpoint "
            "from before that update."
        )
        return [Finding("non_finite", step, names, message, advice, {"skipped": 1.0})]


def is_about_skips(finding: Finding) -> bool:
    return "skipped" in finding.figures
