"""Saves and restores an optimizer's state, also from an earlier release's files.

Keras restores variables by position, and would take Adam's state for NosAdam's. So a
file also names the rule that wrote it, and state that does not fit gives a warning.
"""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.optimizers.interface import HOOKS, Rule, is_ours
from keras_adamtype.records import format_1

_RULE_ATTRIBUTE = "keras_adamtype_rule"


@dataclass
class SavedState:
    """The values of an optimizer's variables, as a file holds them.

    Attributes:
        values: One array per variable, in the order of `optimizer.variables`.
        rule: The name of the rule that saved them, or None if the file does not say.
        learning_rate_at_load: The loading optimizer's fixed learning rate when the file
            was read. It shows whether the user has set another since.
    """

    values: list[np.ndarray]
    rule: str | None
    learning_rate_at_load: float | None

    @classmethod
    def read(cls, store: Any, optimizer: Any) -> "SavedState":
        """Read the `store` that Keras passes to `optimizer.load_own_variables`."""
        values = [np.array(store[str(i)]) for i in range(len(store.keys()))]
        attributes = keras_private.file_attributes(store)
        rule = attributes.get(_RULE_ATTRIBUTE) or _rule_from_optimizer_name(
            attributes.get("name", ""), optimizer
        )
        return cls(values, rule, _fixed_learning_rate(optimizer))

    def write(self, store: Any) -> None:
        """Save the state as it was read, for an optimizer that is still not built."""
        for i, value in enumerate(self.values):
            store[str(i)] = value
        if self.rule:
            write_rule_name(store, self.rule)

    def is_for(self, optimizer: Any) -> bool:
        """Return whether the state is of the optimizer's rule, as far as is known."""
        return self.rule in (None, rule_name(type(optimizer)))

    def _values_for(self, optimizer: Any) -> list[np.ndarray]:
        """Return the saved values, fitted to the optimizer's optional variables.

        The guard's variables, and the latest ones of "auto", come last, and either side
        may lack them. Each is known by its shape. One that the file lacks gets its
        initial value, and one that the optimizer lacks is dropped. If the file does not
        end in whole groups of them, its values are returned as they are.
        """
        count = len(keras_private.model_variables(optimizer)) if optimizer.built else 0
        groups = (
            format_1.guard_slots(count),
            format_1.feedback_slots(),
            format_1.memory_slots(),
        )
        slots = {slot.shape: slot for group in groups for slot in group}
        names = {slot.name for slot in slots.values()}
        wanted_shapes = [tuple(v.shape) for v in optimizer.variables if v.name in names]
        required_count = len(optimizer.variables) - len(wanted_shapes)
        saved = {x.shape: x for x in self.values[required_count:]}
        in_whole_groups = sum(
            len(group) for group in groups if all(slot.shape in saved for slot in group)
        )
        if len(self.values) != required_count + in_whole_groups:
            return self.values
        optional = [
            saved.get(shape, np.full(shape, slots[shape].start))
            for shape in wanted_shapes
        ]
        return self.values[:required_count] + optional

    def restore(self, optimizer: Any) -> None:
        """Assign the state to the optimizer's variables, or warn if it does not fit."""
        shapes = [tuple(v.shape) for v in optimizer.variables]
        values = self._values_for(optimizer)
        # The first value is the count of updates.
        if len(values) < len(shapes) and not values[0] and _has_no_updates(optimizer):
            # Saved before its first update, so there is no state to lose.
            return
        if not self.is_for(optimizer) or shapes != [x.shape for x in values]:
            owner = (
                "another kind of optimizer, other settings or other variables"
                if self.is_for(optimizer)
                else self.rule
            )
            warnings.warn(
                f"Optimizer '{optimizer.name}' starts afresh, or keeps the state it "
                f"has: the loaded state belongs to {owner}.",
                stacklevel=2,
            )
            return

        def assign() -> None:
            # A rate that was set after loading is the one the user wants.
            keep_rate = _fixed_learning_rate(optimizer) != self.learning_rate_at_load
            rate = keras_private.learning_rate_source(optimizer)
            for variable, value in zip(optimizer.variables, values, strict=True):
                if not (keep_rate and variable is rate):
                    variable.assign(value)

        ops.run_once(assign)


def write_rule_name(store: Any, rule: str) -> None:
    """Note in a weights file which rule its optimizer state belongs to."""
    keras_private.file_attributes(store)[_RULE_ATTRIBUTE] = rule


def rule_name(cls: type) -> str:
    """Return the name of the class that defines an optimizer's rule.

    A user's subclass that overrides none of the rule's methods goes by its parent's.
    """
    return next(
        owner.__name__
        for owner in cls.__mro__
        if is_ours(owner) or vars(owner).keys() & HOOKS
    )


def _rule_from_optimizer_name(saved_name: str, optimizer: Any) -> str | None:
    """Return the rule that a file of release 0.1 was saved by, if it may be another.

    Such a file holds only the optimizer's name, which by default comes from its class.
    """

    def stem(name: str) -> str:
        """Make "ams_grad_1" and "AMSGrad" equal."""
        return re.sub(r"_\d+$|_", "", name).lower()

    if stem(saved_name) == stem(optimizer.name):
        return None
    rules = {
        stem(cls.__name__): rule_name(cls)
        # The first of a name is release 0.1's: `RMSProp`, and not `RMSprop`.
        for cls in reversed(keras.saving.get_custom_objects().values())
        if isinstance(cls, type) and issubclass(cls, Rule)
    }
    return rules.get(stem(saved_name))


def _fixed_learning_rate(optimizer: Any) -> float | None:
    """Return the learning rate if it is a number, and None for any kind of schedule."""
    fixed = keras_private.has_fixed_learning_rate(optimizer)
    return float(optimizer.learning_rate.numpy()) if fixed else None


def _has_no_updates(optimizer: Any) -> bool:
    return not ops.run_once(keras_private.batch_counter(optimizer).numpy)
