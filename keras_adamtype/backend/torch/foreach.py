"""Several tensors that act as one, so that an accelerator needs few launches."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from keras_adamtype.backend.protocol import Tensor

# Only these have a kernel for an operand that is one number on the device.
_TAKE_A_TENSOR = ("add", "mul", "div")


class TensorList:
    """Tensors that together offer one tensor's elementwise methods and operators.

    A method runs as a single `torch._foreach_*` kernel if there is one, and otherwise
    member by member.
    """

    is_cpu = False

    def __init__(self, members: Any) -> None:
        self.members: list[Tensor] = list(members)
        self.dtype, self.device = members[0].dtype, members[0].device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def _call(self, name: str, *operands: Any, **options: Any) -> "TensorList":
        """Apply the tensor method `name` to every member."""
        foreach = getattr(torch, f"_foreach_{name}", None)
        has_tensor = any(map(torch.is_tensor, operands))
        if not foreach or (has_tensor and name.rstrip("_") not in _TAKE_A_TENSOR):
            return map_members(getattr(torch.Tensor, name), self, *operands, **options)
        if has_tensor and name.startswith("add"):
            # Without it, PyTorch picks the form that reads the tensor on the host.
            options.setdefault("alpha", 1)
        operands = tuple(getattr(x, "members", x) for x in operands)
        result = foreach(self.members, *operands, **options)
        return self if name.endswith("_") else TensorList(result)

    def lerp(self, target: "TensorList", share: Any) -> Any:
        """Interpolate towards `target`. `foreach` cannot if `share` is a tensor."""
        if torch.is_tensor(share):
            return self.add(target.sub(self).mul(share))
        return self._call("lerp", target, share)

    def clamp_min(self, limit: Any) -> Any:
        return self._call("clamp_min", self._broadcast(limit))

    def clamp_max(self, limit: Any) -> Any:
        return self._call("clamp_max", self._broadcast(limit))

    def _broadcast(self, x: Any) -> Any:
        """Expand a scalar tensor to the members' shapes, but not a Python number."""
        # The sign is finite, whatever the value.
        return self.sign().mul_(0).add_(x) if torch.is_tensor(x) else x

    def addcmul_(self, a: Any, b: "TensorList", value: int) -> Any:
        """Add `value * a * b` in place, where `a` may be a scalar tensor."""
        if torch.is_tensor(a):
            return self.add_(b.mul(a), alpha=value)
        return self._call("addcmul_", a, b, value=value)

    def __rtruediv__(self, other: Any) -> Any:
        return self.reciprocal().mul(other)

    def __rsub__(self, other: Any) -> Any:
        return self.neg().add(other)


def map_members(function: Callable[..., Tensor], *operands: Any, **options: Any) -> Any:
    """Call `function` on each member of the lists, or once if no operand is a list."""
    lists = [x for x in operands if isinstance(x, TensorList)]
    if not lists:
        return function(*operands, **options)
    count = len(lists[0].members)
    columns = [getattr(x, "members", [x] * count) for x in operands]
    return TensorList([function(*row, **options) for row in zip(*columns, strict=True)])


# Python looks operators up on the class, so `__getattr__` cannot supply them.
_METHOD_OF_OPERATOR = {
    "__add__": "add",
    "__radd__": "add",
    "__sub__": "sub",
    "__mul__": "mul",
    "__rmul__": "mul",
    "__truediv__": "div",
    "__neg__": "neg",
    "__pow__": "pow",
    "__eq__": "eq",
    "__ne__": "ne",
    "__lt__": "lt",
    "__and__": "bitwise_and",
    "__or__": "logical_or",
}
for _operator, _method in _METHOD_OF_OPERATOR.items():
    setattr(TensorList, _operator, functools.partialmethod(TensorList._call, _method))
