"""Keras' own optimizers as `Rule`s, so that their updates can be measured.

Each gives the effective stepsize of Keras' formula. Our `AdamW` and `RMSprop` step by
two of them.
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
from keras_adamtype.optimizers.algorithm import seen_share
from keras_adamtype.optimizers.interface import Rule

_SETTINGS = ("beta_1", "beta_2", "rho", "epsilon", "momentum", "amsgrad", "centered")
_OURS = {
    "momentum": "momentum",
    "velocity": "v",
    "velocity_hat": "v_hat",
    "accumulator": "square_sum",
    "average_gradient": "mean",
    "norm": "u",
}


def average_of_squares(v: Tensor, gradient: Tensor, beta_2: float) -> Tensor:
    # Scale by the smaller of β2 and 1 − β2: the larger loses digits near 1.
    if beta_2 < 0.5:
        return ops.move_towards(gradient * gradient, v, beta_2)
    return ops.move_towards(v, gradient * gradient, 1 - beta_2)


class KerasAdam(Rule):
    """D = √v + ε, or with `amsgrad` from the largest v so far."""

    bias_correction, amsgrad = True, False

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
        return ops.sqrt(state[self.coordinate_state[-1]]) + self.epsilon


class KerasRMSprop(Rule):
    """D = √(v + ε)·(1 − momentum), as Keras' momentum is a sum and not an average."""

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
        return float(2 * self.epsilon**0.5 * (1 - self.momentum or 1))

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        new = {"v": average_of_squares(state["v"], gradient, self.rho)}
        if self.centered:
            new["mean"] = ops.move_towards(state["mean"], gradient, 1 - self.rho)
        return new

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        v = state["v"]
        if self.centered:
            v = ops.maximum(v - state["mean"] * state["mean"], 0.0)
        return ops.sqrt(v + self.epsilon) * (1 - self.momentum or 1)


class StockRule(Rule):
    """An optimizer whose stepsize is unknown: its learning rate stands in."""

    has_stepsize = False
    elementwise = True
    sqrt_decay = False
    jit_compile: bool | str = "auto"
    # The gradients arrive clipped, and Keras applies the rest.
    clipnorm = clipvalue = global_clipnorm = weight_decay = None
    use_ema = False

    def __init__(self, optimizer: Any) -> None:
        self.settings = hyperparameters(optimizer)
        self.gradient_accumulation_steps = optimizer.gradient_accumulation_steps
        if self.has_stepsize:
            vars(self).update(self.settings)

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return 1.0


class _SGD(StockRule):
    has_stepsize = True
    forgets = False
    momentum: float

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        # Keras' momentum is a decaying sum, where Algorithm 1 has an average.
        return 1 - self.momentum or 1.0


class _Adagrad(StockRule):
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


class _Adam(KerasAdam, StockRule):
    has_stepsize = True


class _Nadam(_Adam):
    """Its momentum carries its own correction, so c is 1."""

    bias_correction = False

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return ops.sqrt(state["v"] / seen_share(self.beta_2, t)) + self.epsilon


class _Adamax(StockRule):
    has_stepsize = True
    coordinate_state = ("u",)

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        return {"u": ops.maximum(self.beta_2 * state["u"], ops.abs(gradient))}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return (state["u"] + self.epsilon) * seen_share(self.beta_1, t)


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
    # Not `isinstance`: a subclass may have an update of its own.
    return _RULES.get(keras_private.public_class(optimizer), StockRule)(optimizer)


def hyperparameters(optimizer: Any) -> dict[str, float]:
    """Return those that it has as Python's numbers, whatever they were given as."""
    found = {name: getattr(optimizer, name, None) for name in _SETTINGS}
    if keras_private.public_class(optimizer) in _RULES:
        return {k: _number(x) for k, x in found.items() if x is not None}
    return {}


def _number(x: Any) -> float:
    if isinstance(x, numbers.Real | np.generic | np.ndarray):
        return float(x)
    return float(ops.run_once(lambda: keras.ops.convert_to_numpy(x)))


def is_adaptive(optimizer: Any) -> bool:
    """Whether its steps do not follow the scale of the gradient, as far as known."""
    rule = optimizer if isinstance(optimizer, Rule) else rule_of(optimizer)
    return bool(rule.coordinate_state) or not getattr(rule, "has_stepsize", True)


def moments_of(optimizer: Any) -> list[Group]:
    """Return them for each model variable, after which Keras names them."""
    named = collections.defaultdict(list)
    for each in optimizer.variables:
        named[each.name].append(each)
    groups = []
    for variable in keras_private.model_variables(optimizer):
        stem = path_of(variable).replace("/", "_").replace(":", "_")
        found = {ours: named[f"{stem}_{theirs}"] for theirs, ours in _OURS.items()}
        # Variables of one name get theirs in turn.
        groups.append({name: each.pop(0) for name, each in found.items() if each})
    return groups
