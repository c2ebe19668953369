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
from keras_adamtype.optimizers.interface import AutoFitting, Rule
from keras_adamtype.records.format_1 import AUTO_FEEDBACK, AUTO_SCALARS, AUTO_WIDTH

# The relative changes of all kernels in one full step add up to this: for new weights,
# and for trained ones.
_FRESH_STEP = 0.5
_TRAINED_STEP = 0.15
# Trained weights have much to lose, so even a shallow model steps as a deep one.
_LEAST_TRAINED_DEPTH = 20.0
# With no gates, a recurrent kernel compounds over the steps like so many layers.
_UNGATED_DEPTH = 5.0
# A model is trained if over this share of its vectors, or of its kernels, look so.
_TRAINED_SHARE = 1 / 3
# The kurtosis of a trained kernel. Initializers give 1.8, if uniform, to 3, if normal.
_HEAVY_TAILS = 4.0
# The weight of one update in the moving average of the gradients' squared size.
_LEVEL_SHARE = 0.01
# The most by which the rate is raised to make up for gradients that have fallen.
_MOST_BOOST = 4.0
# A healthy ReLU network keeps this share of its most non-zero gradients.
_HEALTHY = 0.7
# The weight of one update in the moving average of the non-zero gradients.
_ALIVE_SHARE = 0.1
# The decay of the sums behind Prodigy's estimate: its √β₂.
_PRODIGY_MEMORY = 0.9995
# A rate that will never decay stays at this share of the peak.
_STEADY_SHARE = 0.3
# The warm-up takes this share of the run, within these numbers of updates.
_WARM_SHARE = 0.1
_LEAST_WARM_UP = 10.0
_MOST_WARM_UP = 200.0
# In updates, so that one more still fits an int32.
LONGEST_RUN = 2**31 - 2


@dataclass(frozen=True)
class Layout:
    """What the automatic rate needs to know of each of the model's variables.

    Attributes:
        sizes: The number of values in each variable.
        depths: How many layers each counts for: 0 unless it is a kernel.
        are_embeddings: Whether each belongs to an embedding, judged by its path.
    """

    sizes: list[int]
    depths: list[float]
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
    """Return how many layers a variable counts for: 1 for most kernels, else 0."""
    is_ungated = "recurrent_kernel" in variable.name and len({*variable.shape}) == 1
    return _UNGATED_DEPTH if is_ungated else float(is_kernel(variable))


def is_enabled(shared: Group) -> bool:
    """Whether an optimizer's shared state has the variables of "auto"."""
    return "auto_sample" in shared


