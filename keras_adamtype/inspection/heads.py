"""Pairs each output with its loss and its targets, and describes the three."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.facts.data import Targets
from keras_adamtype.facts.output import Output, task_of
from keras_adamtype.failsafe import NotApplicable
from keras_adamtype.inspection import baseline, loss_descent, scanning
from keras_adamtype.inspection.baseline import LossRange
from keras_adamtype.inspection.ranges import Range
from keras_adamtype.inspection.sources import FEWEST_WHOLE_TARGETS, TARGET_VALUES, View
from keras_adamtype.inspection.survey import Pass, Survey

_SEARCHED_ROWS = 2048
_ROUNDING = 0.02  # of a row's sum
_NO_GAIN = 0.01  # of the baseline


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


def heads_of(model: Any, y: Any, survey: Survey, ranges: list[Range]) -> list[Head]:
    outputs = survey.outputs
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    targets = [path for path, _ in keras.tree.flatten_with_path(y)]
    names, heads = getattr(model, "output_names", None) or [], []
    for path, loss, weight in keras_private.resolved_losses(model):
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


def rows_of(head: Head, view: View, passes: list[Pass]) -> Rows:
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


def describe(head: Head, view: View, rows: Rows, seen: Pass) -> Output:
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
    head: Head, output: Output, rows: Rows, seen: Pass
) -> tuple[LossRange | None, Output]:
    """Return the span, and the output with what the search has shown of its loss."""
    if (start := seen.mean_rows[head.position]) is None:
        return None, output
    count = min(TARGET_VALUES // start.size, _SEARCHED_ROWS, len(rows.y))
    # Other predictions, such as a mean and a variance, may have no lowest loss.
    is_alike = start.size == rows.y[0].size or output.task == "sparse"
    if count < FEWEST_WHOLE_TARGETS or not is_alike or output.targets.flaw:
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
    found = loss_descent.search(head.loss, y, weights, start, head.bounds)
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
