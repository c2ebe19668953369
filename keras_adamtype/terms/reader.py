"""Switches measuring on for one optimizer, and reads the results off the device."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.parts import path_of
from keras_adamtype.backend.protocol import Buffer, Context, Store
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.optimizers import sums
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from keras_adamtype.optimizers.clipping import clips
from keras_adamtype.optimizers.custom_rules import frozen_copy
from keras_adamtype.optimizers.interface import Rule
from keras_adamtype.optimizers.trace import Trace
from keras_adamtype.records.point import Terms, is_broken, no_terms
from keras_adamtype.records.updates import LONG_WINDOW, SHORT_WINDOW, Updates
from keras_adamtype.terms.status import Settings
from keras_adamtype.terms.stepsizes import Reader, Spreads


def _trace_length(updates_per_call: int) -> int:
    """Return the most updates that can pass between two readings of the trace."""
    return LONG_WINDOW + SHORT_WINDOW + 2 * updates_per_call + 3


class OptimizerReader:
    """Reads a `GeneralizedAdam`'s sums, stepsizes and trace from the device.

    The optimizer takes those measurements itself, inside its compiled update.

    Args:
        optimizer: It is held weakly, as the reader lives as long as it does.
        updates_per_call: The model's `steps_per_execution`.

    Attributes:
        inboxes: For each run that reads the trace, the updates that it has not seen.
        python_calls: How often Python has run the update. Traced, it does so once.
        may_compile: Whether the reader's own functions may use XLA.
        has_stepsize: Whether the optimizer's effective stepsize is known.
        stores_sums: Whether the optimizer's checkpoints hold the sums.
    """

    has_stepsize = stores_sums = True

    def __init__(self, optimizer: Any, updates_per_call: int) -> None:
        self._optimizer = weakref.ref(optimizer)
        cls = keras_private.public_class(optimizer)
        self.name, self.is_keras = cls.__name__, cls.__module__.startswith("keras.")
        self.strategy = keras_private.strategy(optimizer)
        counter = keras_private.batch_counter(optimizer)
        self.trace = Trace(_trace_length(updates_per_call), counter)
        self.inboxes: dict[int, list[Updates]] = {}
        self.python_calls = 0
        self.may_compile = True
        # For each callback that is measuring: whether it wants the terms.
        self._terms_wanted: list[bool] = []
        self._reader: Reader | None = None

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def rule(self) -> Rule:
        """The settings that the latest update used."""
        rule: Rule = self.optimizer._runtime.programs.rule or frozen_copy(
            self.optimizer
        )
        return rule

    @property
    def store(self) -> Store:
        return list(self.optimizer._runtime.store)

    @property
    def variables(self) -> list[Any]:
        return keras_private.model_variables(self.optimizer)

    @property
    def sums_terms(self) -> bool:
        return any(self._terms_wanted)

    def make_room_for(self, updates_per_call: int) -> None:
        """Lengthen the trace if `steps_per_execution` has grown since the last fit."""
        if (length := _trace_length(updates_per_call)) > self.trace.length:
            self.drain(self.update_count())
            self.trace = self.trace.resized(length)
            self._forget_programs()

    def _forget_programs(self) -> None:
        """Drop the compiled updates, which write to the buffers of the old trace."""
        self.optimizer._runtime.programs.clear()

    @contextlib.contextmanager
    def measuring(self, failsafe: Failsafe, terms: bool) -> Iterator[None]:
        """Have each update write to the trace, and with `terms` add to the sums."""
        with contextlib.ExitStack() as undo:
            if not self._terms_wanted:
                undo.enter_context(self._hooked(failsafe))
            self._terms_wanted.append(terms)
            undo.callback(self._terms_wanted.remove, terms)
            yield

    def _hooked(self, failsafe: Failsafe) -> Context:
        def source() -> tuple[dict[str, Buffer], bool]:
            self.python_calls += 1
            return self.trace.group(len(self.variables)), self.sums_terms

        hooked: Context = self.optimizer._traced_by(source)
        return hooked

    def buffers(self) -> list[Buffer]:
        if self.optimizer.built:
            self.trace.group(len(self.variables))
        return self.trace.buffers

    def names(self) -> list[str]:
        """Return a distinct name for each model variable."""
        seen: Counter[str] = Counter()
        names = []
        for name in map(path_of, self.variables):
            seen[name] += 1
            names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
        return names

    def update_count(self) -> int:
        """Return the count of updates so far. It waits for the device."""
        loaded = self._loaded()
        calls = (
            loaded[0] if loaded else keras_private.batch_counter(self.optimizer).numpy()
        )
        return int(calls) // (self.optimizer.gradient_accumulation_steps or 1)

    def count_before_trace(self) -> int:
        """Return the count of updates before those that are waiting in the trace."""
        return self.update_count() - self.trace.count()

    def variable_sizes(self) -> np.ndarray:
        """Return each variable's count of coordinates, or 0 if it takes no steps."""
        groups = self.store[1:]
        sizes = [math.prod(group["weight"].shape) if group else 0 for group in groups]
        return np.array(sizes, "float64")

    def settings(self) -> Settings:
        """Return those that decide which of the status' advice applies."""
        return Settings(
            is_ours=self.stores_sums,
            forgets=self.rule.forgets,
            is_auto=auto_rate_of(self.optimizer) is not None,
            is_clipped=clips(self.optimizer),
            has_sqrt_decay=self.rule.sqrt_decay,
        )

    def drain(self, step: int) -> None:
        """Move the updates up to `step` from the device to each inbox."""
        if updates := self.trace.take(step):
            for inbox in self.inboxes.values():
                inbox.append(updates)

    def terms(self) -> tuple[Terms, dict[str, Terms]]:
        """Return the sums over all variables, and over each."""
        if not self.optimizer.built:
            saved = [x for x in self._loaded() if sums.has_shape_of_term_sums(x)]
            return sums.read_sums(saved[0])[0] if saved else no_terms(), {}
        terms, *rows = sums.read_sums(self.store[0]["term_sums"].numpy())
        return terms, {
            k: x for k, x in zip(self.names(), rows, strict=True) if x["steps"]
        }

    def go_on_from(self, terms: Terms, rate: float, is_late: bool) -> None:
        """Take up a run's sums, and the α·c of its last update."""
        if self.optimizer.built and not is_late:
            limbs = self.store[0]["term_sums"]
            # NaN from weights that have since been replaced would stay for good.
            if is_broken(self.terms()[0]) and not is_broken(terms):
                limbs.assign(np.zeros_like(limbs.numpy()))

    def last_rate(self) -> float:
        """Return α·c of the last update, or -1 if there has been none."""
        return float(self.store[0]["rate"].numpy()) if self.optimizer.built else -1.0

    def automatic_decay(self) -> float | None:
        """Return the weight decay of the last update, if "auto" has set it."""
        auto = auto_rate_of(self.optimizer) if self.optimizer.built else None
        return auto.weight_decay if auto and self.rule.weight_decay is None else None

    def guard_counts(self) -> dict[str, int]:
        return dict(self.optimizer.guard_counts()) if self.rule.guard else {}

    def stepsizes(self) -> Spreads | None:
        """Return those of the last update, in the variables that it has reached."""
        if not (self.has_stepsize and self.optimizer.built):
            return None
        if not (self._reader and self._reader.rule is self.rule):
            self._reader = Reader(
                self.rule, self.store, self.variables, self.strategy, self.may_compile
            )
        return self._reader.read(self.names())

    def _loaded(self) -> list[np.ndarray]:
        """Return the state that waits for the first update to build the optimizer."""
        saved = self.stores_sums and self.optimizer._runtime.pending
        return list(saved.values) if saved and saved.is_for(self.optimizer) else []


@dataclass(frozen=True, eq=False)
class MonitoredOptimizer:
    """An optimizer that is being logged in one `fit`.

    Attributes:
        reader: Reads its measurements from the device.
        outer: The optimizer itself, or the wrapper that holds it.
        subfolder: Where its log goes, if it is one of several. Otherwise it is empty.
        gets_loss: False for a GAN's own optimizers, unless the user has named the loss.
    """

    reader: OptimizerReader
    outer: Any
    subfolder: str
    gets_loss: bool