def advance(
    rule: Rule, layout: Layout, store: Store, gradients: list[Gradient], t: Tensor
) -> tuple[Group, Group]:
    """Choose the learning rate and the weight decay of one update.

    Args:
        rule: The optimizer's update rule and settings.
        layout: Describes the model's variables.
        store: The optimizer's state, with the weights before this update.
        gradients: Those of this update.
        t: The number of this update, from 1.

    Returns:
        The `learning_rate` and the `weight_decay`, and the new state of "auto".
    """
    shared, fitting = store[0], rule.auto_fitting
    bundled = bundles(gradients)
    dtype = shared["rate"].dtype
    # Samples of the weights (x) and of their gradients (g): a row for each variable.
    spread = spreader(positions(gradients), len(layout.sizes))
    x = spread(trace.weights_at_sample(store, bundled, AUTO_WIDTH, dtype))
    g = spread(
        trace.gradients_at_sample([b.gradient() for b in bundled], AUTO_WIDTH, dtype)
    )
    shares = ops.constant_like([n / sum(layout.sizes) for n in layout.sizes], x)

    def mean(sample: Tensor) -> Tensor:
        """Estimate the mean over all weights: larger variables count for more."""
        return ops.sum(ops.sum(sample, 1) * shares) / AUTO_WIDTH

    stored = *ops.unstack(shared["auto_scalars"]), *ops.unstack(shared["auto_feedback"])
    old = dict(zip(AUTO_SCALARS + AUTO_FEEDBACK, stored, strict=True))
    updates = old["updates"] + 1

    # The first update judges the weights, and later ones keep its verdict.
    stored_initial = ops.stack([old["start"], old["is_new"]])
    initial = ops.cond_rarely(
        updates == 1, lambda: _initial_rate(fitting, layout, x), stored_initial
    )
    start, is_new = ops.unstack(initial)
    # The gradients' squared size: its moving average, and the peak of that.
    level = ops.move_towards(old["level"], mean(ops.abs(g)) ** 2, _LEVEL_SHARE)
    peak = ops.maximum(old["peak"], level)
    keeps_peak = "v_hat" in rule.coordinate_state
    boost = _boost_for_fallen_gradients(peak / level) if keeps_peak else 1.0
    alive, most_alive, health = _unit_health(layout, g, old, updates)

    # What the host has set: see `AutoRate`.
    trust, shrink = ops.unstack(shared["auto_plan"])
    has_loaded = shared["auto_memory"][auto_memory.FIELDS.index("has_loaded_weights")]
    # A bold rate that was sized for new weights would overwrite the loaded ones.
    trust = trust * (1 - has_loaded * is_new)
    cut, ceiling = ops.unstack(shared["auto_limits"])

    bold = ops.maximum(start * boost, old["distance"])
    safe = ops.minimum(start, ops.constant_like(fitting.safe_rate, start)) * boost
    schedule = cut * _schedule_factor(rule, shared["auto_course"], t, updates)
    rate = ops.maximum(trust * health * bold, safe) * schedule
    rate = ops.minimum(rate * (rule.rate_scale / rule.step_per_rate), ceiling)

    # Prodigy's estimate of the distance to a solution, for the next update. In its
    # paper, `origin` is x₀, `pull` is s, and `gain` is r.
    origin, pull = ops.unstack(shared["auto_sample"])
    # A coordinate's distance counts from its first gradient.
    origin = ops.where(pull == 0, x, origin)
    pull = _PRODIGY_MEMORY * pull + rate * rate * g
    gain = _PRODIGY_MEMORY * old["gain"] + rate * rate * mean(g * (origin - x))
    estimate = gain / mean(ops.abs(pull))
    is_further = ops.is_finite(estimate) & (estimate > old["distance"])
    distance = ops.where(is_further, estimate, old["distance"])

    # Keras multiplies a weight decay by the rate. Trained weights get none, and the
    # user's own decay replaces this one. These are factors, since the code is traced.
    decay = shrink * schedule * is_new / rate * (rule.weight_decay is None)
    sample, (rate,) = ops.in_order(ops.stack([origin, pull]), [rate])
    return {"learning_rate": rate, "weight_decay": decay}, {
        "auto_sample": sample,
        "auto_scalars": ops.stack([rate, updates, start, level, peak, gain, distance]),
        "auto_feedback": ops.stack([alive, most_alive, is_new, decay]),
    }


def _unit_health(
    layout: Layout, g: Tensor, old: Group, updates: Tensor
) -> list[Tensor]:
    """Measure how many units have died, by the kernels' non-zero gradients.

    Return the moving share of those, its peak so far, and a factor for the bold rate.
    The factor is 1 in a healthy network, and falls as units die.
    """
    weights = ops.constant_like([[x] for x in layout.depths], g)
    count = AUTO_WIDTH * max(sum(layout.depths), 1)
    now = ops.sum(ops.cast(ops.abs(g) > 0, g.dtype) * weights) / count
    alive = ops.move_towards(old["alive"], now, ops.maximum(1 / updates, _ALIVE_SHARE))
    most = ops.maximum(old["most_alive"], alive)
    is_healthy = alive >= _HEALTHY * most
    return [alive, most, ops.where(is_healthy, 1.0, (alive / (_HEALTHY * most)) ** 3)]


