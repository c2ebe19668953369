"""Each variable's share of a run's noise and oscillation, under its name in the tags.

The charts, `report --layers` and `Diagnosis.layers` all take their shares from here.
"""

import math
from dataclasses import dataclass, field

from keras_adamtype.records.outlook import Outlook
from keras_adamtype.terms.forecast import shares_of
from keras_adamtype.terms.history import History

_NAMED_LAYERS = 3


@dataclass(frozen=True)
class LayerShares:
    """Shares that add up to 1, the largest first. Either is empty if it is unknown.

    Attributes:
        oscillation: Of `oscillation_weighted`, in about the second half of the run.
        noise: Of the outlook's noise.
    """

    oscillation: dict[str, float] = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls, history: History, outlook: Outlook | None, tags: dict[str, str]
    ) -> "LayerShares":
        late = _renamed(history.late_sums("oscillation_weighted"), tags)
        return cls(shares_of(late), outlook.layers if outlook else {})


def layers_behind(
    status: str,
    shares: LayerShares,
    history: History,
    broken: list[str],
    tags: dict[str, str],
) -> dict[str, float]:
    """Return the few variables that are most responsible for a status, with shares.

    Args:
        status: The run's.
        shares: Its variables' shares of the noise and the oscillation.
        history: Its sums.
        broken: The variables in which a NaN was first seen, if that is known.
        tags: Each variable's name in the tags, by its path.
    """
    if status == "oscillating":
        ranked = shares.oscillation
    elif status == "diverged":
        ranked = shares_of(_renamed(_diverged(history, broken), tags))
    elif status == "stalled":
        # The smallest stepsize is the one that is summed.
        late = history.late_sums("stepsize_min")
        smallest = {name: 1.0 for name in late if late[name] == min(late.values())}
        ranked = shares_of(_renamed(smallest, tags))
    else:
        ranked = shares.noise
    return {name: x for name, x in list(ranked.items())[:_NAMED_LAYERS] if x > 0}


def _diverged(history: History, broken: list[str]) -> dict[str, float]:
    """Return the variables that are NaN, or else each one's late squared gradient."""
    late = history.late_sums("grad_norm_sq")
    broken = broken or [name for name, x in late.items() if not math.isfinite(x)]
    return dict.fromkeys(broken, 1.0) if broken else late


def _renamed(values: dict[str, float], tags: dict[str, str]) -> dict[str, float]:
    return {tags.get(name, name): value for name, value in values.items()}
