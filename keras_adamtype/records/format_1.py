"""Format 1: where each stored number sits. `docs/saving.md` describes it to users.

Keras restores an optimizer's variables by position, so nothing here may move. A change
is a new format, with a migration from this one. After Keras' own variables come:

    shared_slots      always
    coordinate_slots  always, for each model variable in turn
    auto_slots        with `learning_rate="auto"`
    guard_slots       with `guard=True`
    feedback_slots    with "auto"
    memory_slots      with "auto"
"""

import math
from typing import NamedTuple

# The columns of `term_sums`, and the keys of a logged point's terms.
TERM_COLUMNS = (
    "steps",
    "step_energy",
    "oscillation",
    "oscillation_sq",
    "oscillation_l2",
    "oscillation_weighted",
    "stepsize_min",
    "grad_norm_sq",
)
# A sum is held as this many floats, each taking what the one before rounds off.
# The terms span more than float32 holds, and accelerators may have no float64.
LIMBS = 3
# The rows of `guard_history`, which `optimizers/guard.py` describes.
GUARD_HISTORY = ("seen", "largest", "clips", "log_level", "log_peak", "floor")
# The entries of `guard_counts`.
GUARD_COUNTS = ("skipped", "clipped", "floored", "skipped_in_a_row", "last_skipped")
# The entries of `auto_scalars`.
AUTO_SCALARS = ("rate", "updates", "start", "level", "peak", "gain", "distance")
# How many coordinates of each variable `auto_sample` holds.
AUTO_WIDTH = 256
# The entries of `auto_feedback`.
AUTO_FEEDBACK = ("alive", "most_alive", "is_new", "weight_decay")
# The entries of `auto_memory`, which `optimizers.auto_memory.Memory` describes.
AUTO_MEMORY = (
    "has_loaded_weights",
    "may_decay",
    "decay_strength",
    "has_losses",
    "best_validation_loss",
    "training_loss_at_best",
    "previous_validation_loss",
    "previous_training_loss",
    "lowest_training_loss",
    "has_score",
    "best_score",
    "epochs_left",
)


class Slot(NamedTuple):
    """One variable of an optimizer. `start` is its initial value."""

    name: str
    shape: tuple[int, ...]
    start: float | tuple[float, ...] = 0
    is_integer: bool = False


def shared_slots(variable_count: int, shared_state: tuple[str, ...]) -> list[Slot]:
    """Return the variables that all model variables share.

    Args:
        variable_count: The count of the model's variables.
        shared_state: The names of the rule's own scalars.
    """
    return [
        # α·c of the last update; negative before the first.
        Slot("rate", (), start=-1),
        Slot("log_beta_1_product", ()),
        Slot("term_sums", (LIMBS, variable_count + 1, len(TERM_COLUMNS))),
        # Unused, but it holds the place of what follows.
        Slot("first_fault", (variable_count,), is_integer=True),
        *(Slot(name, ()) for name in shared_state),
    ]


def coordinate_slots(has_momentum: bool, state: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names of the variables that have the shape of a model variable."""
    return ("momentum", *state) if has_momentum else state


def auto_slots(variable_count: int) -> list[Slot]:
    """Return the variables from which "auto" chooses the learning rate."""
    return [
        # Each coordinate's first value, and its weighted sum of gradients.
        Slot("auto_sample", (2, variable_count, AUTO_WIDTH)),
        Slot("auto_scalars", (len(AUTO_SCALARS),)),
        # The counts of updates at which the run begins and ends.
        Slot("auto_course", (2,), is_integer=True),
        # A factor of the rate, and its ceiling.
        Slot("auto_limits", (2,), start=(1, math.inf)),
    ]


def guard_slots(variable_count: int) -> list[Slot]:
    """Return the variables of the guard."""
    return [
        Slot("guard_history", (len(GUARD_HISTORY), variable_count)),
        # Not the floor itself, but the `excess_fall` of `optimizers/guard.py`.
        Slot("guard_floor", ()),
        Slot("guard_counts", (len(GUARD_COUNTS),), is_integer=True),
    ]


def feedback_slots() -> list[Slot]:
    """Return the variables by which "auto" adapts to a run. Release 0.3 had none."""
    return [
        Slot("auto_feedback", (len(AUTO_FEEDBACK),)),
        # The trust in the bold rate, and the kernels' decay per step at the peak.
        Slot("auto_plan", (2,)),
    ]


def memory_slots() -> list[Slot]:
    """Return the variable that holds what "auto" remembers between epochs."""
    return [Slot("auto_memory", (len(AUTO_MEMORY),))]
