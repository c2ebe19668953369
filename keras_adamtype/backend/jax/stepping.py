"""What happens around a Keras training step, which here takes and returns the state."""

from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from keras_adamtype.backend.jax.running import placed
from keras_adamtype.backend.protocol import Tensor, Variable


def state_variables(model: Any) -> tuple[list[Variable], ...]:
    """Return the variables behind the state that a training step takes and returns."""
    return (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables if model.optimizer else [],
        model.metrics_variables,
    )


def around_step(model: Any, first: Any, step: Any, last: Any, *arguments: Any) -> Any:
    """Run `step` between `first` and `last`, which see the step's state in variables.

    During `fit`, JAX's variables are out of date: the values are in the state that each
    step takes and returns. A stateless scope lends those values to the variables.
    """
    variables = state_variables(model)

    def scope_with(state: Any) -> Any:
        flatten = keras.tree.flatten
        pairs = zip(flatten(variables), flatten(state), strict=True)
        return keras.StatelessScope(list(pairs))

    with scope_with(arguments[0]):
        before = first()
    logs, state = step(*arguments)
    with scope_with(state) as scope:
        logs = last(before, logs)
    return logs, tuple([scope.get_current_value(v) for v in kind] for kind in variables)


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
        lambda values, state, grads: optimizer.stateless_apply(state, grads, values),
        donate_argnums=(0, 1),
    )
    values = [v.value for v in weights]
    state = [v.value for v in optimizer.variables]

    def update() -> Any:
        nonlocal values, state
        values, state = apply(values, state, gradients)
        return state[0]

    return update
