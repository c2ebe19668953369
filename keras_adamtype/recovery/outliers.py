"""Tells rare rows that belong to the data from corrupt ones: they keep coming."""

from dataclasses import dataclass

import numpy as np

from keras_adamtype.recovery.series import Series

# Times the largest gradient so far. Weights of rare classes stay below the first.
CORRUPT, SURELY_CORRUPT = 1e4, 1e6
_ALIKE, _LONE = 10.0, 10.0
_CLOSE = 200  # batches


def has_heavy_tail(series: Series) -> bool:
    """Whether several losses were far above their neighbours, and above the first."""
    loss = np.abs(series.columns[0])
    limit = np.fmax(_LONE * np.fmax(loss[:-2], loss[2:]), series.first_loss)
    return bool((loss[1:-1] > limit).sum() > 1)


@dataclass(frozen=True)
class _Spike:
    gradient: float
    epoch: int
    batch: int


class Outliers:
    """The finite spikes of one optimizer in one `fit`. It does not go back."""

    def __init__(self) -> None:
        self._undone: list[_Spike] = []
        self._genuine = 0.0

    @np.errstate(all="ignore")
    def take_as_corrupt(
        self, series: Series, step: int, epoch: int, batch: int
    ) -> bool:
        """Return whether to undo the spike at `step`, and if so, remember it."""
        gradients = series.columns[1]
        at = int(np.clip(step - series.step_at(0), 0, len(series) - 1))
        size = float(gradients[at : at + 2].max())
        if size <= _ALIKE * self._genuine:
            return False
        usual = gradients[:at].max() if at else np.median(gradients)
        alike = [x for x in self._undone if 1 / _ALIKE < x.gradient / size < _ALIKE]
        # One corrupt row comes once in an epoch.
        close = [x for x in alike if x.epoch == epoch and batch - x.batch < _CLOSE]
        if size < CORRUPT * usual:
            is_genuine = bool(alike) or has_heavy_tail(series)
        else:
            is_genuine = size < SURELY_CORRUPT * usual and len(close) > 1
        if is_genuine:
            self._genuine = size
        else:
            self._undone.append(_Spike(size, epoch, batch))
        return not is_genuine
