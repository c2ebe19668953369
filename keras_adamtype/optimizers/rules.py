"""The family. Each rule is its state and its D_t; see `GeneralizedAdam` for the rest.

Chen, Liu, Sun and Hong, "On the Convergence of a Class of Adam-Type Algorithms for
Non-Convex Optimization", and Faw, Rout, Caramanis and Shakkottai, "Beyond Uniform
Smoothness", are cited by first author.
"""

import functools
import math
from typing import Any, ClassVar, TypeVar

import keras

from keras_adamtype import ensure
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Group, Tensor
from keras_adamtype.optimizers import arguments
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.optimizers.stock import KerasAdam, KerasRMSprop, average_of_squares

Class = TypeVar("Class", bound=type)
# With ε = 0, a coordinate that has had no gradient would give 0/0.
_LEAST_DIVISOR = 1e-37


def register(cls: Class) -> Class:
    # Saved configs name this module and this package.
    keras.saving.register_keras_serializable(package="keras_adamtype")(cls)
    arguments.document(cls)
    return cls


@register
class SGD(GeneralizedAdam):
    """x ← x − α·g."""

    forgets = False

    def __init__(self, learning_rate: Any = 0.01, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return 1.0


@register
class HeavyBall(SGD):
    """x ← x − α·m, where m is an average of the gradients."""

    _ranges: ClassVar = {"sum_gradients": ensure.flag}

    def __init__(
        self,
        learning_rate: Any = 0.1,
        beta_1: Any = 0.9,
        *,
        sum_gradients: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.sum_gradients = sum_gradients

    def _check_change(self, name: str, value: Any) -> None:
        super()._check_change(name, value)
        settings = vars(self) | {name: value}
        if settings.get("sum_gradients") and callable(beta_1 := settings["beta_1"]):
            raise ValueError(
                f"`sum_gradients` needs a constant `beta_1`. Received: {beta_1=}"
            )

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return 1 - self.beta_1 if self.sum_gradients else 1.0


@register
class AdaGrad(GeneralizedAdam):
    """D = √v + ε, where v is the mean of g² so far. α is `learning_rate`/√t."""

    _ranges: ClassVar = {"initial_accumulator_value": ensure.number}
    # The sum t·v, which a zero gradient leaves alone.
    coordinate_state = ("square_sum",)
    state_decays = forgets = False

    def __init__(
        self,
        learning_rate: Any = 0.01,
        epsilon: float = 1e-8,
        *,
        initial_accumulator_value: float = 0.0,
        sqrt_decay: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, sqrt_decay=sqrt_decay, **kwargs)
        self.epsilon = epsilon
        self.initial_accumulator_value = initial_accumulator_value

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        return {"square_sum": state["square_sum"] + gradient * gradient}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        total = state["square_sum"]
        if self.initial_accumulator_value:
            total = total + self.initial_accumulator_value
        return ops.sqrt(total * (1 / t)) + self.epsilon


@register
class AdaGradMomentum(AdaGrad):
    """AdaGrad's D with momentum (Chen, Algorithm 5). Also known as `AdaFom`."""

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta_1: Any = 0.9,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, epsilon, **kwargs)
        self.beta_1 = beta_1


AdaFom = AdaGradMomentum


@register
class RMSProp(GeneralizedAdam):
    """v ← β2·v + (1 − β2)·g², and D = √v + ε."""

    _ranges: ClassVar[dict[str, Any]] = {"root_epsilon": ensure.number}
    coordinate_state: tuple[str, ...] = ("v",)

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_2: float = 0.99,
        epsilon: float = 1e-8,
        *,
        root_epsilon: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.root_epsilon = root_epsilon

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        return {"v": average_of_squares(state["v"], gradient, self.beta_2)}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return self._root(state["v"])

    def _root(self, v: Tensor) -> Tensor:
        return (
            ops.sqrt(v + self.root_epsilon if self.root_epsilon else v) + self.epsilon
        )

    @property
    def epsilon_threshold(self) -> float:
        return 2 * (self.epsilon + math.sqrt(self.root_epsilon))


@register
class Adam(RMSProp):
    """RMSProp's D with momentum."""

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: Any = 0.9,
        beta_2: float = 0.99,
        epsilon: float = 1e-8,
        bias_correction: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta_2, epsilon, **kwargs)
        self.beta_1 = beta_1
        self.bias_correction = bias_correction


