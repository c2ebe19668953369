"""An optimizer's compiled updates, and what happens to them when a setting changes."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from keras_adamtype.backend import keras_private, train_function
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Treatment, divide, is_kernel
from keras_adamtype.backend.protocol import Group, Sparse, Store
from keras_adamtype.optimizers import auto_rate, clipping, trace
from keras_adamtype.optimizers.custom_rules import frozen_copy, has_our_hooks
from keras_adamtype.optimizers.update import Update

_RECOMPILATIONS_TO_WARN = 3  # within one call of `fit`
# Workers of a parameter server write at the same time. A moving average recovers from
# a lost write, but this state would not.
_ACCUMULATING_STATE = ("weight", "square_sum", "term_sums")


class Program:
    """An `Update`, with the runner that ties it to the variables of a store.

    Args:
        kind: `Update`, or a subclass such as `Observation`.
        rule: A frozen copy of the optimizer's settings and update rule.
        optimizer: The optimizer whose variables are trained.
        store: The shared group, then one group per model variable. The update sums the
            terms, and keeps a trace, if the shared group has the state for that.
        missing: For each model variable, whether its gradient is None.
    """

    def __init__(
        self,
        kind: type[Update],
        rule: Any,
        optimizer: Any,
        store: Store,
        missing: tuple[bool, ...],
    ) -> None:
        variables = keras_private.model_variables(optimizer)
        shared, *groups = store
        treatments = [
            Treatment(decays, rule.rate_multiplier_at(i), kind.needs_shape(groups[i]))
            for i, decays in enumerate(_which_decay(rule, optimizer, shared))
        ]
        # A list has only the operations that our own rules use on float32 state.
        as_lists = (
            has_our_hooks(rule)
            and rule.state_dtype == "float32"
            and rule.jit_compile is not True
            and any(ops.listing_key(v) is not None for v in variables)
        )
        parts = divide(variables, treatments, missing, rule.elementwise, as_lists)
        self._parts = parts
        sparse = _sparse_form(rule, shared)
        # Weight decay changes every row, with a gradient or without.
        self._sparse = [Sparse.DENSE if part.decays else sparse for part in parts]
        self._runner = ops.Runner(
            kind(rule, parts, auto_rate.Layout.of(variables)),
            [shared] + [part.pick(groups) for part in parts if not part.is_stack],
            rule.jit_compile,
            keras_private.strategy(optimizer),
            stacks=[part.pick(groups) for part in parts if part.is_stack],
            are_lists=as_lists,
            is_slow_to_compile=_measures(shared)
            or any(treatment.keeps_shape for treatment in treatments),
            added_to=_ACCUMULATING_STATE,
        )

    def run(self, gradients: list[Any], rates: Group, is_summed: bool = False) -> None:
        """Run one update, given a gradient or None for each model variable.

        The runner calls `Update.__call__`. See `Runner.update` for the other arguments.
        """
        by_part = [part.pick(gradients) for part in self._parts]
        self._runner.update(by_part, rates, self._sparse, is_summed)


def _which_decay(rule: Any, optimizer: Any, shared: Group) -> list[bool]:
    """Return, for each model variable, whether weight decay applies to it."""
    # Unless the user sets a weight decay, "auto" chooses one for the kernels.
    is_automatic = auto_rate.is_enabled(shared) and rule.weight_decay is None
    return [
        bool(rule.weight_decay or (is_automatic and is_kernel(variable)))
        and keras_private.may_decay(optimizer, variable)
        for variable in keras_private.model_variables(optimizer)
    ]


def _measures(shared: Group) -> bool:
    """Whether an update with this shared group sums the terms or keeps a trace."""
    return "term_sums" in shared or trace.is_on(shared)


def _sparse_form(rule: Any, shared: Group) -> Sparse:
    """Return the cheapest form of sparse gradient that gives the dense result."""
    needs_every_row = (
        rule.beta_1
        or rule.use_ema
        or rule.gradient_accumulation_steps
        or not rule.elementwise
        or (rule.coordinate_state and (rule.state_decays or "term_sums" in shared))
    )
    if needs_every_row:
        return Sparse.DENSE
    is_nonlinear_in_gradient = (
        rule.coordinate_state
        or rule.normalizes_first
        or rule.needs_gradient_norm
        or rule.guard
        or clipping.clips(rule)
        or _measures(shared)
    )
    return Sparse.DISTINCT_ROWS if is_nonlinear_in_gradient else Sparse.REPEATED_ROWS


class Programs:
    """The cache of one optimizer's programs.

    Every setting but the learning rate is compiled into a program as a constant. So a
    change of a setting drops the programs, and the training steps that contain them.

    Attributes:
        rule: The settings of the latest update. The optimizer's may have changed since.
        is_in_fit: Whether a call of `fit` is using the optimizer.
    """

    def __init__(self) -> None:
        self.rule: Any = None
        self._programs: dict[Any, Program] = {}
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_in_fit = False
        # Whether a compiled training step contains one of the programs.
        self._is_traced = False
        # Whether that may be the user's own step, which we cannot compile again.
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
        """Return the program for these gradients, and make it if it is new.

        Args:
            optimizer: The owner of this cache.
            store: The optimizer's store.
            buffers: The buffers of the trace to keep. Empty if none is wanted.
            wants_terms: Whether to sum the terms even without `track_terms`.
            gradients: A gradient, or None, for each model variable.
        """
        if ops.is_traced(next(g for g in gradients if g is not None)):
            self._is_traced = True
            self._is_traced_outside_fit |= not self.is_in_fit
        if not self._programs:
            self.rule = frozen_copy(optimizer)
        sums_terms = bool(optimizer.track_terms or wants_terms)
        missing = tuple(g is None for g in gradients)
        key = sums_terms, bool(buffers), missing
        if key not in self._programs:
            shared = store[0] if sums_terms else without_terms(store[0])
            store = [shared | buffers, *store[1:]]
            self._programs[key] = Program(
                optimizer._update_class, self.rule, optimizer, store, missing
            )
        return self._programs[key]

    def clear(self) -> None:
        """Drop the compiled updates, so that the next one is compiled again."""
        self._programs.clear()

    @contextlib.contextmanager
    def used_by(self, model: Any) -> Iterator[None]:
        """Note that `model.fit` is running, and remember the model for `forget`."""
        if model not in self._models:
            self._models.add(model)
            # Any trace so far is this model's, by `train_on_batch` or a late build.
            self._is_traced_outside_fit = False
        self.is_in_fit = True
        self._recompilations = 0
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
        if self.is_in_fit:
            self._recompilations += 1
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
    """Return the shared group for an update that is not to sum the terms."""
    return {name: v for name, v in shared.items() if name != "term_sums"}
