"""Rules with the arguments, the defaults and the steps of Keras' of the same name."""

from typing import Any, ClassVar

from keras_adamtype import ensure
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Group, Tensor
from keras_adamtype.optimizers.base import GeneralizedAdam
from keras_adamtype.optimizers.rules import Adam, AMSGrad, average_of_squares, register


@register
class AdamW(GeneralizedAdam):
    """Keras' AdamW: Adam or AMSGrad, with weight decay."""

    _ranges: ClassVar = {"amsgrad": ensure.flag}
    _fixed_once_built = ("amsgrad",)
    bias_correction = is_scale_free = True

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        weight_decay: float = 0.004,
        beta_1: Any = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        decay = ensure.number("weight_decay", weight_decay)
        super().__init__(learning_rate, weight_decay=decay, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.amsgrad = amsgrad

    @property
    def coordinate_state(self) -> tuple[str, ...]:  # type: ignore[override]
        return (AMSGrad if self.amsgrad else Adam).coordinate_state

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


@register
class RMSprop(GeneralizedAdam):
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
    def root_epsilon(self) -> float:
        return self.epsilon

    @property
    def coordinate_state(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("v", "mean") if self.centered else ("v",)

    @property
    def normalizes_first(self) -> bool:
        return bool(self.momentum)

    @property
    def epsilon_threshold(self) -> float:
        return float(2 * self.epsilon**0.5 * (1 - self.momentum))

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        new = {"v": average_of_squares(state["v"], gradient, self.rho)}
        if self.centered:
            new["mean"] = ops.move_towards(state["mean"], gradient, 1 - self.rho)
        return new

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        v = state["v"]
        if self.centered:
            v = ops.maximum(v - state["mean"] * state["mean"], 0.0)
        # Keras' momentum is a decaying sum, where Algorithm 1 has an average.
        return ops.sqrt(v + self.epsilon) * (1 - self.momentum)

    def normalized_gradient(
        self, denominators: Group, gradient: Tensor, t: Tensor
    ) -> Tensor:
        return ops.where(gradient == 0, 0.0, gradient / denominators["current"])
