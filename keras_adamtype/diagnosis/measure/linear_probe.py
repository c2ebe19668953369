"""A linear probe: its features, its targets, and its score on held-out rows.

`xp` is `keras.ops` for a layer's output, on the device, and NumPy for the inputs.
"""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_adamtype.diagnosis.facts.probes import Ignored, Score
from keras_adamtype.diagnosis.facts.setup import Output
from keras_adamtype.diagnosis.measure import scanning
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch, leaves

WIDTH = 256
# Places along an axis are whole numbers below this, whatever the axis' length.
PLACES = 2**13
_FEWEST_CELLS = {1: 4, 2: 4}  # along each axis, by the count of axes
_FOLDS = 4
_PENALTIES = 1e-3, 1e-2, 0.1, 1.0, 10.0  # for each sample, on columns of unit spread
_FARTHEST = 5.0  # spreads
_FEWEST_OF_A_CLASS = 10
_SAMPLES = 4096  # of sequences and masks
_COLUMNS, _CLASSES = 32, 128


def at_places(xp: Any, x: Any, places: Any) -> Any:
    """Return one line for each of the places (rows, count, axes) in each row."""
    lines, sizes = xp.reshape(x, (-1, x.shape[-1])), tuple(x.shape[1:-1])
    index = xp.arange(x.shape[0])[:, None]
    for axis, size in enumerate(sizes):
        index = index * size + places[..., axis] * size // PLACES
    return xp.take(lines, xp.reshape(index, (-1,)), axis=0) if sizes else lines


def views(xp: Any, x: Any, places: Any, width: int = WIDTH) -> list[Any]:
    """Return feature sets: its mean over positions, a coarse grid, the last step."""
    x = xp.expand_dims(x, -1) if len(x.shape) == 1 else x
    sizes = tuple(x.shape[1:-1])
    if axes := places.shape[-1]:
        is_aligned = len(sizes) == axes
        return [_folded(xp, at_places(xp, x, places), width)] if is_aligned else []
    if not sizes:
        return [_folded(xp, x, width)]
    fitting = int((width / x.shape[-1]) ** (1 / len(sizes)))
    cells, coarse = max(fitting, _FEWEST_CELLS.get(len(sizes), 2)), x
    for axis, size in enumerate(sizes, 1):
        if size > cells:
            coarse = _pooled(xp, coarse, axis, cells)
    found = [
        xp.mean(x, axis=tuple(range(1, len(sizes) + 1))),
        xp.reshape(coarse, (x.shape[0], -1)),
    ]
    found += [x[:, -1]] if len(sizes) == 1 else []
    return [_folded(xp, each, width) for each in found]


def of_inputs(x: Any, places: np.ndarray) -> list[np.ndarray]:
    """Return the views of all inputs side by side. Whole numbers may be ids."""
    numbers = [each for each in arrays.leaves(x) if each.dtype.kind in "fiub"]
    for each in filter(np.iscomplexobj, arrays.leaves(x)):
        numbers += [each.real, each.imag]
    seen = [views(np, each.astype("float32"), places, 2 * WIDTH) for each in numbers]
    seen = [each for each in seen if each]
    found = [
        _folded(np, np.hstack([each[i % len(each)] for each in seen]), 2 * WIDTH)
        for i in range(max(map(len, seen), default=0))
    ]
    bags = [_bag(each, places, i) for i, each in enumerate(numbers) if each.ndim <= 2]
    return found + ([np.sum(bags, 0)] if bags and places.shape[-1] < 2 else [])


def joined(*batches: np.ndarray) -> np.ndarray:
    """Join the features of several batches. A very short sequence has fewer of them."""
    if batches[0].ndim != 2:
        return np.concatenate(batches)
    width = max(each.shape[1] for each in batches)
    padded = [np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in batches]
    return np.concatenate(padded)


def padding(x: Any) -> float:
    """Return the share of the longest input's steps that only repeat its last."""
    longest = max(arrays.leaves(x), key=lambda each: (*each.shape, 0)[1])
    if longest.ndim < 2:
        return 0.0
    steps = longest.reshape(*longest.shape[:2], -1)
    is_same = (steps == steps[:, -1:]).all(-1)[:, -2::-1]
    return float(np.cumprod(is_same, 1).sum(1).mean() / steps.shape[1])


