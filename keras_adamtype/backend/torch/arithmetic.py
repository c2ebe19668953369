"""Eager operations on PyTorch tensors, as `backend/protocol.py` describes them.

On a CPU, large tensors are handled in blocks that stay in cache. On an accelerator, `x`
may be a `TensorList`, which is why many functions here call a method of `x`.
"""

import builtins
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch

from keras_adamtype.backend import platform, xla
from keras_adamtype.backend.protocol import Group, Measure, Move, Summand, Tensor
from keras_adamtype.backend.torch import shards
from keras_adamtype.backend.torch.foreach import TensorList, map_members

# PyTorch gives each thread at least 2**15 elements. Temporaries no larger than that
# stay in cache, and the allocator reuses their memory.
_BLOCK = 2**15 * builtins.max(2, torch.get_num_threads())
# Up to this size, a second operation costs more than a slow root.
_SMALL_ROOT = 1024
# Up to this size, a step that makes no temporaries gains nothing from blocks.
_LARGEST_UNBLOCKED_STEP = 8 * _BLOCK

concatenate = torch.cat
exp = torch.exp
expm1 = torch.expm1
log = torch.log
reshape = torch.reshape
split = torch.split
stack = torch.stack
transpose = torch.t
unstack = torch.unbind
zeros_like = functools.partial(map_members, torch.zeros_like)


def abs(x: Tensor) -> Tensor:
    return x.abs()


def unaliased(x: Tensor) -> Tensor:
    return x.clone()


def cast(x: Tensor, dtype: Any) -> Tensor:
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return x if x.dtype is dtype else x.to(dtype)


def bitcast(x: Tensor, dtype: str) -> Tensor:
    return x.view(getattr(torch, dtype))


