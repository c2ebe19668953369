"""`from_keras`: the equivalent of a built-in Keras optimizer, with its state."""

import warnings
from typing import Any

import keras

from keras_adamtype.backend import keras_private
from keras_adamtype.optimizers import rules
from keras_adamtype.optimizers.algorithm import LEAST_RATE
from keras_adamtype.optimizers.auto_plan import auto_rate_of
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.optimizers.stock import state_by_variable

_builtin = keras.optimizers
# The arguments that every optimizer has, in Keras and here, with the same meaning.
_SHARED_ARGUMENTS = (
    "weight_decay",
    "clipnorm",
    "global_clipnorm",
    "clipvalue",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "loss_scale_factor",
    "gradient_accumulation_steps",
)


def from_keras(optimizer: Any, **kwargs: Any) -> keras.Optimizer:
    """Return the optimizer of this package that takes the same steps as `optimizer`.

    If `optimizer` is built, its state and step count are copied, so training goes on
    along the same trajectory. `optimizer` itself is not changed.

    ```python
    model.compile(optimizer=from_keras(model.optimizer), loss=...)
    ```

    Args:
        optimizer: A Keras `Adam`, `AdamW`, `Adamax`, `RMSprop`, `Adagrad` or `SGD`,
            its name, one of ours, or a `LossScaleOptimizer` around any of those.
        **kwargs: Arguments of the new optimizer, such as `guard=True`.

    Raises:
        ValueError: If the optimizer or one of its options has no equivalent.
    """
    source = _builtin.get(optimizer)
    if isinstance(source, GeneralizedAdam) and not kwargs:
        return source
    with keras_private.strategy_scope(source):
        if isinstance(source, GeneralizedAdam):
            return _copy_with_changes(source, kwargs)
        if isinstance(source, _builtin.LossScaleOptimizer):
            return _with_loss_scale(
                source, from_keras(source.inner_optimizer, **kwargs)
            )
        rule, arguments = _equivalent(source)
        _warn_of_differences(source)
        arguments |= {name: getattr(source, name) for name in _SHARED_ARGUMENTS}
        target = rule(
            **{"learning_rate": _learning_rate_argument(source), **arguments, **kwargs}
        )
        target.exclude_from_weight_decay(*keras_private.weight_decay_exclusions(source))
        keras_private.copy_excluded_variables(source, target)
        if source.built:
            _copy_state(source, target)
        return target


def is_convertible(optimizer: Any) -> bool:
    """Return whether `from_keras` has an equivalent for one of Keras' optimizers."""
    try:
        _equivalent(optimizer)
    except ValueError:
        return False
    return True


def _copy_with_changes(
    source: GeneralizedAdam, changes: dict[str, Any]
) -> GeneralizedAdam:
    """Return a copy of one of our optimizers, with its state and changed arguments."""
    config = source.get_config() | {"learning_rate": _learning_rate_argument(source)}
    if "beta_1" in config:
        config["beta_1"] = source.beta_1
    target: GeneralizedAdam = type(source).from_config(config | changes)
    if source.built:
        target.build(keras_private.model_variables(source))
    # This also carries over state that an unbuilt `source` has loaded.
    state: dict[str, Any] = {}
    source.save_own_variables(state)
    target.load_own_variables(state)
    if "learning_rate" in changes and keras_private.has_fixed_learning_rate(target):
        target.learning_rate = changes["learning_rate"]
    return target