@register
class AMSGrad(Adam):
    """Adam with v̂ ← max(v̂, v) and D = √v̂ + ε (Chen, Algorithm 3)."""

    coordinate_state = ("v", "v_hat")
    forgets = False

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        v = super().update_state(state, gradient, t)["v"]
        return {"v": v, "v_hat": ops.maximum(state["v_hat"], v)}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return self._root(state["v_hat"])


@register
class Padam(AMSGrad):
    """AMSGrad's D to the power 2·`power`: 0 is HeavyBall, and 0.5 is AMSGrad.

    From J. Chen et al., "Closing the Generalization Gap of Adaptive Gradient Methods".
    """

    _ranges: ClassVar = {
        **AMSGrad._ranges,
        "power": functools.partial(ensure.number, at_most=0.5),
    }

    def __init__(
        self,
        learning_rate: Any = 0.1,
        beta_1: Any = 0.9,
        beta_2: float = 0.99,
        epsilon: float = 1e-8,
        bias_correction: bool = False,
        power: float = 0.125,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, bias_correction, **kwargs
        )
        self.power = power

    @property
    def is_scale_free(self) -> bool:
        return False

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        base, exponent = super().denominator(state, t), 2 * self.power
        # A square root is far cheaper than a general power.
        while exponent in (0.5, 0.25, 0.125):
            base, exponent = ops.sqrt(base), 2 * exponent
        return base if exponent == 1 else base**exponent

    @property
    def epsilon_threshold(self) -> float:
        return float(super().epsilon_threshold ** (2 * self.power))


@register
class NosAdam(GeneralizedAdam):
    """Adam whose v weighs gradient k by k^−γ, so that the past counts for more.

    β2_t = B_{t−1}/B_t with B_t = Σ_{k≤t} k^−γ, and α is `learning_rate`/√t. From
    Huang, Wang and Dong, "Nostalgic Adam".
    """

    _ranges: ClassVar = {"gamma": ensure.number}
    coordinate_state = ("v",)
    shared_state = ("weight_sum", "share")
    forgets = False

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta_1: Any = 0.9,
        gamma: float = 0.1,
        epsilon: float = 1e-8,
        *,
        sqrt_decay: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, sqrt_decay=sqrt_decay, **kwargs)
        self.beta_1 = beta_1
        self.gamma = gamma
        self.epsilon = epsilon

    def update_shared_state(
        self, state: Group, grad_norm_sq: Tensor, t: Tensor
    ) -> Group:
        weight = t**-self.gamma
        total = state["weight_sum"] + weight
        return {"weight_sum": total, "share": weight / total}

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        return {"v": ops.move_towards(state["v"], gradient * gradient, state["share"])}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return ops.sqrt(state["v"]) + self.epsilon


@register
class Adamax(GeneralizedAdam):
    """u ← max(β2·u, |g|), D = u + ε, and c = 1/(1 − Πβ1), as in Keras.

    From Kingma and Ba, "Adam: A Method for Stochastic Optimization".
    """

    coordinate_state = ("u",)
    bias_correction, corrects_denominator = True, False

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: Any = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        return {"u": ops.maximum(self.beta_2 * state["u"], ops.abs(gradient))}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return state["u"] + self.epsilon


@register
class ADOPT(GeneralizedAdam):
    """m averages g over the previous D = max(√v, ε), clipped to ±(t − 1)^¼.

    The first update only sets v = g². From Taniguchi et al., "ADOPT: Modified Adam Can
    Converge with Any β2 with the Optimal Rate".
    """

    coordinate_state = ("v",)

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: Any = 0.9,
        beta_2: float = 0.9999,
        epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        share = ops.where(t == 1, 1.0, ops.constant_like(1 - self.beta_2, t))
        return {"v": ops.move_towards(state["v"], gradient * gradient, share)}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return ops.maximum(ops.sqrt(state["v"]), self.epsilon)

    def normalized_gradient(
        self, denominators: Group, gradient: Tensor, t: Tensor
    ) -> Tensor:
        limit = ops.sqrt(ops.sqrt(t - 1))
        ratio = gradient / ops.maximum(denominators["previous"], _LEAST_DIVISOR)
        return ops.maximum(ops.minimum(ratio, limit), -limit)


