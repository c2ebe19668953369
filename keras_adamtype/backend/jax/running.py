"""The update is one jitted function, inlined into the caller's if it has one."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend

from keras_adamtype.backend import listening
from keras_adamtype.backend.jax.arithmetic import dense
from keras_adamtype.backend.jax.buffers import Buffer
from keras_adamtype.backend.types import (
    Group,
    Loss,
    Sparse,
    Stacks,
    Store,
    StoreFunction,
    Tensor,
    Variable,
)

compiled = jax.jit
hearing_gradients = listening.hearing_gradients
outside_trace = contextlib.nullcontext
_SMALL_MODEL = 2**20  # parameters


def compile_pass(model: Any, function: Callable[..., Any]) -> Any:
    # On a CPU, optimizing a small model's pass takes longer than its few runs.
    size = sum(math.prod(v.shape) for v in model.weights)
    is_brief = size < _SMALL_MODEL and jax.default_backend() == "cpu"
    options = {"xla_backend_optimization_level": 0} if is_brief else None
    return jax.jit(function, compiler_options=options)


def current_trace() -> Any:
    # JAX 0.10 moved it.
    is_moved = hasattr(jax.extend.core, "get_opaque_trace_state")
    return (jax.extend.core if is_moved else jax.core).get_opaque_trace_state(None)


def is_traced(gradient: Any) -> bool:
    return isinstance(gradient, jax.core.Tracer)


def is_on_cpu(x: Tensor) -> bool:
    return bool(next(iter(x.devices())).platform == "cpu")


def device_name(x: Tensor) -> str:
    return f"{next(iter(x.devices())).device_kind}, JAX {jax.__version__}"


def run_once(action: Callable[[], Any]) -> Any:
    with jax.core.eval_context():
        return action()


def gradient_function(loss: Loss) -> Callable[[list[Tensor], Any], list[Tensor]]:
    return jax.grad(loss)


def may_compile(model: Any) -> bool:
    return model is None or bool(model.jit_compile and not model.run_eagerly)


def stacking_key(variable: Variable) -> None:
    """Inside a jitted step, an array costs next to nothing to pass."""


def is_worth_bundling(variable: Variable) -> bool:
    # Flattening a sharded array would gather it.
    return jax.device_count() == 1 and math.prod(variable.shape) <= 2**14


class Runner:
    """Runs a program on a store of variables, and writes back what it returns."""

    def __init__(
        self,
        program: StoreFunction,
        store: Store,
        jit_compile: bool | str,
        strategy: None,
        stacks: Stacks = (),
    ) -> None:
        self._program = jax.jit(program) if jit_compile else program
        self._store = store

    def _values(self) -> Store:
        return [{name: v.value for name, v in group.items()} for group in self._store]

    def read(self, inputs: Any = None) -> Any:
        return self._program(self._values(), inputs)[1]

    def update(
        self, gradients: list[Any], rates: Group, sparse: list[Sparse], is_summed: bool
    ) -> None:
        gradients = [dense(g) for g in gradients]
        if any(map(is_traced, gradients)):
            for variable in self._store[0].values():
                if isinstance(variable, Buffer):
                    variable.make_writable_in_trace()
        rates = {name: getattr(x, "value", x) for name, x in rates.items()}
        inputs = gradients, [None] * len(gradients), rates
        new_store, _ = self._program(self._values(), inputs)
        for variables, values in zip(self._store, new_store, strict=True):
            for name, value in values.items():
                variables[name].assign(value)
