"""An optimizer's compiled updates, and what happens to them when a setting changes."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from keras_adamtype.backend import keras_private, train_function
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import divide, is_kernel
from keras_adamtype.backend.protocol import Group, Sparse, Store
from keras_adamtype.optimizers import auto_rate, clipping, trace
from keras_adamtype.optimizers.interface import frozen_copy, has_our_hooks
from keras_adamtype.optimizers.update import Update

_RECOMPILATIONS_TO_WARN = 3


class Program:
    """An `Update`, tied to the variables that it reads and writes."""

    def __init__(
        self,
        kind: type[Update],
        rule: Any,
        optimizer: Any,
        store: Store,
        missing: tuple[bool, ...],
    ) -> None:
        variables = keras_private.model_variables(optimizer)
        is_chosen = auto_rate.is_enabled(store[0]) and rule.weight_decay is None
        decays = [
            bool(rule.weight_decay or (is_chosen and is_kernel(v)))
            and keras_private.may_decay(optimizer, v)
            for v in variables
        ]
        # A list has only the operations that our own rules use on float32 state.
        as_lists = (
            has_our_hooks(rule)
            and rule.state_dtype == "float32"
            and rule.jit_compile is not True
            and any(ops.listing_key(v) is not None for v in variables)
        )
        parts = divide(variables, decays, missing, rule.elementwise, as_lists)
        self._parts = parts
        shared, *groups = store
        track = "term_sums" in shared
        untouched_rows_rest = not (
            rule.beta_1
            or rule.use_ema
            or rule.gradient_accumulation_steps
            or not rule.elementwise
            or (rule.coordinate_state and (rule.state_decays or track))
        )
        is_linear = not (
            rule.coordinate_state
            or rule.normalizes_first
            or rule.needs_gradient_norm
            or rule.guard
            or clipping.clips(rule)
            or track
            or trace.is_on(shared)
        )
        by_rows = Sparse.REPEATED_ROWS if is_linear else Sparse.DISTINCT_ROWS
        self._sparse = [
            by_rows if untouched_rows_rest and not part.decays else Sparse.DENSE
            for part in parts
        ]
        self._runner = ops.Runner(
            kind(rule, parts, auto_rate.Layout.of(variables)),
            [shared] + [part.pick(groups) for part in parts if not part.is_stack],
            rule.jit_compile,
            keras_private.strategy(optimizer),
            [part.pick(groups) for part in parts if part.is_stack],
            as_lists,
        )

    def run(self, gradients: list[Any], rates: Group, is_summed: bool = False) -> None:
        """Hand the gradients to `Update.__call__`, by way of the back end."""
        by_part = [part.pick(gradients) for part in self._parts]
        self._runner.update(by_part, rates, self._sparse, is_summed)


class Programs:
    """Every setting but the learning rate is a constant of these.

    Attributes:
        rule: The settings of the latest update, which may not be the optimizer's.
    """

    def __init__(self) -> None:
        self.rule: Any = None
        self._programs: dict[Any, Program] = {}
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_in_fit = False
        self._is_traced = False
        self._is_traced_outside_fit = False
        self._recompilations = 0

    def get(
        self,
        optimizer: Any,
        store: Store,
        buffers: Group,
        wants_terms: bool,
        gradients: list[Any],
    ) -> Program:
        """Return the update, which keeps a trace if it is given its buffers."""
        if ops.is_traced(next(g for g in gradients if g is not None)):
            self._is_traced = True
            self._is_traced_outside_fit |= not self.is_in_fit
        if not self._programs:
            self.rule = frozen_copy(optimizer)
        track = bool(optimizer.track_terms or wants_terms)
        missing = tuple(g is None for g in gradients)
        case = track, bool(buffers), missing
        if case not in self._programs:
            shared = store[0] if track else without_terms(store[0])
            self._programs[case] = Program(
                Update, self.rule, optimizer, [shared | buffers, *store[1:]], missing
            )
        return self._programs[case]

    def clear(self) -> None:
        """Drop the compiled updates, so that the next one is compiled again."""
        self._programs.clear()

    @contextlib.contextmanager
    def used_by(self, model: Any) -> Iterator[None]:
        """Mark a call of `model.fit`."""
        if model not in self._models:
            self._models.add(model)
            # Any trace so far is this model's, by `train_on_batch` or a late build.
            self._is_traced_outside_fit = False
        self.is_in_fit, self._recompilations = True, 0
        try:
            yield
        finally:
            self.is_in_fit = False

    def forget(self, setting: str) -> None:
        """Make the next update use a changed setting, or warn that it will not."""
        self.clear()
        if not self._is_traced:
            return
        self._is_traced = False
        are_retraced = [train_function.retrace(model) for model in self._models]
        self._recompilations += self.is_in_fit
        if self._is_traced_outside_fit or not all(are_retraced):
            problem = "a training step that is already compiled keeps the old value"
        elif self.is_in_fit and self._recompilations == _RECOMPILATIONS_TO_WARN:
            problem = "each such change compiles the training step again"
        else:
            return
        warnings.warn(
            f"`{setting}` was changed, but {problem}. To vary `learning_rate` or "
            "`beta_1` during training, give them a schedule.",
            stacklevel=3,
        )


def without_terms(shared: Group) -> Group:
    return {name: v for name, v in shared.items() if name != "term_sums"}
