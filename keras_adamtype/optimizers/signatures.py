"""The types of the optimizers' arguments, for editors and type checkers.

A rule names its own arguments, and takes all others as `**kwargs: Unpack[Options]`.
`Unpack` forbids a key that the function also names, so there are variants without the
two that some rules name. `arguments.py` has each argument's help and its range.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol, SupportsFloat, TypedDict


class Schedule(Protocol):
    """A `LearningRateSchedule`.

    To a type checker that skips Keras, that class itself would match any value.
    """

    def __call__(self, step: Any, /) -> Any: ...
    def get_config(self) -> Any: ...


# `SupportsFloat` admits NumPy's numbers.
Beta1 = float | SupportsFloat | Schedule | Callable[[], Any]
LearningRate = float | SupportsFloat | Schedule | Callable[[], Any] | Literal["auto"]
JitCompile = bool | Literal["auto"]
StateDtype = Literal["float32", "bfloat16"]


class _KerasOptionsButWeightDecay(TypedDict, total=False):
    clipnorm: float | None
    global_clipnorm: float | None
    clipvalue: float | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    name: str | None


class KerasOptions(_KerasOptionsButWeightDecay, total=False):
    """The arguments that every Keras optimizer takes."""

    weight_decay: float | None


class _OwnOptionsButSqrtDecay(TypedDict, total=False):
    jit_compile: JitCompile
    track_terms: bool
    nesterov: bool
    guard: bool
    state_dtype: StateDtype
    total_steps: int | None
    rate_scale: float
    rate_multipliers: Mapping[str, float] | None


class OptionsButSqrtDecay(_OwnOptionsButSqrtDecay, KerasOptions):
    """`Options` for a rule that names `sqrt_decay`, to give it another default."""


class OptionsButWeightDecay(
    _OwnOptionsButSqrtDecay, _KerasOptionsButWeightDecay, total=False
):
    """`Options` for a rule that names `weight_decay`, to give it another default."""

    sqrt_decay: bool


class Options(OptionsButSqrtDecay, total=False):
    """The keyword arguments that every optimizer of this package takes."""

    sqrt_decay: bool


class AdaGradOptions(Options, total=False):
    """The keyword arguments that a subclass of `AdaGrad` passes on."""

    initial_accumulator_value: float


class RMSPropOptions(Options, total=False):
    """The keyword arguments that a subclass of `RMSProp`, such as `Adam`, passes on."""

    root_epsilon: float


class SOAPOptions(RMSPropOptions, total=False):
    """The keyword arguments that `SOAP` passes on to `Adam`."""

    bias_correction: bool
