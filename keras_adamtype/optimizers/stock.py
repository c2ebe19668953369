"""Keras' own optimizers as `Rule`s, so that their updates can be measured.

A *stock* optimizer is one that is not a `GeneralizedAdam`. `rule_of` returns a rule
whose α·c/D is the effective stepsize of that optimizer's formula. The rule reads the
optimizer's own state, which `state_by_variable` finds, and `update.Observation` does
the measuring.

`KerasAdam` and `KerasRMSprop` are also the formulas of our `AdamW` and `RMSprop`.
"""

import collections
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import path_of
from keras_adamtype.backend.protocol import Group, Tensor
from keras_adamtype.optimizers.algorithm import one_minus_power
from keras_adamtype.optimizers.interface import Rule

_HYPERPARAMETERS = (
    "beta_1",
    "beta_2",
    "rho",
    "epsilon",
    "momentum",
    "amsgrad",
    "centered",
)
# By the suffix that Keras gives to the name of a state variable.
_OUR_STATE_NAMES = {
    "momentum": "momentum",
    "velocity": "v",
    "velocity_hat": "v_hat",
    "accumulator": "square_sum",
    "average_gradient": "mean",
    "norm": "u",
}


def average_of_squares(v: Tensor, gradient: Tensor, beta_2: float) -> Tensor:
    """Return β2·v + (1 − β2)·g², the next moving average of the squared gradient."""
    # Scale by the smaller of β2 and 1 − β2: the larger loses digits near 1.
    if beta_2 < 0.5:
        return ops.move_towards(gradient * gradient, v, beta_2)
    return ops.move_towards(v, gradient * gradient, 1 - beta_2)


def _momentum_factor(momentum: float) -> float:
    """Return the factor of D that turns Algorithm 1's average m into Keras' sum.

    Keras' momentum is a decaying sum, 1/(1 − momentum) times the average. At a momentum
    of 1 there is no such average, and the factor is 1.
    """
    return 1.0 if momentum == 1 else 1 - momentum


