"""What the planner of "auto" remembers between epochs.

It is stored in an optimizer variable, so that a resumed run equals an unbroken one.
"""

import dataclasses


@dataclasses.dataclass
class Memory:
    """The entries of `auto_memory`. Their order is part of the saved format.

    A flag is 0 or 1. All zeros, as for an earlier release's file, means no decay.
    """

    # Flags, set before the first update.
    has_loaded_weights: float = 0.0
    may_decay: float = 0.0
    # The strength of the weight decay, from 0 to 1: see `auto_decay`.
    decay_strength: float = 0.0
    # The losses at the best validation so far, and at the previous validation.
    has_losses: float = 0.0
    best_validation_loss: float = 0.0
    training_loss_at_best: float = 0.0
    previous_validation_loss: float = 0.0
    previous_training_loss: float = 0.0
    lowest_training_loss: float = 0.0
    # The best value of what `EarlyStopping` monitors, negated if lower is better.
    has_score: float = 0.0
    best_score: float = 0.0
    # The epochs that remained when the end of the run was last planned.
    epochs_left: float = 0.0


FIELDS = tuple(field.name for field in dataclasses.fields(Memory))
