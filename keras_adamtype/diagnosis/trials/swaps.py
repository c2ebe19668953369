"""The changes to a user's program that `investigate` can try.

Each public function yields one `Swap`, or none if its change does not apply.
"""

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
from keras_adamtype.diagnosis.model.copies import ModelCopy, stateless_copy
from keras_adamtype.diagnosis.trials.runner import Experiment
from keras_adamtype.diagnosis.trials.scoring import task_of
from keras_adamtype.optimizers.schedules import Shape

# A schedule whose mean is above this share of its peak is an ordinary decay.
_LOW_MEAN_RATE = 0.25
# Inputs are off scale if their size is above this, or below one over its square.
_OFF_SCALE = 5.0
_MOST_VALUES = 2**20  # from which the inputs' mean and spread are taken
# Outliers dominate a loss if this share of the samples holds nearly all of it.
_FEW_SAMPLES = 0.1
_NEARLY_ALL = 0.9
# A loss takes logits if scaling up a correct prediction cuts it to this share.
_LOGIT_LOSS_SHARE = 0.1
_MOST_PROBED_VALUES = 2**24  # in the made-up predictions that test for that
_STANDARD_LOSSES = {
    "sparse": "SparseCategoricalCrossentropy",
    "one_hot": "CategoricalCrossentropy",
    "binary": "BinaryCrossentropy",
    "regression": "MeanSquaredError",
}


@dataclass(frozen=True)
class Swap:
    """One change to try, and the finding to report if it helps.

    Attributes:
        kind: The kind of the finding.
        change: The change in words, to follow "With".
        advice: What the user should do.
        layers: The names of the layers concerned.
        detail: A sentence to follow the trial's result.
        apply: Makes the change to the trials' copy of the model.
        convert: Makes the change to a batch's inputs.
        shape: The learning rate to follow instead of the real run's.
    """

    kind: str
    change: str
    advice: str
    layers: list[str] = field(default_factory=list)
    detail: str = ""
    apply: Callable[[ModelCopy], None] | None = None
    convert: Callable[[Any], Any] = lambda x: x
    shape: Shape | None = None


def constant_rate(shape: Shape, setup: Setup, length: int) -> Iterator[Swap]:
    """Hold the peak learning rate, if the schedule is far below it most of the run."""
    if shape.peak and shape.squeezed(length).mean() < _LOW_MEAN_RATE:
        setter = setup.rate_setter or "The schedule"
        yield Swap(
            "rate_too_low",
            f"a steady rate of {shape.peak:.3g}",
            f"Use `learning_rate={shape.peak:.3g}`, with no schedule. A Keras schedule "
            f"counts updates, and this run has {length:,}.",
            detail=f"{setter} takes the rate to {shape.rates[-1]:.2g}.",
            shape=Shape.of(lambda _: shape.peak, length),
        )


def unfrozen_layers(model: Any) -> Iterator[Swap]:
    """Train the frozen layers too, unless the model is quantized."""
    layers = keras_private.all_layers(model)
    frozen = [x for x in layers if not x.trainable and keras_private.own_weights(x)]
    if frozen and not any(x.quantization_mode for x in layers):
        names = [layer.name for layer in frozen]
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


def no_dropout(model: Any) -> Iterator[Swap]:
    """Switch off dropout, noise and augmentation layers."""
    if layers := noise_layers(model):
        names = [layer.name for layer in layers]
        yield Swap(
            "too_much_noise",
            f"{listed(names)} switched off",
            f"Remove {listed(names)}. A dropout's `rate` is the share that is dropped.",
            names,
            apply=lambda copy: swaps.fix_mode(copy.of(layers), training=False),
        )


def no_penalties(run: Experiment, rate: float) -> Iterator[Swap]:
    """Remove the regularizers, and a weight decay that matters at the peak `rate`."""
    names = [
        layer.name
        for layer in keras_private.all_layers(run.model)
        if layer.activity_regularizer
        or any(v.regularizer for v in keras_private.own_weights(layer))
    ]
    parts = [f"the penalty on {listed(names)}"] if names else []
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


