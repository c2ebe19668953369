"""The automatic rate of one update, from a sample of each variable.

    α_t = max(trust_t · bold_t, safe_t) · schedule_t

`docs/learning-rate.md` has each factor in words. The bold rate includes the distance
estimate of Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free
Learner".
"""

import math
from dataclasses import dataclass

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import (
    Gradient,
    bundles,
    is_kernel,
    path_of,
    positions,
    spreader,
)
from keras_adamtype.backend.protocol import Group, Store, Tensor, Variable
from keras_adamtype.optimizers import auto_memory, trace
from keras_adamtype.optimizers.interface import Rule
from keras_adamtype.records.format_1 import AUTO_FEEDBACK, AUTO_SCALARS, AUTO_WIDTH

# What one full step changes the kernels by, each as a share of its size, summed.
_FRESH_STEP, _TRAINED_STEP = 0.5, 0.15
# Trained weights have much to lose, so even a shallow model steps as a deep one.
_LEAST_TRAINED_DEPTH = 20.0
# With no gates, a recurrent kernel compounds over the steps like so many layers.
_UNGATED_DEPTH = 5.0
# Decaying from this peak, AMSGrad gets as far as Keras' Adam at its default of 0.001.
_SAFE_RATE = 2.2e-3
_TRAINED_SHARE = 1 / 3
# Kurtosis. Initializers draw from 1.8, if uniform, to 3, if normal.
_HEAVY_TAILS = 4.0
_LEVEL_SHARE, _MOST_BOOST = 0.01, 4.0
# A healthy ReLU network keeps this share of its gradients above zero.
_HEALTHY, _ALIVE_SHARE = 0.7, 0.1
_PRODIGY_MEMORY = 0.9995
# Of the peak, for a rate that will never decay.
_STEADY_SHARE = 0.3
_WARM_SHARE, _LEAST_WARM_UP, _MOST_WARM_UP = 0.1, 10.0, 200.0
LONGEST_RUN = 2**31 - 2


@dataclass(frozen=True)
class Layout:
    """For each of the model's variables."""

    sizes: list[int]
    depths: list[float]  # the layers that it counts for: 0 unless it is a kernel
    are_embeddings: list[bool]

    @classmethod
    def of(cls, variables: list[Variable]) -> "Layout":
        return cls(
            [math.prod(v.shape) for v in variables],
            [*map(_depth, variables)],
            ["embed" in path_of(v).lower() for v in variables],
        )

    @property
    def is_mostly_embeddings(self) -> bool:
        pairs = zip(self.sizes, self.are_embeddings, strict=True)
        embedded = sum(size for size, is_embedding in pairs if is_embedding)
        return 2 * embedded > sum(self.sizes)


def _depth(variable: Variable) -> float:
    is_ungated = "recurrent_kernel" in variable.name and len({*variable.shape}) == 1
    return _UNGATED_DEPTH if is_ungated else float(is_kernel(variable))


def is_enabled(shared: Group) -> bool:
    return "auto_sample" in shared


def advance(
    rule: Rule, layout: Layout, store: Store, gradients: list[Gradient], t: Tensor
) -> tuple[Group, Group]:
    """Return the rates, and the new state. It reads the weights before their step."""
    shared, bundled = store[0], bundles(gradients)
    dtype = shared["rate"].dtype
    spread = spreader(positions(gradients), len(layout.sizes))
    x = spread(trace.of_weights(store, bundled, AUTO_WIDTH, dtype))
    g = spread(trace.of_gradients([b.gradient() for b in bundled], AUTO_WIDTH, dtype))
    shares = ops.constant_like([n / sum(layout.sizes) for n in layout.sizes], x)

    def mean(sample: Tensor) -> Tensor:
        return ops.sum(ops.sum(sample, 1) * shares) / AUTO_WIDTH

    stored = *ops.unstack(shared["auto_scalars"]), *ops.unstack(shared["auto_feedback"])
    old = dict(zip(AUTO_SCALARS + AUTO_FEEDBACK, stored, strict=True))
    updates, known = old["updates"] + 1, ops.stack([old["start"], old["is_new"]])
    found = ops.cond_rarely(updates == 1, lambda: _start(layout, x), known)
    start, is_new = ops.unstack(found)
    level = ops.move_towards(old["level"], mean(ops.abs(g)) ** 2, _LEVEL_SHARE)
    peak = ops.maximum(old["peak"], level)
    boost = _boost(peak / level) if "v_hat" in rule.coordinate_state else 1.0
    alive, most_alive, health = _health(layout, g, old, updates)
    trust, shrink = ops.unstack(shared["auto_plan"])
    has_loaded = shared["auto_memory"][auto_memory.FIELDS.index("has_loaded_weights")]
    # A bold rate that was sized for new weights would overwrite the loaded ones.
    trust = trust * (1 - has_loaded * is_new)
    cut, ceiling = ops.unstack(shared["auto_limits"])

    bold = ops.maximum(start * boost, old["distance"])
    safe = ops.minimum(start, ops.constant_like(_SAFE_RATE, start)) * boost
    schedule = cut * _schedule(rule, shared["auto_course"], t, updates)
    rate = ops.maximum(trust * health * bold, safe) * schedule
    rate = ops.minimum(rate * (rule.rate_scale / rule.step_per_rate), ceiling)

    origin, pull = ops.unstack(shared["auto_sample"])
    # A coordinate's distance counts from its first gradient.
    origin = ops.where(pull == 0, x, origin)
    pull = _PRODIGY_MEMORY * pull + rate * rate * g
    gain = _PRODIGY_MEMORY * old["gain"] + rate * rate * mean(g * (origin - x))
    estimate = gain / mean(ops.abs(pull))
    is_further = ops.is_finite(estimate) & (estimate > old["distance"])
    distance = ops.where(is_further, estimate, old["distance"])
    decay = shrink * schedule * is_new / rate * (rule.weight_decay is None)
    sample, (rate,) = ops.in_order(ops.stack([origin, pull]), [rate])
    return {"learning_rate": rate, "weight_decay": decay}, {
        "auto_sample": sample,
        "auto_scalars": ops.stack([rate, updates, start, level, peak, gain, distance]),
        "auto_feedback": ops.stack([alive, most_alive, is_new, decay]),
    }


