"""The automatic rate of one update, from a sample of each variable.

    α_t = max(start · lift_t · fade_t, d_t) · course_t

`docs/learning-rate.md` has each factor in words. d_t is the distance estimate of
Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner".
"""

import math
from dataclasses import dataclass

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import Gradient, bundles, is_kernel
from keras_adamtype.backend.types import Group, Store, Tensor, Variable
from keras_adamtype.optimizers.interface import Rule
from keras_adamtype.records.format_1 import AUTO_SCALARS, AUTO_WIDTH
from keras_adamtype.tracking import samples
from keras_adamtype.tracking.measuring import positions
from keras_adamtype.tracking.sums import spreader

# What one full step changes the kernels by, each as a share of its size, summed.
_FRESH_STEP, _TRAINED_STEP = 0.7, 0.15
# Trained weights have much to lose, so even a shallow model steps as a deep one.
_LEAST_TRAINED_DEPTH = 20.0
_WITHOUT_KERNELS = 1e-3
_TRAINED_SHARE = 1 / 3
# Kurtosis. Initializers draw from 1.8, if uniform, to 3, if normal.
_HEAVY_TAILS = 4.0
_FADES_FROM, _FADE = 1000.0, 0.25
_LEVEL_SHARE, _MOST_LIFT = 0.01, 4.0
_PRODIGY_MEMORY = 0.9995
# Of the peak, for a rate that will never decay.
_STEADY_SHARE = 0.3
_WARM_SHARE, _LEAST_WARM_UP, _MOST_WARM_UP = 0.1, 10.0, 200.0


@dataclass(frozen=True)
class Layout:
    """For each of the model's variables."""

    sizes: list[int]
    are_kernels: list[bool]

    @classmethod
    def of(cls, variables: list[Variable]) -> "Layout":
        sizes = [math.prod(v.shape) for v in variables]
        return cls(sizes, [*map(is_kernel, variables)])


def is_on(shared: Group) -> bool:
    return "auto_sample" in shared


def advance(
    rule: Rule, layout: Layout, store: Store, gradients: list[Gradient], t: Tensor
) -> tuple[Tensor, Group]:
    """Return α_t, and the new state. It reads the weights before their step."""
    shared, bundled = store[0], bundles(gradients)
    dtype = shared["rate"].dtype
    spread = spreader(positions(gradients), len(layout.sizes))
    x = spread(samples.of_weights(store, bundled, AUTO_WIDTH, dtype))
    g = spread(samples.of_gradients([b.gradient() for b in bundled], AUTO_WIDTH, dtype))
    shares = ops.constant_like([n / sum(layout.sizes) for n in layout.sizes], x)

    def mean(sample: Tensor) -> Tensor:
        return ops.sum(ops.sum(sample, 1) * shares) / AUTO_WIDTH

    old = dict(zip(AUTO_SCALARS, ops.unstack(shared["auto_scalars"]), strict=True))
    updates = old["updates"] + 1
    start = ops.rarely(updates == 1, lambda: _start(layout, x), old["start"])
    level = ops.move_towards(old["level"], mean(ops.abs(g)) ** 2, _LEVEL_SHARE)
    peak = ops.maximum(old["peak"], level)
    least = start * ops.maximum(updates / _FADES_FROM, 1.0) ** -_FADE
    if "v_hat" in rule.coordinate_state:
        least = least * _lift(peak / level)
    brake, ceiling = ops.unstack(shared["auto_limits"])
    size = ops.maximum(least, old["distance"])
    size = size * brake * _course(rule, shared["auto_course"], t, updates)
    rate = ops.minimum(size / rule.step_per_rate, ceiling)

    origin, pull = ops.unstack(shared["auto_sample"])
    # A coordinate's journey begins with its first gradient.
    origin = ops.where(pull == 0, x, origin)
    pull = _PRODIGY_MEMORY * pull + rate * rate * g
    gain = _PRODIGY_MEMORY * old["gain"] + rate * rate * mean(g * (origin - x))
    estimate = gain / mean(ops.abs(pull))
    is_further = ops.is_finite(estimate) & (estimate > old["distance"])
    new = {
        "rate": rate,
        "updates": updates,
        "start": start,
        "level": level,
        "peak": peak,
        "gain": gain,
        "distance": ops.where(is_further, estimate, old["distance"]),
    }
    state = {
        "auto_sample": ops.stack([origin, pull]),
        "auto_scalars": ops.stack([new[name] for name in AUTO_SCALARS]),
    }
    return ops.after(state["auto_sample"])(rate), state


