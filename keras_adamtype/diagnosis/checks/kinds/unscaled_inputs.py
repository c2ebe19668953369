from keras_adamtype.diagnosis.checks import setup_faults
from keras_adamtype.diagnosis.checks.advice import NORMALIZE
from keras_adamtype.diagnosis.checks.engine import Evidence, check
from keras_adamtype.diagnosis.checks.setup_faults import suspect
from keras_adamtype.diagnosis.facts.setup import Entry, Setup
from keras_adamtype.diagnosis.facts.training import Training

LARGE, SMALL, UNEVEN = 20.0, 0.02, 1000.0
_LOSS_LEFT = 0.3  # of the baseline
_PIXEL = 255


@check("unscaled_inputs", "Unscaled inputs", "data")
def unscaled_inputs(setup: Setup, training: Training | None = None) -> Evidence | None:
    """See: The loss starts huge, or explodes at a usual rate, or hardly moves.
    Why: Initializers and default rates are made for values of about 1.
    Fix: model = keras.Sequential([keras.layers.Rescaling(1 / 255), *layers])
    """
    if not setup.inputs or setup.inputs.is_constant or setup.inputs.flaw:
        return None
    for entry in setup.entries:
        if fault := _fault(entry, setup):
            # A hard task keeps its loss up too, and a later layer may normalize.
            is_felt = setup_faults.starts_far_off(training) or entry.size < SMALL
            return suspect(
                *fault,
                setup_faults.symptoms(training),
                is_felt and setup_faults.stays_above(training, _LOSS_LEFT),
                layers=[entry.layer],
                figures={"size": entry.size},
            )
    return None


def _fault(entry: Entry, setup: Setup) -> tuple[str, str] | None:
    assert setup.inputs
    peak = max(-entry.low, entry.high)
    message = (
        f"The values that reach {entry.layer} run from {entry.low:.3g} to "
        f"{entry.high:.3g}"
    )
    usual = f"{message}, where about 1 is usual."
    is_even = not entry.widest > 10 * entry.narrowest
    # A pretrained layer may have been made for large values.
    if entry.size > LARGE and not (
        entry.is_frozen or (entry.is_normalized and is_even)
    ):
        is_image = _PIXEL / 2 < peak <= _PIXEL and is_even
        rescale = "Start the model with `keras.layers.Rescaling(1 / 255)`."
        return usual, rescale if is_image else NORMALIZE
    if 0 < peak < SMALL:
        given = max(-setup.inputs.low, setup.inputs.high)
        if given > 10 * peak:
            return (
                f"{usual} The model scales them down itself, from {given:.3g}.",
                "Do not scale `x` as well: drop your `/ 255`, or the `Rescaling`.",
            )
        is_twice = 0.5 < peak * _PIXEL <= 1.01
        return (
            usual,
            "Use `x = x * 255`: it was divided twice." if is_twice else NORMALIZE,
        )
    if entry.widest > UNEVEN * entry.narrowest and not entry.is_frozen:
        times = entry.widest / entry.narrowest
        return (
            f"{message}, and the columns' spreads differ {times:,.0f}-fold.",
            NORMALIZE,
        )
    return None
