"""`Rule`: what sets one Adam-type optimizer apart, and how a user's rule is called."""

import functools
import math
from typing import Any, TypeVar

import keras
import numpy as np

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.protocol import Group, Tensor

# The methods by which a rule defines its arithmetic.
HOOKS = ("update_state", "update_shared_state", "denominator", "normalized_gradient")
# Four axes, so that a rule that treats kernels apart from vectors shows itself.
_TRIAL_SHAPE = (2, 3, 2, 2)


class Rule:
    """What an update needs to know of an optimizer: its state, its D, and its settings.

    `GeneralizedAdam` is a `Rule`. `stock.py` has rules for Keras' own optimizers.
    """

    # The names of the state that has a value per coordinate, such as Adam's "v".
    coordinate_state: tuple[str, ...] = ()
    # The names of the state that has one value for the whole model.
    shared_state: tuple[str, ...] = ()
    # If True, `update_shared_state` gets the norm of the gradient.
    needs_gradient_norm = False
    # If False, a zero gradient leaves the state alone, so sparse rows can be skipped.
    state_decays = True
    # If False, D never falls far, so the guard need not floor it.
    forgets = True
    # If False, `bias_correction` is for the momentum alone.
    corrects_denominator = True
    # If True, each gradient in the momentum keeps the rate of its own update.
    keeps_past_rates = False
    # If False, the hooks get whole variables. None finds out by trying them.
    elementwise: bool | None = None

    # The settings, which `arguments.py` describes.
    beta_1: Any = 0.0
    beta_2 = 0.0
    epsilon = 0.0
    bias_correction = False
    nesterov = False
    guard = False
    state_dtype = "float32"
    total_steps: int | None = None
    rate_scale = 1.0
    sqrt_decay: bool
    jit_compile: bool | str

    # The settings that every Keras optimizer has.
    weight_decay: float | None
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    gradient_accumulation_steps: int | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        """Return the new values of the `coordinate_state`, by name.

        Args:
            state: Its old values, and the new values of the `shared_state`.
            gradient: The gradient of the same coordinates.
            t: The number of this update, from 1, as a float.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `update_state`.")

    def update_shared_state(
        self, state: Group, grad_norm_sq: Tensor, t: Tensor
    ) -> Group:
        """Return the new values of the `shared_state`, by name.

        Args:
            state: Its old values. With `needs_gradient_norm`, "grad_norm" holds ‖g‖,
                which is right even where ‖g‖² overflows.
            grad_norm_sq: ‖g‖² over all variables, or None unless `needs_gradient_norm`.
            t: The number of this update, from 1, as a float.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `update_shared_state`."
        )

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        """Return D_t from both kinds of state, as they are after update t."""
        raise NotImplementedError(f"{type(self).__name__} must define `denominator`.")

    def normalized_gradient(
        self, denominators: Group, gradient: Tensor, t: Tensor
    ) -> Tensor:
        """Return the gradient over D, for the momentum to average in place of g.

        Only a rule that divides by D before averaging, and not after, defines this.
        `denominators` holds the `"previous"` D and the `"current"` one.
        """
        raise NotImplementedError

    @property
    def normalizes_first(self) -> bool:
        """Whether the update is to use `normalized_gradient`."""
        return type(self).normalized_gradient is not Rule.normalized_gradient

    @property
    def is_scale_free(self) -> bool:
        """Whether D is the size of each coordinate's gradient, as "auto" needs."""
        return bool(self.coordinate_state)

    @property
    def step_per_rate(self) -> float:
        """The step that a constant gradient leads to, in units of the learning rate.

        It has a meaning only if the rule `is_scale_free`.
        """
        return 1.0

    @property
    def epsilon_threshold(self) -> float:
        """The value of D below which ε, and not the gradient, sets the stepsize."""
        return 2 * self.epsilon


def is_ours(definition: Any) -> bool:
    """Return whether a class or function is defined by this package, and not a user."""
    return bool(definition.__module__.startswith("keras_adamtype."))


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
