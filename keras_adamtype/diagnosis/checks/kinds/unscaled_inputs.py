from keras_adamtype.diagnosis.checks import setup_faults
from keras_adamtype.diagnosis.checks.advice import NORMALIZE
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.checks.setup_faults import suspect
from keras_adamtype.diagnosis.facts.setup import Entry, Setup
from keras_adamtype.diagnosis.facts.training import Training

# Inputs are too large or too small beyond these sizes.
_LARGE = 20.0
_SMALL = 0.02
# Columns are uneven if their spreads differ by this factor.
_UNEVEN = 1000.0
# The scale has done harm if the loss stays above this share of the baseline.
_LOSS_LEFT = 0.3
# The largest value of an 8-bit pixel.
_PIXEL = 255


@check("unscaled_inputs", "Unscaled inputs", "data")
def unscaled_inputs(setup: Setup, training: Training | None = None) -> Evidence | None:
    """See: The loss starts huge, or explodes at a usual learning rate, or hardly moves.
    Why: Initializers and default learning rates are made for values of about 1.
    Fix: model = keras.Sequential([keras.layers.Rescaling(1 / 255), *layers])
    """
    if not setup.inputs or setup.inputs.is_constant or setup.inputs.flaw:
        return None
    for entry in setup.entries:
        if fault := _scale_fault(entry, setup):
            # A hard task keeps its loss up too, and a later layer may normalize.
            shows_in_loss = setup_faults.starts_far_off(training) or entry.size < _SMALL
            return suspect(
                *fault,
                setup_faults.unexplained_failures(training),
                shows_in_loss and setup_faults.loss_stays_above(training, _LOSS_LEFT),
                layers=[entry.layer],
                figures={"size": entry.size},
            )
    return None


def _scale_fault(entry: Entry, setup: Setup) -> tuple[str, str] | None:
    """Return a message and advice if the values that reach a layer are badly scaled."""
    assert setup.inputs
    peak = max(-entry.low, entry.high)
    message = (
        f"The values that reach {entry.layer} run from {entry.low:.3g} to "
        f"{entry.high:.3g}"
    )
    usual = f"{message}, where about 1 is usual."
    is_even = not entry.widest > 10 * entry.narrowest
    # A pretrained layer may have been made for large values.
    if entry.size > _LARGE and not (
        entry.is_frozen or (entry.is_normalized and is_even)
    ):
        is_image = _PIXEL / 2 < peak <= _PIXEL and is_even
        rescale = "Start the model with `keras.layers.Rescaling(1 / 255)`."
        return usual, rescale if is_image else NORMALIZE
    if 0 < peak < _SMALL:
        raw_peak = max(-setup.inputs.low, setup.inputs.high)
        if raw_peak > 10 * peak:
            return (
                f"{usual} The model scales them down itself, from {raw_peak:.3g}.",
                "Do not scale `x` as well: drop your `/ 255`, or the `Rescaling`.",
            )
        was_divided_twice = 0.5 < peak * _PIXEL <= 1.01
        return (
            usual,
            "Use `x = x * 255`: it was divided twice."
            if was_divided_twice
            else NORMALIZE,
        )
    if entry.widest > _UNEVEN * entry.narrowest and not entry.is_frozen:
        factor = entry.widest / entry.narrowest
        return (
            f"{message}, and the columns' spreads differ {factor:,.0f}-fold.",
            NORMALIZE,
        )
    return None
