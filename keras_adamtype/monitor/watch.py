"""Switches measuring on for one optimizer, and reads the results off the device."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import arithmetic_type, is_kernel, path_of
from keras_adamtype.backend.protocol import Buffer, Context, Store
from keras_adamtype.backend.whole_update import HALF_PRECISION, by_position
from keras_adamtype.facts.training import Optimizer, Skips
from keras_adamtype.facts.updates import LONG_WINDOW, SHORT_WINDOW, Updates
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.monitor.stepsizes import Reader, Spreads
from keras_adamtype.optimizers import stock, sums
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from keras_adamtype.optimizers.clipping import clips
from keras_adamtype.optimizers.conversion import is_convertible
from keras_adamtype.optimizers.guarded_fit import FROZEN_AFTER
from keras_adamtype.optimizers.interface import Rule, frozen_copy
from keras_adamtype.optimizers.programs import Program, without_terms
from keras_adamtype.optimizers.stock import is_adaptive, moments_of
from keras_adamtype.optimizers.trace import Trace
from keras_adamtype.optimizers.update import Observation
from keras_adamtype.records import format_1
from keras_adamtype.records.point import Terms, is_broken, no_terms

# Each skip halves the scale, and no finite gradient overflows at this one.
_HOPELESS_SCALE = 1e-3


def _trace_length(updates_per_call: int) -> int:
    """Return the most updates that can pass between two readings of the trace."""
    return LONG_WINDOW + SHORT_WINDOW + 2 * updates_per_call + 3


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
        counter = keras_private.batch_counter(optimizer)
        self.trace = Trace(_trace_length(updates_per_call), counter)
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
            self.drain(self.updates())
            self.trace = self.trace.resized(length)
            self._forget_programs()

    def _forget_programs(self) -> None:
        """Drop the compiled updates, which write to the buffers of the old trace."""
        self.optimizer._runtime.programs.clear()

    @contextlib.contextmanager
    def tracking(self, failsafe: Failsafe, terms: bool) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if not self._terms_wanted:
                undo.enter_context(self._hooked(failsafe))
            self._terms_wanted.append(terms)
            undo.callback(self._terms_wanted.remove, terms)
            yield

    def _hooked(self, failsafe: Failsafe) -> Context:
        def source() -> tuple[dict[str, Buffer], bool]:
            self.calls += 1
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
            return sums.read_sums(saved[0])[0] if saved else no_terms(), {}
        terms, *rows = sums.read_sums(self.store[0]["term_sums"].numpy())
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

    def chosen_decay(self) -> float | None:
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


class StockWatch(Watch):
    """Its sums are in buffers of ours, and in no checkpoint."""

    stores_sums = False

    def __init__(self, optimizer: Any, updates_per_call: int) -> None:
        super().__init__(optimizer, updates_per_call)
        self._rule = stock.rule_of(optimizer)
        self.has_stepsize = self._rule.has_stepsize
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
            groups = map(self._group, self.variables, moments_of(self.optimizer))
            self._store = [{"calls": calls, **self._shared}, *groups]
        return self._store

    def _group(self, variable: Any, found: dict[str, Any]) -> dict[str, Any]:
        if getattr(variable, "overwrite_with_gradient", False):
            return {}
        state = (*self.rule.coordinate_state, *["momentum"] * self.rule.bias_correction)
        return {"weight": variable, **{name: found[name] for name in state}}

    def buffers(self) -> list[Buffer]:
        if self.optimizer.built:
            self._make_sums()
        return [*super().buffers(), *self._shared.values()]

    def terms(self) -> tuple[Terms, dict[str, Terms]]:
        terms, layers = super().terms()
        return {key: x + self._earlier[key] for key, x in terms.items()}, layers

    def go_on_from(self, terms: Terms, rate: float, is_stale: bool) -> None:
        if len(self.inboxes) > 1 or self.terms()[0] == terms:
            return
        self._earlier, self._first_rate = terms, rate
        if self._shared and not is_stale:
            for name, value in self._starting_values().items():
                self._shared[name].assign(value)

    def _forget_programs(self) -> None:
        self._programs = {}

    def _hooked(self, failsafe: Failsafe) -> Context:
        def observe(pairs: list[Any], learning_rate: Any) -> None:
            with failsafe("measure an update"):
                self._measure(by_position(self.optimizer, pairs), learning_rate)

        return ops.observing_gradients(self.optimizer, observe)

    def _measure(self, gradients: list[Any], learning_rate: Any) -> None:
        self.calls += 1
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
        rates = {"learning_rate": learning_rate}
        self._programs[case].run(gradients, rates, is_summed=True)

    def _make_sums(self) -> None:
        if not self._shared:
            values = self._starting_values()
            counter = keras_private.batch_counter(self.optimizer)
            self._shared = {k: ops.Buffer(x, counter) for k, x in values.items()}

    def _starting_values(self) -> dict[str, np.ndarray]:
        dtype = max(map(arithmetic_type, self.variables), default="float32")
        return {
            slot.name: np.zeros(slot.shape, dtype)
            for slot in format_1.shared_slots(len(self.variables), ())
            if not slot.is_integer
        } | {"rate": np.array(self._first_rate, dtype)}


class Watched:
    """An optimizer in one `fit`, and the facts about it that checks read.

    Attributes:
        part: The subfolder of its log, if it is one of several.
        gets_loss: False for a GAN's own optimizers, unless the loss is named.
    """

    def __init__(
        self, watch: Watch, outer: Any, model: Any, part: str, gets_loss: bool
    ) -> None:
        """`outer` is the optimizer, or the wrapper that holds it."""
        self.watch, self._outer, self._model = watch, outer, model
        self.part, self.gets_loss = part, gets_loss
        self._is_loss_scaled = isinstance(outer, keras.optimizers.LossScaleOptimizer)
        self._described: tuple[Any, Optimizer] | None = None
        self._first_step = self._first_skipped = 0

    def begin(self, step: int) -> None:
        self._first_step = step
        self._first_skipped = self.watch.guard_counts().get("skipped", 0)

    def optimizer(self) -> Optimizer:
        watch, rule = self.watch, self.watch.rule
        if self._described and self._described[0] is rule:
            return self._described[1]
        root_epsilon = getattr(rule, "root_epsilon", 0.0)
        # Momentum that is a sum, and not an average.
        is_summed = getattr(rule, "sum_gradients", False)
        summed = rule.beta_1 if is_summed else getattr(rule, "momentum", 0)
        variables = watch.variables
        types = [keras.backend.standardize_dtype(v.dtype) for v in variables]
        sizes = [math.prod(g["weight"].shape) if g else 0 for g in watch.store[1:]]
        described = Optimizer(
            names=watch.names(),
            sizes=np.array(sizes, "float64"),
            is_kernel=np.array([*map(is_kernel, variables)]),
            is_half=np.isin(types, HALF_PRECISION),
            is_ours=watch.stores_sums,
            is_adaptive=is_adaptive(watch.optimizer),
            forgets=rule.forgets and bool(rule.coordinate_state),
            gain=1 / (1 - summed or 1),
            epsilon=root_epsilon or rule.epsilon,
            is_epsilon_squared=bool(root_epsilon),
            epsilon_name="root_epsilon"
            if vars(rule).get("root_epsilon")
            else "epsilon",
            weight_decay=float(watch.optimizer.weight_decay or 0),
            is_loss_scaled=self._is_loss_scaled,
            is_guarded=rule.guard,
            is_clipped=clips(watch.optimizer),
            is_auto=auto_rate_of(watch.optimizer) is not None,
            has_sqrt_decay=rule.sqrt_decay,
            is_convertible=is_convertible(watch.optimizer),
        )
        self._described = rule, described
        return described

    def skips(self, step: int) -> Skips:
        if not self._outer.built:
            return Skips()
        counts, made = self.watch.guard_counts(), step - self._first_step
        skipped = counts.get("skipped", 0) - self._first_skipped
        is_stuck = counts.get("skipped_in_a_row", 0) >= (FROZEN_AFTER if step else 1)
        if not self._is_loss_scaled:
            return Skips("the guard", step, made, skipped, is_stuck)
        is_stuck |= bool(self._outer.dynamic_scale.numpy() < _HOPELESS_SCALE)
        layers = keras_private.all_layers(self._model) if self._model else []
        found = [getattr(layer, "moving_variance", None) for layer in layers]
        spoilt = [
            v.path for v in found if v is not None and not np.isfinite(v.numpy()).all()
        ]
        return Skips("loss scaling", step, made, skipped, is_stuck, spoilt)
