"""Every use of Keras' private API. `tests/backend` checks that each still exists."""

import functools
import sys
from typing import Any

import keras

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Group, Variable

HALF_PRECISION = ("float16", "bfloat16")


def batch_counter(optimizer: Any) -> Variable:
    """Return the count of calls to `apply`, which includes accumulating ones."""
    return optimizer._iterations


def model_variables(optimizer: Any) -> list[Variable]:
    return list(optimizer._trainable_variables)


def strategy(optimizer: Any) -> Any:
    return getattr(optimizer, "_distribution_strategy", None)


def decays(optimizer: Any, variable: Variable) -> bool:
    return bool(optimizer.weight_decay and optimizer._use_weight_decay(variable))


def has_fixed_learning_rate(optimizer: Any) -> bool:
    return isinstance(optimizer._learning_rate, keras.Variable)


def learning_rate_source(optimizer: Any) -> Any:
    """Return the variable, schedule or callable behind the learning rate."""
    return optimizer._learning_rate


def base_state(optimizer: Any, index: int) -> Group:
    """Return the variables that Keras itself keeps for one model variable."""
    state = {}
    if optimizer.use_ema:
        state["average"] = optimizer._model_variables_moving_average[index]
    if optimizer.gradient_accumulation_steps:
        state["accumulator"] = optimizer._accumulated_gradients[index]
    return state


def public_class(optimizer: Any) -> type:
    """Return the class that was called: on PyTorch, Keras swaps in a subclass."""
    cls = type(optimizer)
    is_swapped = cls.__module__.startswith("keras.src.backend.torch.")
    return getattr(keras.optimizers, cls.__name__) if is_swapped else cls


def builtin_state(optimizer: Any, index: int) -> Group:
    """Return the moments of a built-in optimizer, under this package's names."""
    names = {
        "_momentums": "momentum",
        "momentums": "momentum",
        "_velocities": "v",
        "_velocity_hats": "v_hat",
        "_accumulators": "square_sum",
    }
    lists = {
        ours: getattr(optimizer, theirs)
        for theirs, ours in names.items()
        if hasattr(optimizer, theirs)
    }
    return {name: variables[index] for name, variables in lists.items() if variables}


def copy_weight_decay_exclusions(source: Any, target: Any) -> None:
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def remake_train_function(model: Any) -> None:
    """Give `model` a train function that has not been traced yet."""
    # JAX caches traces by function, and two bound methods compare equal.
    own = vars(model).get("train_step")
    vars(model)["train_step"] = functools.wraps(model.train_step)(
        functools.partial(model.train_step)
    )
    try:
        model.make_train_function(force=True)
    finally:
        del vars(model)["train_step"]
        if own is not None:
            vars(model)["train_step"] = own


class UnshuffledDataset(keras.utils.PyDataset):
    """A `PyDataset` whose batches `fit` takes in order, even with `shuffle=True`."""

    @property
    def workers(self) -> int:
        # A dataset has no way to refuse shuffling, or to see it. But Keras' adapter
        # reads this property as it is set up, which lets us switch shuffling off.
        adapter = sys._getframe(1).f_locals.get("self")
        if getattr(adapter, "py_dataset", None) is self:
            adapter.shuffle = False  # type: ignore[union-attr]
        return 1


class WholeUpdateOptimizer(keras.optimizers.Optimizer):
    """An optimizer that updates all variables in one call, with float32 state.

    It takes over what Keras does variable by variable and differently per back
    end: summing replicas, accumulation, clipping, weight decay and averaging.
    """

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
        if keras.backend.standardize_dtype(dtype) in HALF_PRECISION:
            dtype = "float32"
        # Before 3.16, Keras does not lift state out of a step that builds it.
        with ops.outside_trace():
            return super().add_variable(shape, initializer, dtype, **kwargs)

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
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
        gradients: list[Any] = [None] * len(self._trainable_variables)
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            gradients[self._get_variable_index(variable)] = gradient
        self._update_all(gradients)

    def _update_all(self, gradients: list[Any]) -> None:
        """Apply one gradient, or None, per variable that `build` was given."""
        raise NotImplementedError

    def finalize_variable_values(self, var_list: Any) -> None:
        # Keras' own needs averages of the variables' type, and would overwrite the
        # weights with zeros if no update has been made.
        if not (self.use_ema and self.built):
            return
        for variable in var_list:
            average = base_state(self, self._get_variable_index(variable))["average"]
            if average is not None:
                value = ops.cast(average.value, variable.dtype)
                current = keras.ops.convert_to_tensor(variable)
                variable.assign(ops.where(self.iterations > 0, value, current))


def _dense_and_wide(gradient: Any) -> Any:
    gradient = ops.dense(gradient)
    is_half = keras.backend.standardize_dtype(gradient.dtype) in HALF_PRECISION
    return ops.cast(gradient, "float32") if is_half else gradient
