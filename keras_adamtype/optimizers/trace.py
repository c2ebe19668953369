"""The trace: a short record of the latest updates, kept on the device.

It has a row per update (the learning rate, and each variable's gradient norm and step
size), each update's loss, and running statistics of a sample of coordinates. The update
writes it with `add_update`. The host empties it with `Trace.take`, about every hundred
updates. It is never saved, and it has nothing to do with tracing a function.

Steps are differences of sampled weights, so they are true of any optimizer, with its
weight decay, constraints and rounding.
"""

import functools
import math
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Bundle, Gradient, joined, positions, spreader
from keras_adamtype.backend.protocol import Buffer, Group, Store, Tensor, Variable
from keras_adamtype.records.updates import Updates

# The coordinates that are sampled of each variable.
SAMPLE_SIZE = 128
# A *plane* holds one value per sampled coordinate. `Updates` describes each of them.
# The totals start again at every reading, and the weights outlast it.
_TOTAL_PLANES = ("gradient_sum", "gradient_sq_sum", "nonzero", "moved")
_WEIGHT_PLANES = ("weight", "first_weight")
_PLANES = _TOTAL_PLANES + _WEIGHT_PLANES
# Buffers with a row per update and a column per variable, which only some runs need:
# ‖g‖² before clipping, and Σ e·g² for a rule without momentum.
RAW_NORMS, NOISE = "trace_raw_norms", "trace_noise"


class Trace:
    """Owns the buffers of one optimizer's trace, and reads them on the host.

    Args:
        length: The updates that it holds. Further ones overwrite the oldest.
        beside: A variable of the optimizer, on whose device the buffers are placed.
        extras: Which of `RAW_NORMS` and `NOISE` it records too.
    """

    def __init__(
        self, length: int, beside: Variable, extras: tuple[str, ...] = ()
    ) -> None:
        self.length = length
        self.extras = extras
        self._beside = beside
        # The count of updates since the last reading.
        self._clock = ops.Buffer(np.zeros(1, "float32"), beside)
        # The sum and the count of each update's losses, kept per replica.
        self._losses = ops.Buffer(np.zeros((length, 2), "float32"), beside, True)
        self._group: dict[str, Buffer] = {}

    def group(self, variable_count: int) -> dict[str, Buffer]:
        """Return the buffers to add to an update's shared group, creating them once."""
        if not self._group:
            # A row has the learning rate, each variable's ‖g‖², then each one's step².
            rows = np.zeros((self.length, 2 * variable_count + 1), "float32")
            self._group = {
                "trace_clock": self._clock,
                "trace_rows": ops.Buffer(rows, self._beside),
                "trace_planes": ops.Buffer(_empty_planes(variable_count), self._beside),
            }
            for name in self.extras:
                unknown = np.full((self.length, variable_count), math.nan, "float32")
                self._group[name] = ops.Buffer(unknown, self._beside)
        return self._group

    def rebuilt(self, length: int, extras: tuple[str, ...]) -> "Trace":
        """Return an empty trace of another form, with the same sampled weights."""
        trace = Trace(length, self._beside, extras)
        if self._group:
            planes = self._group["trace_planes"].numpy()
            trace.group(planes.shape[1])["trace_planes"].assign(planes.copy())
        return trace

    @property
    def buffers(self) -> list[Buffer]:
        """All buffers that exist so far, which a training step may write to."""
        if self._group:
            return [self._losses, *self._group.values()]
        return [self._losses, self._clock]

    def add_loss(self, loss: Tensor, is_applied: bool) -> None:
        """Record a batch's loss in the row of the update that it leads to.

        Args:
            is_applied: Whether that update has already been applied.
        """
        loss = ops.cast(keras.ops.convert_to_tensor(loss), "float32")
        loss = keras.ops.mean(loss) if len(loss.shape) else loss
        loss_and_count = ops.stack([loss, ops.zeros_like(loss) + 1])
        shift = -1 if is_applied else 0
        ops.add_to_row(self._losses, self._clock, shift, loss_and_count)

    def count(self) -> int:
        """Return the count of updates since the last `take`."""
        return int(self._clock.numpy()[0])

    def take(self, end: int) -> Updates | None:
        """Return the recorded updates, or None if there are none, and empty the trace.

        Args:
            end: The optimizer's count of updates after the last of them.
        """
        count = self.count()
        if not count:
            return None
        oldest_first = np.arange(max(count - self.length, 0), count) % self.length
        rows = self._group["trace_rows"].numpy()[oldest_first]
        planes = self._group["trace_planes"].numpy()
        losses = self._losses.numpy()
        extras = {name: self._group[name].numpy()[oldest_first] for name in self.extras}

        emptied = planes.copy()
        emptied[: len(_TOTAL_PLANES)] = 0
        self._group["trace_planes"].assign(emptied)
        self._clock.assign(np.zeros(1, "float32"))
        self._losses.assign(np.zeros_like(losses))

        with np.errstate(invalid="ignore"):
            loss_sum, batches = losses[oldest_first].T
            norms_sq, steps_sq = np.split(rows[:, 1:], 2, 1)
            had_no_gradient = norms_sq < 0
            return Updates(
                start=end - len(rows),
                rate=rows[:, 0],
                loss=np.where(np.isfinite(loss_sum), loss_sum / batches, np.inf),
                gradient=np.where(had_no_gradient, -1, np.sqrt(norms_sq)),
                step=np.where(had_no_gradient, np.nan, np.sqrt(steps_sq / SAMPLE_SIZE)),
                raw_gradient=np.sqrt(extras[RAW_NORMS])
                if RAW_NORMS in extras
                else None,
                noise=extras.get(NOISE),
                **dict(zip(_PLANES, planes, strict=True)),
            )

    def forget_weights(self) -> None:
        """Drop the sample, so that a change from outside is not taken for a step."""
        if planes := self._group.get("trace_planes"):
            planes.assign(_empty_planes(planes.numpy().shape[1]))


