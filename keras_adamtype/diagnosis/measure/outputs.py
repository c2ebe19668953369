"""Pairs each output with its loss and its targets, and describes them."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.facts.setup import Output, Targets, task_of
from keras_adamtype.diagnosis.measure import baseline, scanning
from keras_adamtype.diagnosis.measure.data import DataSample
from keras_adamtype.diagnosis.measure.ranges import Range
from keras_adamtype.diagnosis.measure.scanning import Scan
from keras_adamtype.diagnosis.measure.survey import ModelSurvey, PassSummary
from keras_adamtype.failsafe import NotApplicable

# How far from 1 rounding may take the sum of a row of class probabilities.
_SUM_TOLERANCE = 0.02


@dataclass(frozen=True)
class Head:
    """An output of the model that has a loss."""

    name: str  # empty, if it is the only output
    loss: Any
    weight: float  # its entry of `loss_weights`
    position: int  # its index among the flattened outputs
    target: int  # its index among the flattened targets
    bounds: Range
    keeps_logits: bool  # the loss gets the input of its sigmoid or softmax
    shape: tuple[int, ...]  # of one prediction

    def pick(self, arrays: Any) -> Any:
        """Return this head's array from a batch's targets or sample weights."""
        flat = keras.tree.flatten(arrays)
        return flat[self.target if len(flat) > 1 else 0]


def find_heads(
    model: keras.Model, y: Any, survey: ModelSurvey, ranges: list[Range]
) -> list[Head]:
    """Match each loss with an output and a target. Leave out those that have none.

    Args:
        model: A copy of the model whose loss is built.
        y: The targets of one batch.
        survey: A survey that has run.
        ranges: The range of each output.
    """
    outputs = survey.outputs
    output_paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    target_paths = [path for path, _ in keras.tree.flatten_with_path(y)]
    names = getattr(model, "output_names", None) or []
    are_named = len(names) == len(output_paths) and not isinstance(outputs, dict)
    heads = []
    for path, loss, weight in model_private.resolved_losses(model):
        if y is None or path not in output_paths:
            continue
        position = output_paths.index(path)
        name = names[position] if are_named else "/".join(map(str, path))
        if (name,) in target_paths:
            target = target_paths.index((name,))
        elif len(target_paths) == len(output_paths):
            target = position
        else:
            continue
        head = Head(
            name=name if len(output_paths) > 1 else "",
            loss=loss,
            weight=1.0 if weight is None else float(weight),
            position=position,
            target=target,
            bounds=ranges[position],
            keeps_logits=survey.keeps_logits[position],
            shape=tuple(keras.tree.flatten(outputs)[position].shape[1:]),
        )
        heads.append(head)
    return heads


@dataclass(frozen=True)
class WeightedTargets:
    """A head's targets, and the weight that its loss gives to each."""

    y: np.ndarray
    weights: np.ndarray | None  # the sample weights times the mask
    is_masked: bool


def weighted_targets(
    head: Head, sample: DataSample, passes: list[PassSummary]
) -> WeightedTargets:
    """Gather a head's sampled targets, with their sample weights and Keras mask."""
    masks = [summary.masks[head.position] for summary in passes]
    is_masked = masks[0] is not None
    # Masks are known only for the rows that went through the model.
    batches = sample.batches[: len(passes)] if is_masked else [sample.labelled]
    y = np.concatenate([head.pick(batch.y) for batch in batches])
    weights = None
    if head.pick(batches[0].sample_weight) is not None:
        weights = np.concatenate([head.pick(batch.sample_weight) for batch in batches])
    if is_masked:
        mask = np.concatenate(masks).astype("float32")
        weights = mask if weights is None else mask * with_rank(weights, mask.ndim)
    return WeightedTargets(y, weights, is_masked)


def with_rank(weights: np.ndarray, rank: int) -> np.ndarray:
    """Add or drop trailing axes of size 1, so that weights broadcast over targets."""
    return weights.reshape((weights.shape + (1,) * rank)[:rank])


