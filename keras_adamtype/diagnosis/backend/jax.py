"""Copies, calls and feeds a model on JAX. It implements `protocol.ModelBackend`.

A JAX training step is a pure function of arrays. During `fit`, the current weights are
in that function's arguments, and not in the model's variables.
"""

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
from keras_adamtype.backend.protocol import Tensor, Variable
from keras_adamtype.diagnosis.backend import model_private
from keras_adamtype.diagnosis.backend.protocol import Copier, Loss

_SMALL_MODEL = 2**20  # parameters


# Copying.


def copy_foreign(original: Any, copier: Copier) -> Any:
    """Copy a jitted function as a plain one. Otherwise return NotImplemented."""
    if isinstance(original, jax.stages.Wrapped):
        # Its cache of traces holds the original's objects. The caller compiles anyway.
        return copier.copy(original.__wrapped__)
    return NotImplemented


def copy_variable(original: Variable, copier: Copier, is_read_only: bool) -> Variable:
    """Copy a Keras variable with its memory, even if it `is_read_only`."""
    duplicate = copier.copy_instance(original)
    # A training step uses up the arrays that it is given, even those of frozen weights.
    duplicate.assign(jax.numpy.copy(original.value))
    return duplicate


# Calling.


build_step = model_private.build_as_fit_does


def compile_pass(model: keras.Model, function: Callable[..., Any]) -> Any:
    """Jit a pass, with XLA's optimizations off for a small model on a CPU."""
    # On a CPU, optimizing a small model's pass takes longer than its few runs.
    size = sum(math.prod(v.shape) for v in model.weights)
    skips_optimizing = size < _SMALL_MODEL and is_for_cpu()
    options = {"xla_backend_optimization_level": 0} if skips_optimizing else None
    return jax.jit(function, compiler_options=options)


def gradient_function(loss: Loss) -> Callable[[list[Tensor], Any], list[Tensor]]:
    """Return the gradient of `loss` with respect to its first argument."""
    return jax.grad(loss)


def placed_like(value: Any, variable: Variable) -> Tensor:
    """Return a value as a tensor on a variable's devices, to avoid recompiling."""
    if isinstance(value, np.ndarray) and len(variable.value.devices()) > 1:
        return placed(value.astype(variable.dtype), variable.value.sharding)
    return keras.ops.convert_to_tensor(value)


def current_trace() -> Any:
    """Return a value that identifies the trace that JAX is now in."""
    # JAX 0.10 moved it.
    is_moved = hasattr(jax.extend.core, "get_opaque_trace_state")
    return (jax.extend.core if is_moved else jax.core).get_opaque_trace_state(None)


# Feeding.


def batches_from(adapter: Any) -> Any:
    """Return an epoch of a Keras data adapter, as `fit` reads it."""
    return adapter.get_jax_iterator()


def peek(model: keras.Model, observe: Callable[[Any], bool], *arguments: Any) -> Any:
    """Show `observe` the next batches, after putting the step's state in the model."""
    state, iterator = arguments
    groups = state_variables(model)
    # A test step's state lacks the optimizer's.
    groups = groups if len(state) == len(groups) else groups[:2]
    for variables, values in zip(groups, state, strict=False):
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)
    first = next(iterator)
    for batch in model_private.batches_in(first, model.steps_per_execution):
        if not observe(batch):
            break
    return state, itertools.chain([first], iterator)
