"""Optimizer state and weight-decay exclusions, on their way to and from a file."""

import dataclasses
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import path_of
from keras_adamtype.backend.protocol import Variable
from keras_adamtype.optimizers.interface import HOOKS, Rule, is_ours
from keras_adamtype.records import format_1

_RULE_ATTRIBUTE = "keras_adamtype_rule"


@dataclass
class SavedState:
    values: list[np.ndarray]
    rule: str | None  # None if the file does not say
    learning_rate_at_load: float | None

    @classmethod
    def read(cls, store: Any, optimizer: Any) -> "SavedState":
        values = [np.array(store[str(i)]) for i in range(len(store.keys()))]
        attributes = keras_private.file_attributes(store)
        rule = attributes.get(_RULE_ATTRIBUTE) or _rule_by_name(
            attributes.get("name", ""), optimizer
        )
        return cls(values, rule, _fixed_learning_rate(optimizer))

    def write(self, store: Any) -> None:
        for i, value in enumerate(self.values):
            store[str(i)] = value
        if self.rule:
            write_rule_name(store, self.rule)

    def is_for(self, optimizer: Any) -> bool:
        return self.rule in (None, rule_name(type(optimizer)))

    def _fitted(self, optimizer: Any) -> list[np.ndarray]:
        """Return the values for its variables, whichever optional ones either has."""
        count = len(keras_private.model_variables(optimizer)) if optimizer.built else 0
        groups = (
            format_1.guard_slots(count),
            format_1.feedback_slots(),
            format_1.memory_slots(),
        )
        slots = {slot.shape: slot for group in groups for slot in group}
        optional = {slot.name for slot in slots.values()}
        own = [tuple(v.shape) for v in optimizer.variables if v.name in optional]
        fixed = len(optimizer.variables) - len(own)
        saved = {x.shape: x for x in self.values[fixed:]}
        whole = (g for g in groups if all(slot.shape in saved for slot in g))
        if len(self.values) - fixed != sum(map(len, whole)):
            return self.values
        rest = [saved.get(shape, np.full(shape, slots[shape].start)) for shape in own]
        return self.values[:fixed] + rest

    def restore(self, optimizer: Any) -> None:
        shapes = [tuple(v.shape) for v in optimizer.variables]
        values = self._fitted(optimizer)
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
    keras_private.file_attributes(store)[_RULE_ATTRIBUTE] = rule


def rule_name(cls: type) -> str:
    """Return the name of the nearest class that defines a rule."""
    return next(
        each.__name__
        for each in cls.__mro__
        if is_ours(each) or vars(each).keys() & HOOKS
    )


def _rule_by_name(saved_name: str, optimizer: Any) -> str | None:
    """Files of release 0.1 hold only the optimizer's name, by default its class's."""

    def stem(name: str) -> str:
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
    fixed = keras_private.has_fixed_learning_rate(optimizer)
    return float(optimizer.learning_rate.numpy()) if fixed else None


def _has_no_updates(optimizer: Any) -> bool:
    return not ops.run_once(keras_private.batch_counter(optimizer).numpy)


@dataclass
class Exclusions:
    """The arguments of `exclude_from_weight_decay`.

    A loaded model's variables are other objects, perhaps under other paths. They are
    found by position among the `count` that the optimizer was built on, else by path.
    """

    names: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    count: int | None = None
    are_loaded: bool = False

    def find(self, variables: list[Variable]) -> list[Variable]:
        if self.count == len(variables):
            return [variables[i] for i in self.positions]
        found = []
        for path in self.paths:
            matches = [v for v in variables if path_of(v) == path] or [
                v for v in variables if _is_same_but_for_a_prefix(path_of(v), path)
            ]
            if not matches:
                warnings.warn(
                    f"`{path}` was excluded from weight decay, but the optimizer now "
                    "trains no such variable.",
                    stacklevel=2,
                )
            found += matches
        return found

    def locate(self, excluded: list[Variable], variables: list[Variable]) -> None:
        wanted = set(map(id, excluded))
        self.positions = [i for i, v in enumerate(variables) if id(v) in wanted]
        self.paths, self.count = [*map(path_of, excluded)], len(variables)

    def as_config(self) -> dict[str, Any]:
        saved = dataclasses.asdict(self)
        del saved["are_loaded"]
        return {"weight_decay_exclusions": saved} if self.names or self.paths else {}


def _is_same_but_for_a_prefix(a: str, b: str) -> bool:
    return a.endswith(f"/{b}") or b.endswith(f"/{a}")
