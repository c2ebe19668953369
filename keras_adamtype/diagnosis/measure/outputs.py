"""Pairs each output with its loss, targets and metrics, and describes them."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.facts.setup import (
    FEWEST_ROWS,
    NOISE,
    Order,
    Output,
    Targets,
    UnfitMetric,
    task_of,
)
from keras_adamtype.diagnosis.measure import baseline, scanning
from keras_adamtype.diagnosis.measure.baseline import LossRange
from keras_adamtype.diagnosis.measure.data import TARGET_VALUES, View
from keras_adamtype.diagnosis.measure.layers import ModelSurvey, PassSummary, Range
from keras_adamtype.diagnosis.model.copies import harmless
from keras_adamtype.failsafe import NotApplicable, may_not_apply

_SEARCHED_ROWS = 2048
_ROUNDING = 0.02  # of a row's sum
_NO_GAIN = 0.01  # of the baseline
_FEWEST_ORDERED = 30
_MOST_CLASSES = 0.1  # of the rows
_ALIKE = 3.0  # times the variance between batches that a random order gives
_COUNTS_CLASSES = re.compile("Accuracy|Precision|Recall|IoU|AUC|F1Score|FBetaScore")
_ROWS, _VALUES = 256, 2**18
_SURE, _LOGIT = 0.98, 4.0
PERFECT, BLIND = 0.9, 0.1


@dataclass(frozen=True)
class Head:
    name: str
    loss: Any
    weight: float
    position: int  # among the outputs
    target: int  # among the targets
    bounds: Range
    keeps_logits: bool
    shape: tuple[int, ...]  # of one prediction

    def pick(self, arrays: Any) -> Any:
        """Return its part of the targets, or of their weights."""
        each = keras.tree.flatten(arrays)
        return each[self.target if len(each) > 1 else 0]


def heads_of(
    model: Any, y: Any, survey: ModelSurvey, ranges: list[Range]
) -> list[Head]:
    outputs = survey.outputs
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    targets = [path for path, _ in keras.tree.flatten_with_path(y)]
    names, heads = getattr(model, "output_names", None) or [], []
    for path, loss, weight in model_private.resolved_losses(model):
        if y is None or path not in paths:
            continue
        at = paths.index(path)
        is_named = len(names) == len(paths) and not isinstance(outputs, dict)
        name = names[at] if is_named else "/".join(map(str, path))
        if (name,) in targets or len(targets) == len(paths):
            target = targets.index((name,)) if (name,) in targets else at
            weight = 1.0 if weight is None else float(weight)
            name *= len(paths) > 1
            shape = tuple(keras.tree.flatten(outputs)[at].shape[1:])
            seen = ranges[at], survey.keeps_logits[at], shape
            heads.append(Head(name, loss, weight, at, target, *seen))
    return heads


@dataclass(frozen=True)
class Rows:
    """A head's targets, and the weight that its loss gives to each."""

    y: np.ndarray
    weights: np.ndarray | None
    is_masked: bool


def rows_of(head: Head, view: View, passes: list[PassSummary]) -> Rows:
    masks = [each.masks[head.position] for each in passes]
    # Masks are known only for the rows that went through the model.
    batches = [view.labelled] if masks[0] is None else view.batches[: len(passes)]
    y = np.concatenate([head.pick(batch.y) for batch in batches])
    weights = None
    if head.pick(batches[0].sample_weight) is not None:
        weights = np.concatenate([head.pick(b.sample_weight) for b in batches])
    if masks[0] is not None:
        mask = np.concatenate(masks).astype("float32")
        weights = mask if weights is None else mask * _leading(weights, mask.ndim)
    return Rows(y, weights, masks[0] is not None)


def _leading(weights: np.ndarray, rank: int) -> np.ndarray:
    return weights.reshape((*weights.shape, *[1] * rank)[:rank])


def describe(head: Head, view: View, rows: Rows, seen: PassSummary) -> Output:
    name, options = baseline.name_of(head.loss), baseline.options_of(head.loss)
    guess = seen.figures[head.position]
    if rows.y.dtype.kind not in "fiub":
        raise NotApplicable("the targets are no real numbers.")
    y = rows.y.astype("float64")
    counts = np.ones(y.shape, bool)
    if rows.weights is not None:
        counts &= _leading(rows.weights, y.ndim) != 0
    if options.get("ignore_class") is not None:
        counts &= y != options["ignore_class"]
    names = [name for name, _ in scanning.named(view.labelled.y, "y")]
    whole = view.scans[names[head.target]]
    if not counts.all():
        whole = scanning.scan(names[head.target], y[counts], int(counts.sum()))
        whole = whole and dataclasses.replace(whole, flaw=None)
    if not whole:
        raise NotApplicable("every target is masked, ignored or of weight 0.")
    targets = _targets(y, counts, whole, view.is_complete and counts.all())
    if rows.y.shape[1:] != (shape := head.pick(view.batches[0].y).shape[1:]):
        # Only some lines of each were kept.
        targets = dataclasses.replace(targets, shape=shape)
    if task_of(name) in ("regression", None) and not targets.flaw:
        # Shuffling puts each in a batch of its own.
        size = 1 if view.sequence is None else view.batch_size
        outliers = baseline.batches_with_outliers(y, size)
        targets = dataclasses.replace(targets, outliers=outliers)
    output = Output(
        head.name,
        name,
        bool(options.get("from_logits")),
        head.shape,
        targets,
        *head.bounds,
        head.keeps_logits,
    )
    if task_of(name) != "regression":
        return output
    values = baseline.without_outliers(y[counts])
    beyond = np.fmax(head.bounds.low - values, 0) + np.fmax(
        values - head.bounds.high, 0
    )
    return dataclasses.replace(
        output,
        first_miss=math.sqrt(np.mean((values - guess.mean) ** 2) + guess.variance),
        out_of_reach=float(np.mean(beyond**2) / values.var()) if values.var() else 0.0,
    )


