"""Variables that `keras.distribution.ModelParallel` has made DTensors."""

import math

import numpy as np
import torch

from keras_adamtype.backend.protocol import Context, Tensor


def is_sharded(x: Tensor) -> bool:
    """Whether `x` is a DTensor, found out without importing `torch.distributed`."""
    return type(x) is not torch.Tensor and hasattr(x, "device_mesh")


def gathered(x: Tensor) -> Tensor:
    """Return `x` as a plain tensor. If it is sharded, every process must call this."""
    return x.full_tensor() if is_sharded(x) else x


def replicating_plain_tensors() -> Context:
    """Return a context in which plain tensors, our scalars, count as replicated."""
    from torch.distributed.tensor.experimental import implicit_replication

    context: Context = implicit_replication()
    return context


def laid_out_like(gradient: Tensor, weight: Tensor) -> Tensor:
    """Return a gradient, which may be a partial sum, in the shards of its weight."""
    if not is_sharded(weight):
        return gathered(gradient)
    from torch.distributed.tensor import distribute_tensor

    place = type(gradient).redistribute if is_sharded(gradient) else distribute_tensor
    return place(gradient, weight.device_mesh, weight.placements)


def take(x: Tensor, flat_indices: np.ndarray) -> Tensor:
    """Return some coordinates of a DTensor, without gathering the others.

    Each process fills in the coordinates that its shard holds, and zeros for the rest.
    The result is the sum over the processes.
    """
    from torch.distributed.tensor import DTensor, Partial

    index = np.array(np.unravel_index(flat_indices, tuple(x.shape)))
    is_here = np.ones(index.shape[1:], bool)
    lengths = list(x.shape)
    for axis, placement in enumerate(x.placements):
        if placement.is_shard():
            chunk = math.ceil(lengths[placement.dim] / x.device_mesh.size(axis))
            start = chunk * x.device_mesh.get_local_rank(axis)
            length = np.clip(lengths[placement.dim] - start, 0, chunk)
            index[placement.dim] -= start
            is_here &= (index[placement.dim] >= 0) & (index[placement.dim] < length)
            lengths[placement.dim] = length
    local = x.to_local()
    values = local.new_zeros(is_here.shape)
    values[torch.as_tensor(is_here)] = local[tuple(torch.as_tensor(index[:, is_here]))]
    placements = [Partial() if p.is_shard() else p for p in x.placements]
    return DTensor.from_local(values, x.device_mesh, placements).full_tensor()
