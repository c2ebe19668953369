"""The variables that updates are timed on."""

import math

import numpy as np

Shapes = list[tuple[int, ...]]

CNN: Shapes = [
    *[(6, 6, 1, 6), (6,), (5, 5, 6, 12), (12,), (6, 6, 12, 24), (24,)],
    *[(1176, 200), (200,), (200, 10), (10,)],
]
LARGE: Shapes = [(2048, 2048)] * 6
SMALL: Shapes = [(64, 64), (64,)] * 100
EMBEDDING: Shapes = [(200_000, 64)]
EMBEDDING_IDS = 4096
# Enough for an update to outlast a GPU's launch costs.
HUGE: Shapes = [(4096, 4096)] * 12


def size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def arrays(shapes: Shapes, seed: int):
    random = np.random.default_rng(seed)
    return (random.standard_normal(shape, "float32") for shape in shapes)