def _targets(
    y: np.ndarray, counts: np.ndarray, whole: Any, is_complete: Any
) -> Targets:
    values = y[counts & np.isfinite(y)]
    values = values if values.size else np.zeros(1)
    sums = y.sum(-1)[counts.any(-1)] if y.ndim > 1 else y[counts]
    return Targets(
        y.shape[1:],
        len(y),
        bool(is_complete),
        whole.low,
        whole.high,
        float(np.median(values)),
        float(baseline.without_outliers(values).std()),
        not (values % 1).any(),
        len(np.unique(values)),
        float(np.mean(sums == 0)),
        float(np.mean(sums > 1 + _ROUNDING)),
        float(np.mean(np.abs(sums - 1) > _ROUNDING)),
        whole.flaw,
    )


def has_formula(head: Head, output: Output, rows: Rows) -> bool:
    is_plain = rows.weights is None and baseline.is_plain(head.loss)
    return is_plain and output.loss in baseline.FORMULAS


def by_formula(head: Head, output: Output, rows: Rows) -> LossRange | None:
    assert output.loss
    return baseline.of_targets(output.loss, rows.y.astype("float64"), head.loss)


def by_search(
    head: Head, output: Output, rows: Rows, seen: PassSummary
) -> tuple[LossRange | None, Output]:
    """Return the span, and the output with what the search has shown of its loss."""
    if (start := seen.mean_rows[head.position]) is None:
        return None, output
    count = min(TARGET_VALUES // start.size, _SEARCHED_ROWS, len(rows.y))
    # Other predictions, such as a mean and a variance, may have no lowest loss.
    is_alike = start.size == rows.y[0].size or output.task == "sparse"
    if count < FEWEST_ROWS or not is_alike or output.targets.flaw:
        return None, output
    picked = np.linspace(0, len(rows.y) - 1, count).astype(int)
    weights = None if rows.weights is None else rows.weights[picked].astype("float32")
    if rows.is_masked and weights is not None:
        # Keras averages over what a mask leaves.
        weights /= np.mean(weights != 0)
    y = rows.y[picked]
    if weights is not None:
        # A target that does not count may be no valid one.
        y = np.where(_leading(weights, y.ndim) != 0, y, 0)
    found = baseline.find_range(head.loss, y, weights, start, head.bounds)
    gain = found.constant - found.by_row
    if not output.loss and output.targets.distinct > 1:
        is_at_zero = abs(found.unbounded) < _NO_GAIN * found.constant
        has_no_gain = abs(found.constant - found.unbounded) < _NO_GAIN * found.constant
        output = dataclasses.replace(
            output,
            floor=found.by_row / found.constant if is_at_zero else 0.0,
            mixes_rows=has_no_gain and output.shape != output.targets.shape,
        )
    # A sum over the batch grows with it.
    is_mean = head.loss.reduction not in ("sum", "none", None)
    is_known = is_mean and gain > _NO_GAIN * abs(found.constant)
    return (found.by_row, found.constant) if is_known else None, output


def order_of(output: Output, y: Any, held_out: Any, sequence: Any, size: int) -> Order:
    """`y` is trained on in batches of `size`, in the `sequence` if there is one."""
    labels, sortedness, unlike, unseen = _labels(output, y), 0.0, 0.0, 0.0
    if labels is None or len(labels) < _FEWEST_ORDERED:
        return Order()
    is_class = output.task != "regression"
    if is_class and sequence is not None and size < len(labels):
        each = _labels(output, sequence)
        assert each is not None
        chance = np.sum(_shares(labels, np.unique(labels)) ** 2)
        changes = np.mean(each[1:] != each[:-1])
        if (1 - chance) * len(each) > _FEWEST_ORDERED:
            sortedness = max(1 - changes / (1 - chance), 0)
    held = None if held_out is None else _labels(output, held_out)
    if held is not None and not is_class:
        unlike = np.mean((held < labels.min()) | (held > labels.max()))
    elif held is not None and len(np.unique(labels)) < _MOST_CLASSES * len(labels):
        classes = np.unique(held)
        there, here = _shares(held, classes), _shares(labels, classes)
        noise = NOISE * np.sqrt(here * (1 - here) / len(held))
        unlike = (there - here)[there - here > noise].sum()
        unseen = there[here == 0].sum()
    has_one_class = is_class and bool(np.all(labels == labels[0]))
    return Order(float(sortedness), float(unlike), float(unseen), has_one_class)


def is_shuffled(y: np.ndarray, size: int) -> bool:
    """Whether its batches are alike, so that the first ones stand for the rest."""
    count = len(y) // size
    if count < 2 or size < 2:
        return False
    rows = y[: count * size].reshape(count, size, -1).astype("float64")
    between = size * rows.mean(1).var(0, ddof=1).sum()
    return bool(between < _ALIKE * rows.var(1, ddof=1).mean(0).sum())


def _labels(output: Output, y: np.ndarray) -> np.ndarray | None:
    """Return one class or number for each row, if there is such a thing."""
    if output.task is None or y.ndim > 2:
        return None
    if math.prod(y.shape[1:]) == 1:
        is_known = output.task == "regression" or output.targets.is_whole
        return y.ravel() if is_known else None
    is_one_hot = output.task != "regression" and not output.targets.unnormalized
    return y.argmax(1) if is_one_hot else None


def _shares(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    each = np.sort(labels)
    counts = np.searchsorted(each, classes, "right") - np.searchsorted(each, classes)
    return np.asarray(counts / len(each))


def unfit_metric(model: Any, head: Head, output: Output, y: Any) -> UnfitMetric | None:
    y = head.pick(y)[: min(_ROWS, _VALUES // math.prod(output.shape))]
    for metric in model_private.metrics_of(model, head.position):
        kind = type(metric).__name__
        is_ours_to_judge = _COUNTS_CLASSES.search(kind) and hasattr(keras.metrics, kind)
        if not is_ours_to_judge or _is_usual(kind, output):
            continue
        if not (len(y) and (pair := _right_and_wrong(head, output, y))):
            return None
        perfect, wrong = (_value(metric, y, each) for each in pair)
        has_no_classes = output.task == "regression" and not output.targets.is_whole
        falls_short = "Accuracy" in kind and (perfect < PERFECT or has_no_classes)
        if falls_short or perfect - wrong < BLIND:
            return UnfitMetric(metric.name, kind, output, perfect, wrong)
    return None


def _is_usual(kind: str, output: Output) -> bool:
    """The commonest pairs, which are not worth compiling a metric for."""
    return (output.task, kind) in (
        ("sparse", "SparseCategoricalAccuracy"),
        ("one_hot", "CategoricalAccuracy"),
        ("binary", "BinaryAccuracy" * output.targets.is_whole),
    )


def _right_and_wrong(head: Head, output: Output, y: np.ndarray) -> Any:
    """Return them as a trained model would give them: never exactly 0, 1 or `y`."""
    shape, units, targets = (len(y), *output.shape), output.units, output.targets
    are_bits = targets.is_whole and (targets.low, targets.high) == (0, 1)
    if not output.task and are_bits and y.size == len(y) == np.prod(shape):
        best = ops.run_once(lambda: [_best_for(head, bit, y) for bit in (0, 1)])
        y = y.reshape(shape).astype(int)
        return None if best[0] == best[1] else [np.take(best, y), np.take(best, 1 - y)]
    if output.task == "sparse" and y.size * units == np.prod(shape):
        if not 0 <= y.min() <= y.max() < units:
            return None
        y = np.arange(units) == y.reshape(*shape[:-1], 1)
    if not output.task or y.size != np.prod(shape) or targets.low == targets.high:
        return None
    y = y.reshape(shape).astype("float32")
    noise = np.random.default_rng(0).uniform(0.5, 1, shape) * (1 - _SURE)
    if output.task == "regression" and not are_bits:
        return [each + noise * targets.spread for each in (y, np.roll(y, 1, 0))]
    is_one_of_many = output.task in ("sparse", "one_hot")
    pair = y, np.roll(y, 1, -1) if is_one_of_many else 1 - y
    if output.from_logits:
        return [_LOGIT * (2 * each - 1) + noise for each in pair]
    return [np.abs(each - noise / (units if is_one_of_many else 1)) for each in pair]


def _best_for(head: Head, bit: int, y: np.ndarray) -> float:
    """Return the prediction that a loss of the user's likes best for this target."""
    low, high = np.fmax(head.bounds.low, -_LOGIT), np.fmin(head.bounds.high, _LOGIT)
    guesses = np.linspace(low, high, 19, dtype="float32")[1:-1]
    tensor = keras.ops.convert_to_tensor
    targets, shape = tensor(np.full_like(y, bit)), (len(y), *head.shape)
    loss = harmless(head.loss)
    with may_not_apply():
        losses = [loss(targets, tensor(np.full(shape, x))) for x in guesses]
    return float(guesses[np.argmin([ops.to_host(x).mean() for x in losses])])


def _value(metric: Any, y: np.ndarray, guess: np.ndarray) -> float:
    def measure() -> float:
        fresh = type(metric).from_config(metric.get_config())
        given = (keras.ops.convert_to_tensor(x) for x in (y, guess.astype("float32")))
        with may_not_apply():
            return float(np.mean(ops.to_host(fresh(*given))))

    found: float = ops.run_once(measure)
    return found
