"""`Rule`: what sets one Adam-type optimizer apart from another."""

from typing import Any

from keras_adamtype.backend.types import Group, Tensor

HOOKS = ("update_state", "update_shared_state", "denominator", "normalized_gradient")


class Rule:
    """The state of an optimizer, its D_t, and the settings that an update reads."""

    coordinate_state: tuple[str, ...] = ()
    shared_state: tuple[str, ...] = ()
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

    beta_1: Any = 0.0
    beta_2 = 0.0
    epsilon = 0.0
    bias_correction = False
    nesterov = False
    guard = False
    state_dtype = "float32"
    total_steps: int | None = None
    sqrt_decay: bool
    jit_compile: bool | str

    # Keras' own
    weight_decay: float | None
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    gradient_accumulation_steps: int | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        """Return the new `coordinate_state`.

        `state` holds its old values, and the `shared_state` of this update.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `update_state`.")

    def update_shared_state(
        self, state: Group, grad_norm_sq: Tensor, t: Tensor
    ) -> Group:
        """Return the new `shared_state`. ‖g‖² is None unless `needs_gradient_norm`.

        With it comes `state["grad_norm"]`, which is right even where ‖g‖² overflows.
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
        """Define this to divide by D before the momentum averages, and not after.

        `denominators` holds the `"previous"` D and the `"current"` one.
        """
        raise NotImplementedError

    @property
    def normalizes_first(self) -> bool:
        return type(self).normalized_gradient is not Rule.normalized_gradient

    @property
    def is_scale_free(self) -> bool:
        """Whether D is the size of each coordinate's gradient, as "auto" needs."""
        return bool(self.coordinate_state)

    @property
    def step_per_rate(self) -> float:
        """A steady gradient's step over α, where the rule `is_scale_free`."""
        return 1.0

    @property
    def epsilon_threshold(self) -> float:
        """The D below which ε is most of it."""
        return 2 * self.epsilon


def is_ours(definition: Any) -> bool:
    return bool(definition.__module__.startswith("keras_adamtype."))
