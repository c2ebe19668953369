"""Finds the variables on which the loss does not depend, by overwriting them."""

import collections
import math

import numpy as np

from keras_adamtype.backend.protocol import Variable
from keras_adamtype.diagnosis.facts.training import Training
from keras_adamtype.diagnosis.model.arrays import Batch
from keras_adamtype.diagnosis.model.passes import ForwardPass

_MOST_LAYERS_TRIED = 12
_MOST_VALUES_REPLACED = 2**23
# Two passes on a GPU need not agree to the bit.
_RELATIVE_TOLERANCE = 1e-4
# Enough to wake a dead ReLU. NaN gets past zero weights, but not past every ReLU.
_HUGE_NOISE = 1e3


def without_gradient(
    training: Training, variables: list[Variable]
) -> dict[str, Variable]:
    """Return, by name, the optimizer's `variables` whose gradient is zero or absent."""
    has_none = np.all([window.gradient == 0 for window in training.windows], 0)
    has_none |= ~training.late.has_gradient
    names = training.optimizer.names
    return {names[i]: variables[i] for i in np.flatnonzero(has_none)}


def unused_variables(
    loss_pass: ForwardPass, batch: Batch, suspects: dict[str, Variable]
) -> tuple[str, ...]:
    """Return the names of the `suspects` whose values make no difference to the loss.

    They are tried all together, and then layer by layer.
    """
    random = np.random.default_rng(0)
    loss = loss_pass(batch)

    def are_ignored(names: list[str]) -> bool:
        variables = _smallest_within_limit([suspects[name] for name in names])
        for scale in _HUGE_NOISE, math.nan:
            noise = {
                id(v): np.asarray(scale * random.standard_normal(v.shape, "f"), v.dtype)
                for v in variables
            }
            new_loss = loss_pass(batch, noise)
            if not np.isclose(new_loss, loss, rtol=_RELATIVE_TOLERANCE, atol=0):
                return False
        return True

    if are_ignored(list(suspects)):
        return tuple(suspects)
    names_by_layer = collections.defaultdict(list)
    for name in suspects:
        names_by_layer[name.rpartition("/")[0]].append(name)
    # Heads that nothing uses come last.
    tried = list(names_by_layer.values())[-_MOST_LAYERS_TRIED:]
    return tuple(name for names in tried if are_ignored(names) for name in names)


def _smallest_within_limit(variables: list[Variable]) -> list[Variable]:
    """Return the smallest variables that fit. A bias then speaks for its kernel."""
    variables = sorted(variables, key=lambda v: math.prod(v.shape))
    totals = np.cumsum([math.prod(v.shape) for v in variables])
    return variables[: np.searchsorted(totals, _MOST_VALUES_REPLACED, "right")]
