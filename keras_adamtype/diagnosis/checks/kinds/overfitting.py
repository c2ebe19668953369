import math

import numpy as np

from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.facts.setup import NOISE
from keras_adamtype.diagnosis.facts.training import FEWEST_EPOCHS, Training

RISE, RISE_OF_BASELINE = 0.15, 0.05
_LOST = 1 / 3  # of what the validation loss had gained on the baseline
_FALL = 0.9  # of the training loss at the best epoch


@check("overfitting", "Overfitting", "evaluation")
def overfitting(training: Training) -> Evidence | None:
    """See: The validation loss has turned upward, while the training loss falls.
    Why: The model is learning its training rows by heart.
    Fix: stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    """
    epochs = training.validated
    if len(epochs) <= FEWEST_EPOCHS or training.setup.keeps_best:
        return None
    loss, validation = (
        np.array([each[name] for each in epochs]) - training.setup.lowest_loss
        for name in ("loss", "val_loss")
    )
    best, whole = int(validation.argmin()), training.baseline or training.first_loss
    noise = np.median(np.abs(np.diff(validation, 2))) / 2
    # A noisy task leaves little to gain, and so little to lose.
    gain = (training.baseline or math.inf) - validation[best]
    much = min(RISE * abs(validation[best]), _LOST * gain if gain > 0 else math.inf)
    least = max(much, RISE_OF_BASELINE * abs(whole), NOISE * noise)
    has_fallen = loss[-1] < loss[best] - (1 - _FALL) * abs(loss[best])
    if not (
        has_fallen and validation[-FEWEST_EPOCHS:].min() > validation[best] + least
    ):
        return None
    then, now = epochs[best], epochs[-1]
    return Evidence(
        f"The validation loss was best at epoch {then['epoch']:.0f}, with "
        f"{then['val_loss']:.3g}, and has risen to {now['val_loss']:.3g}, while the "
        f"training loss fell from {then['loss']:.3g} to {now['loss']:.3g}.",
        "Add `keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)`.",
        int(then["step"]) + 1,
        figures={"best_epoch": then["epoch"], "best_val_loss": then["val_loss"]},
    )