def _bag(ids: np.ndarray, places: np.ndarray, salt: int) -> np.ndarray:
    ids = ids.reshape(len(ids), -1)
    ids = at_places(np, ids[..., None], places) if places.shape[-1] else ids
    bag = np.zeros((len(ids), 2 * WIDTH), "float32")
    if not (ids % 1).any():
        # Presence, since padding would dominate a count.
        columns = (ids.astype("int64") + 37 * salt) % bag.shape[1]
        np.put_along_axis(bag, columns, 1, 1)
    return bag


def _pooled(xp: Any, x: Any, axis: int, cells: int) -> Any:
    """Return the means of so many equal stretches along an axis."""
    x = xp.swapaxes(x, axis, -1)
    # The matrix below grows with the axis, so a long one is shortened first.
    if (stride := x.shape[-1] // (4 * cells)) > 1:
        size = x.shape[-1] // stride
        x = xp.reshape(x[..., : size * stride], (*x.shape[:-1], size, stride))
        x = xp.mean(x, axis=-1)
    size = x.shape[-1]
    members = np.arange(size)[:, None] * cells // size == np.arange(cells)
    means = xp.matmul(x, np.asarray(members / members.sum(0), "float32"))
    return xp.swapaxes(means, axis, -1)


def _folded(xp: Any, x: Any, width: int) -> Any:
    """A random projection that needs no matrix: add columns up, under random signs."""
    if (count := x.shape[-1]) <= width:
        return x
    signs = np.random.default_rng(0).choice(np.array([-1, 1], "float32"), count)
    turns = math.ceil(count / width)
    padded = xp.pad(xp.multiply(x, signs), ((0, 0), (0, turns * width - count)))
    return xp.sum(xp.reshape(padded, (-1, turns, width)), axis=1)


@dataclass(frozen=True)
class Sample:
    """Targets. A row of the data gives one, or several for a sequence or a mask.

    Attributes:
        values: In columns: numbers, or else one for each of the `classes`.
        groups: Equal for targets of equal inputs, which are never split over folds.
        others: Of sequences and masks, another row's `values` at the same places.
    """

    values: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    classes: np.ndarray | None
    others: np.ndarray | None = None

    @cached_property
    def shares(self) -> np.ndarray:
        return np.asarray(self.weights / self.weights.sum())

    @cached_property
    def centred(self) -> np.ndarray:
        return np.asarray(self.values - self.shares @ self.values)

    @cached_property
    def variance(self) -> float:
        return float(self.shares @ np.square(self.centred).sum(1))

    def score(self, guess: np.ndarray, chosen: np.ndarray | None = None) -> Score:
        """`chosen` are the classes, if they may lie outside the columns."""
        guess = np.nan_to_num(guess.astype("float64"), posinf=0, neginf=0)
        miss = self._miss(guess, self.values)
        explained = 1 - miss / self.variance
        if self.others is not None:
            # What the place alone tells, such as an empty border, is no signal.
            apart = self._miss(self.values, self.others)
            explained = min(explained, (self._miss(guess, self.others) - miss) / apart)
        score = Score(explained if explained > 0 else 0.0, self._certainty(guess))
        if self.classes is None:
            return score
        chosen = self.classes[guess.argmax(1)] if chosen is None else chosen
        hits = self.classes == chosen[:, None]
        right, *by_place = (
            float(self.shares @ (hits * each).sum(1))
            for each in (self.values, self.others)
            if each is not None
        )
        chance = max([float((self.shares @ self.values).max()), *by_place])
        return dataclasses.replace(score, right=right, chance=min(chance, 1 - 1e-9))

    def _miss(self, guess: np.ndarray, values: np.ndarray) -> float:
        return float(self.shares @ np.square(guess - values).sum(1)) + 1e-30

    def probe(self, features: np.ndarray, floor: float = 0.0) -> Score:
        """Variation under `floor` times a column's mean counts as none."""
        x = np.nan_to_num(features.astype("float64"), posinf=0, neginf=0)
        mean = self.shares @ x
        x -= mean
        x /= np.sqrt(self.shares @ x**2 + (floor * mean) ** 2) + 1e-30
        # A unit that is seldom on would throw the guesses for new rows far off.
        x = x.clip(-_FARTHEST, _FARTHEST)
        x -= self.shares @ x
        weighted, folds = x * self.shares[:, None], self.groups % _FOLDS
        parts = [folds == fold for fold in range(_FOLDS)]
        grams = [weighted[each].T @ x[each] for each in parts]
        pulls = [weighted[each].T @ self.centred[each] for each in parts]
        guesses = np.zeros((len(_PENALTIES), *self.values.shape))
        for part, gram, pull in zip(parts, grams, pulls, strict=True):
            spreads, axes = np.linalg.eigh(sum(grams) - gram)
            rows, along = x[part] @ axes, axes.T @ (sum(pulls) - pull)
            for guess, penalty in zip(guesses, _PENALTIES, strict=True):
                guess[part] = rows @ (along / (spreads[:, None] + penalty))
        misses = np.square(guesses - self.centred).sum(2) @ self.shares
        return self.score(guesses[misses.argmin()] + self.shares @ self.values)

    def ignored(self, guess: np.ndarray, chosen: np.ndarray) -> Ignored | None:
        assert self.classes is not None
        counts = self.weights > 0
        is_seen = self.values[counts].sum(0) >= _FEWEST_OF_A_CLASS
        never = is_seen & ~np.isin(self.classes, chosen[counts])
        if not never.any():
            return None
        share = float(self.values[counts][:, never].sum(1).mean())
        certainty = self._certainty(np.where(never, guess, 0))
        classes = sorted(self.classes[never].tolist())
        return Ignored(classes, share, len(self.classes), certainty)

    def _certainty(self, guess: np.ndarray) -> float:
        targets = self.centred if self.others is None else self.values - self.others
        products = ((guess - self.shares @ guess) * targets).sum(1)
        each = np.bincount(self.groups, self.shares * products)
        spread = np.sqrt(np.square(each).sum())
        return float(each.sum() / spread) if spread > 0 else 0.0


@dataclass(frozen=True)
class Reading:
    """How to read the output.

    Attributes:
        position: Among the outputs.
        axes: Those along which targets and output have places, as steps or pixels.
        kind: `classes`, `bit` or `numbers`. Empty if the output need not equal the
            targets, as an embedding or a quantile.
    """

    position: int
    axes: int
    kind: str
    from_logits: bool


class Task:
    """One output and its targets, as columns that can be compared.

    Attributes:
        places: For each batch, where its sequences or masks are sampled.
        columns: The classes, or the targets' columns, that are compared.
    """

    def __init__(
        self,
        batches: list[Batch],
        pick: Any,
        position: int,
        shape: tuple[int, ...],
        output: Output | None,
    ) -> None:
        self.batches, self.output = batches, output
        targets, task = [pick(each.y) for each in batches], output and output.task
        axes = len(shape) - 1
        is_short = task == "regression" and math.prod(shape) <= _COLUMNS
        if axes < 1 or targets[0].shape[1 : axes + 1] != shape[:-1] or is_short:
            axes = 0
        random = np.random.default_rng(0)
        count = math.ceil(_SAMPLES / sum(map(len, targets))) if axes else 1
        self.places = [
            random.integers(PLACES, size=(len(y), count, axes), dtype="int32")
            for y in targets
        ]
        self._y = self._sampled(targets).astype("float64")
        self._weights = np.isfinite(self._y).all(1) * 1.0
        if pick(batches[0].sample_weight) is not None:
            given = [pick(each.sample_weight) for each in batches]
            self._weights *= self._sampled(given)[:, 0]
        self._y = np.nan_to_num(self._y, posinf=0, neginf=0)
        units = math.prod(shape[axes:])
        self._has_classes = self._take_as_classes(task or None, units)
        self._others = None
        if axes and len(targets[0]) > 1:
            rolled = [np.roll(y, len(y) // 2, 0) for y in targets]
            self._others = np.nan_to_num(self._sampled(rolled), posinf=0, neginf=0)
        shapes = [math.prod(x.shape[1:]) for x in leaves(batches[0].x)]
        is_alike = math.prod(targets[0].shape[1:]) in shapes and shape != (1,)
        self.is_copy = is_alike and not self._has_classes
        self.columns = self._choose_columns()
        kind = self._kind(task or None, units)
        self.reading = Reading(
            position, axes, kind, bool(output and output.from_logits)
        )
        prints = np.concatenate([scanning.of_rows(each.x) for each in batches])
        self._groups = np.repeat(_numbered(prints), count)

    def sample(self, mask: np.ndarray) -> Sample:
        """Return the first targets: as many as the model has given a `mask` for."""
        some = slice(len(mask))
        weights, groups = self._weights[some] * mask, self._groups[some]
        classes = self.columns if self._has_classes else None
        others = None if self._others is None else self._in_columns(self._others[some])
        return Sample(self._in_columns(self._y[some]), weights, groups, classes, others)

    def _in_columns(self, y: np.ndarray) -> np.ndarray:
        if self._has_classes:
            return np.asarray(_labels(y)[:, None] == self.columns, "float64")
        return np.asarray(y[:, self.columns], "float64")

    def _sampled(self, parts: list[np.ndarray]) -> np.ndarray:
        lines = []
        for part, places in zip(parts, self.places, strict=True):
            axes = places.shape[-1]
            shape = (*part.shape, *[1] * axes)[: axes + 1]
            lines.append(
                np.broadcast_to(
                    at_places(np, part.reshape(*shape, -1), places),
                    (math.prod(places.shape[:2]), part.size // math.prod(shape)),
                )
            )
        return np.concatenate(lines)

    def _take_as_classes(self, task: str | None, units: int) -> bool:
        """Return whether the targets are classes. If so, padding gets no weight."""
        y = self._y[self._weights != 0]
        are_bits = bool(np.isin(y, (0, 1)).all())
        if y.shape[1] > 1:
            is_one_hot = task == "one_hot" or (are_bits and (y.sum(1) == 1).all())
            self._weights *= self._y.any(1) if is_one_hot else 1
            return bool(is_one_hot)
        if task == "sparse":
            self._weights *= (self._y[:, 0] >= 0) & (self._y[:, 0] < units)
            return True
        return are_bits or (task is None and units > 1 and not (y % 1).any())

    def _choose_columns(self) -> np.ndarray:
        counts = self._weights != 0
        if not self._has_classes:
            varying = np.flatnonzero(np.ptp(self._y[counts], 0))
            chosen = np.random.default_rng(0).permutation(varying)[:_COLUMNS]
        else:
            classes, sizes = np.unique(_labels(self._y[counts]), return_counts=True)
            chosen = classes[np.argsort(-sizes)[: _CLASSES * (len(sizes) > 1)]]
        return np.asarray(chosen, "int32")

    def _kind(self, task: str | None, units: int) -> str:
        if not self._has_classes:
            return "numbers" * (task is not None and units == self._y.shape[1])
        if units == 1:
            return "bit" * (task in ("binary", "regression"))
        is_distribution = self.output is not None and self.output.is_distribution
        has_all = task == "sparse" or units == self._y.shape[1] or is_distribution
        return "classes" * bool(has_all and self.columns.max(initial=0) < units)


def guesses(output: Any, reading: Reading, places: Any, columns: Any) -> list[Any]:
    """Return, on the device, the output in the `columns`, and the classes it chose."""
    ops = keras.ops
    x = ops.reshape(output, (*output.shape[: reading.axes + 1], -1))
    x = ops.cast(at_places(ops, x, places), "float32")
    if reading.from_logits:
        x = ops.softmax(x) if reading.kind == "classes" else ops.sigmoid(x)
    if reading.kind == "bit":
        x = ops.concatenate([1 - x, x], 1)
    return [ops.take(x, columns, axis=1), ops.argmax(x, 1)]


def _labels(y: np.ndarray) -> np.ndarray:
    return np.asarray(y.argmax(1) if y.shape[1] > 1 else y[:, 0], "int32")


def _numbered(prints: np.ndarray) -> np.ndarray:
    """Number them in the order in which they first come."""
    _, first, which = np.unique(prints, return_index=True, return_inverse=True)
    return np.asarray(first.argsort().argsort()[which])