class KerasAdam(Rule):
    """The formula of Keras' Adam and AdamW.

        v ← β2·v + (1 − β2)·g²
        D = √v + ε

    With `amsgrad`, the largest v so far takes the place of v in D.
    """

    bias_correction = True
    amsgrad = False

    @property
    def coordinate_state(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("v", "v_hat") if self.amsgrad else ("v",)

    @property
    def forgets(self) -> bool:  # type: ignore[override]
        return not self.amsgrad

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        v = average_of_squares(state["v"], gradient, self.beta_2)
        if self.amsgrad:
            return {"v": v, "v_hat": ops.maximum(state["v_hat"], v)}
        return {"v": v}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return ops.sqrt(state["v_hat" if self.amsgrad else "v"]) + self.epsilon


class KerasRMSprop(Rule):
    """The formula of Keras' RMSprop.

        v ← ρ·v + (1 − ρ)·g²
        D = √(v + ε)·(1 − momentum)

    If `centered`, the square of the moving average of g is subtracted from v in D.
    """

    rho: float
    momentum: float
    centered: bool

    @property
    def coordinate_state(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("v", "mean") if self.centered else ("v",)

    @property
    def root_epsilon(self) -> float:
        return self.epsilon

    @property
    def epsilon_threshold(self) -> float:
        return float(2 * self.epsilon**0.5 * _momentum_factor(self.momentum))

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        new = {"v": average_of_squares(state["v"], gradient, self.rho)}
        if self.centered:
            new["mean"] = ops.move_towards(state["mean"], gradient, 1 - self.rho)
        return new

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        v = state["v"]
        if self.centered:
            v = ops.maximum(v - state["mean"] * state["mean"], 0.0)
        return ops.sqrt(v + self.epsilon) * _momentum_factor(self.momentum)


class StockRule(Rule):
    """The rule of a stock optimizer. Subclasses give the formulas that are known.

    This class itself serves any other optimizer: D = 1, so the learning rate stands in
    for the stepsize.

    Attributes:
        has_stepsize: Whether α·c/D is the optimizer's true stepsize.
        settings: The `hyperparameters` that the rule was made with.
    """

    has_stepsize = False
    elementwise = True
    sqrt_decay = False
    jit_compile: bool | str = "auto"
    # The gradients arrive clipped, and Keras applies the rest.
    clipnorm = None
    clipvalue = None
    global_clipnorm = None
    weight_decay = None
    use_ema = False

    def __init__(self, optimizer: Any) -> None:
        self.settings = hyperparameters(optimizer)
        self.gradient_accumulation_steps = optimizer.gradient_accumulation_steps
        if self.has_stepsize:
            vars(self).update(self.settings)

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return 1.0


class _SGD(StockRule):
    """Keras' SGD: D = 1 − momentum."""

    has_stepsize = True
    forgets = False
    stores_steps = True
    momentum: float

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return _momentum_factor(self.momentum)


class _Adagrad(StockRule):
    """Keras' Adagrad: D = √(Σg² + ε)."""

    has_stepsize = True
    coordinate_state: tuple[str, ...] = ("square_sum",)
    forgets = False

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        return {"square_sum": state["square_sum"] + gradient * gradient}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return ops.sqrt(state["square_sum"] + self.epsilon)

    @property
    def root_epsilon(self) -> float:
        return self.epsilon

    @property
    def epsilon_threshold(self) -> float:
        return float(2 * self.epsilon**0.5)


class _RMSprop(KerasRMSprop, StockRule):
    has_stepsize = True
    stores_steps = True


class _Adam(KerasAdam, StockRule):
    has_stepsize = True


class _Nadam(_Adam):
    """Keras' Nadam: D = √(v/(1 − β2^t)) + ε. It corrects m by itself, so c is 1."""

    bias_correction = False

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return ops.sqrt(state["v"] / one_minus_power(self.beta_2, t)) + self.epsilon


class _Adamax(StockRule):
    """Keras' Adamax: u ← max(β2·u, |g|), and D = (u + ε)·(1 − β1^t)."""

    has_stepsize = True
    coordinate_state = ("u",)

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        return {"u": ops.maximum(self.beta_2 * state["u"], ops.abs(gradient))}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return (state["u"] + self.epsilon) * one_minus_power(self.beta_1, t)


_RULES: dict[type, Callable[[Any], StockRule]] = {
    keras.optimizers.SGD: _SGD,
    keras.optimizers.Adagrad: _Adagrad,
    keras.optimizers.RMSprop: _RMSprop,
    keras.optimizers.Adam: _Adam,
    keras.optimizers.AdamW: _Adam,
    keras.optimizers.Nadam: _Nadam,
    keras.optimizers.Adamax: _Adamax,
}


def rule_of(optimizer: Any) -> StockRule:
    """Return the rule of a stock optimizer, with its present hyperparameters."""
    # Not `isinstance`: a subclass may have an update of its own.
    return _RULES.get(keras_private.public_class(optimizer), StockRule)(optimizer)


def hyperparameters(optimizer: Any) -> dict[str, float]:
    """Return the settings that a stock optimizer's stepsize depends on, as floats.

    The result is empty if the optimizer's formula is unknown.
    """
    values = {name: getattr(optimizer, name, None) for name in _HYPERPARAMETERS}
    if keras_private.public_class(optimizer) in _RULES:
        return {name: _as_float(x) for name, x in values.items() if x is not None}
    return {}


def _as_float(x: Any) -> float:
    """Return a number, array, tensor or variable as a float, even during a trace."""
    if isinstance(x, numbers.Real | np.generic | np.ndarray):
        return float(x)
    return float(ops.run_once(lambda: keras.ops.convert_to_numpy(x)))


def is_adaptive(optimizer: Any) -> bool:
    """Return whether an optimizer scales each coordinate's step, as Adam does.

    An optimizer whose formula is unknown counts as adaptive.
    """
    rule = optimizer if isinstance(optimizer, Rule) else rule_of(optimizer)
    return bool(rule.coordinate_state) or not getattr(rule, "has_stepsize", True)


def state_by_variable(optimizer: Any) -> list[Group]:
    """Return a stock optimizer's state for each model variable, under our names.

    Keras names a state variable after its model variable, as "dense_kernel_velocity".
    """
    by_name = collections.defaultdict(list)
    for state_variable in optimizer.variables:
        by_name[state_variable.name].append(state_variable)
    groups = []
    for variable in keras_private.model_variables(optimizer):
        stem = path_of(variable).replace("/", "_").replace(":", "_")
        group = {}
        for suffix, our_name in _OUR_STATE_NAMES.items():
            if candidates := by_name[f"{stem}_{suffix}"]:
                # Model variables that share a name take their state in turn.
                group[our_name] = candidates.pop(0)
        groups.append(group)
    return groups
