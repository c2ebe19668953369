"""The papers' algorithms in float64 NumPy, sharing no code with the optimizers."""

import math
from typing import Any

import numpy as np

_ADAM = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3}
# The arguments with which each optimizer is checked. No value is a default, so that an
# argument that the optimizer ignores shows as a mismatch.
RULES: dict[str, dict[str, Any]] = {
    "SGD": {},
    "HeavyBall": {"beta_1": 0.8},
    "AdaGrad": {"epsilon": 1e-3},
    "AdaGradMomentum": {"beta_1": 0.8, "epsilon": 1e-3},
    "RMSProp": {"beta_2": 0.9, "epsilon": 1e-3},
    "Adam": {**_ADAM, "bias_correction": False},
    "AMSGrad": {**_ADAM, "bias_correction": False},
    "Padam": {**_ADAM, "power": 0.2},
    "NosAdam": {"beta_1": 0.8, "gamma": 0.5, "epsilon": 1e-3},
    "Adamax": _ADAM,
    "ADOPT": {**_ADAM, "epsilon": 0.1},
    "AdaGradNorm": {"b0": 0.7},
    "NormalizedSGD": {"gamma": 0.7},
    "ClippedSGD": {"gamma": 3.0},
}
# The two classes that take the arguments and the steps of Keras' own.
KERAS_RULES: dict[str, dict[str, Any]] = {
    "AdamW": {**_ADAM, "weight_decay": 0.1, "amsgrad": True},
    "RMSprop": {"rho": 0.8, "momentum": 0.7, "epsilon": 1e-3, "centered": True},
}
ALL_RULES = RULES | KERAS_RULES
OSCILLATIONS = (
    "oscillation",
    "oscillation_sq",
    "oscillation_l2",
    "oscillation_weighted",
)
# A learning rate that "auto" may use whatever its trust.
_SAFE_RATE = 2.2e-3


