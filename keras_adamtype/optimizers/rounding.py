"""State in bfloat16, rounded up or down at random so that small changes add up.

Rounding to nearest would stall v at β2 = 0.999, and a sum after 256 updates. The noise
is a function of the update and the coordinate, so replicas and resumed runs repeat it.
"""

import functools
from collections.abc import Callable

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Group, Tensor
from keras_adamtype.optimizers import guard
from keras_adamtype.optimizers.interface import Rule

_DROPPED = 2**16  # values of the bits that bfloat16 lacks
# Strides of the golden ratio and of √2 − 1 spread more evenly than random draws. The
# second is even, so the noise repeats after 2**15 coordinates, whatever the blocks.
_PER_UPDATE, _PER_COORDINATE = 40503, 27146
_NOT_STATE = ("weight", "gradient")

Commit = Callable[[Group], Group]


def block_writer(
    rule: Rule, t: Tensor, dtype: str, skips: Tensor | None
) -> Callable[[Group], tuple[Group, Commit]]:
    """Return `guard.revert_if_skipped`, which here also widens and rounds state."""
    if rule.state_dtype != "bfloat16":
        return functools.partial(guard.revert_if_skipped, skips)
    phase = (ops.cast(t, "int32") * _PER_UPDATE) & (_DROPPED - 1)

    def open_rounded(stored: Group) -> tuple[Group, Commit]:
        wide = {k: ops.cast(x, dtype) for k, x in stored.items() if k not in _NOT_STATE}
        block, commit = guard.revert_if_skipped(skips, stored | wide)
        if not wide:
            return block, commit
        places = ops.coordinates(block["gradient"])
        noise = (places * _PER_COORDINATE + phase) & (_DROPPED - 1)
        return block, lambda new: commit(
            {k: _rounded(x, noise) if k in wide else x for k, x in new.items()}
        )

    return open_rounded


def narrowed(rule: Rule, new: Group) -> Group:
    if rule.state_dtype != "bfloat16":
        return new
    return {
        k: x if k in _NOT_STATE else ops.cast(x, "bfloat16") for k, x in new.items()
    }


def _rounded(x: Tensor, noise: Tensor) -> Tensor:
    single = ops.cast(x, "float32")
    bits = (ops.bitcast(single, "int32") + noise) & -_DROPPED
    # Noise would carry a NaN with every bit set over into the sign.
    return ops.cast(ops.where(x != x, single, ops.bitcast(bits, "float32")), x.dtype)