def _health(layout: Layout, g: Tensor, old: Group, updates: Tensor) -> list[Tensor]:
    """Return the kernels' share of non-zero gradients, its peak, and a factor to 1."""
    weights = ops.constant_like([[x] for x in layout.depths], g)
    count = AUTO_WIDTH * max(sum(layout.depths), 1)
    now = ops.sum(ops.cast(ops.abs(g) > 0, g.dtype) * weights) / count
    alive = ops.move_towards(old["alive"], now, ops.maximum(1 / updates, _ALIVE_SHARE))
    most = ops.maximum(old["most_alive"], alive)
    is_well = alive >= _HEALTHY * most
    return [alive, most, ops.where(is_well, 1.0, (alive / (_HEALTHY * most)) ** 3)]


def _start(layout: Layout, x: Tensor) -> Tensor:
    """Return the rate that the first weights call for, and whether they are new."""
    size = ops.sqrt(ops.sum(x * x, 1) / AUTO_WIDTH)
    counts = ops.constant_like(layout.depths, x)
    counts = ops.where(~(ops.is_finite(size) & (size > 0)), 0.0, counts)
    depth = ops.sum(counts)
    logs = ops.where(counts == 0, 0.0, counts * ops.log(size))
    typical = ops.exp(ops.sum(logs) / depth)
    # A base whose normalization is frozen may train no vectors at all.
    kurtosis = ops.sum((x / size[:, None]) ** 4, 1) / AUTO_WIDTH
    heavy = ops.sum(ops.cast(kurtosis > _HEAVY_TAILS, x.dtype) * counts)
    is_trained = _has_trained_vectors(layout, x) | (heavy > _TRAINED_SHARE * depth)
    rate = ops.where(
        is_trained,
        _TRAINED_STEP * typical / ops.maximum(depth, _LEAST_TRAINED_DEPTH),
        _FRESH_STEP * typical / depth,
    )
    rate = ops.where(depth == 0, _SAFE_RATE, rate)
    return ops.stack([rate, ops.cast(~is_trained, x.dtype)])


def _has_trained_vectors(layout: Layout, x: Tensor) -> Tensor:
    """A new bias or gain holds one value, or an LSTM's two."""
    pairs = zip(layout.sizes, layout.depths, strict=True)
    vectors = [float(size > 2 and not kernel) for size, kernel in pairs]
    is_between = (x > ops.min(x, 1)[:, None]) & (x < ops.max(x, 1)[:, None])
    varied = ops.max(ops.cast(is_between, x.dtype), 1) * ops.constant_like(vectors, x)
    return ops.sum(varied) > _TRAINED_SHARE * sum(vectors)


def _boost(fall: Tensor) -> Tensor:
    """v̂ keeps the largest gradients for good. Make up for the root of their fall."""
    boost = ops.minimum(ops.sqrt(ops.sqrt(fall)), ops.constant_like(_MOST_BOOST, fall))
    # Not `~(boost > 1)`, which TensorFlow rewrites to `boost <= 1`: false for NaN.
    return ops.where(boost > 1, boost, ops.constant_like(1.0, boost))


def _schedule(rule: Rule, run: Tensor, t: Tensor, updates: Tensor) -> Tensor:
    """Return the factor of warm-up and decay. Equal ends of `run` mean no length."""
    if rule.total_steps:
        last = rule.total_steps // (rule.gradient_accumulation_steps or 1)
        run = ops.constant_like([0, min(last, LONGEST_RUN)], run)
    t, (first, last) = ops.cast(t, run.dtype), ops.unstack(run)
    done, left, length = (
        ops.cast(x, updates.dtype)
        for x in (ops.abs(t - first), last + 1 - t, last - first)
    )
    one, most = ops.constant_like(1.0, done), ops.constant_like(_MOST_WARM_UP, done)
    warm_up = ops.where(length == 0, most, ops.minimum(_WARM_SHARE * length, most))
    rise = ops.minimum(done / warm_up, updates / _LEAST_WARM_UP)
    fall = ops.maximum(left, 1.0) / ops.maximum(length - warm_up, 1.0)
    rise = ops.minimum(rise, one)
    return ops.where(length == 0, _STEADY_SHARE * rise, ops.minimum(rise, fall))