def standard_loss(
    heads: list[Head], setup: Setup, batches: list[Batch]
) -> Iterator[Swap]:
    """Use Keras' usual loss for the targets, if the compiled loss is another.

    This applies only to a model with one output.
    """
    if len(setup.outputs) != 1 or len(arrays.leaves(batches[0].y)) != 1:
        return
    output, user_loss = setup.outputs[0], heads[0].loss
    task = task_of(output)
    if task not in _STANDARD_LOSSES or task == output.task:
        return
    takes_logits = task != "regression" and not output.is_probability
    options = {"from_logits": True} if takes_logits else {}
    standard = getattr(keras.losses, _STANDARD_LOSSES[task])(**options)
    arguments = "from_logits=True" if takes_logits else ""
    code = f"keras.losses.{type(standard).__name__}({arguments})"

    def loss(y: Any, predicted: Any, weights: Any = None) -> Any:
        return standard(*arrays.leaves([y, predicted]), *arrays.leaves(weights))

    targets = [arrays.leaves(batch.y)[0] for batch in batches]
    # Batches may be padded to lengths of their own.
    y = np.concatenate([x for x in targets if x.shape[1:] == targets[0].shape[1:]])
    yield Swap(
        "wrong_loss",
        f"`{code}` as the loss",
        f"Use `loss={code}`.",
        detail=ops.run_once(lambda: _describe_loss_fault(user_loss, task, output, y)),
        apply=lambda copy: swaps.replace_loss(copy.model, loss),
    )


def _describe_loss_fault(loss: Any, task: str, output: Output, y: np.ndarray) -> str:
    """Probe the user's loss with made-up predictions. Return what is wrong, or ""."""
    call_loss = stateless_copy(loss.call)

    def sample_losses(predicted: np.ndarray) -> np.ndarray:
        tensors = map(keras.ops.convert_to_tensor, (y, predicted.astype("float32")))
        return ops.to_host(call_loss(*tensors)).astype("float64")

    shape = len(y), *output.shape
    if y.shape[1:] != output.targets.shape:
        return ""
    if task == "regression":
        losses = np.sort(sample_losses(np.full(shape, y.mean())), axis=None)
        of_largest = losses[int((1 - _FEW_SAMPLES) * len(losses)) :].sum()
        has_enough = len(losses) > 1 / _FEW_SAMPLES
        if has_enough and of_largest > _NEARLY_ALL * losses.sum() > 0:
            return "Under your loss, a few rows hold nearly all of it."
        return ""
    if not output.is_distribution or np.prod(shape) > _MOST_PROBED_VALUES:
        return ""
    one_hot = y.reshape(*shape[:-1], -1)
    if task != "one_hot":
        one_hot = one_hot == np.arange(output.units)
    as_logits = sample_losses(20.0 * one_hot).mean()
    if 0 <= as_logits < _LOGIT_LOSS_SHARE * sample_losses(1.0 * one_hot).mean():
        return "Your loss takes logits, so the softmax is applied twice."
    return ""


def standardized_inputs(
    model: Any, setup: Setup, batches: list[Batch]
) -> Iterator[Swap]:
    """Standardize each input feature, if off-scale values reach the first layers."""

    def is_off_scale(size: float) -> bool:
        return not 1 / _OFF_SCALE**2 < size < _OFF_SCALE

    layers = keras_private.all_layers(model)
    x = [batch.x for batch in batches]
    has_ids = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
    is_numeric_array = (
        isinstance(x[0], np.ndarray) and x[0].dtype.kind in "fiu" and x[0].ndim > 1
    )
    entries = [entry for entry in setup.entries if is_off_scale(entry.size)]
    if has_ids or not (is_numeric_array and entries):
        return
    # An odd stride, which visits all columns of a picture.
    stride = sum(inputs.size for inputs in x) // _MOST_VALUES | 1
    rows = [inputs.reshape(-1, inputs.shape[-1])[::stride] for inputs in x]
    columns = np.concatenate(rows, dtype="float32")
    mean, spread = columns.mean(0), np.maximum(columns.std(0), 1e-7)
    if is_off_scale(np.hypot(mean, spread).max()):
        yield Swap(
            "unscaled_inputs",
            "standardized inputs",
            NORMALIZE,
            [entries[0].layer],
            f"They run from {columns.min():.3g} to {columns.max():.3g}.",
            convert=lambda x: (x - mean) / spread,
        )
