"""What kind of optimizer, and what kind of variable, something is."""

import re
from typing import Any

from keras_adamtype.optimizers import stock
from keras_adamtype.optimizers.interface import Rule

# Attention and normalization give these several axes.
_NO_KERNEL = re.compile(r"(bias|beta|gamma)(:\d+)?$")


def is_kernel(variable: Any) -> bool:
    return len(variable.shape) > 1 and not _NO_KERNEL.search(variable.name)


def is_adaptive(optimizer: Any) -> bool:
    """Whether its steps do not follow the scale of the gradient, as far as known."""
    rule = optimizer if isinstance(optimizer, Rule) else stock.rule_of(optimizer)
    return bool(rule.coordinate_state) or not getattr(rule, "has_stepsize", True)
