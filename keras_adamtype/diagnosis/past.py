"""The questions that several checks ask of the evidence."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from keras_adamtype.diagnosis.evidence import Evidence
from keras_adamtype.records.updates import Window

# A window shorter than this is too noisy for a verdict.
_FEWEST_UPDATES = 20
# Slowness is judged after this share of the run, within these counts of updates.
_PATIENCE, LEAST_PATIENCE, _MOST_PATIENCE, _BLIND_PATIENCE = 0.4, 150, 4000, 500


class Past:
    """A run up to its first NaN, after which there is nothing more to learn.

    Its losses, and the constant `guess`'s, count from the lowest that there can be.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.setup, self.task = evidence.setup, evidence.task
        self.start, self.end = evidence.start, evidence.end
        self.windows = windows = evidence.windows
        self.updates = np.concatenate([np.arange(w.start, w.end) + 1 for w in windows])
        self.rate, self.loss, self.gradient, self.step = (
            np.concatenate([getattr(w, name) for w in windows]).astype("float64")
            for name in ("rate", "loss", "gradient_norm", "step_norm")
        )
        self.loss -= self.task.lowest_loss
        self.guess = None
        if self.task.constant_loss is not None:
            self.guess = self.task.constant_loss - self.task.lowest_loss
        if self.setup.is_loss_scaled or self.setup.is_guarded:
            # The loss of a batch that was skipped.
            self.loss[np.isinf(self.loss) & np.isfinite(self.gradient)] = math.nan
        broken = np.flatnonzero(~np.isfinite(self.gradient) | np.isinf(self.loss))
        # The position, in the series above, of the first NaN or infinity.
        self.broken_at = int(broken[0]) if broken.size else None
        self.first = windows[0]
        self.full = [w for w in windows if len(w) >= _FEWEST_UPDATES] or windows
        self.late = self.full[-1]
        self.half_way = next(
            w for w in self.full if 2 * w.end >= self.start + self.late.end
        )

    @cached_property
    def kernels(self) -> np.ndarray:
        """Which variables have a size to hold a step against: not biases, not zeros."""
        usable = ~self.first.was_constant | (self.setup.sizes == 1)
        usable &= self.first.first_weight > 0
        usable &= self.late.has_gradient
        kernels = usable & self.setup.is_kernel
        return kernels if kernels.any() else usable

    @cached_property
    def size(self) -> float:
        """The norm of the first weights."""
        return math.sqrt(np.nansum(self.first.first_weight**2 * self.setup.sizes))

    @cached_property
    def first_step(self) -> float:
        """The share of their size by which the first update changed the kernels."""
        return self.typical(self.relative(self.first.first_step))

    @cached_property
    def is_fresh(self) -> bool:
        """Whether the model is newly initialized, and so has all to learn."""
        vectors = ~self.setup.is_kernel & (self.setup.sizes > 1)
        return not self.start and bool(
            self.first.was_constant[vectors].any() or not vectors.any()
        )

    @cached_property
    def has_had_time(self) -> bool:
        last = self.task.last_update
        if last is None:
            return self.end - self.start >= _BLIND_PATIENCE
        wanted = np.clip(
            _PATIENCE * (last - self.start), LEAST_PATIENCE, _MOST_PATIENCE
        )
        return bool(self.end - self.start >= wanted)

    @cached_property
    def is_warming_up(self) -> bool:
        rate = self.late.rate
        return bool(rate[-1] > 1.001 * rate[0] and self.end != self.task.last_update)

    @cached_property
    def first_loss(self) -> float:
        known = self.loss[np.isfinite(self.loss)]
        return float(known[0]) if known.size else math.nan

    @cached_property
    def late_loss(self) -> float:
        return self.loss_in(self.late)

    @cached_property
    def loss_left(self) -> float:
        """The loss as a share of a constant guess's, or else of the first; or NaN."""
        whole = self.guess or self.first_loss
        return self.late_loss / whole if whole > 0 and self.late_loss >= 0 else math.nan

    def loss_in(self, window: Window) -> float:
        return level(window.loss) - self.task.lowest_loss

    def as_logged(self, loss: float) -> float:
        """Return one of these losses as the user saw it."""
        return loss + self.task.lowest_loss

    def typical(self, values: np.ndarray) -> float:
        """Return the median over the kernels, or NaN."""
        return float(self.typical_by_row(values[None])[0])

    def typical_by_row(self, values: np.ndarray) -> np.ndarray:
        # By hand, as `nanmedian` is slow.
        rows = np.sort(values[:, self.kernels], 1)
        if not rows.size:
            return np.full(len(rows), math.nan)
        count, each = (~np.isnan(rows)).sum(1), np.arange(len(rows))
        return np.asarray(rows[each, (count - 1) // 2] + rows[each, count // 2]) / 2

    def relative(self, values: np.ndarray) -> np.ndarray:
        """Return sizes as shares of each variable's first size."""
        return values / self.first.first_weight

    def ranked(self, scores: np.ndarray, among: np.ndarray | None = None) -> list[str]:
        """Return the names of kernels, or of those `among`, the highest score first."""
        chosen = np.flatnonzero(self.kernels if among is None else among)
        order = np.argsort(-np.nan_to_num(scores[chosen], nan=-np.inf), kind="stable")
        return [self.setup.names[i] for i in chosen[order][:10]]

    def window_of(self, position: int) -> Window:
        return next(w for w in self.windows if w.end >= self.updates[position])

    def since(self, holds: Callable[[Window], bool]) -> int:
        """Return the update from which every full window has met a condition."""
        failing = [w.end for w in self.full if not holds(w)]
        return max(failing, default=self.start) + 1


def level(losses: np.ndarray) -> float:
    """Return the mean without the largest 2%, which one bad batch would set."""
    known = np.sort(losses[np.isfinite(losses)].astype("float64"))
    return (
        float(known[: len(known) - len(known) // 50].mean()) if known.size else math.nan
    )
