"""Turns an argument of Keras', PyTorch's, Optax's or TF1's into the line to type."""

from typing import Any

from keras_adamtype.optimizers import arguments
from keras_adamtype.optimizers.interface import is_ours

_RENAMED = {
    "learning_rate": ("lr",),
    "beta_1": ("beta1", "b1"),
    "beta_2": ("beta2", "b2", "rho", "alpha"),
    "epsilon": ("eps",),
    "root_epsilon": ("eps_root",),
}
_OURS = {theirs: ours for ours, names in _RENAMED.items() for theirs in names}
_WITHOUT_NEW_NAME = ("amsgrad", "momentum", "centered", "betas", "use_locking")


def refuse(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not (kwargs and is_ours(cls)):
        return
    known = arguments.parameters(cls)
    others = [k for k in kwargs if k not in known]
    foreign = [k for k in others if k in _WITHOUT_NEW_NAME or _OURS.get(k) in known]
    if not foreign:
        return
    given = dict(zip(known, args, strict=False)) | kwargs
    name, translated = _translated(cls.__name__, given, known)
    line = ", ".join(f"{k}={_shown(x)}" for k, x in translated.items())
    raise ValueError(
        f"{cls.__name__} has no argument `{foreign[0]}`. Write `{name}({line})`. "
        f"Received: {', '.join(f'{k}={kwargs[k]!r}' for k in foreign)}"
    )


def _translated(name: str, given: dict[str, Any], known: Any) -> tuple[str, Any]:
    new = {
        k if k in known else _OURS.get(k, k): x
        for k, x in given.items()
        if k in known or k not in _WITHOUT_NEW_NAME
    }
    new |= zip(("beta_1", "beta_2"), given.get("betas", ()), strict=False)
    momentum = given.get("momentum")
    if name == "RMSProp" and (momentum or given.get("centered")):
        kept = {k: given[k] for k in ("momentum", "centered") if k in given}
        new = {"rho" if k == "beta_2" else k: x for k, x in new.items()}
        return "RMSprop", new | kept
    if momentum and name in ("SGD", "HeavyBall"):
        summed = {"beta_1": momentum, "sum_gradients": True}
        return "HeavyBall", {"learning_rate": 0.01} | new | summed
    if momentum and "beta_1" in known:
        new["beta_1"] = momentum
    if "amsgrad" in given and name in ("Adam", "AMSGrad"):
        name = "AMSGrad" if given["amsgrad"] else "Adam"
    return name, new


def _shown(value: Any) -> str:
    return "schedule" if callable(value) else repr(value)
