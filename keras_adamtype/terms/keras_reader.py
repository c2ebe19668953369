"""Measures one of Keras' own optimizers, from the gradients that it is about to use."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.clipping_hook import before_clipping
from keras_adamtype.backend.parts import arithmetic_type
from keras_adamtype.backend.protocol import Buffer, Group, Store, Tensor
from keras_adamtype.backend.whole_update import by_position
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.optimizers import stock
from keras_adamtype.optimizers.interface import Rule
from keras_adamtype.optimizers.programs import Program, without_terms
from keras_adamtype.optimizers.stock import state_by_variable
from keras_adamtype.optimizers.trace import RAW_NORMS
from keras_adamtype.optimizers.update import Observation
from keras_adamtype.records import format_1
from keras_adamtype.records.point import Terms, no_terms
from keras_adamtype.terms.reader import OptimizerReader


class KerasOptimizerReader(OptimizerReader):
    """Measures an optimizer that takes no measurements of its own, and reads them.

    Before each of its steps, an `Observation` works out the stepsize that Keras'
    formula is about to use. The sums are in buffers of ours, and in no checkpoint.
    """

    stores_sums = False

    def __init__(self, optimizer: Any, updates_per_call: int) -> None:
        self._rule = stock.rule_of(optimizer)
        self.has_stepsize = self._rule.has_stepsize
        super().__init__(optimizer, updates_per_call)
        # The gradients of the update that is being made, before Keras clipped them.
        self._raw_gradients: list[Any] = []
        self._shared: dict[str, Buffer] = {}
        self._store: Store = []
        self._programs: dict[Any, Program] = {}
        # The sums of the updates before those in the buffers, and the last one's α·c.
        self._earlier, self._first_rate = no_terms(), -1.0

    @property
    def rule(self) -> Rule:
        return self._rule

    @property
    def store(self) -> Store:
        if not self._store:
            self._make_sums()
            calls = keras_private.batch_counter(self.optimizer)
            groups = map(self._group, self.variables, state_by_variable(self.optimizer))
            self._store = [{"calls": calls, **self._shared}, *groups]
        return self._store

    def _group(self, variable: Any, found: dict[str, Any]) -> dict[str, Any]:
        """Return a model variable, and those of its moments that the rule reads."""
        if getattr(variable, "overwrite_with_gradient", False):
            return {}
        state = (*self.rule.coordinate_state, *["momentum"] * self.rule.bias_correction)
        return {"weight": variable, **{name: found[name] for name in state}}

    def beta_1(self) -> float:
        return float(self._rule.beta_1 or getattr(self._rule, "momentum", 0))

    @property
    def has_momentum(self) -> bool:
        return bool(self.beta_1())

    @property
    def sees_raw_gradients(self) -> bool:
        # Keras clips each replica's gradient, before it sums them.
        return not self.strategy or self.strategy.num_replicas_in_sync == 1

    def _store_with_momentum(self) -> Store:
        shared, *groups = self.store
        pairs = zip(groups, state_by_variable(self.optimizer), strict=True)
        return [shared, *(x and x | {"momentum": y["momentum"]} for x, y in pairs)]

    def buffers(self) -> list[Buffer]:
        if self.optimizer.built:
            self._make_sums()
        return [*super().buffers(), *self._shared.values()]

    def terms(self) -> tuple[Terms, dict[str, Terms]]:
        terms, layers = super().terms()
        return {key: x + self._earlier[key] for key, x in terms.items()}, layers

    def go_on_from(self, terms: Terms, rate: float, is_late: bool) -> None:
        if len(self.inboxes) > 1 or self.terms()[0] == terms:
            return
        self._earlier, self._first_rate = terms, rate
        if self._shared and not is_late:
            for name, value in self._starting_values().items():
                self._shared[name].assign(value)

    def _forget_programs(self) -> None:
        self._programs = {}

    @contextlib.contextmanager
    def _hooked(self, failsafe: Failsafe) -> Iterator[None]:
        def observe(pairs: list[Any], learning_rate: Any) -> None:
            with failsafe("measure an update"):
                rates = {"learning_rate": learning_rate}
                if RAW_NORMS in self.trace.extras:
                    rates["raw_norms_sq"] = self._raw_norms_sq([v for _, v in pairs])
                self._measure(by_position(self.optimizer, pairs), rates)

        def remember(gradients: list[Any]) -> None:
            self._raw_gradients = gradients

        with contextlib.ExitStack() as undo:
            undo.enter_context(ops.observing_gradients(self.optimizer, observe))
            if RAW_NORMS in self.trace.extras:
                undo.enter_context(before_clipping(self.optimizer, remember))
            yield

    def _raw_norms_sq(self, variables: list[Any]) -> Tensor:
        """Return each model variable's ‖g‖² before this update's clipping."""
        gradients, self._raw_gradients = self._raw_gradients, []
        pairs = zip(gradients, variables, strict=True)
        squares = [
            keras.ops.zeros(()) if gradient is None else _squared_norm(gradient)
            for gradient in by_position(self.optimizer, pairs)
        ]
        return ops.stack(squares)

    def _measure(self, gradients: list[Any], rates: Group) -> None:
        """Record the optimizer's coming step in the trace, and any sums of terms.

        The program that does so is cached until a hyperparameter changes.
        """
        self.python_calls += 1
        if stock.hyperparameters(self.optimizer) != self._rule.settings:
            self._rule = stock.rule_of(self.optimizer)
            self._programs, self._store = {}, []
        missing = tuple(g is None for g in gradients)
        case = missing, self.sums_terms, self.may_compile
        if case not in self._programs:
            self._rule.jit_compile = self.may_compile and "auto"
            shared, *groups = self.store
            if not self.sums_terms:
                shared = without_terms(shared)
                groups = [{k: g[k] for k in g if k == "weight"} for g in groups]
            store = [shared | self.trace.group(len(groups)), *groups]
            self._programs[case] = Program(
                Observation, self._rule, self.optimizer, store, missing
            )
        self._programs[case].run(gradients, rates, is_summed=True)

    def _make_sums(self) -> None:
        """Make the buffers for the sums, unless they exist."""
        if not self._shared:
            values = self._starting_values()
            counter = keras_private.batch_counter(self.optimizer)
            self._shared = {k: ops.Buffer(x, counter) for k, x in values.items()}

    def _starting_values(self) -> dict[str, np.ndarray]:
        """Return the first value of each of those buffers."""
        dtype = max(map(arithmetic_type, self.variables), default="float32")
        return {
            slot.name: np.zeros(slot.shape, dtype)
            for slot in format_1.shared_slots(len(self.variables), ())
            if not slot.is_integer
        } | {"rate": np.array(self._first_rate, dtype)}


def _squared_norm(gradient: Any) -> Tensor:
    return ops.squared_norm(ops.cast(ops.dense(gradient), "float32"))
