"""What the checks need to know of the optimizer and its variables."""

import math

import keras
import numpy as np

from keras_adamtype.backend.whole_update import HALF_PRECISION
from keras_adamtype.diagnosis.evidence import Setup
from keras_adamtype.monitor.watches import OurWatch, Watch
from keras_adamtype.optimizers.conversion import is_convertible


def describe_setup(watch: Watch, is_loss_scaled: bool) -> Setup:
    rule, variables = watch.rule, watch.variables
    root_epsilon = getattr(rule, "root_epsilon", 0.0)
    # Momentum that is a sum, and not an average.
    summed = (
        rule.beta_1
        if getattr(rule, "sum_gradients", False)
        else getattr(rule, "momentum", 0)
    )
    types = [keras.backend.standardize_dtype(v.dtype) for v in variables]
    return Setup(
        names=watch.names(),
        sizes=np.array(
            [math.prod(g["weight"].shape) if g else 0 for g in watch.store[1:]],
            "float64",
        ),
        is_kernel=np.array([len(v.shape) > 1 for v in variables]),
        is_half=np.isin(types, HALF_PRECISION),
        is_ours=isinstance(watch, OurWatch),
        is_adaptive=bool(rule.coordinate_state) or not watch.has_stepsize,
        forgets=rule.forgets and bool(rule.coordinate_state),
        gain=1 / (1 - summed or 1),
        epsilon=root_epsilon or rule.epsilon,
        is_epsilon_squared=bool(root_epsilon),
        weight_decay=watch.optimizer.weight_decay or 0.0,
        is_loss_scaled=is_loss_scaled,
        is_guarded=rule.guard,
        is_convertible=is_convertible(watch.optimizer),
    )
