"""What findings rest on: a few numbers per update, and a sample of coordinates.

It lives in buffers that no file holds, and the host empties it about every hundred
updates. Steps are differences of sampled weights, so they are true of any optimizer,
with its weight decay, constraints and rounding.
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

SAMPLE_SIZE = 128
# The last two outlast a reading.
_PLANES = (
    "gradient_sum",
    "gradient_sq_sum",
    "nonzero",
    "moved",
    "weight",
    "first_weight",
)


class Trace:
    """Its buffers live `beside` a variable of the optimizer."""

    def __init__(self, length: int, beside: Variable) -> None:
        self.length, self._beside = length, beside
        self._clock = ops.Buffer(np.zeros(1, "float32"), beside)
        # The sum and the count of each update's losses.
        self._losses = ops.Buffer(np.zeros((length, 2), "float32"), beside, True)
        self._group: dict[str, Buffer] = {}

    def group(self, variable_count: int) -> dict[str, Buffer]:
        """Return the buffers that an update needs in its store's shared group."""
        if not self._group:
            rows = np.zeros((self.length, 2 * variable_count + 1), "float32")
            self._group = {
                "trace_clock": self._clock,
                "trace_rows": ops.Buffer(rows, self._beside),
                "trace_planes": ops.Buffer(_empty(variable_count), self._beside),
            }
        return self._group

    def resized(self, length: int) -> "Trace":
        """Return an empty trace of `length` updates, with the same sampled weights."""
        trace = Trace(length, self._beside)
        if self._group:
            planes = self._group["trace_planes"].numpy()
            trace.group(planes.shape[1])["trace_planes"].assign(planes.copy())
        return trace

    @property
    def buffers(self) -> list[Buffer]:
        return [self._losses, *(self._group.values() or [self._clock])]

    def add_loss(self, loss: Tensor, is_applied: bool) -> None:
        """Note the loss behind the next update, or behind the last if `is_applied`."""
        loss = ops.cast(keras.ops.convert_to_tensor(loss), "float32")
        loss = keras.ops.mean(loss) if len(loss.shape) else loss
        row = ops.stack([loss, ops.zeros_like(loss) + 1])
        ops.add_to_row(self._losses, self._clock, -is_applied, row)

    def count(self) -> int:
        return int(self._clock.numpy()[0])

    def take(self, end: int) -> Updates | None:
        """Return and forget the updates since the last call, which end with `end`."""
        count = self.count()
        if not count:
            return None
        order = np.arange(max(count - self.length, 0), count) % self.length
        rows = self._group["trace_rows"].numpy()[order]
        planes, losses = self._group["trace_planes"].numpy(), self._losses.numpy()
        kept = np.concatenate([np.zeros_like(planes[:-2]), planes[-2:]])
        self._group["trace_planes"].assign(kept)
        self._clock.assign(np.zeros(1, "float32"))
        self._losses.assign(np.zeros_like(losses))
        with np.errstate(invalid="ignore"):
            total, batches = losses[order].T
            loss = np.where(np.isfinite(total), total / batches, np.inf)
            gradient, step = np.split(rows[:, 1:], 2, 1)
            return Updates(
                end - len(rows),
                rows[:, 0],
                loss,
                np.where(gradient < 0, -1, np.sqrt(gradient)),
                np.where(gradient < 0, np.nan, np.sqrt(step / SAMPLE_SIZE)),
                **dict(zip(_PLANES, planes, strict=True)),
            )

    def forget_weights(self) -> None:
        """The next weights will not follow from the last by one update."""
        if planes := self._group.get("trace_planes"):
            planes.assign(_empty(planes.numpy().shape[1]))


def is_on(shared: Group) -> bool:
    return "trace_clock" in shared


def sample_weights(store: Store, bundles: list[Bundle]) -> Tensor:
    return of_weights(store, bundles, SAMPLE_SIZE, "float32")


def add_update(
    shared: Group,
    gradients: list[Gradient],
    weights: Tensor,
    squares: Tensor,
    rate: Tensor,
) -> Group:
    """Return the new buffers, given `sample_weights` from before the step."""
    clock, rows, planes = (shared[f"trace_{k}"] for k in ("clock", "rows", "planes"))
    count, present = planes.shape[1], positions(gradients)
    spread = spreader(present, count)
    g = spread(of_gradients(gradients, SAMPLE_SIZE, "float32"))
    weight = spread(weights)
    squares = spread(ops.cast(squares, "float32"))
    old = dict(zip(_PLANES, ops.unstack(planes), strict=True))
    if len(present) < count:
        is_absent = ops.constant_like(~np.isin(range(count), present) * 1.0, squares)
        squares = squares - is_absent
        weight = ops.where(is_absent[:, None] > 0, old["weight"], weight)

    step, first = ops.abs(weight - old["weight"]), old["first_weight"]
    new = {
        "gradient_sum": old["gradient_sum"] + g,
        "gradient_sq_sum": old["gradient_sq_sum"] + g * g,
        "nonzero": old["nonzero"] + ops.cast(ops.abs(g) > 0, "float32"),
        "moved": old["moved"] + ops.cast(step > 0, "float32"),
        "weight": weight,
        "first_weight": ops.where(ops.is_finite(first), first, weight),
    }
    rate = ops.reshape(ops.cast(rate, "float32"), [1])
    row = ops.concatenate([rate, squares, ops.sum(step * step, 1)])
    return {
        "trace_clock": clock + 1,
        "trace_rows": ops.put_row_(rows, clock, row),
        "trace_planes": ops.stack([new[name] for name in _PLANES]),
    }


def _empty(variable_count: int) -> np.ndarray:
    planes = np.zeros((len(_PLANES), variable_count, SAMPLE_SIZE), "float32")
    planes[-2:] = math.nan
    return planes


def of_weights(store: Store, bundles: list[Bundle], width: int, dtype: Any) -> Tensor:
    rows = [
        ops.take(b.state(store, "weight"), _sample_indices(b.part.sizes, width))
        for b in bundles
    ]
    return joined([ops.cast(x, dtype) for x in rows])


def of_gradients(gradients: list[Gradient], width: int, dtype: Any) -> Tensor:
    return joined([ops.cast(_of_gradient(g, width), dtype) for g in gradients])


def _of_gradient(gradient: Gradient, width: int) -> Tensor:
    indices = _sample_indices(gradient.part.sizes, width)
    if gradient.rows is None:
        return ops.take(gradient.value, indices)
    columns = math.prod(gradient.value.shape[1:])
    return ops.take_from_rows(
        gradient.value, gradient.rows, *divmod(indices[0], columns)
    )[None]


@functools.cache
def _sample_indices(sizes: tuple[int, ...], width: int) -> np.ndarray:
    """Return a row per variable of a stack. A small variable's coordinates repeat."""
    if len(sizes) > 1:
        starts = np.cumsum([0, *sizes[:-1]])[:, None]
        return (
            np.concatenate([_sample_indices((size,), width) for size in sizes]) + starts
        )
    return np.sort(np.resize(drawn(sizes[0], width), width))[None]


@functools.cache
def drawn(size: int, most: int) -> np.ndarray:
    """Return distinct coordinates, unsorted, so that the first few are a sample too."""
    # Random, since an even stride could fall on one column of a matrix.
    return np.random.default_rng(0).choice(size, min(size, most), replace=False)