class Reference:
    """One optimizer on a flat vector of weights, with the sums of its terms.

    Args:
        rule: The optimizer's class name, a key of `ALL_RULES`.
        x: The initial weights.
        learning_rate: A number, a schedule, or an `AutoReference`.
        **options: The optimizer's other arguments. They have no defaults: a feature
            that is not named is off.

    Attributes:
        x: The weights.
        m: The first moment of the gradients.
        v: Their second moment.
        v_hat: The largest `v` so far, in the rules that take it; else `v`.
        e: Each weight's effective stepsize in the last update, α/√v̂.
        terms: The convergence terms, as `optimizer.terms()` gives them.
    """

    def __init__(self, rule: str, x: Any, learning_rate: Any, **options: Any) -> None:
        self.rule = rule
        self.x = np.array(x, "float64")
        self.learning_rate = learning_rate
        self.options: Any = options
        self.m = self.v = self.v_hat = self.mean = np.zeros_like(self.x)
        self.gradients: list[np.ndarray] = []
        self.beta_1s: list[float] = []
        self.e: Any = None
        keys = ("steps", "step_energy", *OSCILLATIONS, "stepsize_min", "grad_norm_sq")
        self.terms: dict[str, Any] = dict.fromkeys(keys, 0)

    def step(self, g: Any) -> None:
        """Update the weights by the gradient `g`, and add to the terms."""
        option = self.options.get
        g = self._clipped(np.asarray(g, "float64"))
        self.gradients.append(g)
        t = len(self.gradients)

        if isinstance(self.learning_rate, AutoReference):
            rate = self.learning_rate.next(self.x, g, has_max=self.rule == "AMSGrad")
        else:
            rate = _value_at(self.learning_rate, t)
        beta_1 = _value_at(option("beta_1", 0), t)
        self.beta_1s.append(beta_1)

        momentum_input = g
        if self.rule == "ADOPT":
            # ADOPT normalizes by the second moment from before this gradient.
            root = np.maximum(np.sqrt(self.v), option("epsilon") or 1e-300)
            limit = (t - 1) ** 0.25
            momentum_input = np.clip(g / root, -limit, limit)
        previous_m = self.m
        direction = self.m = beta_1 * self.m + (1 - beta_1) * momentum_input

        corrects_v = option("bias_correction") or self.rule == "AdamW"
        corrects_m = corrects_v or self.rule == "Adamax"
        m_bias = np.prod(self.beta_1s) if corrects_m else 0
        if option("nesterov"):
            ahead = beta_1 * self.m / (1 - m_bias * beta_1)
            direction = ahead * (1 - m_bias) + (1 - beta_1) * momentum_input
        alpha = rate / (np.sqrt(t) if option("sqrt_decay") else 1)
        if corrects_v:
            alpha *= np.sqrt(1 - option("beta_2") ** t)
        e = alpha / (1 - m_bias) / self._next_denominator(g, t) * np.ones_like(g)

        if self.rule == "ADOPT":
            step = alpha * direction
        elif self.rule == "RMSprop":
            # Keras' RMSprop averages whole steps, and not gradients.
            momentum = option("momentum")
            step = self.m = momentum * previous_m + (1 - momentum) * e * g
        else:
            step = e * direction
        decay = rate * option("weight_decay", 0)
        self.x = self.x - decay * self.x - step
        self._add_to_terms(e, g)
        self.e = e

    def _clipped(self, g: np.ndarray) -> np.ndarray:
        """Return the gradient after `clipvalue` and `global_clipnorm`."""
        if limit := self.options.get("clipvalue"):
            g = np.clip(g, -limit, limit)
        if limit := self.options.get("global_clipnorm"):
            g = g / max(1, np.linalg.norm(g) / limit)
        return g

    def _next_denominator(self, g: np.ndarray, t: int) -> Any:
        """Take `g` into the second moment, and return what divides the step at `t`."""
        option = self.options.get
        norm = np.linalg.norm(g)
        if self.rule in ("SGD", "HeavyBall"):
            return 1.0
        if self.rule == "NormalizedSGD":
            return option("gamma") + norm
        if self.rule == "ClippedSGD":
            return max(option("gamma"), norm)
        if self.rule == "AdaGradNorm":
            return np.sqrt(option("b0") ** 2 + np.sum(np.square(self.gradients)))
        if self.rule == "Adamax":
            self.v = np.maximum(option("beta_2") * self.v, np.abs(g))
            return self.v + option("epsilon")
        if self.rule == "RMSprop":
            rho = option("rho")
            self.v = rho * self.v + (1 - rho) * g**2
            if option("centered"):
                self.mean = rho * self.mean + (1 - rho) * g
            root = np.sqrt(self.v - self.mean**2 + option("epsilon"))
            return root * (1 - option("momentum"))
        if self.rule == "ADOPT":
            beta_2 = option("beta_2") if t > 1 else 0.0
            self.v = beta_2 * self.v + (1 - beta_2) * g**2
            return np.maximum(np.sqrt(self.v), option("epsilon"))
        if self.rule in ("AdaGrad", "AdaGradMomentum"):
            beta_2 = 1 - 1 / t
        elif self.rule == "NosAdam":
            weights = np.arange(1.0, t + 1) ** -option("gamma")
            beta_2 = weights[:-1].sum() / weights.sum()
        else:
            beta_2 = option("beta_2")
        self.v = beta_2 * self.v + (1 - beta_2) * g**2
        has_max = self.rule in ("AMSGrad", "Padam") or option("amsgrad")
        self.v_hat = np.maximum(self.v_hat, self.v) if has_max else self.v
        return (np.sqrt(self.v_hat) + option("epsilon")) ** (2 * option("power", 0.5))

    def _add_to_terms(self, e: np.ndarray, g: np.ndarray) -> None:
        """Add one update, with the effective stepsizes `e`, to each term's sum."""
        previous_e = e if self.e is None else self.e
        change = np.abs(e - previous_e)
        increments = {
            "steps": 1,
            "step_energy": np.sum((e * g) ** 2),
            "oscillation": change.sum(),
            "oscillation_sq": np.sum(change**2),
            "oscillation_l2": np.linalg.norm(change),
            "oscillation_weighted": np.sum(change * g**2),
            "stepsize_min": e.min(),
            "grad_norm_sq": np.sum(g**2),
        }
        for name, increment in increments.items():
            self.terms[name] += increment


