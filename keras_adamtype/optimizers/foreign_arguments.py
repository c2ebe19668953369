"""Answers another library's argument, such as `lr=`, with the line to type instead."""

from collections.abc import Collection
from typing import Any

from keras_adamtype.optimizers import arguments
from keras_adamtype.optimizers.interface import is_ours

# Our names for arguments of PyTorch, Optax, TF1 and Keras.
_OUR_NAMES = {
    "lr": "learning_rate",
    "beta1": "beta_1",
    "b1": "beta_1",
    "beta2": "beta_2",
    "b2": "beta_2",
    "rho": "beta_2",
    "alpha": "beta_2",
    "eps": "epsilon",
    "eps_root": "root_epsilon",
}
# These call for another class, for several arguments, or for none.
_NOT_JUST_RENAMED = ("amsgrad", "momentum", "centered", "betas", "use_locking")


def refuse(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise a `ValueError` if one of our classes is given another library's argument.

    A user's subclass is left alone, since it may take any argument.
    """
    if not (kwargs and is_ours(cls)):
        return
    accepted = arguments.parameters(cls)
    unknown = [name for name in kwargs if name not in accepted]
    foreign = [
        name
        for name in unknown
        if name in _NOT_JUST_RENAMED or _OUR_NAMES.get(name) in accepted
    ]
    if not foreign:
        return
    given = dict(zip(accepted, args, strict=False)) | kwargs
    class_name, translated = _translate(cls.__name__, given, accepted)
    line = ", ".join(f"{name}={_as_code(x)}" for name, x in translated.items())
    received = ", ".join(f"{name}={kwargs[name]!r}" for name in foreign)
    raise ValueError(
        f"{cls.__name__} has no argument `{foreign[0]}`. Write `{class_name}({line})`. "
        f"Received: {received}"
    )


def _translate(
    class_name: str, given: dict[str, Any], accepted: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """Return the class name and the arguments that do what the user meant.

    Args:
        class_name: The class that the user called.
        given: The arguments of that call, by name.
        accepted: The names of the arguments that this class has.
    """
    ours = {}
    for name, value in given.items():
        if name in accepted:
            ours[name] = value
        elif name not in _NOT_JUST_RENAMED:
            ours[_OUR_NAMES.get(name, name)] = value
    ours |= zip(("beta_1", "beta_2"), given.get("betas", ()), strict=False)

    momentum = given.get("momentum")
    if class_name == "RMSProp" and (momentum or given.get("centered")):
        kept = {name: given[name] for name in ("momentum", "centered") if name in given}
        ours = {"rho" if name == "beta_2" else name: x for name, x in ours.items()}
        return "RMSprop", ours | kept
    if momentum and class_name in ("SGD", "HeavyBall"):
        summed = {"beta_1": momentum, "sum_gradients": True}
        # SGD's default rate, since HeavyBall's is meant for an average.
        return "HeavyBall", {"learning_rate": 0.01} | ours | summed
    if momentum and "beta_1" in accepted:
        ours["beta_1"] = momentum
    if "amsgrad" in given and class_name in ("Adam", "AMSGrad"):
        class_name = "AMSGrad" if given["amsgrad"] else "Adam"
    return class_name, ours


def _as_code(value: Any) -> str:
    """Return an argument's value as it is to appear in the suggested line."""
    return "schedule" if callable(value) else repr(value)