def _initial_rate(fitting: AutoFitting, layout: Layout, x: Tensor) -> Tensor:
    """Return the bold rate for the first weights, and 1 if they are new or else 0.

    The rate is a share of the kernels' typical size, the geometric mean of their RMS,
    divided by the depth. `x` has a row of sampled weights for each variable.
    """
    size = ops.sqrt(ops.sum(x * x, 1) / AUTO_WIDTH)
    counts = ops.constant_like(layout.depths, x)
    counts = ops.where(~(ops.is_finite(size) & (size > 0)), 0.0, counts)
    depth = ops.sum(counts)
    logs = ops.where(counts == 0, 0.0, counts * ops.log(size))
    typical = ops.exp(ops.sum(logs) / depth)
    # Judge the kernels too: a base with frozen normalization may train no vectors.
    kurtosis = ops.sum((x / size[:, None]) ** 4, 1) / AUTO_WIDTH
    heavy = ops.sum(ops.cast(kurtosis > _HEAVY_TAILS, x.dtype) * counts)
    is_trained = _has_trained_vectors(layout, x) | (heavy > _TRAINED_SHARE * depth)
    trained_depth = ops.maximum(depth, _LEAST_TRAINED_DEPTH)
    rate = ops.where(
        is_trained,
        _TRAINED_STEP * typical / trained_depth**fitting.depth_power,
        _FRESH_STEP * typical / depth**fitting.depth_power,
    )
    rate = ops.where(depth == 0, fitting.safe_rate, rate)
    return ops.stack([rate, ops.cast(~is_trained, x.dtype)])


def _has_trained_vectors(layout: Layout, x: Tensor) -> Tensor:
    """Whether enough biases and gains vary to show that they were trained.

    A new one holds a single value, or two in an LSTM. A trained one has values between
    its lowest and its highest.
    """
    pairs = zip(layout.sizes, layout.depths, strict=True)
    vectors = [float(size > 2 and not kernel) for size, kernel in pairs]
    is_between = (x > ops.min(x, 1)[:, None]) & (x < ops.max(x, 1)[:, None])
    varied = ops.max(ops.cast(is_between, x.dtype), 1) * ops.constant_like(vectors, x)
    return ops.sum(varied) > _TRAINED_SHARE * sum(vectors)


def _boost_for_fallen_gradients(fall: Tensor) -> Tensor:
    """Return a factor of 1 or more on the rate, for a rule that keeps v̂.

    v̂ holds the largest gradients for good, so steps shrink as the gradients fall.
    `fall` is the peak of their squared size over its present level.
    """
    boost = ops.minimum(ops.sqrt(ops.sqrt(fall)), ops.constant_like(_MOST_BOOST, fall))
    # Not `~(boost > 1)`, which TensorFlow rewrites to `boost <= 1`: false for NaN.
    return ops.where(boost > 1, boost, ops.constant_like(1.0, boost))


def _schedule_factor(rule: Rule, run: Tensor, t: Tensor, updates: Tensor) -> Tensor:
    """Return the factor of the linear warm-up and decay, from 0 to 1.

    Args:
        rule: Its `total_steps`, if given, replaces `run`.
        run: The update counts at which the run begins and ends. They are equal if its
            length is unknown.
        t: The number of this update.
        updates: The number of updates that "auto" has chosen a rate for, with this one.
    """
    if rule.total_steps:
        last = rule.total_steps // (rule.gradient_accumulation_steps or 1)
        run = ops.constant_like([0, min(last, LONGEST_RUN)], run)
    t = ops.cast(t, run.dtype)
    first, last = ops.unstack(run)
    done, left, length = (
        ops.cast(x, updates.dtype)
        for x in (ops.abs(t - first), last + 1 - t, last - first)
    )
    one = ops.constant_like(1.0, done)
    most = ops.constant_like(_MOST_WARM_UP, done)
    warm_up = ops.where(length == 0, most, ops.minimum(_WARM_SHARE * length, most))
    rise = ops.minimum(done / warm_up, updates / _LEAST_WARM_UP)
    fall = ops.maximum(left, 1.0) / ops.maximum(length - warm_up, 1.0)
    rise = ops.minimum(rise, one)
    return ops.where(length == 0, _STEADY_SHARE * rise, ops.minimum(rise, fall))
