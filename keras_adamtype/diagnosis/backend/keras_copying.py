"""What copying Keras' own objects takes beyond copying their attributes.

Like `model_private`, it uses private names, and `tests/backend` checks that they exist.
"""

from typing import Any

import keras

from keras_adamtype.backend.patches import CACHE_ATTRIBUTE, unpatched_attributes
from keras_adamtype.diagnosis.backend.protocol import Copier

# What a model has compiled or kept from an earlier `fit`. The copy makes its own.
_LEFT_BEHIND = (
    "train_function",
    "test_function",
    "predict_function",
    "history",
    "ddp_model",
    "_jax_state",
    "_eval_epoch_iterator",
    "_compile_config",
    CACHE_ATTRIBUTE,
)
# These lead on to every other model that shares a layer, and no call reads them.
_GRAPH_EDGES = "_inbound_nodes", "_outbound_nodes"
_STEPPING_METHODS = "build", "apply", "apply_gradients", "stateless_apply"


def is_keras_object(x: Any) -> bool:
    """Whether `x` is a layer, a model, another operation, a loss or a metric."""
    kinds = keras.Operation, keras.Loss, keras.Metric
    return isinstance(x, kinds)


def copy_keras_object(original: Any, copier: Copier) -> Any:
    """Copy a layer, a model, a loss or a metric."""
    attributes = vars(original)
    overrides: dict[str, Any] = {
        name: list(attributes.get(name, ())) for name in _GRAPH_EDGES
    }
    if isinstance(original, keras.Model):
        overrides |= dict.fromkeys(_LEFT_BEHIND)
        overrides["_jax_state_synced"] = True
    if isinstance(original, keras.Layer):
        # They belong to the last call, and may be tensors of a finished trace.
        overrides |= {"_losses": [], "_loss_ids": set()}
    return copier.copy_instance(original, **overrides | checkpoint_links(original))


def checkpoint_links(original: Any) -> dict[str, Any]:
    """Return empty values for TensorFlow's record of every object ever assigned."""
    return {
        name: type(value)()
        for name, value in getattr(original, "__dict__", {}).items()
        if name.startswith("_self_") and isinstance(value, list | dict)
    }


def idle_optimizer(original: Any, copier: Copier) -> Any:
    """Return a copy that tells the optimizer's settings, and refuses to step.

    It shares the slots, which are as large as the model, and copies only the scalars.
    """

    def copy_if_small(value: Any) -> Any:
        """Copy a scalar variable, an inner optimizer or a callable. Share the rest."""
        if isinstance(value, list):
            return [
                copy_if_small(x) if isinstance(x, keras.Optimizer) else x for x in value
            ]
        is_scalar = isinstance(value, keras.Variable) and not value.ndim
        is_a_part = isinstance(value, keras.Optimizer) or callable(value)
        return copier.copy(value) if is_scalar or is_a_part else value

    duplicate = copier.remember(original, object.__new__(type(original)))
    attributes = unpatched_attributes(original)
    vars(duplicate).update({k: copy_if_small(x) for k, x in attributes.items()})
    refuse = copier.unavailable(f"the optimizer {original.name}")
    vars(duplicate).update(dict.fromkeys(_STEPPING_METHODS, refuse))
    return duplicate


def renew_keys(copier: Copier) -> None:
    """Make the tables that Keras keys by `id` refer to the copies."""
    pairs = copier.pairs()
    variables = [pair for pair in pairs if isinstance(pair[0], keras.Variable)]
    for original, duplicate in pairs:
        if isinstance(original, keras.Optimizer):
            if excluded := vars(original).get("_exclude_from_weight_decay"):
                key = original._var_key
                new_keys = {key(new) for old, new in variables if key(old) in excluded}
                vars(duplicate)["_exclude_from_weight_decay"] = new_keys
        elif is_keras_object(original) and "_tracker" in vars(original):
            tracker = duplicate._tracker
            stores = tracker.config.items()
            tracker.stored_ids = {k: set(map(id, store)) for k, (_, store) in stores}