@register
class AdaGradNorm(GeneralizedAdam):
    """D = √(b0² + Σ‖g‖²), one stepsize for all coordinates (Faw)."""

    _ranges: ClassVar = {"b0": ensure.number}
    # Σ‖g‖²; or, once that has overflowed, its root with a minus sign.
    shared_state = ("norm_sum",)
    forgets = False
    needs_gradient_norm = True

    def __init__(
        self, learning_rate: Any = 1.0, b0: float = 10.0, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.b0 = b0

    def update_shared_state(
        self, state: Group, grad_norm_sq: Tensor, t: Tensor
    ) -> Group:
        old = state["norm_sum"]

        def negated_root() -> Tensor:
            a, b = ops.where(old < 0, -old, ops.sqrt(old)), state["grad_norm"]
            larger = ops.maximum(a, b)
            return -larger * ops.sqrt(1 + (ops.minimum(a, b) / larger) ** 2)

        total = old + grad_norm_sq
        overflows = (old < 0) | (total == math.inf)
        return {"norm_sum": ops.cond_rarely(overflows, negated_root, total)}

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        total = state["norm_sum"]
        return ops.where(total < 0, -total, ops.sqrt(self.b0**2 + total))


class _ByGradientNorm(GeneralizedAdam):
    _ranges: ClassVar = {"gamma": ensure.number}
    shared_state = ("norm",)
    needs_gradient_norm = True

    def __init__(
        self, learning_rate: Any = 0.1, gamma: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.gamma = gamma

    def update_shared_state(
        self, state: Group, grad_norm_sq: Tensor, t: Tensor
    ) -> Group:
        return {"norm": state["grad_norm"]}


@register
class NormalizedSGD(_ByGradientNorm):
    """D = γ + ‖g‖ (Faw)."""

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return self.gamma + state["norm"]


@register
class ClippedSGD(_ByGradientNorm):
    """D = max(γ, ‖g‖) (Faw)."""

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        return ops.maximum(state["norm"], self.gamma)


class _Default(float):
    """An argument's default, which can be told from the same number given by a user."""


_KERAS_WEIGHT_DECAY = _Default(0.004)


@register
class AdamW(KerasAdam, GeneralizedAdam):
    """Keras' AdamW: Adam or AMSGrad, with weight decay.

    With `learning_rate="auto"`, the default `weight_decay` is the automatic one.
    """

    _ranges: ClassVar = {"amsgrad": ensure.flag}
    _fixed_once_built = ("amsgrad",)
    is_scale_free = True

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        weight_decay: float | None = _KERAS_WEIGHT_DECAY,
        beta_1: Any = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        if isinstance(learning_rate, str) and weight_decay is _KERAS_WEIGHT_DECAY:
            weight_decay = None
        super().__init__(learning_rate, weight_decay=weight_decay, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.amsgrad = amsgrad


@register
class RMSprop(KerasRMSprop, GeneralizedAdam):
    """Keras' RMSprop: D = √(v + ε), and its momentum sums g/D.

    `RMSProp`, with a capital P, is the paper's.
    """

    _ranges: ClassVar = {
        "rho": lambda name, x: ensure.number(name, x, below=1),
        "momentum": lambda name, x: ensure.number(name, x, below=1),
        "centered": ensure.flag,
    }
    _fixed_once_built = ("centered", "momentum")
    is_scale_free = keeps_past_rates = True

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.rho, self.momentum, self.epsilon = rho, momentum, epsilon
        self.centered = centered

    @property
    def beta_1(self) -> float:
        return self.momentum

    @property
    def step_per_rate(self) -> float:
        return 1 / (1 - self.momentum)

    @property
    def normalizes_first(self) -> bool:
        return bool(self.momentum)

    def normalized_gradient(
        self, denominators: Group, gradient: Tensor, t: Tensor
    ) -> Tensor:
        return gradient / ops.maximum(denominators["current"], _LEAST_DIVISOR)
