"""`Rule`: what sets one Adam-type optimizer apart from the others."""

from typing import Any, NamedTuple

from keras_adamtype.backend.protocol import Group, Tensor

# The methods by which a rule defines its arithmetic.
HOOKS = ("update_state", "update_shared_state", "denominator", "normalized_gradient")


class AutoFitting(NamedTuple):
    """The constants of `learning_rate="auto"` that depend on the rule.

    Attributes:
        depth_power: The first rate falls as this power of the depth.
        safe_rate: Decaying from this peak, the rule gets as far as Keras' Adam at its
            default of 0.001.
    """

    depth_power: float = 1
    safe_rate: float = 2.2e-3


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
    # If True, the stored momentum is the step itself, as in Keras' SGD and RMSprop.
    stores_steps = False
    # How "auto" fits its rate to the rule.
    auto_fitting = AutoFitting()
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

    def rate_multiplier_at(self, position: int) -> float:
        """Return the factor on the learning rate of the variable at `position`."""
        return 1.0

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
