"""`Outlook`: whether a run should decay its learning rate now, or train on."""

import math
from dataclasses import dataclass, field

# Noise under this share of the loss is no reason to decay.
_NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class Outlook:
    """How much of the training loss a decay of the learning rate would remove.

    It prints as two sentences. Logs store the names of these attributes.

    Attributes:
        loss: The recent training loss.
        noise: The forecast of what a decay of the learning rate would take off it.
        recent_gain: What the second half of the run took off it, as measured.
        layers: Each variable's share of `noise`, by its name in the tags, the largest
            first.
        rate_has_fallen: Whether the learning rate fell during that second half.
        best_epoch: That of the lowest validation loss, if that loss has risen since.
    """

    loss: float
    noise: float
    recent_gain: float
    layers: dict[str, float] = field(default_factory=dict)
    rate_has_fallen: bool = False
    best_epoch: int | None = None

    @property
    def is_at_noise_floor(self) -> bool:
        """Whether a decay would gain more than the second half of the run did."""
        return not self._is_negligible(self.noise) and self.noise > self.recent_gain

    def _is_negligible(self, gain: float) -> bool:
        return gain <= _NEGLIGIBLE * abs(self.loss)

    def __str__(self) -> str:
        return " ".join(filter(None, [self._noise(), self._gain(), self._validation()]))

    def _noise(self) -> str:
        text = (
            f"About {_rounded(self.noise)} of the training loss of {self.loss:.3g} is "
            "noise from the stepsize, which a decay would remove"
        )
        for name, share in list(self.layers.items())[:1]:
            text += f"; {share:.0%} is from `{name}`"
        return f"{text}."

    def _gain(self) -> str:
        gained = _rounded(self.recent_gain) if self.recent_gain > 0 else "nothing"
        text = f"The second half of the run gained {gained}"
        if self.rate_has_fallen:
            return f"{text}, while the rate was being lowered."
        if self.is_at_noise_floor:
            return f"{text}, so decay the rate: more epochs at this one will gain less."
        if self._is_negligible(self.recent_gain):
            return f"{text}, so a decay or more epochs at this rate will gain little."
        return f"{text}, so train on, and decay the rate at the end."

    def _validation(self) -> str:
        if self.best_epoch is None:
            return ""
        return (
            f"But the validation loss has risen since epoch {self.best_epoch}, so a "
            "lower training loss may not give a better model."
        )


def _rounded(value: float) -> str:
    """Return two significant digits, without an exponent for ordinary losses."""
    return f"{float(f'{value:.2g}'):g}" if math.isfinite(value) else str(value)
