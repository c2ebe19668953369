"""Reaches into Keras' models, losses and data adapters by their private names.

`tests/backend` checks that each name still exists.
"""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.trainers.data_adapters import (
    data_adapter_utils,
    get_data_adapter,
)

from keras_adamtype.backend.keras_private import (
    exclusion_keys,
    model_variables,
    new_train_function,
    public_class,
    set_thread_settings,
)
from keras_adamtype.backend.patches import patched
from keras_adamtype.backend.protocol import Variable
from keras_adamtype.optimizers.auto_plan import auto_rate_of

# What a call of a layer runs to build it, with a record of that call's arguments.
BUILD_METHOD = "_maybe_build"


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


def replace_optimizer(model: Any, optimizer: Any) -> None:
    """Give a copy of a model another optimizer, under each name of the old one."""
    attributes, compiled = vars(model), model.optimizer
    aliases = [k for k, x in attributes.items() if x is compiled and x is not None]
    attributes.update(dict.fromkeys(["optimizer", *aliases], optimizer))


def prepare_for_steps(model: Any, optimizer: Any, step: Any) -> None:
    """Have `train_on_batch` of a built copy of a model run `step` and `optimizer`."""
    replace_optimizer(model, optimizer)
    attributes = vars(model)
    attributes["steps_per_execution"] = 1
    for name in "_symbolic_build", "_maybe_symbolic_build":
        # It would take a batch apart to build what the batch leaves unused.
        attributes[name] = lambda **_: None
    attributes["train_function"] = new_train_function(model, step)


def copy_with_a_fixed_rate(optimizer: Any) -> Any:
    # A schedule need not have a config.
    with patched(optimizer, _learning_rate=keras.ops.ones(())):
        config = optimizer.get_config()
    if auto_rate_of(optimizer):
        del config["total_steps"], config["rate_scale"]
    fresh = public_class(optimizer).from_config(config | {"learning_rate": 1.0})
    keys, pattern = exclusion_keys(optimizer)
    if keys or pattern:
        fresh.exclude_from_weight_decay(
            var_names=[pattern.pattern] if pattern else None
        )
        fresh._exclude_from_weight_decay = set(keys)
    return fresh


def optimizer_chooser(multi_optimizer: Any) -> Any:
    return multi_optimizer._optimizer_map


def global_seeds() -> list[Variable]:
    """Return the state on which `keras.random` draws where it is given no seed."""
    found = global_state.get_global_attribute("global_seed_generator")
    return [found.state] if found else []


@contextlib.contextmanager
def private_globals(
    copy_of: Callable[[Any], Any], spare_seed_generator: Any = None
) -> Iterator[None]:
    """Use copies of Keras' global seed generator, and of its counts of names."""
    names = "global_seed_generator", "object_name_uids"
    originals = {name: global_state.get_global_attribute(name) for name in names}
    seeds = {names[0]: originals[names[0]] or spare_seed_generator}
    try:
        set_thread_settings(
            {name: copy_of(x) for name, x in (originals | seeds).items()}
        )
        yield
    finally:
        set_thread_settings(originals)


def mask_of(tensor: Any) -> Any:
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


def keeps_logits(tensor: Any) -> bool:
    """Whether a cross-entropy would be given the input of this sigmoid or softmax."""
    if keras.backend.backend() != "tensorflow":
        return False
    # The loss casts any other type, which drops them.
    return hasattr(tensor, "_keras_logits") and tensor.dtype == keras.config.floatx()


def resolved_losses(model: Any) -> list[tuple[tuple[Any, ...], Any, float | None]]:
    """Return the path of each output that has a loss, that loss, and its weight."""
    found = model._compile_loss._flat_losses if model._compile_loss else None
    return [(each.path, each.loss, each.loss_weights) for each in found or ()]


def metrics_of(model: Any, position: int) -> list[Any]:
    """Return those that `compile` has given to one output."""
    compiled = model._compile_metrics
    if compiled is None or not compiled.built:
        return []
    groups = compiled._flat_metrics, compiled._flat_weighted_metrics
    # In older releases, a group that was not given is empty.
    own = [each[position] for each in groups if position < len(each)]
    return [metric for each in own if each for metric in each.metrics]