def _start(layout: Layout, x: Tensor) -> Tensor:
    """Return the rate that the first weights call for, before any gradient."""
    size = ops.sqrt(ops.sum(x * x, 1) / AUTO_WIDTH)
    counts = ops.constant_like([*map(float, layout.are_kernels)], x)
    counts = ops.where(~(ops.is_finite(size) & (size > 0)), 0.0, counts)
    depth = ops.sum(counts)
    typical = ops.exp(ops.sum(ops.where(counts == 0, 0.0, ops.log(size))) / depth)
    # A base whose normalization is frozen may train no vectors at all.
    kurtosis = ops.sum((x / size[:, None]) ** 4, 1) / AUTO_WIDTH
    heavy = ops.sum(ops.cast(kurtosis > _HEAVY_TAILS, x.dtype) * counts)
    rate = ops.where(
        _has_trained_vectors(layout, x) | (heavy > _TRAINED_SHARE * depth),
        _TRAINED_STEP * typical / ops.maximum(depth, _LEAST_TRAINED_DEPTH),
        _FRESH_STEP * typical / depth,
    )
    return ops.where(depth == 0, _WITHOUT_KERNELS, rate)


def _has_trained_vectors(layout: Layout, x: Tensor) -> Tensor:
    """A new bias or gain holds one value, or an LSTM's two."""
    pairs = zip(layout.sizes, layout.are_kernels, strict=True)
    vectors = [float(size > 2 and not kernel) for size, kernel in pairs]
    is_between = (x > ops.min(x, 1)[:, None]) & (x < ops.max(x, 1)[:, None])
    varied = ops.max(ops.cast(is_between, x.dtype), 1) * ops.constant_like(vectors, x)
    return ops.sum(varied) > _TRAINED_SHARE * sum(vectors)


def _lift(fall: Tensor) -> Tensor:
    """v̂ keeps the largest gradients for good. Make up for the root of their fall."""
    lift = ops.minimum(ops.sqrt(ops.sqrt(fall)), ops.constant_like(_MOST_LIFT, fall))
    # Not `~(lift > 1)`, which TensorFlow rewrites to `lift <= 1`: false for NaN.
    return ops.where(lift > 1, lift, ops.constant_like(1.0, lift))


def _course(rule: Rule, run: Tensor, t: Tensor, updates: Tensor) -> Tensor:
    """Return the share of warm-up and decay. A run of unknown length ends as it begins.

    Past the end it rises as it fell, so that training neither stops nor jumps.
    """
    if rule.total_steps:
        last = rule.total_steps // (rule.gradient_accumulation_steps or 1)
        run = ops.constant_like([0, last], run)
    t, (first, last) = ops.cast(t, run.dtype), ops.unstack(run)
    done, left, length = (
        ops.cast(ops.abs(x), updates.dtype)
        for x in (t - first, last + 1 - t, last - first)
    )
    one, most = ops.constant_like(1.0, done), ops.constant_like(_MOST_WARM_UP, done)
    warm_up = ops.where(length == 0, most, ops.minimum(_WARM_SHARE * length, most))
    rise = ops.minimum(done / warm_up, updates / _LEAST_WARM_UP)
    fall = ops.maximum(left, 1.0) / ops.maximum(length - warm_up, 1.0)
    share = ops.minimum(ops.minimum(rise, fall), one)
    return ops.where(length == 0, _STEADY_SHARE * share, share)
