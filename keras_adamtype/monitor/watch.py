"""Switches measuring on for one optimizer, and reads the result off the device."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.protocol import Buffer
from keras_adamtype.backend.types import Store
from keras_adamtype.facts.journal import LONG_WINDOW, SHORT_WINDOW
from keras_adamtype.facts.updates import Updates
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.monitor.stepsizes import Reader, Spreads
from keras_adamtype.optimizers.custom import settled
from keras_adamtype.optimizers.exclusions import path_of
from keras_adamtype.optimizers.interface import Rule
from keras_adamtype.records.terms import Terms, is_broken, no_terms
from keras_adamtype.tracking import sums
from keras_adamtype.tracking.trace import Trace


class Watch:
    """That of an optimizer of ours, which measures within its own update.

    It outlasts a `fit`, because compiled steps hold its buffers.
    """

    has_stepsize = stores_sums = True

    def __init__(self, optimizer: Any, updates_per_call: int) -> None:
        self._optimizer = weakref.ref(optimizer)
        cls = keras_private.public_class(optimizer)
        self.name, self.is_keras = cls.__name__, cls.__module__.startswith("keras.")
        self.strategy = keras_private.strategy(optimizer)
        length = LONG_WINDOW + SHORT_WINDOW + 2 * updates_per_call + 3
        self.trace = Trace(length, keras_private.batch_counter(optimizer))
        # Of each run that reads the trace: the updates that it has not seen yet.
        self.inboxes: dict[int, list[Updates]] = {}
        # How often Python has run the update, which a trace does only once.
        self.calls = 0
        self.may_compile = True
        # Of each monitor at work: whether it wants the terms.
        self._terms_wanted: list[bool] = []
        self._reader: Reader | None = None

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def rule(self) -> Rule:
        """The settings that the latest update used."""
        rule: Rule = self.optimizer._runtime.programs.rule or settled(self.optimizer)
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

    @contextlib.contextmanager
    def tracking(self, failsafe: Failsafe, terms: bool) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if not self._terms_wanted:
                undo.enter_context(self._hooked(failsafe))
            self._terms_wanted.append(terms)
            undo.callback(self._terms_wanted.remove, terms)
            yield

    def _hooked(self, failsafe: Failsafe) -> contextlib.AbstractContextManager[None]:
        def source() -> tuple[dict[str, Buffer], bool]:
            self.calls += 1
            return self.trace.group(len(self.variables)), self.sums_terms

        hooked: contextlib.AbstractContextManager[None]
        hooked = self.optimizer._traced_by(source)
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

    def updates(self) -> int:
        loaded = self._loaded()
        calls = (
            loaded[0] if loaded else keras_private.batch_counter(self.optimizer).numpy()
        )
        return int(calls) // (self.optimizer.gradient_accumulation_steps or 1)

    def drain(self, step: int) -> None:
        """Move the updates up to `step` from the device to each inbox."""
        if updates := self.trace.take(step):
            for inbox in self.inboxes.values():
                inbox.append(updates)

    def terms(self) -> tuple[Terms, dict[str, Terms]]:
        """Return the sums over all variables, and over each."""
        if not self.optimizer.built:
            saved = [x for x in self._loaded() if sums.are_limbs(x)]
            return sums.read(saved[0])[0] if saved else no_terms(), {}
        terms, *rows = sums.read(self.store[0]["term_sums"].numpy())
        return terms, {
            k: x for k, x in zip(self.names(), rows, strict=True) if x["steps"]
        }

    def go_on_from(self, terms: Terms, rate: float, is_stale: bool) -> None:
        """Take up a run's sums, and the α·c of its last update."""
        if self.optimizer.built and not is_stale:
            limbs = self.store[0]["term_sums"]
            # NaN from weights that have since been replaced would stay for good.
            if is_broken(self.terms()[0]) and not is_broken(terms):
                limbs.assign(np.zeros_like(limbs.numpy()))

    def rate(self) -> float:
        return float(self.store[0]["rate"].numpy()) if self.optimizer.built else -1.0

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
