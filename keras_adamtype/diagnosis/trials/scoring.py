"""Scores a trial on held-out samples, independently of the user's loss."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_adamtype.diagnosis.backend import model_private, swaps
from keras_adamtype.diagnosis.facts.setup import Output
from keras_adamtype.diagnosis.measure.outputs import Head
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.copies import ModelCopy
from keras_adamtype.diagnosis.model.passes import ForwardPass, predict
from keras_adamtype.diagnosis.model.state import layers_with_statistics


class Result(NamedTuple):
    """The score of a trial. Results compare by their skill."""

    skill: float  # 0 for a constant prediction, and 1 for a perfect one
    words: str  # completes "100 updates ...", such as "got 78% right"


BLOWN_UP = Result(-math.inf, "blew up")


def task_of(output: Output) -> str | None:
    """Return an output's task, judged by shapes and values whatever the loss is.

    The task is "sparse", "one_hot", "binary", "sign" (targets of -1 and 1) or
    "regression". It is None if the output cannot be compared with its targets.
    """
    targets, size = output.targets, math.prod(output.shape)
    if not targets.distinct > 1:
        return None
    if output.units > 1 and math.prod(targets.shape) * output.units == size:
        # Not an embedding, whose size has nothing to do with the count of classes.
        has_unit_per_class = output.is_distribution or targets.high + 1 == output.units
        return "sparse" if output.task == "sparse" or has_unit_per_class else None
    if math.prod(targets.shape) != size:
        return None
    if (targets.distinct, targets.low, targets.high) == (2, -1, 1):
        return "sign"
    if not (targets.is_whole and (targets.low, targets.high) == (0, 1)):
        return "one_hot" if output.task == "one_hot" else "regression"
    if output.units > 1 and targets.unnormalized == targets.empty < 1 / 2:
        return "one_hot"
    # Not a distance, of which a low value may stand for either class.
    is_probability_or_logit = output.is_probability or output.low == -math.inf
    return "binary" if is_probability_or_logit or output.task else None


class Scorer:
    """Scores a model by its mean skill over the outputs that have a known task.

    A scorer is false if there is no such output.
    """

    def __init__(self, heads: list[Head], outputs: Sequence[Output]) -> None:
        self._parts = [
            (head, output, task)
            for head, output in zip(heads, outputs, strict=False)
            if (task := task_of(output))
        ]

    def __bool__(self) -> bool:
        return bool(self._parts)

    def _predict(self, copy: ModelCopy, batch: Batch) -> Any:
        """Return each scored output's values or classes, and its mask. It is traced."""
        # After a short trial, the running statistics lag far behind.
        swaps.fix_mode(layers_with_statistics(copy.model), training=True)
        outputs = keras.tree.flatten(predict(copy, batch))
        predictions = []
        for head, _, task in self._parts:
            output = outputs[head.position]
            predicted = keras.ops.cast(output, "float32")
            if task in ("sparse", "one_hot"):
                predicted = keras.ops.argmax(predicted, -1)
            predictions.append([predicted, model_private.mask_of(output)])
        return predictions

    def for_model(self, model: Any) -> Callable[[list[Batch], Any], Result]:
        """Return a function that scores the model's weights as they are at its call.

        The function takes held-out batches, and a function that converts their inputs.
        """
        return functools.partial(self._score, ForwardPass(model, self._predict))

    def _score(
        self, forward: ForwardPass, batches: list[Batch], convert: Callable[[Any], Any]
    ) -> Result:
        """Return the mean skill of the scored outputs on these batches."""
        predictions = [forward(Batch(convert(batch.x))) for batch in batches]
        results = []
        for i, (head, output, task) in enumerate(self._parts):
            pairs = [
                _scored_rows(head, task, prediction[i], batch)
                for prediction, batch in zip(predictions, batches, strict=True)
            ]
            predicted, targets = map(np.concatenate, zip(*pairs, strict=True))
            results.append(_score_output(task, output, predicted, targets))
        words = " and ".join(result.words for result in results)
        return Result(float(np.mean([result.skill for result in results])), words)


def _scored_rows(
    head: Head, task: str, prediction: Sequence[Any], batch: Batch
) -> tuple[np.ndarray, np.ndarray]:
    """Return one output's predictions and targets, a row for each position.

    Positions that are masked, have a weight of 0 or hold `ignore_class` are left out.
    """
    predicted, mask = prediction
    y = np.asarray(head.pick(batch.y), "float64")
    y = (y.argmax(-1) if task == "one_hot" else y).reshape(predicted.shape)
    is_scored = y != model_private.options_of(head.loss).get("ignore_class")
    for weights in mask, head.pick(batch.sample_weight):
        if weights is not None:
            broadcastable = (*weights.shape, *[1] * y.ndim)[: y.ndim]
            is_scored &= weights.reshape(broadcastable) != 0
    width = y.shape[-1] if task == "regression" and y.ndim > 1 else 1
    rows = is_scored.reshape(-1, width).all(1)
    return predicted.reshape(-1, width)[rows], y.reshape(-1, width)[rows]


@np.errstate(all="ignore")
def _score_output(
    task: str, output: Output, predicted: np.ndarray, y: np.ndarray
) -> Result:
    """Score one output by its explained variance, or by its accuracy above chance."""
    if not np.isfinite(predicted).all():
        return BLOWN_UP
    if task == "regression":
        # A constant offset is no error here, as a quantile's loss asks for one.
        skill = 1 - np.var(predicted - y, 0).sum() / np.var(y, 0).sum()
        share = f"{skill:.0%}" if skill > 0 else "none"
        return Result(float(skill), f"explained {share} of the variance")
    if task in ("binary", "sign"):
        is_logit = task == "sign" or output.from_logits or not output.low > -math.inf
        predicted, y = predicted > (0 if is_logit else 0.5), y > 0
    classes, counts = np.unique(y, return_counts=True)
    accuracy = np.mean(predicted == y)
    chance = counts.max() / len(y)
    words = f"got {accuracy:.0%} right"
    if len(classes) > 1 and chance > 1 / 2:
        # One class holds most samples, so take the balanced accuracy.
        accuracy = np.mean([np.mean(predicted[y == k] == k) for k in classes])
        chance = 1 / len(classes)
        words = f"got {accuracy:.0%} of each class right"
    return Result(float((accuracy - chance) / (1 - chance)), words)
