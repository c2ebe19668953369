"""SOAP's bases: the rotation of a kernel's coordinates, and its renewal.

A kernel is viewed as a matrix G of inputs by outputs. Each *side* of it that is rotated
has two square matrices in the variable's group:

    left_covariance    an average of G·Gᵀ       right_covariance   an average of Gᵀ·G
    left_basis         its eigenvectors, Q_L    right_basis        Q_R

The rotated gradient is Q_Lᵀ·G·Q_R. The momentum and v are stored in those coordinates,
but in the variable's shape.
"""

import collections
import math
import re

from keras_adamtype.backend.active import ops
from keras_adamtype.backend.parts import is_kernel, path_of
from keras_adamtype.backend.protocol import Group, Tensor, Variable

SIDES = "left", "right"
# Of attention's kernels, these have the axes (inputs, heads, width of a head).
_PROJECTS_TO_HEADS = re.compile(r"(^|/)(query|key|value)/kernel")
# Added to each eigenvalue, relative to the largest variance. Directions that have had
# no gradient then keep their old vectors, and not the direction of a rounding error.
_SHIFT = 1e-6


def side_lengths(variable: Variable, longest: int) -> dict[str, int]:
    """Return the length of each side of a variable that is to be rotated."""
    if not (is_kernel(variable) and math.prod(variable.shape)):
        return {}
    shape = list(variable.shape)
    if len(shape) > 2 and shape[-1] == 1:
        # A depthwise convolution, whose channels are its outputs.
        shape.pop()
    if _PROJECTS_TO_HEADS.search(path_of(variable)):
        lengths = {"left": shape[0], "right": math.prod(shape[1:])}
    else:
        lengths = {"left": math.prod(shape[:-1]), "right": shape[-1]}
    if "embeddings" in variable.name:
        # A rotation would move the rows of words that are not in the batch.
        del lengths["left"]
    return {side: n for side, n in lengths.items() if 1 < n <= longest}


def bases_of(group: Group) -> Group:
    """Return the basis of each rotated side of a variable, by its side."""
    return {side: group[f"{side}_basis"] for side in SIDES if f"{side}_basis" in group}


def rotate(x: Tensor, bases: Group) -> Tensor:
    """Return Q_Lᵀ·x·Q_R, in the shape of `x`."""
    shape = list(x.shape)
    if "left" in bases:
        x = ops.matmul(bases["left"], _as_matrix(x, "left", bases), transposes="first")
    if "right" in bases:
        x = ops.matmul(_as_matrix(x, "right", bases), bases["right"])
    return ops.reshape(x, shape)


def rotate_back(x: Tensor, bases: Group) -> Tensor:
    """Return Q_L·x·Q_Rᵀ, in the shape of `x`."""
    shape = list(x.shape)
    if "left" in bases:
        x = ops.matmul(bases["left"], _as_matrix(x, "left", bases))
    if "right" in bases:
        matrix = _as_matrix(x, "right", bases)
        x = ops.matmul(matrix, bases["right"], transposes="second")
    return ops.reshape(x, shape)


def _as_matrix(x: Tensor, side: str, bases: Group) -> Tensor:
    length = bases[side].shape[0]
    return ops.reshape(x, [length, -1] if side == "left" else [-1, length])


def advanced_covariances(group: Group, gradient: Tensor, decay: float) -> Group:
    """Return a variable's covariances, with one more gradient averaged in."""
    bases, new = bases_of(group), {}
    for side in bases:
        g, name = _as_matrix(gradient, side, bases), f"{side}_covariance"
        product = ops.matmul(g, g, transposes="second" if side == "left" else "first")
        new[name] = ops.move_towards(group[name], product, 1 - decay)
    return new


def renewed(groups: list[Group]) -> list[Group]:
    """Return each variable's new bases, and its momentum and v in their coordinates."""
    # Sides of one length share a QR, which XLA takes a second to compile.
    alike = collections.defaultdict(list)
    for i, group in enumerate(groups):
        for side, basis in bases_of(group).items():
            alike[basis.shape[0], str(basis.dtype)].append((i, side))
    new_bases: list[Group] = [{} for _ in groups]
    for sides in alike.values():
        covariances, bases = (
            ops.stack([groups[i][f"{side}_{name}"] for i, side in sides])
            for name in ("covariance", "basis")
        )
        iterated = ops.unstack(_power_iteration(covariances, bases))
        for (i, side), basis in zip(sides, iterated, strict=True):
            new_bases[i][side] = basis
    return [*map(_moved_to, groups, new_bases)]


def _power_iteration(covariances: Tensor, bases: Tensor) -> Tensor:
    """Return a stack of bases, each one step closer to its covariance's eigenvectors.

    Each comes straight from a QR. So it is orthonormal even where matrix products are
    in low precision, as on a GPU or TPU, and no error builds up.
    """
    count = bases.shape[0]
    largest = ops.max(ops.reshape(covariances, [count, -1]), 1)[:, None, None]
    scaled = covariances / ops.where(largest == 0, 1.0, largest)
    images = scaled @ bases + _SHIFT * bases
    # A QR keeps the direction of the first column, so the largest eigenvalue leads.
    new = ops.orthonormalized(images, ops.sum(bases * images, 1))
    totals = ops.sum(ops.reshape(new + images, [count, -1]), 1)
    return ops.where(ops.is_finite(totals)[:, None, None], new, bases)


def _moved_to(group: Group, new_bases: Group) -> Group:
    """Return `new_bases` by their names, and the group's state in their coordinates."""
    old_bases = bases_of(group)
    turns = {
        side: ops.matmul(old_bases[side], basis, transposes="first")
        for side, basis in new_bases.items()
    }
    new = {f"{side}_basis": basis for side, basis in new_bases.items()}
    # That is exact for v if the old coordinates of the gradient are uncorrelated.
    new["v"] = rotate(group["v"], {side: x * x for side, x in turns.items()})
    if "momentum" in group:
        new["momentum"] = rotate(group["momentum"], turns)
    return new
