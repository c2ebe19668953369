"""The weight decay of "auto": when it starts, when it backs off, and what it spares.

The gap between the training and the validation loss is no measure of overfitting:
sample weights, one odd target or a drift all make one. So each loss is compared only
with its own earlier values.
"""

import math

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Group, Move, Tensor
from keras_adamtype.optimizers.auto_memory import Memory

# A validation loss has turned upward once it is this share above its best.
_LEAST_RISE = 0.01
# A fall of this share since the previous validation means that it is recovering.
_RECOVERY = 0.03
# The strength to aim for, per unit by which the two losses have moved apart.
_STRENGTH_PER_DIVERGENCE = 3.0
# One noisy validation must not bring a strong decay.
_LARGEST_INCREASE = 0.3
# The factor on the strength when the decay has not helped.
_BACK_OFF = 0.5
# The share of a kernel that one update removes, if a pass over the data is one update.
# With more, it is divided by the root of their number, as their noise averages out.
_SHRINK_AT_FULL_STRENGTH = 0.18
_TINY = 1e-30


def record_losses(memory: Memory, training: float, validation: float) -> None:
    """Update `memory`, and its `decay_strength`, with the losses of an epoch."""
    if not (math.isfinite(training) and math.isfinite(validation)):
        return
    if not memory.has_losses or validation < memory.best_validation_loss:
        # A large gain shows that an earlier turn was noise, and not overfitting.
        gain = -_relative_change(memory.best_validation_loss, validation)
        memory.decay_strength *= max(1 - gain, 0.0) if memory.has_losses else 0.0
        memory.best_validation_loss = validation
        memory.training_loss_at_best = training
    else:
        memory.decay_strength = _next_strength(memory, training, validation)
    if not memory.has_losses or training < memory.lowest_training_loss:
        memory.lowest_training_loss = training
    memory.has_losses = True
    memory.previous_training_loss = training
    memory.previous_validation_loss = validation


def _next_strength(memory: Memory, training: float, validation: float) -> float:
    """Return the strength after a validation that did not beat the best one."""
    strength = memory.decay_strength
    rise = _relative_change(memory.best_validation_loss, validation)
    fall = -_relative_change(memory.training_loss_at_best, training)
    latest_change = _relative_change(memory.previous_validation_loss, validation)
    has_turned = rise > _LEAST_RISE and latest_change >= -_RECOVERY
    if has_turned and training < memory.lowest_training_loss:
        wanted = _STRENGTH_PER_DIVERGENCE * (rise + fall) / (1 + rise)
        return max(strength, min(wanted, strength + _LARGEST_INCREASE, 1.0))
    both_have_risen = (
        training > memory.previous_training_loss
        and validation > memory.previous_validation_loss
    )
    # The decay has cost training loss, and bought no validation loss.
    return strength * _BACK_OFF if fall < 0 or both_have_risen else strength


def _relative_change(old: float, new: float) -> float:
    return (new - old) / max(abs(old), _TINY)


def shrink_per_update(strength: float, updates_per_pass: float) -> float:
    """Return the share of a kernel that an update at the peak rate takes away."""
    return _SHRINK_AT_FULL_STRENGTH * strength**2 / math.sqrt(max(updates_per_pass, 1))


def with_decay_where_used(move: Move, state_name: str, shrink: Tensor) -> Move:
    """Return `move`, preceded by a decay that spares an embedding's unused rows.

    Args:
        move: A step without weight decay.
        state_name: A rule's state that is 0 until a coordinate has had a gradient.
        shrink: The share of each other weight to take away.
    """

    def decay_and_move(block: Group) -> Group:
        is_used = one_where_used(ops.cast(block[state_name], shrink.dtype))
        weight = ops.cast(block["weight"], shrink.dtype)
        weight = weight - weight * is_used * shrink
        return move({**block, "weight": ops.cast(weight, block["weight"].dtype)})

    return decay_and_move


def one_where_used(state: Tensor) -> Tensor:
    """Return 1 where a rule's state shows that there has been a gradient, else 0."""
    size = ops.abs(state)
    # Not `where`, which PyTorch would run variable by variable.
    return size / (size + _TINY)
