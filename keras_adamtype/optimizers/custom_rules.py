"""Prepares a rule for an update, where its hooks may be a user's code."""

import functools
import math
from typing import Any, TypeVar

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Group, Tensor
from keras_adamtype.optimizers.interface import HOOKS, Rule, is_ours

# Four axes, so that a rule that treats kernels apart from vectors shows itself.
_TRIAL_SHAPE = (2, 3, 2, 2)


def has_our_hooks(rule: Rule) -> bool:
    """Return whether none of the rule's `HOOKS` is a user's code."""
    return all(is_ours(getattr(type(rule), hook)) for hook in HOOKS)


AnyRule = TypeVar("AnyRule", bound=Rule)


def frozen_copy(rule: AnyRule) -> AnyRule:
    """Return a copy of `rule` with its present settings, for a compiled update to keep.

    In the copy, `elementwise` is decided, and a user's hooks are called safely.
    """
    copy = object.__new__(type(rule))
    # Through `vars`, to get round the optimizer's `__setattr__`.
    vars(copy).update(vars(rule))
    if has_our_hooks(rule):
        vars(copy)["elementwise"] = rule.elementwise is not False
        return copy
    for hook in HOOKS:
        vars(copy)[hook] = functools.partial(_call_on_copies, copy, hook)
    if rule.elementwise is None:
        vars(copy)["elementwise"] = ops.run_once(lambda: _is_elementwise(copy))
    return copy


def _call_on_copies(rule: Rule, hook: str, state: Group, *others: Any) -> Any:
    """Call a user's hook on copies, and give what it returns the shape of the state.

    On PyTorch, `+=` or a state returned under another name would write to the store.

    Args:
        hook: The name of the method.
        state: Its first argument.
        *others: Its further arguments.
    """
    result = getattr(type(rule), hook)(
        rule,
        {name: ops.unaliased(x) for name, x in state.items()},
        *(x if x is None else ops.unaliased(x) for x in others),
    )
    if hook == "normalized_gradient":
        return result
    if hook == "denominator":
        names = rule.coordinate_state
        return _broadcast_like(result, state[names[0]]) if names else result
    names = rule.coordinate_state if hook == "update_state" else rule.shared_state
    if unknown := result.keys() - set(names):
        raise ValueError(
            f"{type(rule).__name__}.{hook} may return only the state {names}. "
            f"Received: {sorted(unknown)}"
        )
    # State that the hook does not return keeps its value.
    return {k: _broadcast_like(result.get(k, state[k]), state[k]) for k in names}


def _broadcast_like(x: Any, like: Tensor) -> Tensor:
    return x if getattr(x, "shape", None) == like.shape else ops.zeros_like(like) + x


def _is_elementwise(rule: Rule) -> bool:
    """Find out by trials whether a rule treats each coordinate by itself.

    A coordinate's result must not change with the shape of the variable, with the slice
    that the rule is given, or with an extreme value in another coordinate.
    """
    if not rule.coordinate_state:
        return not rule.normalizes_first
    size = math.prod(_TRIAL_SHAPE)
    # A row for each state, and a last one for the gradient, which has both signs.
    inputs = np.random.default_rng(0).uniform(
        0.1, 2, (len(rule.coordinate_state) + 1, size)
    )
    inputs[-1, ::2] *= -1
    try:
        whole = _try_update(rule, inputs, _TRIAL_SHAPE)
        as_matrix = _try_update(rule, inputs, (size // 4, 4))
        of_slice = _try_update(rule, inputs[:, 5:16], (11,))
        pairs = [(whole, as_matrix), (whole[:, 5:16], of_slice)]
        for outlier in (math.nan, 1e15, 0):
            inputs[:, 0] = outlier
            with_outlier = _try_update(rule, inputs, _TRIAL_SHAPE)
            pairs.append((whole[:, 1:], with_outlier[:, 1:]))
    except Exception:
        # The rule needs variables of some shape. A real fault will show in the update.
        return False
    return all(np.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True) for a, b in pairs)


def _try_update(rule: Rule, inputs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Call a rule's hooks on made-up values, and return each result as a flat row.

    Args:
        inputs: A row for each state and one for the gradient.
        shape: The shape in which the hooks get each row.
    """
    tensor = functools.partial(keras.ops.convert_to_tensor, dtype="float32")
    *old, gradient = (tensor(row.reshape(shape)) for row in inputs)
    shared = dict.fromkeys(rule.shared_state, tensor(0.5))
    t = tensor(3.0)
    state = dict(zip(rule.coordinate_state, old, strict=True))
    new = rule.update_state(shared | state, gradient, t)
    denominator = rule.denominator(shared | new, t)
    results = [*new.values(), denominator]
    if rule.normalizes_first:
        denominators = {"previous": old[0], "current": denominator}
        results.append(rule.normalized_gradient(denominators, gradient, t))
    return np.array([keras.ops.convert_to_numpy(x).ravel() for x in results])
