"""`Training`: one optimizer's updates so far, and what several checks ask of them."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from keras_adamtype.diagnosis.facts.journal import Journal, Window
from keras_adamtype.diagnosis.facts.setup import Setup
from keras_adamtype.records.updates import is_a_bias, level

# A window shorter than this is too noisy for a verdict.
FEWEST_UPDATES = 20
# Slowness is judged after this share of the run, within these counts of updates.
PATIENCE, LEAST_PATIENCE, MOST_PATIENCE, DEFAULT_PATIENCE = 0.4, 150, 4000, 500
# Losses, as shares of the baseline
FAR_ABOVE, NO_BETTER, HARDLY_BETTER, MUCH_LEFT, SOLVED = 1.3, 0.95, 0.8, 0.5, 0.05
# A shorter run is neither probed nor judged by its result.
SHORTEST_RUN = 40
FEWEST_EPOCHS = 3  # to tell a trend by
_RISING_RATE = 1.001  # within one window
# A loss is far above another by this factor, and this share of the baseline.
FAR_TIMES, FAR_SHARE = 2.0, 0.2
_NAMED_LAYERS, _FEWEST_TRAINED = 10, 8


@dataclass(frozen=True)
class Optimizer:
    names: list[str]  # of the variables
    sizes: np.ndarray
    is_kernel: np.ndarray  # it has two axes or more, and is no bias or gain
    is_half: np.ndarray  # its type is float16 or bfloat16
    is_ours: bool = True
    is_adaptive: bool = True  # its steps do not follow the scale of the gradient
    forgets: bool = True  # its stepsize grows again as the gradients shrink
    gain: float = 1.0  # a steady gradient's step, over rate × gradient, without D
    epsilon: float = 0.0
    is_epsilon_squared: bool = False  # it is added under the root
    epsilon_name: str = "epsilon"  # the argument that sets it
    weight_decay: float = 0.0
    is_loss_scaled: bool = False
    is_guarded: bool = False
    is_clipped: bool = False
    is_auto: bool = False  # it sets its own rate
    has_sqrt_decay: bool = False
    is_convertible: bool = True  # by `from_keras`


@dataclass(frozen=True)
class Skips:
    """What the guard or a loss scale kept from the optimizer, and so from the trace."""

    by: str = "the guard"
    step: int = 0  # the updates that were made
    made: int = 0  # in this `fit`
    skipped: int = 0  # likewise
    is_stuck: bool = False  # it skips every update now
    spoilt: list[str] = field(default_factory=list)  # statistics that are not finite


class Training:
    """The facts that a check gets. `docs/extending.md` shows those for users.

    Attributes:
        step: The optimizer's count of updates.
        count: The updates that were watched, since the count `start`.
        last_update: The count at which `fit` will end, if that is known.
        is_over: Whether this is the last check of the `fit`.
        is_continued: Whether an earlier `fit` in this program began the run.
        began: The count at which this `fit` began.
        epochs: Each epoch's logs, with its `epoch` (from 1) and its `step`.
        updates: The numbers of the updates that are kept. The next four go with them.
        rate: The learning rate.
        loss: The batch's loss, less the lowest possible. NaN where it is unknown.
        gradient: The norm of the gradient.
        step_norm: The norm of the step before.
        baseline: `setup.baseline_loss`, less the lowest possible.
        broken_at: The position in those series of the first NaN or infinity.
    """

    def __init__(
        self,
        journal: Journal,
        optimizer: Optimizer,
        setup: Setup,
        last_update: int | None = None,
        is_over: bool = False,
        began: int = 0,
    ) -> None:
        self._journal, self.began = journal, began
        self.is_over, self.is_continued = is_over, began > journal.start
        self.optimizer, self.setup, self.last_update = optimizer, setup, last_update
        self.start, self.step = journal.start, journal.end
        self.count = self.step - self.start
        self.epochs = list(journal.epochs)
        self.windows = windows = journal.windows
        self.updates = np.concatenate([np.arange(w.start, w.end) + 1 for w in windows])
        self.rate, self.loss, self.gradient, self.step_norm = (
            np.concatenate([getattr(w, name) for w in windows]).astype("float64")
            for name in ("rate", "loss", "gradient_norm", "step_norm")
        )
        self.loss -= setup.lowest_loss
        self.baseline = None
        if setup.baseline_loss is not None:
            self.baseline = setup.baseline_loss - setup.lowest_loss
        if optimizer.is_loss_scaled or optimizer.is_guarded:
            # The loss of a batch that was skipped.
            self.loss[np.isinf(self.loss) & np.isfinite(self.gradient)] = math.nan
        broken = np.flatnonzero(~np.isfinite(self.gradient) | np.isinf(self.loss))
        self.broken_at = int(broken[0]) if broken.size else None
        self.first = windows[0]
        self.full = [w for w in windows if len(w) >= FEWEST_UPDATES] or windows
        self.late = self.full[-1]
        self.half_way = next(
            w for w in self.full if 2 * w.end >= self.start + self.late.end
        )

    def with_setup(self, setup: Setup) -> "Training":
        if setup is self.setup:
            return self
        given = self.optimizer, setup, self.last_update, self.is_over, self.began
        return Training(self._journal, *given)

    def above(self, floor: float) -> "Training":
        """Return the same run, with this as the lowest possible loss."""
        return self.with_setup(dataclasses.replace(self.setup, lowest_loss=floor))

    @property
    def dead_units(self) -> np.ndarray:
        """For each bias, the share of its units that have had no gradient of late."""
        is_bias = np.array([*map(is_a_bias, self.optimizer.names)])
        return np.where(is_bias & self.late.has_gradient, self.late.dead_share, np.nan)

    @cached_property
    def kernels(self) -> np.ndarray:
        """Which variables have a size to hold a step against: not biases, not zeros."""
        usable = ~self.first.was_constant | (self.optimizer.sizes == 1)
        usable &= self.first.first_weight > 0
        usable &= self.late.has_gradient
        kernels = usable & self.optimizer.is_kernel
        return kernels if kernels.any() else usable

    @cached_property
    def size(self) -> float:
        """The norm of the first weights."""
        return math.sqrt(np.nansum(self.first.first_weight**2 * self.optimizer.sizes))

    @cached_property
    def first_step(self) -> float:
        """The share of their size by which the first update changed the kernels."""
        return self.typical(self.relative(self.first.first_step))

    @cached_property
    def is_fresh(self) -> bool:
        """Whether the model is newly initialized, and so has all to learn."""
        vectors = ~self.optimizer.is_kernel & (self.optimizer.sizes > 1)
        return not self.start and bool(
            self.first.was_constant[vectors].any() or not vectors.any()
        )

    @cached_property
    def has_had_time(self) -> bool:
        last = self.last_update
        if last is None:
            return self.count >= DEFAULT_PATIENCE
        wanted = np.clip(PATIENCE * (last - self.start), LEAST_PATIENCE, MOST_PATIENCE)
        return bool(self.count >= wanted)

    @property
    def updates_left(self) -> int:
        """Where `fit` does not tell, as many again."""
        last, end = self.last_update, self.late.end
        return max(last - end, 0) if last else end - self.start

    @cached_property
    def is_warming_up(self) -> bool:
        rate = self.late.rate
        return bool(rate[-1] > _RISING_RATE * rate[0] and self.step != self.last_update)

    @cached_property
    def rate_swings(self) -> bool:
        """Whether the rate turns more often than the once that ends a warm-up."""
        moves = np.sign(np.diff(self.rate))
        return bool(np.count_nonzero(np.diff(moves[moves != 0])) > 1)

    @cached_property
    def first_loss(self) -> float:
        known = self.loss[np.isfinite(self.loss)]
        return float(known[0]) if known.size else math.nan

    @cached_property
    def late_loss(self) -> float:
        return self.loss_in(self.late)

    @cached_property
    def loss_left(self) -> float:
        """The loss as a share of the baseline, or else of the first; or NaN."""
        whole = self.baseline or self.first_loss
        return self.late_loss / whole if whole > 0 and self.late_loss >= 0 else math.nan

    @property
    def is_near_baseline(self) -> bool:
        return bool(self.baseline and self.loss_left > NO_BETTER)

    @property
    def has_not_generalized(self) -> bool:
        """Whether training has gained on the baseline, and validation never has."""
        epochs = self.validated
        if not (self.baseline and len(epochs) >= FEWEST_EPOCHS and self.is_fresh):
            return False
        best = min(each["val_loss"] for each in epochs)
        is_level = best > self.as_logged(NO_BETTER * self.baseline)
        return is_level and self.loss_left < HARDLY_BETTER

    @property
    def checked(self) -> list[str]:
        """What the checks have had to go by, in words."""
        seen = {
            "gradients": True,
            "steps": True,
            "the loss": math.isfinite(self.first_loss),
        }
        seen["the validation loss"] = bool(self.validated)
        return [*self.setup.checked, *(name for name in seen if seen[name])]

    @cached_property
    def validated(self) -> list[dict[str, float]]:
        """The epochs that have a training and a validation loss."""
        return [
            each
            for each in self.epochs
            if math.isfinite(
                each.get("loss", math.nan) + each.get("val_loss", math.nan)
            )
        ]

    @property
    def is_at_epoch_end(self) -> bool:
        return bool(self.epochs) and self.epochs[-1]["step"] == self.step

    @property
    def validates_well(self) -> bool:
        """Whether the latest validation loss is known, and near the training loss."""
        if not self.validated:
            return False
        last = self.validated[-1]
        return not self.is_far_above(last["val_loss"], last["loss"])

    def is_far_above(self, loss: float, other: float) -> bool:
        """Compare two losses as Keras logs them."""
        lowest, whole = self.setup.lowest_loss, self.baseline or self.first_loss
        is_times = loss - lowest > FAR_TIMES * (other - lowest) >= 0
        return bool(is_times and loss - other > FAR_SHARE * whole > 0)

    @cached_property
    def is_pretrained(self) -> bool:
        """Whether most of the biases and gains had been trained before."""
        vectors = ~self.optimizer.is_kernel & (self.optimizer.sizes > 1)
        trained = np.sum(~self.first.was_constant[vectors])
        # A fresh LSTM's bias is not constant either.
        return bool(trained >= _FEWEST_TRAINED and 2 * trained > vectors.sum())

    @property
    def recent_loss(self) -> float:
        """The mean loss of the latest updates, as Keras would log it; or NaN."""
        return self.as_logged(self.late_loss)

    def loss_in(self, window: Window) -> float:
        return level(window.loss) - self.setup.lowest_loss

    def as_logged(self, loss: float) -> float:
        """Return one of these losses as the user saw it."""
        return loss + self.setup.lowest_loss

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
        return [self.optimizer.names[i] for i in chosen[order][:_NAMED_LAYERS]]

    def position_after(self, step: int) -> int:
        return int(np.searchsorted(self.updates, step, "right"))

    def window_of(self, position: int) -> Window:
        return next(w for w in self.windows if w.end >= self.updates[position])

    def since(self, holds: Callable[[Window], bool]) -> int:
        """Return the update from which every full window has met a condition."""
        failing = [w.end for w in self.full if not holds(w)]
        return max(failing, default=self.start) + 1