def _constant(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `values` as a tensor, cached since a copy to a GPU makes the host wait."""
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    if isinstance(values, int | float):
        return _cached_number(values, dtype, device)
    array = np.asarray(values)
    return _cached_array(array.tobytes(), array.dtype, array.shape, dtype, device)


@functools.lru_cache(256)
@torch.inference_mode(False)
def _cached_number(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)


@functools.lru_cache(4096)
@torch.inference_mode(False)
def _cached_array(
    data: bytes, stored: Any, shape: Any, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return a NumPy array as a tensor, from its bytes, `stored` type and shape."""
    array = np.frombuffer(data, stored).reshape(shape)
    return torch.tensor(array, dtype=dtype, device=device)


def constant_like(values: Any, like: Tensor) -> Tensor:
    return _constant(values, like.dtype, like.device)


def coordinates(like: Tensor) -> Tensor:
    places = torch.arange(like.numel(), dtype=torch.int32, device=like.device)
    return places.reshape(like.shape)


def where(condition: Tensor, x: Any, y: Tensor) -> Tensor:
    is_number = isinstance(x, int | float)
    x = constant_like(x, y) if is_number else x
    return map_members(torch.where, condition, x, y)


def orthonormalized(matrices: Tensor, priorities: Tensor) -> Tensor:
    order = priorities.argsort(dim=1, descending=True, stable=True)
    return torch.linalg.qr(matrices.take_along_dim(order[:, None], 2)).Q


def zero_if_nan(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0, math.inf, -math.inf)


def is_finite(x: Tensor) -> Tensor:
    # Half the operations of `torch.isfinite`.
    return x.abs() < math.inf


def sqrt(x: Tensor) -> Tensor:
    # MKL's root is several times slower on zeros, which every dead unit leaves in v.
    if x.is_cpu and x.numel() > _SMALL_ROOT and not torch.compiler.is_compiling():
        return x.rsqrt().reciprocal_()
    return x.sqrt()


def maximum(x: Tensor, y: Any) -> Tensor:
    return x.clamp_min(y)


def minimum(x: Tensor, y: Tensor) -> Tensor:
    return x.clamp_max(y)


def move_towards(x: Tensor, target: Tensor, share: Any) -> Tensor:
    return x.lerp(target, share)


def cond(
    predicate: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
) -> Any:
    return if_true() if predicate else if_false()


def dense(gradient: Any) -> Tensor:
    if not isinstance(gradient, torch.Tensor):
        return keras.ops.convert_to_tensor(gradient)
    return gradient.to_dense() if gradient.is_sparse else gradient


def take(x: Tensor, flat_indices: Any) -> Tensor:
    if isinstance(x, TensorList):
        # There is no `foreach` for it. This copy is one launch.
        x = torch._chunk_cat([m if m.ndim else m[None] for m in x.members], 0, 1)
    if shards.is_sharded(x):
        return shards.take(x, flat_indices)
    indices = _constant(flat_indices, torch.int64, x.device)
    # `torch.take` has no kernel for MPS.
    return x.take(indices) if x.is_cpu else x.reshape(-1)[indices]


def put_row_(x: Tensor, position: Tensor, row: Tensor) -> Tensor:
    return x.index_put_((position.int() % len(x),), row)


def take_rows(x: Tensor, indices: Any) -> Tensor:
    return x.index_select(0, _constant(indices, torch.int64, x.device))


def sum(x: Tensor, *axis: int) -> Tensor:
    return shards.gathered(x.sum(*axis))


def min(x: Tensor, *axis: int) -> Tensor:
    return shards.gathered(x.amin(*axis))


def max(x: Tensor, *axis: int) -> Tensor:
    return shards.gathered(x.amax(*axis))


def squared_norm(x: Tensor) -> Tensor:
    if not _wants_blocks(x):
        return _total((x, x))
    return torch.stack([torch.dot(b, b) for b in x.reshape(-1).split(_BLOCK)]).sum()


def _least(x: Tensor) -> Tensor:
    """Return the minimum of values from 0 to ∞: for a list, one per member."""
    if isinstance(x, TensorList):
        # There is no `foreach` minimum. Negating would not do: CUDA's maximum starts
        # from 0 before PyTorch 2.11, and from the lowest finite float since.
        return torch.stack(x.reciprocal().max().members).reciprocal()
    return min(x)


def _total(x: Summand) -> Tensor:
    """Return a summand's sum: for a list, one per member. No value may be negative."""
    if isinstance(x, tuple) and isinstance(x[0], TensorList):
        x = xla.product(x)
    if isinstance(x, TensorList):
        return torch.stack(x.norm(1).members)
    is_flat_pair = isinstance(x, tuple) and x[0].ndim == 1 == x[1].ndim
    if is_flat_pair and x[0].numel() <= _BLOCK and not shards.is_sharded(x[0]):
        return torch.dot(*x)
    return sum(xla.product(x))


def move_towards_(x: Tensor, target: Tensor, share: Any) -> Tensor:
    return x.lerp_(target, share)


def subtract_product_(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return x.addcmul_(a, b, value=-1)


def _wants_blocks(x: Tensor) -> bool:
    """Whether `x` is a large, unsharded CPU tensor, outside `torch.compile`."""
    # A sharded tensor has no flat view: writing to its blocks would be lost.
    return bool(
        x.is_cpu
        and x.numel() > _BLOCK
        and is_on_cpu(x)
        and not torch.compiler.is_compiling()
        and not shards.is_sharded(x)
    )


def _blocks(group: Group) -> Iterator[Group]:
    """Yield the group as views of one block at a time, or whole if that is better."""
    written = [x for name, x in group.items() if name != "gradient"]
    if _wants_blocks(written[0]) and all(x.is_contiguous() for x in written):
        pieces = [x.reshape(-1).split(_BLOCK) for x in group.values()]
        for block in zip(*pieces, strict=True):
            yield dict(zip(group, block, strict=True))
    else:
        yield group


def write(targets: Group, values: Group) -> None:
    """Copy each value into the target of its name, unless it is that very tensor."""
    for name, value in values.items():
        if value is not targets[name]:
            targets[name].copy_(value)


def map_blocks(move: Move, group: Group) -> Group:
    """Apply `move` to a group. Return the new values not yet written in place."""
    # Without other state, a step makes no temporary to keep in cache.
    is_in_place = group.keys() <= {"weight", "gradient", "momentum"}
    weight = group["weight"]
    if is_in_place and weight.is_cpu and weight.numel() <= _LARGEST_UNBLOCKED_STEP:
        return move(group)
    for block in _blocks(group):
        write(block, move(block))
    return {}


def reduce_blocks(measure: Measure, group: Group) -> tuple[Tensor, Tensor]:
    sums, minima = [], []
    for block in _blocks(group):
        to_add, to_minimize = measure(block)
        sums.append(torch.stack([_total(x) for x in to_add], -1))
        minima.append(torch.stack([_least(x) for x in to_minimize], -1))
    if len(sums) == 1:
        return sums[0], minima[0]
    return torch.stack(sums).sum(0), torch.stack(minima).amin(0)


def is_on_cpu(x: Tensor) -> bool:
    return platform.is_cpu(x.device.type)


def cond_rarely(predicate: Tensor, rare: Callable[[], Tensor], usual: Tensor) -> Tensor:
    if (is_rare := eager_value_on_cpu(predicate)) is None:
        return torch.where(predicate, rare(), usual)
    return rare() if is_rare else usual


def eager_value(predicate: Tensor) -> bool | None:
    return None if torch.compiler.is_compiling() else bool(predicate)


def eager_value_on_cpu(predicate: Tensor) -> bool | None:
    return eager_value(predicate) if is_on_cpu(predicate) else None
