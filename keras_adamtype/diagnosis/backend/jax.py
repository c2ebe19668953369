"""Copying, calling and feeding a model on JAX."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import keras
import numpy as np

from keras_adamtype.backend.jax.arithmetic import is_for_cpu
from keras_adamtype.backend.jax.running import placed
from keras_adamtype.backend.jax.stepping import state_variables
from keras_adamtype.backend.protocol import (
    Tensor,
    Variable,
)
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.protocol import Copier, Loss

_SMALL_MODEL = 2**20  # parameters


def peek(model: Any, observe: Callable[[Any], bool], *arguments: Any) -> Any:
    state, iterator = arguments
    groups = state_variables(model)
    # A test step's state lacks the optimizer's.
    groups = groups if len(state) == len(groups) else groups[:2]
    for variables, values in zip(groups, state, strict=False):
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)
    first = next(iterator)
    all(map(observe, model_private.batches_in(first, model.steps_per_execution)))
    return state, itertools.chain([first], iterator)


def batches_from(adapter: Any) -> Any:
    return adapter.get_jax_iterator()


build_step = model_private.build_as_fit_does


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


def compile_pass(model: Any, function: Callable[..., Any]) -> Any:
    # On a CPU, optimizing a small model's pass takes longer than its few runs.
    size = sum(math.prod(v.shape) for v in model.weights)
    is_brief = size < _SMALL_MODEL and is_for_cpu()
    options = {"xla_backend_optimization_level": 0} if is_brief else None
    return jax.jit(function, compiler_options=options)


def current_trace() -> Any:
    # JAX 0.10 moved it.
    is_moved = hasattr(jax.extend.core, "get_opaque_trace_state")
    return (jax.extend.core if is_moved else jax.core).get_opaque_trace_state(None)


def gradient_function(loss: Loss) -> Callable[[list[Tensor], Any], list[Tensor]]:
    return jax.grad(loss)
