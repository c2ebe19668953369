"""Makes Keras hand an optimizer all gradients at once, through its private hook."""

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
            # Keras would round the rate to floatx. A callable makes it leave the
            # variable's place empty.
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
        if self._is_adding_bfloat16:
            dtype = "bfloat16"
        elif keras.backend.standardize_dtype(dtype) in HALF_PRECISION:
            dtype = "float32"
        # Before 3.16, Keras does not lift state out of a step that builds it.
        with ops.outside_trace():
            return super().add_variable(shape, initializer, dtype, **kwargs)

    @contextlib.contextmanager
    def _storing_as(self, dtype: str) -> Iterator[None]:
        """`add_variable_from_reference`, which places a variable, takes no type."""
        self._is_adding_bfloat16 = dtype == "bfloat16"
        try:
            yield
        finally:
            self._is_adding_bfloat16 = False

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        require_training()
        if self.loss_scale_factor is not None:
            # Keras divides by the factor next, which sparse gradients do not
            # support and half precision does not survive.
            grads = [None if g is None else _dense_and_wide(g) for g in grads]
        super().apply(grads, trainable_variables)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        if keras.backend.backend() == "torch":
            # There the update works in place.
            optimizer_variables, trainable_variables = (
                [keras.ops.copy(x) for x in values]
                for values in (optimizer_variables, trainable_variables)
            )
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    def _backend_apply_gradients(self, grads: Any, trainable_variables: Any) -> None:
        self._update_all(
            by_position(self, zip(grads, trainable_variables, strict=True))
        )

    def _update_all(self, gradients: list[Any]) -> None:
        """Apply one gradient, or None, per variable that `build` was given."""
        raise NotImplementedError

    def finalize_variable_values(self, var_list: Any) -> None:
        # Keras' own needs averages of the variables' type, and would overwrite the
        # weights with zeros if no update has been made.
        if not (self.use_ema and self.built):
            return
        for variable in var_list:
            average = keras_private.base_state(
                self, self._get_variable_index(variable)
            )["average"]
            if average is not None:
                value = ops.cast(average.value, variable.dtype)
                current = keras.ops.convert_to_tensor(variable)
                variable.assign(ops.where(self.iterations > 0, value, current))


def by_position(optimizer: Any, pairs: Iterable[Any]) -> list[Any]:
    """Return one gradient, or None, per variable that `build` was given."""
    gradients: list[Any] = [None] * len(optimizer._trainable_variables)
    for gradient, variable in pairs:
        i = keras_private.position(optimizer, variable)
        if gradients[i] is not None:
            # A variable that is listed twice, as shared weights can be.
            gradient = _dense_and_wide(gradients[i]) + _dense_and_wide(gradient)
        gradients[i] = gradient
    return gradients


def _dense_and_wide(gradient: Any) -> Any:
    gradient = ops.dense(gradient)
    is_half = keras.backend.standardize_dtype(gradient.dtype) in HALF_PRECISION
    return ops.cast(gradient, "float32") if is_half else gradient