def _value_at(value: Any, t: int) -> Any:
    """Return a constant, or a schedule's value at update `t`, counted from 1."""
    return float(value(t - 1)) if callable(value) else value


class AutoReference:
    """The learning rate "auto", to give to a `Reference` as its `learning_rate`.

    It keeps the whole history, where the optimizer keeps running sums of a sample.

    Args:
        weights: The initial value of each variable.
        length: The number of updates in the run, or None if that is unknown.
        trust: The share of the estimated learning rate that is used.

    Attributes:
        start: The first estimate of the learning rate, from the initial weights.
        rates: The learning rate of each update so far.
        distances: After each update, the estimate from the gradients: a lower bound of
            how far a weight has to move.
    """

    def __init__(
        self, weights: list[np.ndarray], length: int | None, trust: float
    ) -> None:
        self.length = length
        self.trust = trust
        self.start = _starting_rate(weights)
        self.rates: list[float] = []
        self.distances = [0.0]
        self._origin = np.concatenate([np.ravel(w) for w in weights]).astype("float64")
        # Each kernel counts alike in `_alive`, and biases do not count.
        self._kernel_shares = np.concatenate(
            [np.full(w.size, 1 / w.size if w.ndim > 1 else 0.0) for w in weights]
        )
        # Moving averages, by update: of the gradient's squared size, and of how much of
        # the kernels gets a gradient at all.
        self._levels = [0.0]
        self._alive = [0.0]
        # For each update, the way back to the initial weights, and the gradient.
        self._history: list[tuple[np.ndarray, np.ndarray]] = []

    def next(self, x: np.ndarray, g: np.ndarray, has_max: bool) -> float:
        """Return the learning rate for the gradient `g` at the weights `x`.

        `has_max` says that the rule divides by the largest second moment so far, as
        AMSGrad does. The rate then makes up for some of the fall of the gradients.
        """
        t = len(self.rates) + 1
        levels, alive = self._levels, self._alive
        levels.append(0.99 * levels[-1] + 0.01 * np.abs(g).mean() ** 2)
        boost = min((max(levels) / levels[-1]) ** 0.25, 4) if has_max else 1
        share = max(1 / t, 0.1)
        alive.append((1 - share) * alive[-1] + share * self._kernel_shares @ (g != 0))
        # Dying units are a sign of too high a rate.
        trust = self.trust * min(alive[-1] / max(alive) / 0.7, 1) ** 3
        estimate = max(self.start * boost, *self.distances)
        floor = min(self.start, _SAFE_RATE) * boost
        self.rates.append(max(trust * estimate, floor) * self._schedule(t))

        self._history.append((self._origin - x, g))
        ways_back, gradients = np.swapaxes(self._history, 0, 1)
        importance = np.square(self.rates) * 0.9995 ** np.arange(t)[::-1]
        gain = importance @ np.sum(ways_back * gradients, 1)
        self.distances.append(gain / np.abs(importance @ gradients).sum())
        return self.rates[-1]

    def _schedule(self, t: int) -> float:
        """Return the factor at update `t`: a linear warm-up, then a linear decay."""
        if self.length is None:
            return 0.3 * min(t / 200, 1)
        warm_up = min(self.length / 10, 200)
        left = max(self.length + 1 - t, 1)
        return min(t / max(warm_up, 10), left / max(self.length - warm_up, 1), 1)


def _starting_rate(weights: list[np.ndarray]) -> float:
    """Return the first rate of "auto": the kernels' typical size over their number."""
    kernels = [w for w in weights if w.ndim > 1 and w.any()]
    if not kernels:
        return _SAFE_RATE
    depth = len(kernels)
    size = float(math.prod(np.sqrt(np.mean(w**2)) for w in kernels) ** (1 / depth))
    # Initializers give constant biases and kernels with light tails. Training does not.
    vectors = [w for w in weights if w.ndim < 2 and w.size > 2]
    varied_vectors = sum(len(set(w)) > 2 for w in vectors)
    heavy_tailed = sum(np.mean(w**4) > 4 * np.mean(w**2) ** 2 for w in kernels)
    is_pretrained = 3 * varied_vectors > len(vectors) or 3 * heavy_tailed > depth
    return size * (0.15 / max(depth, 20) if is_pretrained else 0.5 / depth)
