"""The parts of a user's program that a trial can replace by plain ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.diagnosis.backend import swaps
from keras_adamtype.diagnosis.checks.advice import NORMALIZE, listed
from keras_adamtype.diagnosis.facts.setup import Output, Setup
from keras_adamtype.diagnosis.measure.layers import noise_layers
from keras_adamtype.diagnosis.measure.outputs import Head
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.copies import ModelCopy, harmless
from keras_adamtype.diagnosis.trials.runner import Experiment
from keras_adamtype.diagnosis.trials.scoring import kind_of
from keras_adamtype.optimizers.schedules import Shape

# A schedule whose mean is above this share of its peak is an ordinary decay.
_SPENT = 0.25
# Of the values that reach a layer: a size beyond this factor of 1.
_OFF_SCALE = 5.0
_MOST_VALUES = 2**20  # from which the inputs' mean and spread are taken
_FEW_ROWS, _NEARLY_ALL = 0.1, 0.9
_PLAIN_LOSSES = {
    "sparse": "SparseCategoricalCrossentropy",
    "one_hot": "CategoricalCrossentropy",
    "binary": "BinaryCrossentropy",
    "regression": "MeanSquaredError",
}


@dataclass(frozen=True)
class Swap:
    """`change` goes after "With", and `detail` after the trial's result."""

    kind: str
    change: str
    advice: str
    layers: list[str] = field(default_factory=list)
    detail: str = ""
    apply: Callable[[ModelCopy], None] | None = None  # to the trials' copy
    convert: Callable[[Any], Any] = lambda x: x  # the inputs
    shape: Shape | None = None


def of_the_schedule(shape: Shape, setup: Setup, length: int) -> Iterator[Swap]:
    if shape.peak and shape.squeezed(length).mean() < _SPENT:
        setter = setup.rate_setter or "The schedule"
        yield Swap(
            "rate_too_low",
            f"a steady rate of {shape.peak:.3g}",
            f"Use `learning_rate={shape.peak:.3g}`, with no schedule. One of Keras' "
            f"counts updates, and this run has {length:,}.",
            detail=f"{setter} takes the rate to {shape.rates[-1]:.2g}.",
            shape=Shape.of(lambda _: shape.peak, length),
        )


def of_the_frozen_layers(model: Any) -> Iterator[Swap]:
    layers = keras_private.all_layers(model)
    frozen = [x for x in layers if not x.trainable and keras_private.own_weights(x)]
    if frozen and not any(x.quantization_mode for x in layers):
        names = [each.name for each in frozen]
        yield Swap(
            "frozen_layers",
            f"{listed(names)} unfrozen",
            f"Set `trainable = True` on {listed(names)}, and then call `compile`.",
            names,
            apply=_unfreeze,
        )


def _unfreeze(copy: ModelCopy) -> None:
    # On TensorFlow, a model that is itself trainable would not pass the setting on.
    for layer in keras_private.all_layers(copy.model):
        layer.trainable = True


def of_the_dropout(model: Any) -> Iterator[Swap]:
    if layers := noise_layers(model):
        names = [each.name for each in layers]
        yield Swap(
            "too_much_noise",
            f"{listed(names)} switched off",
            f"Remove {listed(names)}. A dropout's `rate` is the share that is dropped.",
            names,
            apply=lambda copy: swaps.fix_mode(copy.of(layers), training=False),
        )


def of_the_penalties(run: Experiment, rate: float) -> Iterator[Swap]:
    names = [
        layer.name
        for layer in keras_private.all_layers(run.model)
        if layer.activity_regularizer
        or any(v.regularizer for v in keras_private.own_weights(layer))
    ]
    parts = [f"the penalty on {listed(names)}"] * bool(names)
    # Unless it could shrink the weights by a factor of e, it cannot matter.
    if any((x.weight_decay or 0) * rate * run.length > 1 for x in run.optimizers):
        parts.append("`weight_decay`")
    if parts:
        yield Swap(
            "penalty_too_strong",
            f"{' and '.join(parts)} switched off",
            f"Remove {' and '.join(parts)}, or make it 1,000 times weaker.",
            names,
            apply=lambda copy: swaps.remove_penalties(copy.model),
        )


