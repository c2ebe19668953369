"""Switches measuring on for one optimizer, ours or any other, and reads the result."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import instrumenting, keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import arithmetic_type
from keras_adamtype.backend.protocol import Buffer
from keras_adamtype.backend.types import Store
from keras_adamtype.backend.whole_update import by_position
from keras_adamtype.diagnosis.evidence import LONG, Evidence
from keras_adamtype.diagnosis.finding import Finding
from keras_adamtype.diagnosis.history import History
from keras_adamtype.monitor.tally import Tally
from keras_adamtype.optimizers import stock
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.optimizers.custom import settled
from keras_adamtype.optimizers.exclusions import path_of
from keras_adamtype.optimizers.programs import Program
from keras_adamtype.optimizers.rule import Rule
from keras_adamtype.optimizers.update import Observation
from keras_adamtype.records import format_1
from keras_adamtype.records.failsafe import Failsafe
from keras_adamtype.records.terms import Terms, no_terms
from keras_adamtype.tracking import sums
from keras_adamtype.tracking.trace import Trace


@dataclass(frozen=True)
class Reading:
    """The count of updates, and the sums over all variables and over each."""

    step: int
    terms: Terms
    layers: dict[str, Terms]
    guard: dict[str, int] = field(default_factory=dict)

    def is_same_as(self, other: "Reading") -> bool:
        a, b = ([each.step, *each.terms.values()] for each in (self, other))
        return np.array_equal(a, b, equal_nan=True) and self.guard == other.guard


class Watch:
    """It outlasts a `fit`, so that a further one is judged with those before it."""

    has_stepsize = True

    def __init__(self, optimizer: Any, updates_per_call: int) -> None:
        self.optimizer = optimizer
        self.name = keras_private.public_class(optimizer).__name__
        self.strategy = keras_private.strategy(optimizer)
        self.trace = Trace(LONG + 28 + 2 * updates_per_call, self.strategy)
        self.history = History()
        self.evidence: Evidence | None = None
        self.findings: list[Finding] = []
        self.tallies: list[Tally] = []
        # For each `log_dir`, the folder of this run in it.
        self.run_dirs: dict[Any, Any] = {}
        # How often Python has run the update, which a trace does only once.
        self.calls = 0
        self.cache: dict[str, Any] = {}

    @property
    def rule(self) -> Rule:
        """The settings that the latest update used."""
        raise NotImplementedError

    @property
    def store(self) -> Store:
        raise NotImplementedError

    def tracking(self, failsafe: Failsafe) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def buffers(self) -> list[Buffer]:
        if self.optimizer.built:
            self.trace.group(len(self.variables))
        return self.trace.buffers

    @property
    def variables(self) -> list[Any]:
        return keras_private.model_variables(self.optimizer)

    def names(self) -> list[str]:
        """Return a distinct name for each model variable."""
        seen: Counter[str] = Counter()
        names = []
        for name in map(path_of, self.variables):
            seen[name] += 1
            names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
        return names

    def updates(self) -> int:
        counter = keras_private.batch_counter(self.optimizer)
        return int(counter.numpy()) // (self.optimizer.gradient_accumulation_steps or 1)

    def read(self) -> Reading:
        if not self.optimizer.built:
            return Reading(self.updates(), no_terms(), {})
        terms, *rows = sums.read(self.store[0]["term_sums"].numpy())
        layers = {k: x for k, x in zip(self.names(), rows, strict=True) if x["steps"]}
        counts = self.guard_counts()
        done = {k: counts[k] for k in ("skipped", "clipped", "floored") if counts}
        return Reading(self.updates(), terms, layers, done)

    def guard_counts(self) -> dict[str, int]:
        """Return `optimizer.guard_counts()`, or nothing without a guard."""
        return {}

    def first_fault(self) -> tuple[int, list[str]] | None:
        """Return the first update with a non-finite gradient, and its variables."""
        steps = self.store[0]["first_fault"].numpy()
        if not steps.any():
            return None
        first = int(steps[steps > 0].min())
        names = zip(self.names(), steps, strict=True)
        return first, [name for name, step in names if step == first]


class OurWatch(Watch):
    """The optimizer measures within its own update, and stores the sums."""

    def __init__(self, optimizer: GeneralizedAdam, updates_per_call: int) -> None:
        super().__init__(optimizer, updates_per_call)
        self._runtime = optimizer._runtime

    @classmethod
    def of(cls, optimizer: GeneralizedAdam, updates_per_call: int) -> "OurWatch":
        runtime = optimizer._runtime
        runtime.watch = runtime.watch or cls(optimizer, updates_per_call)
        watch: OurWatch = runtime.watch
        return watch

    @property
    def rule(self) -> Rule:
        rule: Rule = self._runtime.programs.rule or settled(self.optimizer)
        return rule

    @property
    def store(self) -> Store:
        return self._runtime.store

    @contextlib.contextmanager
    def tracking(self, failsafe: Failsafe) -> Iterator[None]:
        def buffers_for_an_update() -> dict[str, Buffer]:
            self.calls += 1
            return self.trace.group(len(self.store) - 1)

        before, self._runtime.tracer = self._runtime.tracer, buffers_for_an_update
        try:
            yield
        finally:
            self._runtime.tracer = before

    def guard_counts(self) -> dict[str, int]:
        return dict(self.optimizer.guard_counts()) if self.optimizer.guard else {}

    def updates(self) -> int:
        saved = self._runtime.pending
        if not (saved and saved.is_for(self.optimizer)):
            return super().updates()
        # Loaded, and waiting for the first update to build the optimizer.
        return int(saved.values[0]) // (self.optimizer.gradient_accumulation_steps or 1)


class StockWatch(Watch):
    """A pass before each step measures it. The sums are ours, and in no checkpoint."""

    def __init__(self, optimizer: Any, updates_per_call: int) -> None:
        super().__init__(optimizer, updates_per_call)
        self._rule = stock.rule_of(optimizer)
        self.has_stepsize = self._rule.has_stepsize
        self._shared: dict[str, Buffer] = {}
        self._programs: dict[tuple[bool, ...], Program] = {}
        self._is_tracking = False
        self._start = no_terms(), -1.0

    @property
    def rule(self) -> Rule:
        return self._rule

    @property
    def store(self) -> Store:
        if self.cache.get("store_of") is not self._rule:
            self.cache.update(store=self._find_store(), store_of=self._rule)
        store: Store = self.cache["store"]
        return store

    def _find_store(self) -> Store:
        self._make_sums()
        state = (
            *self._rule.coordinate_state,
            *["momentum"] * self._rule.bias_correction,
        )
        groups = []
        for i, variable in enumerate(self.variables):
            found = keras_private.builtin_state(self.optimizer, i) if state else {}
            is_stepped = not getattr(variable, "overwrite_with_gradient", False)
            own = {name: found[name] for name in state}
            groups.append({"weight": variable, **own} if is_stepped else {})
        calls = keras_private.batch_counter(self.optimizer)
        return [{"calls": calls, **self._shared}, *groups]

    def buffers(self) -> list[Buffer]:
        if self.optimizer.built:
            self._make_sums()
        return [*super().buffers(), *self._shared.values()]

    def go_on_from(self, terms: Terms, rate: float) -> None:
        """Set the sums, and the α·c of the update before the next if that is known."""
        self._start = terms, rate
        for name, value in self._starting_values().items() if self._shared else ():
            self._shared[name].assign(value)

    def add_earlier(self, terms: Terms) -> None:
        """Add the sums of the updates before those that have been measured."""
        self._start = terms, -1.0
        limbs = self._shared["term_sums"]
        limbs.assign(limbs.numpy() + self._starting_values()["term_sums"])

    @contextlib.contextmanager
    def tracking(self, failsafe: Failsafe) -> Iterator[None]:
        def hear(pairs: list[Any], learning_rate: Any) -> None:
            with failsafe("measure an update"):
                self._measure(by_position(self.optimizer, pairs), learning_rate)

        if self._is_tracking:
            yield
            return
        with instrumenting.hearing_gradients(self.optimizer, hear):
            self._is_tracking = True
            try:
                yield
            finally:
                self._is_tracking = False

    def _measure(self, gradients: list[Any], learning_rate: Any) -> None:
        self.calls += 1
        if stock.settings_of(self.optimizer) != self._rule.settings:
            self._rule, self._programs = stock.rule_of(self.optimizer), {}
        missing = tuple(g is None for g in gradients)
        if missing not in self._programs:
            shared, *groups = self.store
            store = [shared | self.trace.group(len(groups)), *groups]
            self._programs[missing] = Program(
                Observation, self._rule, self.optimizer, store, missing
            )
        self._programs[missing].run(gradients, {"learning_rate": learning_rate})

    def _make_sums(self) -> None:
        if not self._shared:
            values = self._starting_values()
            self._shared = {k: ops.Buffer(x, self.strategy) for k, x in values.items()}

    def _starting_values(self) -> dict[str, np.ndarray]:
        dtype = max(map(arithmetic_type, self.variables), default="float32")
        counter = keras_private.batch_counter(self.optimizer)
        count_type = keras.backend.standardize_dtype(counter.dtype)
        values = {
            slot.name: np.full(
                slot.shape, slot.start, count_type if slot.is_integer else dtype
            )
            for slot in format_1.shared_slots(len(self.variables), ())
        }
        terms, values["rate"][...] = self._start
        rest = np.array([terms[key] for key in format_1.TERM_COLUMNS], "float64")
        for limb in values["term_sums"]:
            limb[0] = rest
            rest = np.array(
                [
                    x - y if math.isfinite(y) else 0
                    for x, y in zip(rest, limb[0], strict=True)
                ]
            )
        return values
