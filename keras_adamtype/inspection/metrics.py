"""Gives each metric predictions that are all right, and all wrong."""

import math
import re
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.facts.output import BlindMetric, Output
from keras_adamtype.failsafe import may_not_apply
from keras_adamtype.inspection.heads import Head

_COUNTS_CLASSES = re.compile("Accuracy|Precision|Recall|IoU|AUC|F1Score|FBetaScore")
_ROWS, _VALUES = 256, 2**18
_SURE, _LOGIT = 0.98, 4.0
PERFECT, BLIND = 0.9, 0.1


def blind_metric(model: Any, head: Head, output: Output, y: Any) -> BlindMetric | None:
    y = head.pick(y)[: min(_ROWS, _VALUES // math.prod(output.shape))]
    for metric in keras_private.metrics_of(model, head.position):
        kind = type(metric).__name__
        is_ours_to_judge = _COUNTS_CLASSES.search(kind) and hasattr(keras.metrics, kind)
        if not is_ours_to_judge or _is_usual(kind, output):
            continue
        if not (len(y) and (pair := _right_and_wrong(output, y))):
            return None
        perfect, wrong = (_value(metric, y, each) for each in pair)
        has_no_classes = output.task == "regression" and not output.targets.is_whole
        falls_short = "Accuracy" in kind and (perfect < PERFECT or has_no_classes)
        if falls_short or perfect - wrong < BLIND:
            return BlindMetric(metric.name, kind, output, perfect, wrong)
    return None


def _is_usual(kind: str, output: Output) -> bool:
    """The commonest pairs, which are not worth compiling a metric for."""
    return (output.task, kind) in (
        ("sparse", "SparseCategoricalAccuracy"),
        ("one_hot", "CategoricalAccuracy"),
        ("binary", "BinaryAccuracy" * output.targets.is_whole),
    )


def _right_and_wrong(output: Output, y: np.ndarray) -> list[np.ndarray] | None:
    """Return them as a trained model would give them: never exactly 0, 1 or `y`."""
    shape, units, targets = (len(y), *output.shape), output.units, output.targets
    are_bits = targets.is_whole and (targets.low, targets.high) == (0, 1)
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


def _value(metric: Any, y: np.ndarray, guess: np.ndarray) -> float:
    def measure() -> float:
        fresh = type(metric).from_config(metric.get_config())
        given = (keras.ops.convert_to_tensor(x) for x in (y, guess.astype("float32")))
        with may_not_apply():
            return float(np.mean(ops.to_host(fresh(*given))))

    found: float = ops.run_once(measure)
    return found
