"""Reaches into Keras' objects. `tests/backend` checks that each name still exists."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope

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
    keys, pattern = _exclusions(optimizer)
    variables = model_variables(optimizer) if optimizer.built else []
    excluded = [v for v in variables if optimizer._var_key(v) in keys]
    return excluded, [pattern.pattern] if pattern else []


def copy_excluded_variables(source: Any, target: Any) -> None:
    """Before it is built, an optimizer knows them only by their keys."""
    target._exclude_from_weight_decay = set(_exclusions(source)[0])


def _exclusions(optimizer: Any) -> tuple[Any, Any]:
    # Keras sets these names only once something is excluded.
    if not any("exclude_from" in k and "cache" not in k for k in vars(optimizer)):
        return (), None
    return (
        optimizer._exclude_from_weight_decay,
        optimizer._exclude_from_weight_decay_pattern,
    )


def strategy(optimizer: Any) -> Any:
    is_tensorflow = keras.backend.backend() == "tensorflow"
    return optimizer._distribution_strategy if is_tensorflow else None


def strategy_scope(optimizer: Any) -> contextlib.AbstractContextManager[Any]:
    """Return the scope in which the optimizer was made."""
    found = strategy(optimizer)
    return found.scope() if found else contextlib.nullcontext()


def beside_the_counter(optimizer: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which new variables go to the optimizer's own device."""
    found, counter = strategy(optimizer), batch_counter(optimizer).value
    if found is None or counter._distribute_strategy is not None:
        return contextlib.nullcontext()
    scope: contextlib.AbstractContextManager[Any] = keras.device(counter.device)
    return scope


def is_stateless() -> bool:
    return bool(in_stateless_scope())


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


def start_the_averages(optimizer: Any) -> None:
    """Before any update they are zeros, which `fit` would write over the weights."""
    if (
        optimizer.use_ema
        and optimizer.built
        and not keras.ops.convert_to_numpy(optimizer.iterations)
    ):
        averages = optimizer._model_variables_moving_average
        for variable, average in zip(model_variables(optimizer), averages, strict=True):
            if average is not None:
                average.assign(keras.ops.copy(variable))


def public_class(optimizer: Any) -> Any:
    """Return the class that was called: on PyTorch, Keras swaps in a subclass."""
    cls = type(optimizer)
    is_swapped = cls.__module__.startswith("keras.src.backend.torch.")
    return getattr(keras.optimizers, cls.__name__) if is_swapped else cls


def builtin_state(optimizer: Any, index: int) -> Group:
    """Return the moments of a built-in optimizer, under this package's names."""
    adam = {"momentum": "_momentums", "v": "_velocities"}
    if getattr(optimizer, "amsgrad", False):
        adam["v_hat"] = "_velocity_hats"
    names = {
        "SGD": {"momentum": "momentums"},
        "Adagrad": {"square_sum": "_accumulators"},
        "RMSprop": {"v": "_velocities", "mean": "_average_gradients"},
        "Adamax": {"momentum": "_m", "u": "_u"},
    }.get(public_class(optimizer).__name__, adam)
    lists = {ours: getattr(optimizer, theirs) for ours, theirs in names.items()}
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
    with _overriding(model, overrides):
        model.make_train_function()
        return model.train_function


@contextlib.contextmanager
def _overriding(owner: Any, overrides: dict[str, Any]) -> Iterator[None]:
    """Set attributes for a while, unseen by Keras' tracking of them."""
    own = {name: x for name, x in vars(owner).items() if name in overrides}
    vars(owner).update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del vars(owner)[name]
        vars(owner).update(own)


def training_with(
    model: Any, optimizer: Any
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which single steps are compiled anew, for this optimizer."""
    sync_state(model)
    overrides = {
        "optimizer": optimizer,
        "train_function": None,
        "steps_per_execution": 1,
    }
    if keras.backend.backend() == "jax":
        # A step that is interrupted leaves values there, for the next call to take up.
        overrides |= {"_jax_state": None, "_jax_state_synced": True}
    return _overriding(model, overrides)


def copy_with_a_fixed_rate(optimizer: Any) -> Any:
    # A schedule need not have a config.
    with _overriding(optimizer, {"_learning_rate": keras.ops.ones(())}):
        config = optimizer.get_config()
    copy = public_class(optimizer).from_config(config | {"learning_rate": 1.0})
    keys, pattern = _exclusions(optimizer)
    if keys or pattern:
        copy.exclude_from_weight_decay(var_names=[pattern.pattern] if pattern else None)
        copy._exclude_from_weight_decay = set(keys)
    return copy


def optimizer_chooser(multi_optimizer: Any) -> Any:
    return multi_optimizer._optimizer_map


def global_seeds() -> list[Variable]:
    """Return the state on which `keras.random` draws where it is given no seed."""
    from keras.src.backend.common.global_state import get_global_attribute

    found = get_global_attribute("global_seed_generator")
    return [found.state] if found else []


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def forward_state(model: Any) -> list[Variable]:
    """Return what a forward pass may change: statistics and seeds, no frozen weight."""
    weights = {id(v) for each in all_layers(model) for v in each._trainable_variables}
    return [v for v in model.variables if id(v) not in weights]


def own_weights(layer: Any) -> list[Variable]:
    """Return those that it would train if it were not frozen."""
    return list(layer._trainable_variables)


def mask_of(tensor: Any) -> Any:
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


def keeps_logits(tensor: Any) -> bool:
    """Whether a cross-entropy would be given the input of this sigmoid or softmax."""
    return keras.backend.backend() == "tensorflow" and hasattr(tensor, "_keras_logits")


def resolved_losses(model: Any) -> list[tuple[tuple[Any, ...], Any, float | None]]:
    """Return the path of each output that has a loss, that loss, and its weight."""
    found = model._compile_loss._flat_losses if model._compile_loss else None
    return [(each.path, each.loss, each.loss_weights) for each in found or ()]


def options_of(loss: Any) -> dict[str, Any]:
    """Return the arguments of a loss that wraps a function."""
    return dict(loss._fn_kwargs)


def batches_in(item: Any, steps_per_execution: int) -> list[Any]:
    """Return those in what JAX's iterator yields: later releases stack several."""
    from keras.src.trainers.data_adapters import data_adapter_utils

    if steps_per_execution == 1 or not hasattr(data_adapter_utils, "PartialBatchList"):
        return [item]
    if isinstance(item, data_adapter_utils.PartialBatchList):
        return list(item)
    count = len(next(x for x in keras.tree.flatten(item) if x is not None))
    return [
        keras.tree.map_structure(lambda x, i=i: x if x is None else x[i], item)
        for i in range(count)
    ]


def build_for(model: Any, x: Any) -> None:
    """Build the layers, which on TensorFlow `fit` leaves to the first step."""
    from keras.src.backend import compute_output_spec

    if not all(layer.built for layer in all_layers(model)):
        symbolic = keras.tree.map_structure(
            lambda a: a if a is None else keras.KerasTensor(a.shape, a.dtype), x
        )
        compute_output_spec(model, symbolic)


def build_loss(model: Any, y: Any, outputs: Any) -> None:
    if model._compile_loss is not None and not model._compile_loss.built:
        model._compile_loss.build(y, outputs)


def takes_training(model: Any) -> bool:
    return bool(model._call_has_training_arg)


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
    """Return the attributes of an entry in a weights file. Loading ignores them."""
    is_h5 = type(store).__name__.endswith("H5IOStore")
    return getattr(store._h5_entry_group, "attrs", {}) if is_h5 else {}