def is_on(shared: Group) -> bool:
    """Return whether a store's shared group holds the buffers of a trace."""
    return "trace_clock" in shared


def sample_weights(store: Store, bundles: list[Bundle]) -> Tensor:
    """Return the weights that the trace follows, with a row per variable."""
    return weights_at_sample(store, bundles, SAMPLE_SIZE, "float32")


def add_update(
    shared: Group,
    gradients: list[Gradient],
    weights: Tensor,
    norms_sq: Tensor,
    learning_rate: Tensor,
) -> Group:
    """Return the new values of the trace's buffers, with one more update recorded.

    Args:
        shared: The shared group before the update.
        weights: The result of `sample_weights`, from before the step. So the step that
            is recorded with this update is the previous update's.
        norms_sq: The squared norm of each variable's gradient.
    """
    clock = shared["trace_clock"]
    planes = shared["trace_planes"]
    variable_count = planes.shape[1]
    with_gradient = positions(gradients)
    to_all_variables = spreader(with_gradient, variable_count)
    g = to_all_variables(gradients_at_sample(gradients, SAMPLE_SIZE, "float32"))
    weight = to_all_variables(weights)
    norms_sq = to_all_variables(ops.cast(norms_sq, "float32"))
    old = dict(zip(_PLANES, ops.unstack(planes), strict=True))
    if len(with_gradient) < variable_count:
        # A variable without a gradient is marked by -1, and keeps its old sample.
        is_missing = np.isin(range(variable_count), with_gradient, invert=True)
        missing = ops.constant_like(is_missing.astype(float), norms_sq)
        norms_sq = norms_sq - missing
        weight = ops.where(missing[:, None] > 0, old["weight"], weight)

    step = ops.abs(weight - old["weight"])
    first_weight = old["first_weight"]
    new = {
        "gradient_sum": old["gradient_sum"] + g,
        "gradient_sq_sum": old["gradient_sq_sum"] + g * g,
        "nonzero": old["nonzero"] + ops.cast(ops.abs(g) > 0, "float32"),
        "moved": old["moved"] + ops.cast(step > 0, "float32"),
        "weight": weight,
        "first_weight": ops.where(ops.is_finite(first_weight), first_weight, weight),
    }
    rate = ops.reshape(ops.cast(learning_rate, "float32"), [1])
    row = ops.concatenate([rate, norms_sq, ops.sum(step * step, 1)])
    return {
        "trace_clock": clock + 1,
        "trace_rows": ops.put_row_(shared["trace_rows"], clock, row),
        "trace_planes": ops.stack([new[name] for name in _PLANES]),
    }


def add_extra(shared: Group, name: str, values: Tensor, rows: list[int]) -> Group:
    """Return the buffer `RAW_NORMS` or `NOISE`, with one more update recorded.

    Args:
        shared: The shared group before the update.
        name: That of the buffer.
        values: One for each of some variables. The others get 0.
        rows: The positions of those variables.
    """
    row = spreader(rows, shared[name].shape[1])(ops.cast(values, "float32"))
    return {name: ops.put_row_(shared[name], shared["trace_clock"], row)}


def _empty_planes(variable_count: int) -> np.ndarray:
    """Return planes whose totals are 0 and whose weights are unknown, or NaN."""
    planes = np.zeros((len(_PLANES), variable_count, SAMPLE_SIZE), "float32")
    planes[len(_TOTAL_PLANES) :] = math.nan
    return planes


def weights_at_sample(
    store: Store, bundles: list[Bundle], width: int, dtype: Any
) -> Tensor:
    """Return `width` sampled weights of each variable in `bundles`, as one row each."""
    rows = [
        ops.take(
            bundle.state(store, "weight"), _sample_indices(bundle.part.sizes, width)
        )
        for bundle in bundles
    ]
    return joined([ops.cast(x, dtype) for x in rows])


def gradients_at_sample(gradients: list[Gradient], width: int, dtype: Any) -> Tensor:
    """Return the gradients at the coordinates that `weights_at_sample` samples."""
    return joined([ops.cast(_sample_gradient(g, width), dtype) for g in gradients])


def _sample_gradient(gradient: Gradient, width: int) -> Tensor:
    """Return a row of `width` values per variable, from a dense or sparse gradient."""
    indices = _sample_indices(gradient.part.sizes, width)
    if gradient.rows is None:
        return ops.take(gradient.value, indices)
    row_length = math.prod(gradient.value.shape[1:])
    rows, columns = divmod(indices[0], row_length)
    return ops.take_from_rows(gradient.value, gradient.rows, rows, columns)[None]


@functools.cache
def _sample_indices(sizes: tuple[int, ...], width: int) -> np.ndarray:
    """Return `width` flat indices for each of some variables that lie end to end.

    A variable with fewer than `width` coordinates has them repeated.
    """
    if len(sizes) > 1:
        starts = np.cumsum([0, *sizes[:-1]])[:, None]
        within_each = [_sample_indices((size,), width) for size in sizes]
        return np.concatenate(within_each) + starts
    return np.sort(np.resize(random_indices(sizes[0], width), width))[None]


@functools.cache
def random_indices(size: int, most: int) -> np.ndarray:
    """Return at most `most` distinct random indices below `size`, always the same ones.

    They are unsorted, so that the first few are a random sample too.
    """
    # Random, since an even stride could fall on one column of a matrix.
    return np.random.default_rng(0).choice(size, min(size, most), replace=False)
