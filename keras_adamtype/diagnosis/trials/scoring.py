"""Scores a trial on held-out rows, in a way that does not depend on the user's loss."""

import functools
import math
from collections.abc import Callable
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
    skill: float  # 0 for a constant prediction, and 1 for a perfect one
    words: str


BLOWN_UP = Result(-math.inf, "blew up")


def kind_of(output: Output) -> str | None:
    """Return its task, by the shapes and the values, whatever the loss is."""
    targets, size = output.targets, math.prod(output.shape)
    if not targets.distinct > 1:
        return None
    if output.units > 1 and math.prod(targets.shape) * output.units == size:
        # Not an embedding, whose size has nothing to do with the count of classes.
        has_a_unit_each = output.is_distribution or targets.high + 1 == output.units
        return "sparse" if output.task == "sparse" or has_a_unit_each else None
    if math.prod(targets.shape) != size:
        return None
    if (targets.distinct, targets.low, targets.high) == (2, -1, 1):
        return "sign"
    if not (targets.is_whole and (targets.low, targets.high) == (0, 1)):
        return "one_hot" if output.task == "one_hot" else "regression"
    if output.units > 1 and targets.unnormalized == targets.empty < 1 / 2:
        return "one_hot"
    # Not a distance, of which a low value may stand for either class.
    is_a_guess = output.is_probability or output.low == -math.inf
    return "binary" if is_a_guess or output.task else None


class Scorer:
    """It takes the mean over the outputs that can be held against their targets."""

    def __init__(self, heads: list[Head], outputs: Any) -> None:
        each = zip(heads, outputs, map(kind_of, outputs), strict=False)
        self._parts = [(head, output, kind) for head, output, kind in each if kind]

    def __bool__(self) -> bool:
        return bool(self._parts)

    def _traced(self, copy: ModelCopy, batch: Batch) -> Any:
        # After a short trial, the running statistics lag far behind.
        swaps.fix_mode(layers_with_statistics(copy.model), training=True)
        outputs = keras.tree.flatten(predict(copy, batch))
        found = []
        for head, _, kind in self._parts:
            output = outputs[head.position]
            guess = keras.ops.cast(output, "float32")
            guess = (
                keras.ops.argmax(guess, -1) if kind in ("sparse", "one_hot") else guess
            )
            found.append([guess, model_private.mask_of(output)])
        return found

    def for_model(self, model: Any) -> Callable[[list[Batch], Any], Result]:
        """Return what scores the model's current weights.

        It takes some batches, and a function that converts their inputs.
        """
        return functools.partial(self._score, ForwardPass(model, self._traced))

    def _score(
        self, forward: ForwardPass, batches: list[Batch], convert: Callable[[Any], Any]
    ) -> Result:
        guesses = [forward(Batch(convert(batch.x))) for batch in batches]
        results = []
        for i, (head, output, kind) in enumerate(self._parts):
            pairs = [
                _paired(head, kind, x[i], b)
                for x, b in zip(guesses, batches, strict=True)
            ]
            results.append(
                _result(kind, output, *map(np.concatenate, zip(*pairs, strict=True)))
            )
        words = " and ".join(each.words for each in results)
        return Result(float(np.mean([each.skill for each in results])), words)


def _paired(head: Head, kind: str, seen: Any, batch: Batch) -> Any:
    """Return the guesses and the targets that count, as rows."""
    guess, mask = seen
    y = np.asarray(head.pick(batch.y), "float64")
    y = (y.argmax(-1) if kind == "one_hot" else y).reshape(guess.shape)
    counts = y != model_private.options_of(head.loss).get("ignore_class")
    for weights in mask, head.pick(batch.sample_weight):
        if weights is not None:
            counts &= weights.reshape((*weights.shape, *[1] * y.ndim)[: y.ndim]) != 0
    width = y.shape[-1] if kind == "regression" and y.ndim > 1 else 1
    rows = counts.reshape(-1, width).all(1)
    return guess.reshape(-1, width)[rows], y.reshape(-1, width)[rows]


@np.errstate(all="ignore")
def _result(kind: str, output: Output, guess: np.ndarray, y: np.ndarray) -> Result:
    if not np.isfinite(guess).all():
        return BLOWN_UP
    if kind == "regression":
        # A constant offset is no error here, as a quantile's loss asks for one.
        skill = 1 - np.var(guess - y, 0).sum() / np.var(y, 0).sum()
        share = f"{skill:.0%}" if skill > 0 else "none"
        return Result(float(skill), f"explained {share} of the variance")
    if kind in ("binary", "sign"):
        is_logit = kind == "sign" or output.from_logits or not output.low > -math.inf
        guess, y = guess > (0 if is_logit else 0.5), y > 0
    classes, counts = np.unique(y, return_counts=True)
    right, chance, each = np.mean(guess == y), counts.max() / len(y), ""
    if len(classes) > 1 and chance > 1 / 2:
        right = np.mean([np.mean(guess[y == k] == k) for k in classes])
        chance, each = 1 / len(classes), " of each class"
    return Result(
        float((right - chance) / (1 - chance)), f"got {right:.0%}{each} right"
    )