def _equivalent(source: Any) -> tuple[type[GeneralizedAdam], dict[str, Any]]:
    """Return our class that steps as a Keras optimizer does, and the arguments for it.

    Raises:
        ValueError: If there is no such class.
    """
    # Not `isinstance`: a subclass may have an update of its own.
    match keras_private.public_class(source):
        case _builtin.Adam | _builtin.AdamW:
            names: tuple[str, ...] = ("beta_1", "beta_2", "epsilon")
            arguments = {name: getattr(source, name) for name in names}
            rule = rules.AMSGrad if source.amsgrad else rules.Adam
            return rule, {**arguments, "bias_correction": True}
        case _builtin.Adamax:
            names = ("beta_1", "beta_2", "epsilon")
            return rules.Adamax, {name: getattr(source, name) for name in names}
        case _builtin.RMSprop if source.centered or source.momentum:
            names = ("rho", "momentum", "epsilon", "centered")
            return rules.RMSprop, {name: getattr(source, name) for name in names}
        case _builtin.RMSprop:
            arguments = {"epsilon": 0, "root_epsilon": source.epsilon}
            return rules.RMSProp, {"beta_2": source.rho, **arguments}
        case _builtin.Adagrad:
            # Keras adds ε under the root, where it is more of the initial value.
            start = source.initial_accumulator_value + source.epsilon
            return rules.AdaGrad, {"epsilon": 0, "initial_accumulator_value": start}
        case _builtin.SGD if source.momentum:
            arguments = {"beta_1": source.momentum, "nesterov": bool(source.nesterov)}
            return rules.HeavyBall, {**arguments, "sum_gradients": True}
        case _builtin.SGD:
            return rules.SGD, {}
    raise ValueError(
        "`from_keras` converts Keras' own Adam, AdamW, Adamax, RMSprop, Adagrad and "
        "SGD. `ConvergenceMonitor` watches any optimizer as it is. "
        f"Received: {type(source).__module__}.{type(source).__name__}"
    )


def _warn_of_differences(source: Any) -> None:
    """Warn of settings under which the converted optimizer will not match Keras'."""
    has_momentum = isinstance(source, _builtin.SGD) and source.momentum
    if has_momentum and not keras_private.has_fixed_learning_rate(source):
        warnings.warn(
            "With `momentum` and a changing `learning_rate`, the steps will differ: "
            "Keras keeps past rates in its momentum, and ours uses the latest.",
            stacklevel=3,
        )
    if source.use_ema and source.gradient_accumulation_steps:
        warnings.warn(
            "With `use_ema` and `gradient_accumulation_steps`, the averages differ: "
            "Keras advances them on every batch, and keras_adamtype on every update.",
            stacklevel=3,
        )


def _learning_rate_argument(source: Any) -> Any:
    """Return the `learning_rate` that gives a new optimizer the rate of `source`."""
    if auto_rate_of(source):
        return "auto"
    if keras_private.has_fixed_learning_rate(source):
        return float(source.learning_rate.numpy())
    return keras_private.learning_rate_source(source)


def _copy_state(source: Any, target: GeneralizedAdam) -> None:
    """Build `target`, and give it the step count and the state of a Keras optimizer."""
    target.build(keras_private.model_variables(source))
    shared, *groups = target._runtime.store
    shared["calls"].assign(keras_private.batch_counter(source).numpy())
    rate = float(keras.ops.convert_to_numpy(source.learning_rate))
    if target.keeps_past_rates and target.beta_1:
        rate = max(rate, LEAST_RATE)
        shared["rate"].assign(rate)
    for index, theirs in enumerate(state_by_variable(source)):
        group = groups[index]
        theirs |= keras_private.base_state(source, index)
        for name in group.keys() & theirs.keys():
            value = theirs[name].numpy().astype("float64")
            if name == "square_sum":
                # Keras stores the initial value in the sum, and we add it in D.
                value = (value - source.initial_accumulator_value).clip(min=0)
            if name == "momentum" and hasattr(source, "momentum"):
                value = value * _momentum_conversion_factor(source, rate)
            group[name].assign(value)


def _momentum_conversion_factor(source: Any, rate: float) -> float:
    """Return the factor that turns the momentum of Keras' SGD or RMSprop into our m.

    Those two store their last step, which includes the learning rate.
    """
    factor = source.momentum - 1 if isinstance(source, _builtin.SGD) else 1
    return factor / rate if rate else 0.0


def _with_loss_scale(source: Any, inner: keras.Optimizer) -> keras.Optimizer:
    """Wrap `inner` in a copy of the `LossScaleOptimizer` `source`, with its state."""
    target = _builtin.LossScaleOptimizer(
        inner, source.initial_scale, source.dynamic_growth_steps
    )
    if source.built:
        target.build(keras_private.model_variables(source))
        target.dynamic_scale.assign(source.dynamic_scale.numpy())
        target.step_counter.assign(source.step_counter.numpy())
    return target
