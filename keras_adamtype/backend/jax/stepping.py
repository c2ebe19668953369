"""What happens around a Keras training step, which here takes and returns the state."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.jax.running import placed
from keras_adamtype.backend.protocol import Copier, Tensor, Variable


def _variables(model: Any) -> tuple[list[Variable], ...]:
    return (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables if model.optimizer else [],
        model.metrics_variables,
    )


def around_step(model: Any, first: Any, step: Any, last: Any, *arguments: Any) -> Any:
    variables = _variables(model)

    def holding(state: Any) -> Any:
        pairs = zip(*map(keras.tree.flatten, (variables, state)), strict=True)
        return keras.StatelessScope(list(pairs))

    with holding(arguments[0]):
        before = first()
    logs, state = step(*arguments)
    with holding(state) as scope:
        logs = last(before, logs)
    return logs, tuple([*map(scope.get_current_value, each)] for each in variables)


def peek(model: Any, observe: Callable[[Any], bool], *arguments: Any) -> Any:
    state, iterator = arguments
    groups = _variables(model)
    # A test step's state lacks the optimizer's.
    groups = groups if len(state) == len(groups) else groups[:2]
    for variables, values in zip(groups, state, strict=False):
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)
    first = next(iterator)
    all(map(observe, keras_private.batches_in(first, model.steps_per_execution)))
    return state, itertools.chain([first], iterator)


def batches_from(adapter: Any) -> Any:
    return adapter.get_jax_iterator()


build_step = keras_private.build_as_fit_does


def copy_foreign(original: Any, copier: Copier) -> Any:
    if isinstance(original, jax.stages.Wrapped):
        # Its cache of traces holds the original's objects. The caller compiles anyway.
        return copier.copy(original.__wrapped__)
    return NotImplemented


def copy_variable(original: Variable, copier: Copier, is_read_only: bool) -> Variable:
    duplicate = copier.copy_instance(original)
    # A training step uses up the arrays that it is given, even those of frozen weights.
    duplicate.assign(jax.numpy.copy(original.value))
    return duplicate


def placed_like(value: Any, variable: Variable) -> Tensor:
    """A pass would be compiled again for a value that lies on other devices."""
    if isinstance(value, np.ndarray) and len(variable.value.devices()) > 1:
        return placed(value.astype(variable.dtype), variable.value.sharding)
    return keras.ops.convert_to_tensor(value)


def overwrite(variable: Variable, value: Tensor) -> None:
    if isinstance(value, np.ndarray) and jax.process_count() > 1:
        value = placed(value, variable.value.sharding)
    variable.assign(value)


def updater(
    optimizer: Any, weights: list[Variable], gradients: list[Tensor]
) -> Callable[[], Any]:
    optimizer.build(weights)
    # JAX reuses buffers in order, and copies if the results come in another.
    apply = jax.jit(
        lambda values, state, given: optimizer.stateless_apply(state, given, values),
        donate_argnums=(0, 1),
    )
    values, state = ([v.value for v in each] for each in (weights, optimizer.variables))

    def update() -> Any:
        nonlocal values, state
        values, state = apply(values, state, gradients)
        return state[0]

    return update
