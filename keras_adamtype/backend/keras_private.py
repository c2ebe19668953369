"""Reaches into Keras' objects. `tests/backend` checks that each name still exists."""

import contextlib
import functools
from typing import Any

import keras

from keras_adamtype.backend.types import Group, Variable


def batch_counter(optimizer: Any) -> Variable:
    """Return the count of calls to `apply`, which includes accumulating ones."""
    return optimizer._iterations


def model_variables(optimizer: Any) -> list[Variable]:
    return list(optimizer._trainable_variables)


def position(optimizer: Any, variable: Variable) -> int:
    return int(optimizer._get_variable_index(variable))


def weight_decay_exclusions(optimizer: Any) -> tuple[list[Variable], list[str]]:
    """Return the arguments that `exclude_from_weight_decay` got, as far as known."""
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    variables = model_variables(optimizer) if optimizer.built else []
    excluded = [v for v in variables if optimizer._var_key(v) in keys]
    return excluded, [pattern.pattern] if pattern else []


def copy_excluded_variables(source: Any, target: Any) -> None:
    """Before it is built, an optimizer knows them only by their keys."""
    keys = getattr(source, "_exclude_from_weight_decay", ())
    target._exclude_from_weight_decay = set(keys)


def strategy(optimizer: Any) -> Any:
    return getattr(optimizer, "_distribution_strategy", None)


def strategy_scope(optimizer: Any) -> contextlib.AbstractContextManager[Any]:
    """Return the scope in which the optimizer was made."""
    found = strategy(optimizer)
    return found.scope() if found else contextlib.nullcontext()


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
        "_average_gradients": "mean",
        "_m": "momentum",
        "_u": "u",
    }
    lists = {
        ours: getattr(optimizer, theirs)
        for theirs, ours in names.items()
        if hasattr(optimizer, theirs)
    }
    return {name: variables[index] for name, variables in lists.items() if variables}


def new_train_function(model: Any, step: Any, extra_metrics: int = 0) -> Any:
    """Return `step` as Keras would compile it, with more values after the metrics."""
    sync_state(model)
    overrides = {"train_step": step, "train_function": None}
    if extra_metrics:
        shardings = model._get_state_sharding_spec

        def extended() -> Any:
            *others, metrics = shardings()
            return (*others, [*metrics, *[None] * extra_metrics])

        overrides["_get_state_sharding_spec"] = extended
    own = {name: x for name, x in vars(model).items() if name in overrides}
    vars(model).update(overrides)
    try:
        model.make_train_function()
        return model.train_function
    finally:
        for name in overrides:
            del vars(model)[name]
        vars(model).update(own)


def remake_train_function(model: Any) -> None:
    """Give `model` a train function that has not been traced yet."""
    # JAX caches traces by function, and two bound methods compare equal.
    step = functools.wraps(model.train_step)(functools.partial(model.train_step))
    model.train_function = new_train_function(model, step)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def sync_state(model: Any) -> None:
    """On JAX, give the variables the values that `fit` holds for them."""
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()


def restored_epoch(model: Any) -> int | None:
    """Return the epoch at which `BackupAndRestore` makes `fit` start."""
    epoch: int | None = model._initial_epoch
    return epoch


def file_attributes(store: Any) -> Any:
    """Return the attributes of an entry in a weights file. Loading ignores them."""
    return getattr(getattr(store, "_h5_entry_group", None), "attrs", {})