def of_the_loss(
    heads: list[Head], setup: Setup, batches: list[Batch]
) -> Iterator[Swap]:
    """A plain one takes the place of one that does not suit the kind of targets."""
    if len(setup.outputs) != 1 or len(arrays.leaves(batches[0].y)) != 1:
        return
    output, own = setup.outputs[0], heads[0].loss
    if (kind := kind_of(output) or "") not in _PLAIN_LOSSES or kind == output.task:
        return
    takes_logits = kind != "regression" and not output.is_probability
    options = {"from_logits": True} if takes_logits else {}
    plain = getattr(keras.losses, _PLAIN_LOSSES[kind])(**options)
    code = f"keras.losses.{type(plain).__name__}({'from_logits=True' * takes_logits})"

    def loss(y: Any, guess: Any, weights: Any = None) -> Any:
        return plain(*arrays.leaves([y, guess]), *arrays.leaves(weights))

    targets = [arrays.leaves(each.y)[0] for each in batches]
    # Batches may be padded to lengths of their own.
    y = np.concatenate([x for x in targets if x.shape[1:] == targets[0].shape[1:]])
    yield Swap(
        "wrong_loss",
        f"`{code}` as the loss",
        f"Use `loss={code}`.",
        detail=ops.run_once(lambda: _fault_of(own, kind, output, y)),
        apply=lambda copy: swaps.replace_loss(copy.model, loss),
    )


def _fault_of(loss: Any, kind: str, output: Output, y: np.ndarray) -> str:
    """Say what a loss does with predictions of our making, if that is telling."""
    loss_by_row = harmless(loss.call)

    def by_row(guess: np.ndarray) -> np.ndarray:
        given = map(keras.ops.convert_to_tensor, (y, guess.astype("float32")))
        return ops.to_host(loss_by_row(*given)).astype("float64")

    shape = len(y), *output.shape
    if y.shape[1:] != output.targets.shape:
        return ""
    if kind == "regression":
        rows = np.sort(by_row(np.full(shape, y.mean())), None)
        few = rows[int((1 - _FEW_ROWS) * len(rows)) :].sum()
        is_so = len(rows) > 1 / _FEW_ROWS and few > _NEARLY_ALL * rows.sum() > 0
        return "Under your loss, a few rows hold nearly all of it." * bool(is_so)
    if not output.is_distribution or np.prod(shape) > 2**24:
        return ""
    sure = y.reshape(*shape[:-1], -1)
    sure = sure if kind == "one_hot" else sure == np.arange(output.units)
    is_so = 0 <= by_row(20.0 * sure).mean() < _FEW_ROWS * by_row(1.0 * sure).mean()
    return "Your loss takes logits, so the softmax is applied twice." * bool(is_so)


def of_the_inputs(model: Any, setup: Setup, batches: list[Batch]) -> Iterator[Swap]:
    def is_off(size: float) -> bool:
        return not 1 / _OFF_SCALE**2 < size < _OFF_SCALE

    layers, x = keras_private.all_layers(model), [each.x for each in batches]
    has_ids = any(isinstance(each, keras.layers.Embedding) for each in layers)
    is_plain = (
        isinstance(x[0], np.ndarray) and x[0].dtype.kind in "fiu" and x[0].ndim > 1
    )
    entries = [each for each in setup.entries if is_off(each.size)]
    if has_ids or not (is_plain and entries):
        return
    # An odd stride, which visits all columns of a picture.
    stride = sum(each.size for each in x) // _MOST_VALUES | 1
    rows = [each.reshape(-1, each.shape[-1])[::stride] for each in x]
    columns = np.concatenate(rows, dtype="float32")
    mean, spread = columns.mean(0), np.maximum(columns.std(0), 1e-7)
    if is_off(np.hypot(mean, spread).max()):
        yield Swap(
            "unscaled_inputs",
            "standardized inputs",
            NORMALIZE,
            [entries[0].layer],
            f"They run from {columns.min():.3g} to {columns.max():.3g}.",
            convert=lambda x: (x - mean) / spread,
        )
