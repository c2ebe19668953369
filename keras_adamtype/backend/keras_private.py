"""The core's uses of Keras' private attributes, each behind a function.

`tests/backend/test_private_api.py` checks that every such name still exists.
"""

import contextlib
import sys
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.trainers.data_adapters import array_slicing

from keras_adamtype.backend.patches import patched
from keras_adamtype.backend.protocol import Context, Group, Step, Variable


def batch_counter(optimizer: Any) -> Variable:
    """Return the count of calls to `apply`, which includes accumulating ones."""
    return optimizer._iterations


def model_variables(optimizer: Any) -> list[Variable]:
    """Return the variables that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def position(optimizer: Any, variable: Variable) -> int:
    """Return the index of `variable` among the optimizer's `model_variables`."""
    return int(optimizer._get_variable_index(variable))


def weight_decay_exclusions(optimizer: Any) -> tuple[list[Variable], list[str]]:
    """Return the arguments that `exclude_from_weight_decay` got, as far as known."""
    keys, pattern = exclusion_keys(optimizer)
    variables = model_variables(optimizer) if optimizer.built else []
    excluded = [v for v in variables if optimizer._var_key(v) in keys]
    return excluded, [pattern.pattern] if pattern else []


def copy_excluded_variables(source: Any, target: Any) -> None:
    """Exclude from `target`'s weight decay the variables that `source` excludes.

    This works before `source` is built, when it knows them only by their keys.
    """
    target._exclude_from_weight_decay = set(exclusion_keys(source)[0])


def exclusion_keys(optimizer: Any) -> tuple[Any, Any]:
    """Return the keys of the variables excluded from decay, and the names' pattern."""
    # Keras sets these names only once something is excluded.
    if not any("exclude_from" in k and "cache" not in k for k in vars(optimizer)):
        return (), None
    return (
        optimizer._exclude_from_weight_decay,
        optimizer._exclude_from_weight_decay_pattern,
    )


def strategy(optimizer: Any) -> Any:
    """Return the optimizer's TensorFlow strategy, or None on another back end."""
    is_tensorflow = keras.backend.backend() == "tensorflow"
    return optimizer._distribution_strategy if is_tensorflow and optimizer else None


def strategy_scope(optimizer: Any) -> Context:
    """Return the scope of the strategy under which the optimizer was created."""
    found = strategy(optimizer)
    return found.scope() if found else contextlib.nullcontext()


def beside_the_counter(optimizer: Any) -> Context:
    """Return a context in which new variables go to the optimizer's own device."""
    counter = batch_counter(optimizer).value
    if strategy(optimizer) is None or counter._distribute_strategy is not None:
        return contextlib.nullcontext()
    scope: Context = keras.device(counter.device)
    return scope


def may_decay(optimizer: Any, variable: Variable) -> bool:
    """Whether `exclude_from_weight_decay` leaves this variable to be decayed."""
    return bool(optimizer._use_weight_decay(variable))


def has_fixed_learning_rate(optimizer: Any) -> bool:
    """Whether the learning rate is a variable, and not a schedule or a callable."""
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


def public_class(optimizer: Any) -> Any:
    """Return the class that was called: on PyTorch, Keras swaps in a subclass."""
    cls = type(optimizer)
    is_swapped = cls.__module__.startswith("keras.src.backend.torch.")
    return getattr(keras.optimizers, cls.__name__) if is_swapped else cls


def new_train_function(model: Any, step: Step, extra_metrics: int = 0) -> Any:
    """Have Keras compile `step` into a train function, and leave the model as it is.

    Args:
        model: The model whose compile settings apply.
        step: What to compile in place of `model.train_step`.
        extra_metrics: On JAX, how many values follow the metrics in the step's state.
    """
    sync_state(model)
    overrides: dict[str, Any] = {"train_step": step, "train_function": None}
    if extra_metrics:
        shardings = model._get_state_sharding_spec

        def shardings_with_extras() -> Any:
            *others, metrics = shardings()
            return (*others, [*metrics, *[None] * extra_metrics])

        overrides["_get_state_sharding_spec"] = shardings_with_extras
    with contextlib.ExitStack() as undo:
        undo.enter_context(patched(model, **overrides))
        if keras.config.is_nnx_enabled():
            # Keras would bypass `step`, only because NNX cannot compile a method.
            trainer = sys.modules["keras.src.backend.jax.trainer"]
            undo.enter_context(patched(trainer, is_nnx_enabled=lambda: False))
        model.make_train_function()
        return model.train_function


def thread_settings() -> dict[str, Any]:
    """Return the settings of `keras.config` that Keras keeps for each thread."""
    names = "dtype_policy", "flash_attention"
    return {name: global_state.get_global_attribute(name) for name in names}


def set_thread_settings(settings: dict[str, Any]) -> None:
    """Give this thread the `thread_settings` of another."""
    vars(global_state.GLOBAL_STATE_TRACKER).update(settings)


def all_layers(model: Any) -> list[Any]:
    """Return the model itself and its layers, at any depth."""
    return list(model._flatten_layers())


def custom_layers(model: Any) -> list[Any]:
    """Return the layers that are not Keras' own, and so may hold untracked state."""
    return [x for x in all_layers(model) if not type(x).__module__.startswith("keras.")]


def own_weights(layer: Any) -> list[Variable]:
    """Return the layer's trainable weights, even if frozen, without its sublayers'."""
    return list(layer._trainable_variables)


def sync_state(model: Any) -> None:
    """On JAX, give the variables the values that `fit` holds for them."""
    if model is not None and keras.backend.backend() == "jax":
        # Older releases have only the second name.
        (getattr(model, "state_sync", None) or model.jax_state_sync)()


def restored_epoch(model: Any) -> int | None:
    """Return the epoch at which `BackupAndRestore` makes `fit` start."""
    epoch: int | None = model._initial_epoch
    return epoch


def file_attributes(store: Any) -> Any:
    """Return the HDF5 attributes of an entry in a weights file, which Keras ignores.

    Here `store` is what Keras passes to `save_own_variables`. Other formats give `{}`.
    """
    is_h5 = type(store).__name__.endswith("H5IOStore")
    return getattr(store._h5_entry_group, "attrs", {}) if is_h5 else {}


def is_array(x: Any) -> bool:
    """Whether `fit` would slice `x` into batches, as it does a NumPy array."""
    return bool(array_slicing.can_slice_array(x))


def is_stateless() -> bool:
    """Whether a `keras.StatelessScope` is open, in which variables are not written."""
    return bool(in_stateless_scope())
