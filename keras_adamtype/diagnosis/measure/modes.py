"""Compares the loss in training mode, as `fit` sees it, with that in inference mode."""

from collections.abc import Callable

import keras

from keras_adamtype.diagnosis.facts.setup import Modes, Setup
from keras_adamtype.diagnosis.facts.training import FAR_SHARE, Training
from keras_adamtype.diagnosis.model.state import layers_with_statistics

# Running statistics may lag until this many training steps have passed.
_STEPS_TO_SETTLE = 1000


def is_comparison_due(training: Training, setup: Setup, last_compared: int) -> bool:
    """Whether the modes may differ, and the run has ended or doubled its steps.

    `last_compared` is the run's count of steps at the last comparison, or 0.
    """
    is_late = training.count >= max(_STEPS_TO_SETTLE, 2 * last_compared)
    is_time = training.is_over or (is_late and training.is_at_epoch_end)
    may_differ = setup.has_statistics or setup.order.is_sorted
    return is_time and may_differ and training.count != last_compared


def compare_modes(
    model: keras.Model, training: Training, mean_loss: Callable[[bool], float]
) -> Modes:
    """Measure the loss in both modes. `mean_loss` takes the `training` flag."""
    inference_loss = mean_loss(False)
    scale = training.baseline or training.first_loss
    # Where inference does as well as `fit`, training mode has no more to tell.
    is_as_good = inference_loss - training.recent_loss < FAR_SHARE / 2 * scale
    training_loss = inference_loss if is_as_good else mean_loss(True)
    momenta = [layer.momentum for layer in layers_with_statistics(model)]
    return Modes(training_loss, inference_loss, max(momenta, default=None))
