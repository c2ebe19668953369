"""Makes Keras hand an optimizer all gradients at once. Each update starts here.

Keras' `apply` checks the gradients and builds the optimizer. It then calls the private
hook `_backend_apply_gradients`, which would update one variable after another. We
override that hook to call `_update_all` once, with every gradient.

`GeneralizedAdam._update_all` passes them to a runner, which updates the whole store
(the optimizer's state and the weights, in one group per variable) with one program.
That lets the update be one compiled call, join small variables into stacks, and sum the
convergence terms over all variables. `backend/__init__.py` gives the whole path.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops, require_training
from keras_adamtype.backend.protocol import Variable

HALF_PRECISION = ("float16", "bfloat16")


class WholeUpdateOptimizer(keras.optimizers.Optimizer):
    """An optimizer that updates all variables in one call, with float32 state.

    It takes over what Keras does variable by variable and differently per back
    end: summing replicas, accumulation, clipping, weight decay and averaging.
    """

    _is_adding_bfloat16: bool = False

    def __init__(self, learning_rate: Any, **kwargs: Any) -> None:
        if keras.config.floatx() in HALF_PRECISION and not callable(learning_rate):
            # Keras would round the learning rate to floatx. Given any callable, such
            # as `float`, it creates no variable, so ours takes that variable's place.
            super().__init__(learning_rate=float, **kwargs)
            self._learning_rate = self.add_variable(
                (),
                keras.initializers.Constant(learning_rate),
                aggregation="only_first_replica",
                name="learning_rate",
            )
        else:
            super().__init__(learning_rate=learning_rate, **kwargs)

    def add_variable(
        self, shape: Any, initializer: Any = "zeros", dtype: Any = None, **kwargs: Any
    ) -> Variable:
        """Add optimizer state, in float32 where Keras would use half precision."""
        if self._is_adding_bfloat16:
            dtype = "bfloat16"
        elif keras.backend.standardize_dtype(dtype) in HALF_PRECISION:
            dtype = "float32"
        # Before 3.16, Keras does not lift state out of a step that builds it.
        with ops.outside_trace():
            return super().add_variable(shape, initializer, dtype, **kwargs)

    @contextlib.contextmanager
    def _storing_as(self, dtype: str) -> Iterator[None]:
        """Add state as bfloat16 within this context, if `dtype` is "bfloat16".

        Keras' `add_variable_from_reference`, which puts state on the device of its
        variable, has no argument for the type.
        """
        self._is_adding_bfloat16 = dtype == "bfloat16"
        try:
            yield
        finally:
            self._is_adding_bfloat16 = False

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Update the variables. This is Keras' `apply`, with safe loss scaling."""
        require_training()
        if self.loss_scale_factor is not None:
            # Keras divides by the factor next, which sparse gradients do not
            # support and half precision does not survive.
            grads = [None if g is None else _dense_and_wide(g) for g in grads]
        super().apply(grads, trainable_variables)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        """Return the updated variables and state, and leave the given ones alone."""
        if keras.backend.backend() == "torch":
            # On PyTorch, the update works in place.
            optimizer_variables = [keras.ops.copy(x) for x in optimizer_variables]
            trainable_variables = [keras.ops.copy(x) for x in trainable_variables]
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def _backend_apply_gradients(self, grads: Any, trainable_variables: Any) -> None:
        """Replace Keras' loop over the variables by one call of `_update_all`."""
        self._update_all(
            by_position(self, zip(grads, trainable_variables, strict=True))
        )

    def _update_all(self, gradients: list[Any]) -> None:
        """Apply one gradient, or None, per variable that `build` was given."""
        raise NotImplementedError

    def finalize_variable_values(self, var_list: Any) -> None:
        """With `use_ema`, set the weights to their moving averages, as `fit` ends."""
        # Keras' own needs averages of the variables' type, and would overwrite the
        # weights with zeros if no update has been made.
        if not (self.use_ema and self.built):
            return
        for variable in var_list:
            position = self._get_variable_index(variable)
            average = keras_private.base_state(self, position)["average"]
            if average is not None:
                value = ops.cast(average.value, variable.dtype)
                current = keras.ops.convert_to_tensor(variable)
                variable.assign(ops.where(self.iterations > 0, value, current))


def by_position(optimizer: Any, pairs: Iterable[Any]) -> list[Any]:
    """Turn (gradient, variable) pairs into a gradient, or None, per built variable."""
    gradients: list[Any] = [None] * len(optimizer._trainable_variables)
    for gradient, variable in pairs:
        i = keras_private.position(optimizer, variable)
        if gradients[i] is not None:
            # A variable that is listed twice, as shared weights can be.
            gradient = _dense_and_wide(gradients[i]) + _dense_and_wide(gradient)
        gradients[i] = gradient
    return gradients


def _dense_and_wide(gradient: Any) -> Any:
    """Return the gradient as a dense tensor of at least 32 bits."""
    gradient = ops.dense(gradient)
    is_half = keras.backend.standardize_dtype(gradient.dtype) in HALF_PRECISION
    return ops.cast(gradient, "float32") if is_half else gradient
