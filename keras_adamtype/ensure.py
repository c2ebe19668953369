"""Argument checks that name the argument and its range."""

import math
import numbers
from typing import Any

import numpy as np


def number(
    name: str,
    value: Any,
    below: float = math.inf,
    *,
    at_most: float = math.inf,
    positive: bool = False,
) -> float:
    """Return `value` as a float, or raise a ValueError if it is out of range.

    Args:
        name: The argument's name, for the message.
        value: What the user gave. It must be a real number of at least 0.
        below: An upper limit that is itself refused.
        at_most: An upper limit that is itself allowed.
        positive: Whether 0 is refused too.
    """
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if (
        is_number
        and 0 <= value < below
        and value <= at_most
        and not (positive and value == 0)
    ):
        return float(value)
    lower = "(0" if positive else "[0"
    upper = f"{at_most:g}]" if at_most < below else f"{below:g})"
    raise ValueError(
        f"`{name}` must be a number in {lower}, {upper}. Received: {name}={value!r}"
    )


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise a ValueError if it is no integer in range."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_integer and value >= minimum:
        return int(value)
    raise ValueError(
        f"`{name}` must be an integer >= {minimum}. Received: {name}={value!r}"
    )


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool, or raise a ValueError if it is not True or False."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
