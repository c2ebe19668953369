"""Which optimizers the convergence rates of Chen et al. are proved for."""

from typing import Any

from keras_adamtype.backend import keras_private
from keras_adamtype.optimizers import rules
from keras_adamtype.optimizers.clipping import clips

# Corollary 3.2, and Corollary 3.3 with and without momentum. Not their subclasses.
_PROVED = rules.AMSGrad, rules.AdaGrad, rules.AdaGradMomentum


def is_guaranteed(optimizer: Any) -> bool:
    """Whether Corollary 3.2 or 3.3 covers this rule, with its rate of α/√t."""
    if type(optimizer) not in _PROVED:
        return False
    changes_the_rule = (
        optimizer.bias_correction
        or optimizer.nesterov
        or optimizer.guard
        or optimizer.weight_decay
        or callable(optimizer.beta_1)
        or clips(optimizer)
    )
    has_the_rate = optimizer.sqrt_decay and keras_private.has_fixed_learning_rate(
        optimizer
    )
    return bool(has_the_rate and not changes_the_rule)
