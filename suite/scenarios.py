"""What is done to a run: faults, and harmless things that look like faults."""

from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np
from keras import layers, ops
from keras.optimizers import schedules

import keras_adamtype as ours

# Each takes the learning rate and further arguments.
OPTIMIZERS = {
    "Adam": ours.Adam,
    "RMSProp": ours.RMSProp,
    "HeavyBall": lambda rate, **more: ours.HeavyBall(rate, sum_gradients=True, **more),
    "keras.Adam": keras.optimizers.Adam,
    "keras.RMSprop": keras.optimizers.RMSprop,
    "keras.SGD": keras.optimizers.SGD,
}
ADAPTIVE = ("Adam", "RMSProp", "keras.Adam", "keras.RMSprop")


@dataclass(frozen=True)
class Scenario:
    """One change to a healthy run.

    Attributes:
        cause: The right kind of finding, if the run turns out broken.
        rate: The learning rate, as a multiple of the healthy twin's.
        spoil: Takes `x`, `y` and the slice of the bad batch. Returns the spoilt `x` and
            `y`, or None if the fault does not apply to such data.
        kills_gate: Whether the layer named "gate" starts with all units off.
        starts: "fresh"; "resumed", after an earlier `fit`; or "recompiled", which is
            "resumed" with the optimizer's state reset.
        middle: Takes the tensor in the middle of the model, and adds layers to it.
        schedule: Takes the learning rate and the run's length, and returns a schedule.
        options: Further arguments of the optimizer.
        loss_factor: What the loss is multiplied by.
        dtype: The model's dtype policy.
        penalty: The L2 penalty on each kernel.
        is_loss_scaled: Whether to use a `LossScaleOptimizer` that starts far too high.
        memorizes: Whether to train for long on a few samples.
        optimizers: The names of the optimizers to which the scenario applies.
    """

    cause: str | None = None
    rate: float = 1.0
    spoil: Callable | None = None
    kills_gate: bool = False
    starts: str = "fresh"
    middle: Callable | None = None
    schedule: Callable | None = None
    options: dict = field(default_factory=dict)
    loss_factor: float = 1.0
    dtype: str | None = None
    penalty: float = 0.0
    is_loss_scaled: bool = False
    memorizes: bool = False
    optimizers: tuple = tuple(OPTIMIZERS)

    @property
    def is_structural(self) -> bool:
        """Whether the scenario needs a model of its own to be compiled."""
        return self.loss_factor != 1 or any(
            [
                self.middle,
                self.schedule,
                self.options,
                self.dtype,
                self.penalty,
                self.is_loss_scaled,
            ]
        )


def set_in_batch(value, times_spread=False):
    """Return a `Scenario.spoil` that sets one sample of the bad batch to `value`.

    With `times_spread`, the value is in standard deviations of the data.
    """

    def spoil(x, y, rows):
        # An outlier goes into the targets of a regression, and else into the inputs.
        spoils_targets = times_spread and y.std() and len(np.unique(y)) > 50
        target = x if x.dtype.kind == "f" and not spoils_targets else y
        if target.dtype.kind != "f":
            return None
        target[rows.start] = value * (target.std() if times_spread else 1)
        return x, y

    return spoil


def shuffle_labels(x, y, rows):
    return (x, np.random.default_rng(0).permutation(y)) if y.any() else None


def inflate_inputs(x, y, rows):
    return (x * 1000, y) if x.dtype.kind == "f" and y.any() else None


def labels_from_one(x, y, rows):
    return (x, y + 1) if y.shape[1:] == (1,) and set(np.unique(y)) == {0, 1} else None


def sigmoid_stack(x):
    for _ in range(9):
        x = layers.Dense(16, "sigmoid")(x)
    return x


def rounding(x):
    return layers.Lambda(ops.round, x.shape[1:])(x)


SCENARIOS = {
    "another_seed": Scenario(),
    "resumed": Scenario(starts="resumed"),
    "fine_tuned_slowly": Scenario(rate=0.01, starts="recompiled"),
    "warm_up_and_decay": Scenario(
        schedule=lambda rate, n: schedules.CosineDecay(
            0.0, n - n // 10, warmup_target=2 * rate, warmup_steps=n // 10
        )
    ),
    "long_warm_up": Scenario(
        schedule=lambda rate, n: schedules.PolynomialDecay(0.0, n // 2, 2 * rate)
    ),
    "loss_scale_skips": Scenario(is_loss_scaled=True),
    "rate_x30": Scenario("rate_too_high", 30),
    "rate_x100": Scenario("rate_too_high", 100),
    "rate_x1000": Scenario("rate_too_high", 1000),
    "inputs_x1000": Scenario(
        "unscaled_inputs", spoil=inflate_inputs, optimizers=("HeavyBall", "keras.SGD")
    ),
    "rate_/100": Scenario("rate_too_low", 1e-2),
    "rate_/1000": Scenario("rate_too_low", 1e-3),
    "schedule_in_epochs": Scenario(
        "rate_too_low", schedule=lambda rate, n: schedules.CosineDecay(rate, 10)
    ),
    "nan_batch": Scenario("non_finite", spoil=set_in_batch(np.nan)),
    "outlier": Scenario("gradient_spike", spoil=set_in_batch(1e5, times_spread=True)),
    "shuffled_labels": Scenario("not_learning", spoil=shuffle_labels),
    "heavy_penalty": Scenario("not_learning", penalty=3.0),
    "labels_from_one": Scenario("bad_labels", spoil=labels_from_one),
    "negated_loss": Scenario("unbounded_loss", loss_factor=-1),
    "dead_layer": Scenario("no_gradient", kills_gate=True),
    "rounding": Scenario("no_gradient", middle=rounding),
    "sigmoid_stack": Scenario("vanishing_gradient", middle=sigmoid_stack),
    "tiny_loss": Scenario("epsilon_too_large", loss_factor=1e-11, optimizers=ADAPTIVE),
    "large_epsilon": Scenario(
        "epsilon_too_large", options={"epsilon": 10.0}, optimizers=ADAPTIVE
    ),
    "bfloat16": Scenario("lost_in_rounding", 0.1, dtype="bfloat16"),
    "memorizing": Scenario(
        "runaway_stepsize", memorizes=True, optimizers=("Adam", "keras.Adam")
    ),
}
