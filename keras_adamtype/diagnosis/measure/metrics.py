"""Tries each compiled metric on right and on wrong predictions of the real targets."""

import math
import re

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.facts.setup import Output, UnfitMetric
from keras_adamtype.diagnosis.measure.outputs import Head
from keras_adamtype.diagnosis.model.copies import stateless_copy
from keras_adamtype.failsafe import may_not_apply

_CLASSIFICATION_METRICS = re.compile(
    "Accuracy|Precision|Recall|IoU|AUC|F1Score|FBetaScore"
)
_MOST_ROWS = 256
_MOST_VALUES = 2**18
# What a confident prediction is, as a probability and as a logit.
_CONFIDENT_PROBABILITY = 0.98
_CONFIDENT_LOGIT = 4.0
# A metric fits if right predictions get this accuracy, and beat wrong ones by this gap.
_LEAST_ACCURACY = 0.9
_LEAST_GAP = 0.1


def find_unfit_metric(
    model: keras.Model, head: Head, output: Output, y: object
) -> UnfitMetric | None:
    """Return a head's first Keras metric that cannot tell right from wrong, if any.

    Args:
        model: A copy of the model whose metrics are built.
        head: The output whose metrics are tried.
        output: The description of that head.
        y: The targets of all heads, for some rows.
    """
    targets = head.pick(y)[: min(_MOST_ROWS, _MOST_VALUES // math.prod(output.shape))]
    for metric in model_private.metrics_of(model, head.position):
        kind = type(metric).__name__
        is_known = _CLASSIFICATION_METRICS.search(kind) and hasattr(keras.metrics, kind)
        if not is_known or _is_usual_pairing(kind, output):
            continue
        if not len(targets):
            return None
        predictions = _right_and_wrong_predictions(head, output, targets)
        if not predictions:
            return None
        perfect, wrong = (_evaluate_metric(metric, targets, x) for x in predictions)
        has_no_classes = output.task == "regression" and not output.targets.is_whole
        is_too_low = perfect < _LEAST_ACCURACY or has_no_classes
        if ("Accuracy" in kind and is_too_low) or perfect - wrong < _LEAST_GAP:
            return UnfitMetric(metric.name, kind, output, perfect, wrong)
    return None


def _is_usual_pairing(metric_class: str, output: Output) -> bool:
    """Whether a metric is the usual accuracy for this loss, and so needs no trial."""
    if (output.task, metric_class) == ("binary", "BinaryAccuracy"):
        return output.targets.is_whole
    return (output.task, metric_class) in (
        ("sparse", "SparseCategoricalAccuracy"),
        ("one_hot", "CategoricalAccuracy"),
    )


def _right_and_wrong_predictions(
    head: Head, output: Output, y: np.ndarray
) -> list[np.ndarray] | None:
    """Return predictions that are all right and all wrong, or None if unknown.

    They look like a trained model's: never exactly 0, 1 or `y`.
    """
    shape = (len(y), *output.shape)
    units, targets = output.units, output.targets
    are_binary = targets.is_whole and (targets.low, targets.high) == (0, 1)
    if not output.task and are_binary and y.size == len(y) == np.prod(shape):
        best = ops.run_once(lambda: [_best_prediction(head, x, y) for x in (0, 1)])
        y = y.reshape(shape).astype(int)
        return None if best[0] == best[1] else [np.take(best, y), np.take(best, 1 - y)]
    if output.task == "sparse" and y.size * units == np.prod(shape):
        if not 0 <= y.min() <= y.max() < units:
            return None
        y = np.arange(units) == y.reshape(*shape[:-1], 1)
    if not output.task or y.size != np.prod(shape) or targets.low == targets.high:
        return None
    y = y.reshape(shape).astype("float32")
    random = np.random.default_rng(0)
    noise = random.uniform(0.5, 1, shape) * (1 - _CONFIDENT_PROBABILITY)
    if output.task == "regression" and not are_binary:
        return [x + noise * targets.spread for x in (y, np.roll(y, 1, 0))]
    is_multiclass = output.task in ("sparse", "one_hot")
    wrong = np.roll(y, 1, -1) if is_multiclass else 1 - y
    if output.from_logits:
        return [_CONFIDENT_LOGIT * (2 * x - 1) + noise for x in (y, wrong)]
    return [np.abs(x - noise / (units if is_multiclass else 1)) for x in (y, wrong)]


def _best_prediction(head: Head, label: int, y: np.ndarray) -> float:
    """Return the prediction with the lowest custom loss if all of `y` were `label`."""
    low = np.fmax(head.bounds.low, -_CONFIDENT_LOGIT)
    high = np.fmin(head.bounds.high, _CONFIDENT_LOGIT)
    candidates = np.linspace(low, high, 19, dtype="float32")[1:-1]
    to_tensor = keras.ops.convert_to_tensor
    targets = to_tensor(np.full_like(y, label))
    shape = (len(y), *head.shape)
    loss = stateless_copy(head.loss)
    with may_not_apply():
        losses = [loss(targets, to_tensor(np.full(shape, x))) for x in candidates]
    return float(candidates[np.argmin([ops.to_host(x).mean() for x in losses])])


def _evaluate_metric(
    metric: keras.Metric, y: np.ndarray, predictions: np.ndarray
) -> float:
    """Return the result of a new metric with the same config on one batch."""

    def evaluate() -> float:
        fresh = type(metric).from_config(metric.get_config())
        with may_not_apply():
            y_true = keras.ops.convert_to_tensor(y)
            y_pred = keras.ops.convert_to_tensor(predictions.astype("float32"))
            return float(np.mean(ops.to_host(fresh(y_true, y_pred))))

    result: float = ops.run_once(evaluate)
    return result
