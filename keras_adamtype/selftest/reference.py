"""The papers' algorithms in float64 NumPy, sharing no code with the optimizers."""

import math
from typing import Any

import numpy as np

_ADAM = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3}
# No value is a default, so an argument that is ignored shows.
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


class Reference:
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

    def denominator(self, g: np.ndarray, t: int) -> Any:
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
            beta_2 = option("beta_2") * (t > 1)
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

    def step(self, g: Any) -> None:
        g = np.asarray(g, "float64")
        option = self.options.get
        self.gradients.append(g)
        t = len(self.gradients)

        def at_t(value: Any) -> Any:
            return float(value(t - 1)) if callable(value) else value

        if option("clipvalue"):
            g = np.clip(g, -option("clipvalue"), option("clipvalue"))
        if option("global_clipnorm"):
            g = g / max(1, np.linalg.norm(g) / option("global_clipnorm"))
        self.gradients[-1] = g

        if isinstance(self.learning_rate, AutoReference):
            rate = self.learning_rate.next(self.x, g, self.rule == "AMSGrad")
        else:
            rate = at_t(self.learning_rate)
        beta_1 = at_t(option("beta_1", 0))
        self.beta_1s.append(beta_1)
        averaged = g
        if self.rule == "ADOPT":
            previous = np.maximum(np.sqrt(self.v), option("epsilon") or 1e-300)
            averaged = np.clip(g / previous, -((t - 1) ** 0.25), (t - 1) ** 0.25)
        previous_m = self.m
        direction = self.m = beta_1 * self.m + (1 - beta_1) * averaged
        alpha = rate / (np.sqrt(t) if option("sqrt_decay") else 1)
        corrects_v = option("bias_correction") or self.rule == "AdamW"
        is_corrected = corrects_v or self.rule == "Adamax"
        product = np.prod(self.beta_1s) if is_corrected else 0
        if option("nesterov"):
            ahead = beta_1 * self.m / (1 - product * beta_1)
            direction = ahead * (1 - product) + (1 - beta_1) * averaged
        if corrects_v:
            alpha *= np.sqrt(1 - option("beta_2") ** t)
        e = alpha / (1 - product) / self.denominator(g, t) * np.ones_like(g)
        decay = rate * option("weight_decay", 0)
        step = (alpha if self.rule == "ADOPT" else e) * direction
        if self.rule == "RMSprop":
            # Its momentum averages whole steps, and not gradients.
            momentum = option("momentum")
            step = self.m = momentum * previous_m + (1 - momentum) * e * g
        self.x = self.x - decay * self.x - step

        change = np.abs(e - (e if self.e is None else self.e))
        self.e = e
        for key, value in {
            "steps": 1,
            "step_energy": np.sum((e * g) ** 2),
            "oscillation": change.sum(),
            "oscillation_sq": np.sum(change**2),
            "oscillation_l2": np.linalg.norm(change),
            "oscillation_weighted": np.sum(change * g**2),
            "stepsize_min": e.min(),
            "grad_norm_sq": np.sum(g**2),
        }.items():
            self.terms[key] += value


class AutoReference:
    """A `Reference`'s `learning_rate`, for variables that begin as `weights`."""

    def __init__(
        self, weights: list[np.ndarray], length: int | None, trust: float
    ) -> None:
        self.length, self.trust = length, trust
        self.origin = np.concatenate([np.ravel(w) for w in weights]).astype("float64")
        self.shares = np.concatenate(
            [np.full(w.size, (w.ndim > 1) / w.size) for w in weights]
        )
        kernels = [w for w in weights if w.ndim > 1 and w.any()]
        sizes = [np.sqrt(np.mean(w**2)) for w in kernels]
        heavy = sum(np.mean(w**4) > 4 * np.mean(w**2) ** 2 for w in kernels)
        vectors = [w for w in weights if w.ndim < 2 and w.size > 2]
        self.start = 2.2e-3
        if sizes:
            size, depth = math.prod(sizes) ** (1 / len(sizes)), len(sizes)
            is_trained = 3 * sum(len({*w}) > 2 for w in vectors) > len(vectors)
            is_trained = is_trained or 3 * heavy > depth
            self.start = size * (0.15 / max(depth, 20) if is_trained else 0.5 / depth)
        self.rates: list[float] = []
        self.levels, self.distances, self.alive = [0.0], [0.0], [0.0]
        self.history: list[tuple[np.ndarray, np.ndarray]] = []

    def next(self, x: np.ndarray, g: np.ndarray, has_max: bool) -> float:
        t = len(self.rates) + 1
        self.levels.append(0.99 * self.levels[-1] + 0.01 * np.abs(g).mean() ** 2)
        boost = min((max(self.levels) / self.levels[-1]) ** 0.25, 4) if has_max else 1
        share = max(1 / t, 0.1)
        self.alive.append((1 - share) * self.alive[-1] + share * self.shares @ (g != 0))
        trust = self.trust * min(self.alive[-1] / max(self.alive) / 0.7, 1) ** 3
        bold = max(self.start * boost, *self.distances)
        safe = min(self.start, 2.2e-3) * boost
        self.rates.append(max(trust * bold, safe) * self._schedule(t))

        self.history.append((self.origin - x, g))
        ways, gradients = np.swapaxes(self.history, 0, 1)
        weights = np.square(self.rates) * 0.9995 ** np.arange(t)[::-1]
        gain = weights @ np.sum(ways * gradients, 1)
        self.distances.append(gain / np.abs(weights @ gradients).sum())
        return self.rates[-1]

    def _schedule(self, t: int) -> float:
        if self.length is None:
            return 0.3 * min(t / 200, 1)
        warm_up = min(self.length / 10, 200)
        left = max(self.length + 1 - t, 1)
        return min(t / max(warm_up, 10), left / max(self.length - warm_up, 1), 1)
