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

# bfloat16 is a float32 without its low 16 bits, which can take this many values.
_DROPPED = 2**16
# The noise advances by these strides, 2**16 times 0.618… (the golden ratio) and √2 − 1,
# which spread more evenly than random draws. The second is even, so the noise repeats
# after 2**15 coordinates, however the back end cuts a variable into blocks.
_STRIDE_PER_UPDATE = 40503
_STRIDE_PER_COORDINATE = 27146
# The entries of a block that keep their own type.
_NOT_STATE = ("weight", "gradient")

# Turns a block's newly computed values into those to store.
Commit = Callable[[Group], Group]


def block_opener(
    rule: Rule, t: Tensor, dtype: str, skips: Tensor | None
) -> Callable[[Group], tuple[Group, Commit]]:
    """Return a function from a stored block to one to compute with, and its `Commit`.

    With float32 state that function is `guard.revert_if_skipped`. With bfloat16 state
    it also widens the state to `dtype`, and the `Commit` rounds the new state with the
    noise of update `t`.
    """
    if rule.state_dtype != "bfloat16":
        return functools.partial(guard.revert_if_skipped, skips)
    phase = (ops.cast(t, "int32") * _STRIDE_PER_UPDATE) & (_DROPPED - 1)

    def open_bfloat16_block(stored: Group) -> tuple[Group, Commit]:
        wide = {k: ops.cast(x, dtype) for k, x in stored.items() if k not in _NOT_STATE}
        block, commit = guard.revert_if_skipped(skips, stored | wide)
        if not wide:
            return block, commit
        indices = ops.coordinates(block["gradient"])
        noise = (indices * _STRIDE_PER_COORDINATE + phase) & (_DROPPED - 1)

        def round_and_commit(new: Group) -> Group:
            return commit(
                {k: _rounded(x, noise) if k in wide else x for k, x in new.items()}
            )

        return block, round_and_commit

    return open_bfloat16_block


def to_state_dtype(rule: Rule, new: Group) -> Group:
    """Return a block's new values with the state cast to the type it is stored in."""
    if rule.state_dtype != "bfloat16":
        return new
    return {
        k: x if k in _NOT_STATE else ops.cast(x, "bfloat16") for k, x in new.items()
    }


def _rounded(x: Tensor, noise: Tensor) -> Tensor:
    """Round `x` to a bfloat16 value: add `noise` to its low 16 bits, and clear them."""
    single = ops.cast(x, "float32")
    bits = (ops.bitcast(single, "int32") + noise) & -_DROPPED
    # Noise would carry a NaN with every bit set over into the sign.
    is_nan = x != x
    return ops.cast(ops.where(is_nan, single, ops.bitcast(bits, "float32")), x.dtype)