def describe_output(
    head: Head, sample: DataSample, weighted: WeightedTargets, summary: PassSummary
) -> Output:
    """Describe a head and its targets. `summary` is a pass of the untrained model."""
    loss_name = baseline.keras_loss_name(head.loss)
    options = model_private.options_of(head.loss)
    if weighted.y.dtype.kind not in "fiub":
        raise NotApplicable("the targets are no real numbers.")
    y = weighted.y.astype("float64")
    is_counted = np.ones(y.shape, bool)
    if weighted.weights is not None:
        is_counted &= with_rank(weighted.weights, y.ndim) != 0
    if options.get("ignore_class") is not None:
        is_counted &= y != options["ignore_class"]
    scan = _scan_of_counted_targets(head, sample, y, is_counted)
    is_complete = sample.is_complete and bool(is_counted.all())
    targets = _describe_targets(y, is_counted, scan, is_complete)
    full_shape = head.pick(sample.batches[0].y).shape[1:]
    if y.shape[1:] != full_shape:
        # Only some lines of each large target were kept.
        targets = dataclasses.replace(targets, shape=full_shape)
    if task_of(loss_name) in ("regression", None) and not targets.flaw:
        # Shuffling puts each outlier in a batch of its own.
        size = 1 if sample.ordered_targets is None else sample.batch_size
        outliers = baseline.batches_with_outliers(y, size)
        targets = dataclasses.replace(targets, outliers=outliers)
    low, high, is_distribution = head.bounds
    output = Output(
        name=head.name,
        loss=loss_name,
        from_logits=bool(options.get("from_logits")),
        shape=head.shape,
        targets=targets,
        low=low,
        high=high,
        is_distribution=is_distribution,
        keeps_logits=head.keeps_logits,
    )
    if task_of(loss_name) != "regression":
        return output
    values = baseline.without_outliers(y[is_counted])
    predicted = summary.statistics[head.position]
    squared_error = np.mean((values - predicted.mean) ** 2) + predicted.variance
    beyond = np.fmax(low - values, 0) + np.fmax(values - high, 0)
    return dataclasses.replace(
        output,
        first_miss=math.sqrt(squared_error),
        out_of_reach=float(np.mean(beyond**2) / values.var()) if values.var() else 0.0,
    )


def _scan_of_counted_targets(
    head: Head, sample: DataSample, y: np.ndarray, is_counted: np.ndarray
) -> Scan:
    """Return the whole data's scan, or one of `y` if the loss leaves some out."""
    names = [name for name, _ in scanning.named_arrays(sample.labelled.y, "y")]
    name = names[head.target]
    scan = sample.scans[name]
    if not is_counted.all():
        scan = scanning.scan(name, y[is_counted], int(is_counted.sum()))
        scan = scan and dataclasses.replace(scan, flaw=None)
    if not scan:
        raise NotApplicable("every target is masked, ignored or of weight 0.")
    return scan


def _describe_targets(
    y: np.ndarray, is_counted: np.ndarray, scan: Scan, is_complete: bool
) -> Targets:
    """Summarize the targets that the loss counts. The extremes come from `scan`."""
    values = y[is_counted & np.isfinite(y)]
    values = values if values.size else np.zeros(1)
    sums = y.sum(-1)[is_counted.any(-1)] if y.ndim > 1 else y[is_counted]
    return Targets(
        shape=y.shape[1:],
        rows=len(y),
        is_complete=is_complete,
        low=scan.low,
        high=scan.high,
        centre=float(np.median(values)),
        spread=float(baseline.without_outliers(values).std()),
        is_whole=not (values % 1).any(),
        distinct=len(np.unique(values)),
        empty=float(np.mean(sums == 0)),
        several=float(np.mean(sums > 1 + _SUM_TOLERANCE)),
        unnormalized=float(np.mean(np.abs(sums - 1) > _SUM_TOLERANCE)),
        flaw=scan.flaw,
    )