def build_metrics(model: Any, y: Any, outputs: Any) -> None:
    if model._compile_metrics is not None and not model._compile_metrics.built:
        model._compile_metrics.build(_symbolic(y), outputs)


def options_of(loss: Any) -> dict[str, Any]:
    """Return the arguments of a loss that wraps a function.

    `get_config` would take seconds to import TensorFlow, on any back end.
    """
    return dict(loss._fn_kwargs) if hasattr(loss, "fn") else {}


def batches_in(item: Any, steps_per_execution: int) -> Iterable[Any]:
    """Return those in what JAX's iterator yields: later releases stack several."""

    if steps_per_execution == 1 or not hasattr(data_adapter_utils, "PartialBatchList"):
        return [item]
    if isinstance(item, data_adapter_utils.PartialBatchList):
        return list(item)
    count = len(next(x for x in keras.tree.flatten(item) if x is not None))
    return (
        keras.tree.map_structure(lambda x, i=i: x if x is None else x[i], item)
        for i in range(count)
    )


def _symbolic(arrays: Any) -> Any:
    def convert(x: Any) -> Any:
        # Keras would take a ragged tensor's stand-in for a dense one.
        is_kept = x is None or type(x).__name__ == "RaggedTensor"
        return x if is_kept else keras.KerasTensor(x.shape, x.dtype)

    return keras.tree.map_structure(convert, arrays)


def call_symbolically(model: Any, x: Any, training: bool) -> None:
    """Call a model on the shapes and types of `x`, which builds its layers."""
    from keras.src.backend import compute_output_spec

    mode = {"training": training} if takes_training(model) else {}
    compute_output_spec(model, _symbolic(x), **mode)


def deferred_build(layer: Any, call: Any) -> Callable[[], None]:
    """Return what builds a layer later, as a call of it would here and now.

    Args:
        layer: An unbuilt layer.
        call: Keras' record of the arguments of a call, which `_maybe_build` takes.
    """
    open_scopes = global_state.get_global_attribute("name_scope_stack") or ()
    scopes = [
        keras.name_scope(each.name, override_parent=each.override_parent)
        for each in open_scopes
    ]
    # Its tensors will be gone with their trace.
    symbolic_call = copy.copy(call)
    for name in "first_arg", "arguments_dict", "tensor_arguments_dict":
        arguments = keras.tree.map_structure(
            lambda x: _symbolic(x) if keras.ops.is_tensor(x) else x, getattr(call, name)
        )
        setattr(symbolic_call, name, arguments)

    def build() -> None:
        with contextlib.ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope)
            layer._maybe_build(symbolic_call)

    return build


def build_as_fit_does(model: Any, batch: Any) -> None:
    """Build the layers, the loss and the metrics, and not the optimizer."""
    with patched(model, optimizer=None):
        model._symbolic_build(data_batch=batch)


def build_loss(model: Any, y: Any, outputs: Any) -> None:
    if model._compile_loss is not None and not model._compile_loss.built:
        model._compile_loss.build(_symbolic(y), outputs)


def data_adapter(x: Any, y: Any, sample_weight: Any, **options: Any) -> Any:
    return get_data_adapter(x, y, sample_weight, **options)


def weights_of_classes(y: Any, class_weight: dict[int, float]) -> Any:
    return data_adapter_utils.class_weight_to_sample_weights(y, class_weight)


def pipeline_steps(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each traced function of a `tf.data.Dataset`, with its stage."""
    stages = collections.deque([dataset] if hasattr(dataset, "_functions") else [])
    while stages:
        stage = stages.popleft()
        stages += stage._inputs()
        yield from ((stage, each.function) for each in stage._functions())


def takes_training(model: Any) -> bool:
    return bool(model._call_has_training_arg)


def is_synced(model: Any) -> bool:
    return bool(getattr(model, "_jax_state_synced", True))
