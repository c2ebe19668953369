"""Switches measuring on for one optimizer, and reads the results off the device."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import path_of
from keras_adamtype.backend.protocol import Buffer, Context, Store
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.optimizers import sums
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from keras_adamtype.optimizers.clipping import clips
from keras_adamtype.optimizers.custom_rules import frozen_copy
from keras_adamtype.optimizers.guarantee import is_guaranteed
from keras_adamtype.optimizers.interface import Rule
from keras_adamtype.optimizers.trace import NOISE, RAW_NORMS, Trace
from keras_adamtype.records.point import Terms, is_broken, no_terms
from keras_adamtype.records.updates import LONG_WINDOW, SHORT_WINDOW, Updates
from keras_adamtype.terms.status import Settings
from keras_adamtype.terms.stepsizes import MomentumReader, SpreadReader, Spreads

_SLIGHT_CLIPPING = 0.8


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
        self.trace = Trace(
            _trace_length(updates_per_call), counter, self._trace_extras()
        )
        self.inboxes: dict[int, list[Updates]] = {}
        self.python_calls = 0
        self.may_compile = True
        # For each callback that is measuring: whether it wants the terms.
        self._terms_wanted: list[bool] = []
        self._spread_reader: SpreadReader | None = None
        self._momentum_reader: MomentumReader | None = None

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
        """The optimizer's state: a shared group, then one for each variable."""
        return list(self.optimizer._runtime.store)

    @property
    def variables(self) -> list[Any]:
        """The model's variables that the optimizer updates."""
        return keras_private.model_variables(self.optimizer)

    @property
    def sums_terms(self) -> bool:
        return any(self._terms_wanted)

    def beta_1(self) -> float:
        """Return the decay of the momentum at the latest update; 0 if it has none."""
        beta_1 = self.optimizer.beta_1
        if isinstance(beta_1, keras.optimizers.schedules.LearningRateSchedule):
            beta_1 = beta_1(self.optimizer.iterations)
        elif callable(beta_1):
            beta_1 = beta_1()
        return float(ops.to_host(beta_1) if keras.ops.is_tensor(beta_1) else beta_1)

    @property
    def has_momentum(self) -> bool:
        return bool(self.optimizer.beta_1)

    @property
    def sees_raw_gradients(self) -> bool:
        """Whether the gradients' norms before clipping can be traced."""
        return True

    @property
    def reads_noise_from_state(self) -> bool:
        """Whether `momentum_sums` gives the noise. Without momentum, the trace does."""
        return self.has_stepsize and NOISE not in self.trace.extras

    def _trace_extras(self) -> tuple[str, ...]:
        """Return what the trace must record of this optimizer, beyond the usual."""
        is_needed = {
            RAW_NORMS: clips(self.optimizer) and self.sees_raw_gradients,
            NOISE: self.has_stepsize and not self.has_momentum,
        }
        return tuple(name for name, is_so in is_needed.items() if is_so)

    def allows_forecast(self, clipping_factors: np.ndarray) -> bool:
        """Whether the formula for the noise holds under the optimizer's settings."""
        optimizer = self.optimizer
        if optimizer.use_ema and optimizer.ema_overwrite_frequency:
            # Each overwriting removes noise, which is then not settled.
            return False
        if clips(optimizer) and RAW_NORMS not in self.trace.extras:
            return False
        # Clipping by value is no scaling of the gradient, unless it is slight.
        return not optimizer.clipvalue or bool(
            clipping_factors.min() > _SLIGHT_CLIPPING
        )

    def prepare_trace(self, updates_per_call: int) -> None:
        """Rebuild the trace if a new `compile` or setting has made it too small."""
        length = max(_trace_length(updates_per_call), self.trace.length)
        extras = self._trace_extras()
        if (length, extras) != (self.trace.length, self.trace.extras):
            self.drain(self.update_count())
            self.trace = self.trace.rebuilt(length, extras)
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
        """Return the context in which the optimizer's updates are measured."""

        def source() -> tuple[dict[str, Buffer], bool]:
            self.python_calls += 1
            return self.trace.group(len(self.variables)), self.sums_terms

        hooked: Context = self.optimizer._traced_by(source)
        return hooked

    def buffers(self) -> list[Buffer]:
        """Return all buffers that a measured update writes to."""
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
            is_guaranteed=is_guaranteed(self.optimizer),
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
        """Take up a resumed run's sums, and the α·c of its last update.

        Our optimizers store both, so here that only clears sums that a NaN has spoilt.
        """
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
        """Return the guard's counts, or {} if it is off."""
        return dict(self.optimizer.guard_counts()) if self.rule.guard else {}

    def stepsizes(self) -> Spreads | None:
        """Return each variable's current stepsizes, or None if they are unknown."""
        if not (self.has_stepsize and self.optimizer.built):
            return None
        if not (self._spread_reader and self._spread_reader.rule is self.rule):
            self._spread_reader = SpreadReader(
                self.rule, self.store, self.variables, self.strategy, self.may_compile
            )
        return self._spread_reader.read(self.names())

    def momentum_sums(self) -> np.ndarray:
        """Return each variable's Σ e·m², for an optimizer that has momentum."""
        if not (self._momentum_reader and self._momentum_reader.rule is self.rule):
            store = self._store_with_momentum()
            self._momentum_reader = MomentumReader(
                self.rule, store, self.variables, self.strategy, self.may_compile
            )
        return self._momentum_reader.read()

    def _store_with_momentum(self) -> Store:
        return self.store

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

    def loss_scale(self) -> float | None:
        """Return the factor on the loss under mixed precision, if there is one."""
        if isinstance(self.outer, keras.optimizers.LossScaleOptimizer):
            return float(self.outer.dynamic_scale.numpy()) if self.outer.built else None
        factor = self.outer.loss_scale_factor
        return float(factor) if factor else None
